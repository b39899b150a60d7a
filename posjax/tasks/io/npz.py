"""Reads a dataset from one `.npz` file."""

import contextlib
import io
import math
from collections.abc import Iterator

import numpy as np

from posjax.errors import InputError, describe, named
from posjax.paths import Path, reading
from posjax.tasks.arrays.reader import TRAIN, VALIDATION, Reader, check_reading_memory, named_tests
from posjax.tasks.examples import StoredData
from posjax.types import Values

_SPLITS = {"": TRAIN, "train": TRAIN, **dict.fromkeys(("validation", "valid", "val"), VALIDATION)}


def read_npz(path: Path, choices: Values, max_memory_gb: float) -> StoredData:
    """Reads the splits of an `.npz` file.

    The arrays `x` and `y` are for training, and `x_val` and `y_val` are for validation. Any other
    pair `x_NAME` and `y_NAME` is a test of that name.
    """
    x, y = choices.get("input_feature", "x"), choices.get("target_feature", "y")
    source = path if path.is_local else _downloaded(path, max_memory_gb)
    with _archive(source) as archive:
        names, numbers = archive.files, _count_numbers(archive)
    splits = _keys_by_split(names, x, y)
    check_reading_memory(numbers, max_memory_gb)
    with _archive(source) as archive:
        parts = {split: tuple(archive[key] for key in keys) for split, keys in splits.items()}
    reader = Reader(choices.get("num_classes"), choices.get("per_example"), repr(x), repr(y))
    return reader.stored(parts)


def _downloaded(path: Path, max_memory_gb: float) -> io.BytesIO:
    """Downloads the whole file into memory.

    The download is kept separate from parsing, so that a failure to read the bucket is not reported
    as a corrupt file.
    """
    with reading(path):
        size = path.file_size() or 0
    check_reading_memory(size / 8, max_memory_gb)  # The file holds at least this many numbers.
    with reading(path):
        return io.BytesIO(path.read_bytes())


def _keys_by_split(keys: list[str], x: str, y: str) -> dict[str, list[str]]:
    """Returns, for each split, the archive's keys for its x, its y and any lengths.

    Raises InputError if the archive has an array that no split uses.
    """
    roles = x, y, "lengths"
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        if matches := [role for role in roles if f"{key}_".lower().startswith(f"{role}_".lower())]:
            role = max(matches, key=lambda role: (len(role), key.startswith(role)))
            name = key[len(role) + 1 :]
            split = _SPLITS.get(name.lower()) or min(named_tests({name: None}))
            if (other := found.setdefault(split, {}).setdefault(role, key)) != key:
                raise InputError(f"has both {other!r} and {key!r} for its {split} split")
    for setting, role in {"input_feature": x, "target_feature": y}.items():
        if role not in found.get(TRAIN, {}):
            raise InputError(
                f"has no array {role!r}; pick one of {', '.join(keys)} with {named(setting)}"
            )
    splits = {
        split: [arrays[role] for role in roles if role in arrays]
        for split, arrays in found.items()
        if x in arrays and y in arrays
    }
    if unused := [key for key in keys if not any(key in used for used in splits.values())]:
        raise InputError(
            f"would leave {', '.join(map(repr, unused))} unused. Each split must have both "
            f"{x}_NAME and {y}_NAME, and may have lengths_NAME; rename or remove any other array"
        )
    return splits


def _count_numbers(archive: np.lib.npyio.NpzFile) -> float:
    """Counts the arrays' elements from their headers, without loading the arrays.

    The file's size is no guide, since a small compressed file can unpack to gigabytes.
    """
    npy, count = np.lib.format, 0.0
    assert archive.zip
    for member in archive.zip.namelist():
        with archive.zip.open(member) as file:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        # A string element may take more than 8 bytes.
        count += abs(math.prod(shape)) * max(1, dtype.itemsize / 8)
    return count


@contextlib.contextmanager
def _archive(source: Path | io.BytesIO) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(open(source, "rb")) if isinstance(source, Path) else source
            yield cleanup.enter_context(np.lib.npyio.NpzFile(file))
    except Exception as error:  # A corrupt archive can raise many types of error.
        raise InputError(
            f"cannot be read as an .npz file of plain arrays ({describe(error)}). Lists of "
            "different lengths must be padded, with their lengths in an array 'lengths'"
        ) from error
