"""Reads a prepared TFDS dataset into memory, checking it on the way."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import tensorflow_datasets as tfds

from posjax.config.tasks import SHAPES
from posjax.errors import InputError, named
from posjax.paths import Path, on_a_disk, reading
from posjax.tasks.arrays.holdout import last_tenth
from posjax.tasks.arrays.reader import (
    TRAIN,
    VALIDATION,
    Reader,
    check_reading_memory,
    stored_data,
)
from posjax.tasks.examples import Examples, Splits, StoredData
from posjax.tasks.io.schema import INFO_FILE, METADATA_KEY, other_split, split_scale
from posjax.types import Array, Json, Values

_SHARD = re.compile(r"-\d{5,}-of-\d{5,}$")
_RECORDS_PER_READ = 4096


class PreparedDataset:
    """A TFDS dataset in ArrayRecord format, whether posjax built it or not.

    A dataset that posjax did not build needs a `train` split. If it has no `validation` split, part
    of `train` is held out. A split named `test` is reported as the test at scale 1, and a split
    named like `scale_10` as the test at scale 10.

    Attributes:
        scale_equivariant: whether the task that the dataset was built from is scale-equivariant, or
            None if posjax did not build the dataset.
    """

    def __init__(self, path: Path, choices: Values) -> None:
        self._choices = choices
        self._x = choices.get("input_feature", "inputs")
        self._y = choices.get("target_feature", "targets")
        self._folder = _locate(path)
        with reading(self._folder):
            self._files = self._folder.glob("*")
        with self._builder(shards=()) as builder, _damage_to("its description"):
            self._info = builder.info
            # TFDS reads the metadata lazily, so read it before the downloaded copy is deleted.
            self._ours = (self._info.metadata or {}).get(METADATA_KEY, {})
        self._check_layout()
        self._sizes = {name: split.num_examples for name, split in self._info.splits.items()}
        scales = {split_scale(name): name for name in self._sizes}
        self._tests = {scale: name for scale, name in scales.items() if scale is not None}
        self.scale_equivariant: bool | None = self._ours.get("scale_equivariant")

    def stored(self, max_memory_gb: float) -> StoredData:
        if not self._ours:
            return self._custom(max_memory_gb)
        # Drop the dataset's seed. The run's own seed still picks the initial weights and the data
        # order.
        settings = {name: value for name, value in self._ours["settings"].items() if name != "seed"}
        settings |= {"scales": tuple(sorted(self._tests))}
        absent = {"num_classes": None, "per_example": False} | dict.fromkeys(SHAPES, False)
        return StoredData(absent | settings, self._splits)

    def _splits(self) -> Splits:
        def examples(split: str) -> Examples:
            # TFDS returns a scalar as a Python number, so restore its dtype.
            dtypes = self._info.features.np_dtype
            columns = jax.tree.map(
                lambda t, *rows: np.array(rows, t), dtypes, *self._records(split)
            )
            return Examples(columns[self._x], columns[self._y], columns.get("length"))

        tests = {scale: examples(name) for scale, name in sorted(self._tests.items())}
        others = {path: examples(other_split(path)) for path in self._ours.get("others", [])}
        return Splits(examples(TRAIN), examples(VALIDATION), tests, others)

    def _custom(self, max_memory_gb: float) -> StoredData:
        """Reads a dataset that posjax did not build.

        The examples are read immediately instead of lazily, because reading them is the only way to
        find out whether their lengths vary.
        """
        tests = ({1.0: "test"} if "test" in self._sizes else {}) | self._tests
        names = [name for name in (TRAIN, VALIDATION, *tests.values()) if name in self._sizes]
        (first,), count = self._records(TRAIN, most=1), sum(self._sizes[name] for name in names)
        numbers = (np.size(first[self._x]) + np.size(first[self._y])) * count
        check_reading_memory(numbers, max_memory_gb)

        def columns(split: str) -> tuple[Array, ...]:
            pairs = ((_plain(row[self._x]), _plain(row[self._y])) for row in self._records(split))
            return tuple(zip(*pairs, strict=True))

        label = self._info.features[self._y]
        classes = label.num_classes if isinstance(label, tfds.features.ClassLabel) else None
        classes = self._choices.get("num_classes", classes)
        reader = Reader(classes, self._choices.get("per_example"), repr(self._x), repr(self._y))
        facts, read = reader.read({name: columns(name) for name in names})
        holds_out = VALIDATION not in read
        held = last_tenth(read[TRAIN]) if holds_out else (read[TRAIN], read[VALIDATION])
        splits = Splits(*held, {c: read[tests[c]] for c in sorted(tests)}, {})
        return stored_data(facts, splits, holds_out)

    def _check_layout(self) -> None:
        info = self._info
        if tfds.core.FileFormat.ARRAY_RECORD not in [
            info.file_format,
            *info.alternative_file_formats,
        ]:
            raise InputError("must be built with file_format='array_record'")
        features = list(info.features) if hasattr(info.features, "keys") else []
        for setting, feature in {"input_feature": self._x, "target_feature": self._y}.items():
            if feature not in features:
                raise InputError(
                    f"{named(setting, feature)}: the dataset has no such feature; "
                    f"must be one of {', '.join(sorted(features))}"
                )
        if TRAIN not in info.splits:
            raise InputError(f"must have a train split, but has {', '.join(info.splits)}")

    def _records(self, split: str, most: int | None = None) -> Iterator[Json]:
        what, size = f"split {split!r}", most or self._sizes.get(split, 0)
        chosen = f"{split}[:{most}]" if most else split
        with _damage_to(what):
            if not self._sizes[split]:
                raise ValueError("it is empty")
            shards = [each.filename for each in self._info.splits[chosen].file_instructions]
        # The same shards may be stored in several formats, of which only ArrayRecord is read.
        suffix = f".{self._info.file_format.file_suffix}-"
        names = [posixpath.basename(path).replace(suffix, ".array_record-") for path in shards]
        with self._builder(names) as builder, _damage_to(what):
            source = builder.as_data_source(split=chosen, file_format="array_record")
            for start in range(0, size, _RECORDS_PER_READ):
                yield from source.__getitems__(range(start, min(start + _RECORDS_PER_READ, size)))

    @contextlib.contextmanager
    def _builder(self, shards: Sequence[str]) -> Iterator[tfds.core.DatasetBuilder]:
        """Yields a TFDS builder that can read these shards.

        Files in a bucket are first copied to a local disk, so TFDS itself never accesses a bucket.
        """
        needed = [name for name in self._files if name in shards or not _SHARD.search(name)]
        with on_a_disk(self._folder, needed) as local:
            with _damage_to("its description"):
                builder = tfds.builder_from_directory(local.text)
            yield builder


def _plain(feature: Array) -> np.ndarray:
    """Drops the last axis of a feature of shape [n, 1], and leaves any other shape as it is."""
    array = np.asarray(feature)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _locate(path: Path) -> Path:
    """Returns the folder that holds `INFO_FILE`: `path` itself, or the only such folder below."""
    with reading(path):
        if (path / INFO_FILE).exists():
            candidates = [path]
        else:
            infos = [name for depth in (1, 2, 3) for name in path.glob("*/" * depth + INFO_FILE)]
            candidates = [path / posixpath.dirname(name) for name in sorted(infos)]
    whole = [found for found in candidates if "incomplete" not in found.name]
    if len(whole) > 1:
        raise InputError(f"holds several; must be one of {', '.join(map(str, whole))}")
    if not whole:
        raise InputError(
            f"must be the folder of a fully built TFDS dataset, with {INFO_FILE}, or an .npz file"
        )
    return whole[0]


@contextlib.contextmanager
def _damage_to(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TFDS and ArrayRecord raise many types for a damaged file.
        raise InputError(
            f"{what} is incomplete or damaged ({str(error)[:200]}); build it again"
        ) from error
