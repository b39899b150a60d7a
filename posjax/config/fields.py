"""Declares settings as dataclass fields that carry a help text and limits on their values.

The command-line flags are generated from these fields.
"""

import dataclasses
import numbers
import os
import typing
from collections.abc import Collection, Sequence
from types import NoneType, UnionType
from typing import Any, Self

import numpy as np

from posjax.errors import InputError, named
from posjax.types import Values

Field = dataclasses.Field[Any]

# For each type of setting, the Python types that it accepts, and their description in errors.
_KINDS: dict[object, tuple[tuple[type, ...], str]] = {
    bool: ((bool, np.bool_), "True or False"),
    int: ((numbers.Real,), "a whole number"),
    float: ((numbers.Real,), "a number"),
    str: ((str, os.PathLike), "text"),
}


def setting(
    meaning: str | None,
    default: object = dataclasses.MISSING,
    *,
    between: tuple[float, float] | None = None,
    choices: Collection[str] | None = None,
) -> Any:
    """Declares a setting whose help text is `meaning`.

    With `meaning=None`, posjax derives the value itself, and there is no flag for it.
    """
    metadata = {"help": meaning, "between": between, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of `setting`s, each checked against its limits."""

    def __post_init__(self) -> None:
        for name, value in self.checked(vars(self)).items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, values: Values) -> Self:
        """Builds the group from `values`, ignoring the keys that are not its fields."""
        return cls(**cls.checked(values))

    @classmethod
    def checked(cls, values: Values) -> Values:
        """Returns the entries of `values` that are fields of the group, converted and validated."""
        fields = (field for field in dataclasses.fields(cls) if field.name in values)
        return {field.name: _checked(field, values[field.name]) for field in fields}


def check_limits(values: Values, groups: Sequence[type[Settings]]) -> None:
    """Raises InputError if a value is invalid whichever of `groups` the run turns out to use.

    Several groups may declare a setting of the same name, with different limits. A value is
    rejected here only if all of those groups reject it, so this check can run before the task and
    the model are known.
    """
    fields = [field for group in groups for field in dataclasses.fields(group)]
    for name, value in values.items():
        refusals = [_refusal(field, value) for field in fields if field.name == name]
        if refusals and all(refusals):
            raise InputError(refusals[0])


def allowed_values(field: Field) -> str | None:
    """Returns a setting's limits in words."""
    if field.metadata["choices"]:
        return f"one of {', '.join(field.metadata['choices'])}"
    if field.metadata["between"]:
        return "from {:,.10g} to {:,.10g}".format(*field.metadata["between"])
    return None


def _refusal(field: Field, given: object) -> str | None:
    try:
        _checked(field, given)
    except InputError as error:
        return str(error)
    return None


def _checked(field: Field, given: object) -> object:
    """Converts a value to the field's type, and checks it against the field's limits.

    Python keywords and command-line flags both go through this check.
    """
    kinds = typing.get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
    if given is None and NoneType in kinds:
        return None
    try:
        value = _converted(kinds[0], given)
    except (TypeError, ValueError, OverflowError):
        expected = _KINDS.get(kinds[0], ((), "a list of numbers or names"))[1]
        raise InputError(f"{named(field.name, given)}: must be {expected}") from None
    choices, between = field.metadata["choices"], field.metadata["between"]
    if (choices and value not in choices) or (between and not between[0] <= value <= between[1]):
        raise InputError(f"{named(field.name, given)}: must be {allowed_values(field)}")
    return value


def _converted(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        items = [value] if np.isscalar(value) else value
        return tuple(_converted(typing.get_args(kind)[0], item) for item in items)
    if kind not in _KINDS:
        return value
    accepted = isinstance(value, _KINDS[kind][0]) and (kind is bool or type(value) is not bool)
    if not accepted:
        raise TypeError
    if kind is int and value != int(value):
        raise ValueError
    return os.fspath(value) if kind is str else kind(value)
