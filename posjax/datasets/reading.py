"""Reads a prepared TFDS dataset into memory, checking it on the way."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from posjax.datasets.schema import METADATA_KEY, other_split, split_scale
from posjax.errors import InputError, named
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.table import canonical_name, find_task
from posjax.tasks.task import StoredData, Task
from posjax.types import Json, Values

_INFO = "dataset_info.json"
_RECORDS_PER_READ = 4096


def dataset_task(choices: Values) -> Task:
    """The task that the dataset was built from, or that the caller names, on its examples."""
    features = choices.get("input_feature", "inputs"), choices.get("target_feature", "targets")
    dataset = PreparedDataset(choices["dataset"], *features)
    name = dataset.settings.pop("task", choices.get("task"))
    task = Task() if name is None else find_task(name, dataset.scale_equivariant)
    if (given := choices.get("task")) and canonical_name(given) != task.name:
        raise InputError(f"{named('task', given)}: the data fixes it at {name}; drop it")
    return dataclasses.replace(task, stored=StoredData(dataset.settings, dataset.read))


class PreparedDataset:
    """One that posjax built, or a user's own in ArrayRecord format.

    A user's needs a `train` split. Without a `validation` split, the last tenth of `train`
    is held out. A `test` split counts as scale 1, and `scale_10` and the like as those scales.

    Attributes:
        settings: the config fields that the dataset fixes.
        scale_equivariant: the symmetry of the task it was built from; None for a user's own.
    """

    def __init__(self, folder: str, input_feature: str, target_feature: str) -> None:
        self._name = folder
        self._features = {"input_feature": input_feature, "target_feature": target_feature}
        path = self._locate(epath.Path(folder).expanduser())
        with self._reading("its description"):
            self._builder = tfds.builder_from_directory(path)
            info = self._builder.info
        self._check_layout(info)
        self._sizes = {name: split.num_examples for name, split in info.splits.items()}
        self._held_out = 0 if "validation" in self._sizes else max(1, self._sizes["train"] // 10)
        self._tests = {
            scale: name for name in self._sizes if (scale := split_scale(name)) is not None
        }
        ours = (info.metadata or {}).get(METADATA_KEY, {})
        self._others: list[str] = ours.get("others", [])
        self._holds_lists = not ours or "length" in info.features
        if self._holds_lists:
            first = next(self._records("train"))
            self._n = len(self._values(first, input_feature, "train example 0"))
            if "test" in self._sizes:
                self._tests.setdefault(1.0, "test")
        else:
            self._n = ours["settings"]["n"]

        self.scale_equivariant: bool | None = ours.get("scale_equivariant")
        self.settings: Values = {
            "variable_length": False,
            "strict_ood": False,
            **ours.get("settings", {}),
            "n": self._n,
            "train_samples": self._sizes["train"] - self._held_out,
            "eval_samples": self._held_out or self._sizes["validation"],
            "scales": tuple(sorted(self._tests)),
        }
        self.settings.pop("seed", None)  # The run's seed still picks the weights and the order.

    def read(self) -> Splits:
        train = self._examples("train")
        if self._held_out:
            validation = train.rows(slice(-self._held_out, None))
            train = train.rows(slice(-self._held_out))
        else:
            validation = self._examples("validation")
        tests = {scale: self._examples(name) for scale, name in sorted(self._tests.items())}
        others = {path: self._examples(other_split(path)) for path in self._others}
        return Splits(train, validation, tests, others)

    def _locate(self, path: epath.Path) -> epath.Path:
        """The version's folder: this one, or the only one below it."""
        candidates = [path] if (path / _INFO).exists() else []
        if not candidates and path.is_dir():
            patterns = ("*/" * depth + _INFO for depth in (1, 2, 3))
            candidates = [info.parent for pattern in patterns for info in path.glob(pattern)]
        whole = sorted(found for found in candidates if "incomplete" not in found.name)
        if len(whole) > 1:
            raise self._refusal(f"holds several; must be one of {', '.join(map(str, whole))}")
        if not whole:
            raise self._refusal(f"must be the folder of a fully built TFDS dataset, with {_INFO}")
        return whole[0]

    def _check_layout(self, info: tfds.core.DatasetInfo) -> None:
        formats = [info.file_format, *info.alternative_file_formats]
        if tfds.core.FileFormat.ARRAY_RECORD not in formats:
            raise self._refusal("must be built with file_format='array_record'")
        features = list(info.features) if hasattr(info.features, "keys") else []
        for flag, feature in self._features.items():
            if feature not in features:
                raise InputError(
                    f"{named(flag, feature)}: the dataset has no such feature; "
                    f"must be one of {', '.join(sorted(features))}"
                )
        if "train" not in info.splits:
            raise self._refusal(f"must have a train split, but has {', '.join(info.splits)}")

    def _examples(self, split: str) -> Examples:
        if self._holds_lists:
            return self._lists(split)
        # A scalar is read as a Python number, so it must be given its type again.
        dtypes = self._builder.info.features.np_dtype
        columns = jax.tree.map(
            lambda dtype, *rows: np.array(rows, dtype), dtypes, *self._records(split)
        )
        return Examples(columns["inputs"], columns["targets"])

    def _lists(self, split: str) -> Examples:
        inputs, targets = np.empty((2, self._sizes[split], self._n), np.float32)
        lengths = np.full(self._sizes[split], self._n, np.int32)
        for index, record in enumerate(self._records(split)):
            where = f"{split} example {index}"
            for array, feature in zip((inputs, targets), self._features.values(), strict=True):
                values = self._values(record, feature, where)
                if len(values) != self._n:
                    raise self._refusal(
                        f"is ragged: {feature!r} has {len(values)} values in {where}, "
                        f"but all must have {self._n}, like the first input"
                    )
                array[index] = values
            if self.settings["variable_length"]:
                lengths[index] = record["length"]
        return Examples(inputs, targets, lengths)

    def _values(self, record: Json, feature: str, where: str) -> np.ndarray:
        values = np.asarray(record[feature])
        if (
            values.dtype.kind not in "biuf"
            or values.ndim == 0
            or values.shape[1:] not in [(), (1,)]
        ):
            raise self._refusal(
                f"{feature!r} must be numbers of shape [n] or [n, 1], "
                f"but is {values.dtype} {list(values.shape)} in {where}"
            )
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise self._refusal(f"{feature!r} must be finite, but has NaN or infinity in {where}")
        return values.ravel()

    def _records(self, split: str) -> Iterator[Json]:
        with self._reading(f"split {split!r}"):
            source = self._builder.as_data_source(split=split, file_format="array_record")
            size = self._sizes[split]
            if not size:
                raise ValueError("it is empty")
            for start in range(0, size, _RECORDS_PER_READ):
                yield from source.__getitems__(range(start, min(start + _RECORDS_PER_READ, size)))

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TFDS and ArrayRecord raise many kinds for a damaged file.
            raise self._refusal(
                f"{what} is incomplete or damaged ({str(error)[:200]}); build it again"
            ) from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('dataset', self._name)}: {reason}")
