"""Validates a user's arrays and converts them to `Examples`.

The arrays come from `Task.from_arrays`, from an `.npz` file or from a TFDS dataset.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from posjax.config.tasks import MOST_NODES, SHAPES, ArraySettings
from posjax.errors import InputError, named
from posjax.tasks.arrays.classes import is_one_hot, read_classes
from posjax.tasks.arrays.holdout import last_tenth
from posjax.tasks.arrays.names import by_name, columns_of, labels_in, numbered
from posjax.tasks.examples import Examples, Splits, StoredData
from posjax.tasks.numbers import fits_float32, padded_batch, real_numbers, zero_past
from posjax.types import Array, Values

TRAIN, VALIDATION = "train", "validation"
_BYTES_TO_READ_A_NUMBER = 16
# An example is dropped if its sample weight is at most this fraction of the largest weight, because
# the ridge regression divides by the square root of each weight.
_NEGLIGIBLE_WEIGHT = 1e-20


class Reader(NamedTuple):
    """Reads a user's arrays as examples.

    The fields say how to interpret the targets, and what to call x and y in error messages.

    Attributes:
        custom_loss: whether the task has a custom loss. If so, booleans and one-hot rows may be
            meant as numbers instead of classes.
    """

    num_classes: int | None = None
    per_example: bool | None = None
    x_name: str = "x"
    y_name: str = "y"
    custom_loss: bool = False

    def stored(self, parts: Mapping[str, tuple[Array, ...]]) -> StoredData:
        """Reads all splits, and holds out a tenth for validation if `parts` has no such split.

        `parts` maps each split's name to its arrays. Every name other than `TRAIN` and `VALIDATION`
        is a test set. Such a name is also the path under which the test's scores appear in the
        nested dict of metrics, such as "tests/name".
        """
        facts, examples = self.read(parts)
        examples = {name: _without_zero_weights(part) for name, part in examples.items()}
        train, holds_out = examples.pop(TRAIN), VALIDATION not in examples
        if holds_out:  # Shuffle first, since arrays are often sorted by class.
            order = np.random.default_rng(0).permutation(len(train.targets))
            train, examples[VALIDATION] = last_tenth(train.rows(order))
        return stored_data(facts, Splits(train, examples.pop(VALIDATION), {}, examples), holds_out)

    def read(self, parts: Mapping[str, tuple[Array, ...]]) -> tuple[Values, dict[str, Examples]]:
        """Returns the settings that follow from the arrays, and the examples of each split."""
        ArraySettings.checked(
            {"num_classes": self.num_classes, "per_example": self.per_example or False}
        )
        for name, arrays in parts.items():
            if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3, 4):
                raise InputError(
                    f"{name} must be a pair (x, y), or (x, y, lengths), "
                    "or (x, y, lengths, sample_weight)"
                )
        columns, y_columns = map(columns_of, parts[TRAIN][:2])
        labels = labels_in([arrays[1] for arrays in parts.values()], bool(self.num_classes))
        are_booleans = labels == [False, True] and isinstance(labels[0], bool)

        def as_numbers(x: Array, y: Array, *more: Array) -> tuple[Array, ...]:
            x, y = by_name(x, columns), by_name(y, y_columns)
            return x, numbered(y, labels) if labels and not are_booleans else y, *more

        parts = {name: as_numbers(*arrays) for name, arrays in parts.items()}
        reader = (
            self
            if labels and not are_booleans
            else self._resolve_one_hot_targets(*parts[TRAIN][:2])
        )
        facts, examples = reader._read_consistent_splits(parts)
        facts |= {"num_classes": self.num_classes, "labels": (), "columns": columns}
        facts["target_columns"] = () if self.num_classes else y_columns
        if (facts["out_features"] or 1) > 1 and (are_booleans or not labels):
            labels = list(y_columns) if self.num_classes else []
        elif are_booleans and self.num_classes != 2 and (self.num_classes or self.custom_loss):
            labels = []
        if self.num_classes is None and not labels:
            return facts, examples
        classes, examples = read_classes(examples, facts, labels, self.y_name)
        return facts | classes, examples

    def examples(self, split: str, arrays: tuple[Array, ...]) -> tuple[Examples, Values]:
        """Reads one split with numeric targets. Also returns the settings that its shapes imply."""
        given_lengths, weights = (*arrays[2:], None, None)[:2]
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
        if given_lengths is not None:
            if x_lengths is not None:
                raise InputError(f"lengths is for padded arrays, but {self.x_name} is ragged")
            x, lengths = zero_past(x, given_lengths, self.x_name)
            if lengths.ndim != 1:
                raise InputError(f"lengths must be [examples], but has shape {lengths.shape}")
            y = y if per_example else zero_past(y, lengths, self.y_name)[0]
        x, y = self._finite(self.x_name, split, x), self._finite(self.y_name, split, y)
        shapes = {
            "in_features": x.shape[2] if x.ndim == 3 else None,
            "out_features": y.shape[-1] if y.ndim == (2 if per_example else 3) else None,
            "per_example": per_example,
        }
        weights = None if weights is None else _sample_weights(weights, len(x), split)
        return Examples(x, y, lengths, weights), shapes

    def _resolve_one_hot_targets(self, x: Array, y: Array) -> Self:
        """Returns a reader that treats one-hot rows of length `num_classes` as classes.

        Raises InputError if the targets are one-hot and the options leave their meaning ambiguous.
        """
        y = padded_batch(y, self.y_name)[0]
        if self.per_example is not None or not is_one_hot(y):
            return self
        size = y.shape[-1]
        if self.num_classes == size and not (y.shape[1:] == np.shape(x[:1])[1:2] == (2,)):
            return self._replace(per_example=y.ndim == 2)
        if self.num_classes == size or not (self.num_classes or self.custom_loss):
            raise InputError(
                f"{self.y_name} has one-hot rows. If they are classes, pass "
                f"{named('num_classes', size)} and {named('per_example', y.ndim == 2)}; if not, "
                f"say with {named('per_example')} alone whether they are for whole examples"
            )
        return self

    def _read_consistent_splits(
        self, parts: Mapping[str, tuple[Array, ...]]
    ) -> tuple[Values, dict[str, Examples]]:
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
                f"{self.x_name} has {n:,} nodes in an example; the limit is {MOST_NODES:,}"
            )
        for name, part in examples.items():
            if not variable and (part.lengths < part.inputs.shape[1]).any():
                raise InputError(f"the examples of {name} differ in length, but {TRAIN}'s do not")
        return shapes | {"n": n, "variable_length": variable}, examples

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
            asked = "" if self.per_example is None else f" with {named('per_example', per_example)}"
            raise InputError(
                f"{self.y_name} must be [examples, {n}] or [examples, {n}, k] for each node, or "
                f"[examples] or [examples, k] for each example, but has shape {y.shape} in {split}"
                f"{asked}"
            )
        return per_example

    def _finite(self, name: str, split: str, array: np.ndarray) -> np.ndarray:
        if not (usable := fits_float32(array)).all():
            where = np.unravel_index(np.argmin(usable), array.shape)
            limit = "within float32's 3.4e38" if np.isfinite(array[where]) else "finite"
            raise InputError(
                f"{name} must be {limit}, but has {array[where]:g} in {split} example {where[0]}"
            )
        return array.astype(np.promote_types(array.dtype, np.float32))


def _sample_weights(given: Array, count: int, split: str) -> np.ndarray:
    """Validates the weights, and divides them by the largest so that they fit in float32."""
    weights = real_numbers(given, "sample_weight").astype(np.float64)
    if weights.shape != (count,):
        raise InputError(
            f"sample_weight must have one number for each of the {count:,} examples in {split}, "
            f"but has shape {weights.shape}"
        )
    if not (usable := np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(
            f"sample_weight must be finite and not negative, but is {weights[~usable][0]:g} "
            f"in {split} example {np.argmin(usable)}"
        )
    if not weights.any():
        raise InputError(f"sample_weight is zero for every example in {split}")
    return (weights / weights.max()).astype(np.float32)


def _without_zero_weights(examples: Examples) -> Examples:
    """Drops examples of weight zero, so that they do not dilute batches or the validation set."""
    if examples.weights is None:
        return examples
    return examples.rows(examples.weights > _NEGLIGIBLE_WEIGHT)


def stored_data(facts: Values, splits: Splits, holds_out: bool) -> StoredData:
    sizes = {
        "train_samples": len(splits.train.targets),
        "eval_samples": len(splits.validation.targets),
        "scales": tuple(splits.tests),
        "strict_ood": False,
        **dict.fromkeys(SHAPES, False),
    }
    return StoredData(facts | sizes, lambda: splits, holds_out)


def check_reading_memory(numbers: float, max_memory_gb: float) -> None:
    """Raises InputError if reading and checking this many numbers would exceed `max_memory_gb`."""
    if (gigabytes := _BYTES_TO_READ_A_NUMBER * numbers / 1e9) > max_memory_gb:
        limit = named("max_memory_gb", max_memory_gb)
        raise InputError(f"needs about {gigabytes:,.1f} GB to be read, and the limit is {limit}")


def named_tests(tests: Mapping[str, Array] | None) -> dict[str, Array]:
    """Returns a user's test sets, keyed by their paths in the metrics, like "tests/name"."""
    if not isinstance(tests or {}, Mapping) or any(
        not isinstance(name, str) or not name or "/" in name for name in tests or {}
    ):
        raise InputError("tests must be a dict whose keys are names, with no / in them")
    return {f"tests/{name}": test for name, test in (tests or {}).items()}
