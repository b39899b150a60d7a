"""Reading targets as classes, whether they come as labels, as numbers or as one-hot rows."""

import re
from collections.abc import Sequence

import numpy as np

from posjax.errors import InputError, named
from posjax.tasks.arrays.names import Label
from posjax.tasks.examples import Examples
from posjax.types import Values

_FEW_LABELS = 20
# A number as people write it: "-1.5e3", "1,234.5", "3,5", "$12", "12 %" or "70 kg".
_WRITTEN_NUMBER = re.compile(r"\W{0,3}\d[\d.,'\s]*([eE][-+]?\d+)?(\W{1,2}|(?<=\s)[^\W\d]{1,3})?")


def is_one_hot(y: np.ndarray) -> bool:
    rows_of_bits = y.ndim > 1 and y.shape[-1] > 1 and np.isin(y, (0, 1)).all()
    return bool(rows_of_bits and (y.sum(axis=-1) == 1).all())


def read_classes(
    parts: dict[str, Examples], facts: Values, labels: Sequence[Label], name: str
) -> tuple[Values, dict[str, Examples]]:
    """Converts the targets to class indices, which count from 0.

    Returns the settings that describe the classes, such as `num_classes` and `labels`, and the
    converted splits.

    Args:
        parts: the splits, whose targets are numbers.
        facts: the settings that follow from the arrays' shapes, and `num_classes` if the user gave
            it.
        labels: the label of each target value or one-hot column, if the labels are known.
        name: the targets' name in error messages.
    """
    count, width = facts["num_classes"], facts["out_features"]

    def real(part: Examples) -> np.ndarray:
        nodes = np.arange(part.inputs.shape[1]) < part.lengths[:, None]
        return part.targets if facts["per_example"] else part.targets[nodes]

    rows = np.concatenate([real(part) for part in parts.values()])
    if width not in (None, 1) and not (width == count and is_one_hot(rows)):
        raise InputError(
            f"{name} must hold one class for each node or example, or one-hot rows as long as "
            f"{named('num_classes')}, but has rows of {width} values"
        )
    if width:
        pick = np.squeeze if width == 1 else np.argmax
        parts = {k: part._replace(targets=pick(part.targets, axis=-1)) for k, part in parts.items()}
        rows = pick(rows, axis=-1)
    values, labels = _values_and_labels(np.unique(rows), labels, count, name)
    if count is None:
        _check_are_classes(labels, len(rows), name)
    classes = {"num_classes": len(values), "labels": tuple(labels), "out_features": None}
    return classes, {
        split: part._replace(targets=np.int32(np.searchsorted(values, part.targets)))
        for split, part in parts.items()
    }


def class_numbers(targets: np.ndarray, num_classes: int, name: str) -> np.ndarray:
    known = np.isin(targets, range(num_classes))
    if not known.all():
        raise InputError(
            f"with {named('num_classes', num_classes)}, {name} must be whole numbers "
            f"from 0 to {num_classes - 1}, got {targets[~known][0]:g}"
        )
    return targets.astype(np.int32)


def _check_are_classes(labels: Sequence[Label], count: int, name: str) -> None:
    """Raises InputError if the labels look like measurements or unique ids, and not like classes.

    `count` is the total number of targets.
    """
    many, mostly_unique = len(labels) > _FEW_LABELS, len(labels) > max(2, count / 2)
    texts = [str(label).strip() for label in labels]
    numbers = [text for text in texts if _WRITTEN_NUMBER.fullmatch(text)]
    are_numbers = len(numbers) > 0.75 * len(labels) and any(isinstance(x, str) for x in labels)
    # Many datasets label their classes with consecutive numbers as text, from "0" or "1".
    are_numbered = any(
        set(texts) == set(map(str, range(first, first + len(labels)))) for first in (0, 1)
    )
    if (many and mostly_unique) or (are_numbers and not are_numbered and (many or mostly_unique)):
        raise InputError(
            f"{name} has {len(labels):,} different labels in {count:,}, such as {labels[0]!r}. "
            f"Convert text to numbers, or confirm with {named('num_classes', len(labels))}"
        )


def _values_and_labels(
    present: np.ndarray, labels: Sequence[Label], count: int | None, name: str
) -> tuple[np.ndarray, Sequence[Label]]:
    """Returns, for each class in order, the number that marks it in the targets, and its label.

    `present` holds the distinct numbers in the targets, and `count` is the user's `num_classes`.
    """
    if labels:
        # A label that has no examples, or occurs only in padding, is dropped. It is kept as a class
        # only if `num_classes` equals the total number of labels.
        values = np.arange(len(labels)) if count == len(labels) else present.astype(int)
        if len(values) != (count or len(values)) or len(values) < 2:
            wanted = named("num_classes", count) if count else "at least 2"
            raise InputError(f"{name} has {len(values)} different labels, but needs {wanted}")
        return values, [labels[int(value)] for value in values]
    assert count
    if not np.isin(present, range(count)).all() and (present % 1 == 0).all():
        for values in (np.arange(1, count + 1), present):
            if len(values) == count and np.isin(present, values).all():
                return values, list(map(int, values))
    class_numbers(present, count, name)
    return np.arange(count), ()
