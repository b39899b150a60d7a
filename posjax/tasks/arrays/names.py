"""The names in a user's data: the labels of classes, and the columns of a table."""

import collections
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.tasks.numbers import is_sequence
from posjax.types import Array

Label = str | bool | int | float

_EXACT_IN_FLOAT64 = 2**53


def columns_of(table: Any) -> tuple[str, ...]:
    """Returns the column names of a DataFrame, or of the first in a list of DataFrames.

    For any other data, the result is empty.
    """
    if isinstance(table, list | tuple) and table:
        return columns_of(table[0])
    names = tuple(map(str, getattr(table, "columns", ())))
    if len(set(names)) < len(names):
        raise InputError(f"the table has two columns named {max(names, key=names.count)!r}")
    return names


def by_name(table: Any, columns: Sequence[str] | None) -> Any:
    """Selects `columns` by name from a DataFrame, a DataFrame's row, or a list of either.

    Data without column names is returned unchanged, and is assumed to be in the right order.
    """
    if not columns:
        return table
    if isinstance(table, list | tuple):
        return [by_name(each, columns) for each in table]
    keys = getattr(table, "columns", table.keys() if hasattr(table, "keys") else ())
    found = {str(key): key for key in keys}
    is_table = hasattr(table, "columns")
    if not found.keys() & set(columns) and not any(isinstance(key, str) for key in keys):
        return table
    if missing := [name for name in columns if name not in found]:
        raise InputError(
            f"the table has no column {missing[0]!r}; this model was trained on "
            f"{', '.join(columns[:20])}{', ...' if len(columns) > 20 else ''}"
        )
    counts = collections.Counter(map(str, keys))
    if repeated := [name for name in columns if counts[name] > 1]:
        raise InputError(f"the table has two columns named {repeated[0]!r}")
    wanted = [found[name] for name in columns]
    return table[wanted] if is_table else [table[key] for key in wanted]


def places_in(old: Sequence[Label], new: Sequence[Label]) -> np.ndarray:
    """Returns the index in `old` of each name in `new`, or -1 if it is not there."""
    places = {name: place for place, name in enumerate(old)}
    return np.array([places.get(name, -1) for name in new], int)


def labels_in(targets: Sequence[Any], are_classes: bool) -> list[Label]:
    """Returns the class labels in these arrays, or an empty list if the targets are numeric.

    The targets are labels if they are categorical, are all booleans, or include any text. Numbers
    that are mixed with categories or text then count as labels too. With `are_classes`, integer
    targets are also labels if any of them is too large for float64 to hold exactly.
    """
    of_each = (getattr(getattr(y, "dtype", None), "categories", ()) for y in targets)
    labels = list(dict.fromkeys(label for categories in of_each for label in categories))
    with_numbers = bool(labels) or are_classes
    found = {value for y in targets for value in _values(y, with_numbers)}
    has_text = any(isinstance(value, str) for value in found)
    if has_text and not with_numbers:
        found = {value for y in targets for value in _values(y, with_numbers=True)}
    if labels or has_text:
        labels += sorted(found - set(labels), key=lambda label: (str(label), type(label).__name__))
    elif {type(value) for value in found} == {bool}:
        return [False, True]
    elif any(isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT64 for value in found):
        labels = sorted(found)
    if strays := [label for label in labels if not isinstance(label, Label)]:
        raise InputError(
            f"a label must be text, a boolean or a number, but one is {strays[0]!r}; "
            "convert them, as by astype(str)"
        )
    return labels


def label_array(labels: Sequence[Label]) -> np.ndarray:
    """Returns the labels as an array.

    Its dtype is object if NumPy would otherwise change a label, such as the 1 in ["a", 1].
    """
    array = np.array(labels)
    return array if array.tolist() == list(labels) else np.array(labels, object)


def numbered(y: Any, labels: Sequence[Label]) -> Array:
    """Replaces each label with its index in `labels`, and anything else with NaN."""
    places = {label: place for place, label in enumerate(labels)}

    def number(item: Any) -> Any:
        return list(map(number, _items(item))) if is_sequence(item) else places.get(item, np.nan)

    return number(y)


def _values(y: Any, with_numbers: bool) -> Iterable[Any]:
    """Yields the strings and booleans in nested sequences, and optionally the non-NaN numbers."""
    if is_sequence(y) and not isinstance(y, list | tuple) and np.asarray(y).dtype.kind in "biuf":
        y = np.unique(y) if with_numbers or np.asarray(y).dtype == bool else []
    if is_sequence(y):
        for item in _items(y):
            yield from _values(item, with_numbers)
        return
    value = y.item() if isinstance(y, np.generic) else y
    is_number = isinstance(value, numbers.Real) and value == value
    if isinstance(value, str | bool) or (with_numbers and is_number):
        yield value


def _items(y: Any) -> Sequence[Any]:
    return y if isinstance(y, list | tuple) else np.asanyarray(y).tolist()
