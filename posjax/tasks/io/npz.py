"""Reads a dataset from one `.npz` file."""

import numpy as np
from etils import epath

from posjax.errors import InputError, describe, named
from posjax.tasks.arrays import TRAIN, VALIDATION, Reader, named_tests
from posjax.tasks.examples import StoredData
from posjax.types import Values

_SPLITS = {"": TRAIN, "train": TRAIN, **dict.fromkeys(("validation", "valid", "val"), VALIDATION)}


def read_npz(path: epath.Path, choices: Values) -> StoredData:
    """`x`, `y` and any `lengths` train. `x_validation` and so on validate, and `x_NAME` tests."""
    features = {"input_feature": "x", "target_feature": "y"}
    features |= {name: choices[name] for name in features if name in choices}
    x, y = features.values()
    arrays = _arrays(path, (x, y, "lengths"))
    for setting, name in features.items():
        if not arrays.keys() & {name, f"{name}_train"}:
            raise InputError(
                f"has no array {name!r}; pick one of {', '.join(arrays)} with {named(setting)}"
            )
    parts = {}
    for suffix in (key.removeprefix(x) for key in arrays if key == x or key.startswith(f"{x}_")):
        name = suffix.removeprefix("_")
        if x + suffix == y or (y.startswith(f"{x}_") and (x + suffix).startswith(f"{y}_")):
            continue
        if y + suffix not in arrays:
            raise InputError(f"has {x + suffix!r}, but no {y + suffix!r} to go with it")
        (split,) = [_SPLITS[name]] if name in _SPLITS else named_tests({name: None})
        if split in parts:
            raise InputError(f"has two {split} splits, one of them {x + suffix!r}")
        parts[split] = arrays[x + suffix], arrays[y + suffix], arrays.get("lengths" + suffix)
    reader = Reader(choices.get("num_classes"), choices.get("per_example"), repr(x), repr(y))
    return reader.stored(parts)


def _arrays(path: epath.Path, wanted: tuple[str, ...]) -> dict[str, np.ndarray | None]:
    """Every array's name. Only those that start as one of `wanted` does are read."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return {key: archive[key] if key.startswith(wanted) else None for key in archive.files}
    except Exception as error:  # A torn archive raises many kinds.
        raise InputError(
            f"cannot be read as an .npz file of numeric arrays ({describe(error)}). Lists of "
            "different lengths must be padded, with their lengths in an array 'lengths'"
        ) from error
