"""A user's arrays as checked examples: for `Task.from_arrays`, `.npz` files and TFDS alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from posjax.config.tasks import MOST_NODES, ArraySettings
from posjax.errors import InputError, named
from posjax.tasks.examples import Examples, Splits, StoredData
from posjax.tasks.numbers import fits_float32, padded_batch, zero_past
from posjax.types import Array, Values

TRAIN, VALIDATION = "train", "validation"
_BYTES_TO_READ_A_NUMBER = 16


class Reader(NamedTuple):
    """How to take the targets, and what the user calls the two arrays."""

    num_classes: int | None = None
    per_example: bool | None = None
    x_name: str = "x"
    y_name: str = "y"

    def stored(self, parts: Mapping[str, tuple[Array, ...]]) -> StoredData:
        """Every part but `TRAIN` and `VALIDATION` is a test, named by its path in the metrics."""
        facts, examples = self.read(parts)
        train = examples.pop(TRAIN)
        if VALIDATION not in examples:
            # At random, since arrays are often sorted by class.
            order = np.random.default_rng(0).permutation(len(train.targets))
            train, examples[VALIDATION] = hold_out(train.rows(order))
        return stored_data(facts, Splits(train, examples.pop(VALIDATION), {}, examples))

    def read(self, parts: Mapping[str, tuple[Array, ...]]) -> tuple[Values, dict[str, Examples]]:
        """The settings that the arrays decide, and the examples of each (x, y[, lengths])."""
        ArraySettings.checked(
            {"num_classes": self.num_classes, "per_example": self.per_example or False}
        )
        train, shapes = self.examples(TRAIN, parts[TRAIN])
        alike, examples = self._replace(per_example=shapes["per_example"]), {TRAIN: train}
        for name in sorted(parts.keys() - {TRAIN}):
            examples[name], found = alike.examples(name, parts[name])
            if differing := [key for key in shapes if found[key] != shapes[key]]:
                key = differing[0]
                raise InputError(f"{name} has {key} {found[key]}, but {TRAIN} has {shapes[key]}")

        n = train.inputs.shape[1]
        variable = bool((train.lengths < n).any())
        if variable:
            n = max(part.inputs.shape[1] for part in examples.values())
            examples = {k: part.padded(n, alike.per_example) for k, part in examples.items()}
        if n > MOST_NODES:
            raise InputError(
                f"{self.x_name} has {n:,} nodes in an example; the limit is {MOST_NODES}"
            )
        for name, part in examples.items():
            if not variable and (part.lengths < part.inputs.shape[1]).any():
                raise InputError(f"the examples of {name} differ in length, but {TRAIN}'s do not")
        return shapes | {"n": n, "variable_length": variable}, examples

    def examples(self, split: str, arrays: tuple[Array, ...]) -> tuple[Examples, Values]:
        """One split, and the settings that its shapes give."""
        if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
            raise InputError(f"{split} must be a pair (x, y), or (x, y, lengths)")
        x, x_lengths = padded_batch(arrays[0], self.x_name)
        y, y_lengths = padded_batch(arrays[1], self.y_name)
        if x.ndim not in (2, 3) or not x.size:
            raise InputError(
                f"{self.x_name} must be [examples, nodes] or [examples, nodes, features], "
                f"but has shape {x.shape} in {split}"
            )
        if y.ndim == 0 or len(y) != len(x) or not y.size:
            raise InputError(
                f"{self.x_name} has {len(x):,} examples in {split}, "
                f"but {self.y_name} has shape {y.shape}"
            )
        per_example = self._is_per_example(split, x, x_lengths, y, y_lengths)
        lengths = np.full(len(x), x.shape[1], np.int32) if x_lengths is None else x_lengths
        if len(arrays) == 3 and arrays[2] is not None:
            if x_lengths is not None:
                raise InputError(f"lengths is for padded arrays, but {self.x_name} is ragged")
            x, lengths = zero_past(x, arrays[2], self.x_name)
            if lengths.ndim != 1:
                raise InputError(f"lengths must be [examples], but has shape {lengths.shape}")
            y = y if per_example else zero_past(y, lengths, self.y_name)[0]
        x, y = self._finite(self.x_name, split, x), self._finite(self.y_name, split, y)
        if self.num_classes is not None:
            y = self._classes(split, y, rank=1 if per_example else 2)
        shapes = {
            "in_features": x.shape[2] if x.ndim == 3 else None,
            "out_features": y.shape[-1] if y.ndim == (2 if per_example else 3) else None,
            "num_classes": self.num_classes,
            "per_example": per_example,
        }
        return Examples(x, y, lengths), shapes

    def _is_per_example(
        self, split: str, x: np.ndarray, x_lengths: Array, y: np.ndarray, y_lengths: Array
    ) -> bool:
        if y_lengths is not None:
            wrong = y_lengths != (x.shape[1] if x_lengths is None else x_lengths)
            if wrong.any():
                raise InputError(
                    f"{self.y_name} is ragged, and not as long as {self.x_name} "
                    f"in {split} example {np.argmax(wrong)}"
                )
        same_nodes = y.shape[1:2] == x.shape[1:2] and (x_lengths is None) == (y_lengths is None)
        per_example = not same_nodes if self.per_example is None else bool(self.per_example)
        fits = y.ndim <= 2 and y_lengths is None if per_example else same_nodes and y.ndim <= 3
        if not fits:
            n = x.shape[1]
            raise InputError(
                f"{self.y_name} must be [examples, {n}] or [examples, {n}, k] for each node, or "
                f"[examples] or [examples, k] for each example, but has shape {y.shape} in {split}"
                + f" with {named('per_example', per_example)}"
                * (self.per_example is not None)
            )
        return per_example

    def _finite(self, name: str, split: str, array: np.ndarray) -> np.ndarray:
        if not (usable := fits_float32(array)).all():
            where = np.unravel_index(np.argmin(usable), array.shape)
            limit = "within float32's 3.4e38" if np.isfinite(array[where]) else "finite"
            raise InputError(
                f"{name} must be {limit}, but has {array[where]:g} in {split} example {where[0]}"
            )
        return array.astype(np.float32)

    def _classes(self, split: str, y: np.ndarray, rank: int) -> np.ndarray:
        if y.shape[rank:] not in ((), (1,)):
            raise InputError(
                f"with {named('num_classes')}, {self.y_name} must hold the number of a class, not "
                f"a one-hot row, but has shape {y.shape} in {split}"
            )
        return as_classes(y.reshape(y.shape[:rank]), self.num_classes, f"{self.y_name} in {split}")


def as_classes(targets: np.ndarray, num_classes: int | None, name: str) -> np.ndarray:
    known = np.isin(targets, range(num_classes or 0))
    if not known.all():
        raise InputError(
            f"with {named('num_classes', num_classes)}, {name} must be whole numbers "
            f"from 0 to {(num_classes or 0) - 1}, got {targets[~known][0]:g}"
        )
    return targets.astype(np.int32)


def hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """All but the last tenth, and that tenth."""
    if len(examples.targets) < 2:
        raise InputError("there must be at least 2 examples, so that one can be held out")
    count = max(1, len(examples.targets) // 10)
    return examples.rows(slice(-count)), examples.rows(slice(-count, None))


def stored_data(facts: Values, splits: Splits) -> StoredData:
    sizes = {
        "train_samples": len(splits.train.targets),
        "eval_samples": len(splits.validation.targets),
        "scales": tuple(splits.tests),
        "strict_ood": False,
    }
    return StoredData(facts | sizes, lambda: splits)


def check_reading_memory(numbers: float, max_memory_gb: float) -> None:
    """Raises InputError unless this many numbers can be read and checked within the limit."""
    if (gigabytes := _BYTES_TO_READ_A_NUMBER * numbers / 1e9) > max_memory_gb:
        limit = named("max_memory_gb", max_memory_gb)
        raise InputError(f"needs about {gigabytes:,.1f} GB to be read, and the limit is {limit}")


def named_tests(tests: Mapping[str, Array] | None) -> dict[str, Array]:
    """A user's tests, by their paths in the metrics."""
    if not isinstance(tests or {}, Mapping) or any(
        not isinstance(name, str) or not name or "/" in name for name in tests or {}
    ):
        raise InputError("tests must be a dict whose keys are names, with no / in them")
    return {f"tests/{name}": test for name, test in (tests or {}).items()}
