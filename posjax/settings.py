"""Dataclass fields that carry their own help and limits, so that each can become a flag."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

from posjax.errors import InputError, named
from posjax.types import Values

Field = dataclasses.Field[Any]


def setting(
    meaning: str | None,
    default: object = dataclasses.MISSING,
    *,
    between: tuple[float, float] | None = None,
    choices: Collection[str] | None = None,
) -> Any:
    """One with no `meaning` is worked out by posjax, and is no flag."""
    metadata = {"help": meaning, "between": between, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of `setting`s, each checked against its limits."""

    def __post_init__(self) -> None:
        vars(self).update(self.checked(vars(self)))

    @classmethod
    def of(cls, values: Values) -> Self:
        """From those of `values` that are its own."""
        return cls(**cls.checked(values))

    @classmethod
    def checked(cls, values: Values) -> Values:
        """Those of `values` that are its own, unless one is out of bounds."""
        fields = (field for field in dataclasses.fields(cls) if field.name in values)
        return {field.name: _checked(field, values[field.name]) for field in fields}


def allowed_values(field: Field) -> str | None:
    """A setting's limits in words."""
    if field.metadata["choices"]:
        return f"one of {', '.join(field.metadata['choices'])}"
    if field.metadata["between"]:
        return "from {:,.10g} to {:,.10g}".format(*field.metadata["between"])
    return None


def _checked(field: Field, value: Any) -> Any:
    choices, between = field.metadata["choices"], field.metadata["between"]
    if value is not None and (
        (choices and value not in choices) or (between and not between[0] <= value <= between[1])
    ):
        raise InputError(f"{named(field.name, value)}: must be {allowed_values(field)}")
    return value
