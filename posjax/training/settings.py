"""Dataclass fields that carry their own help and limits, so that each can become a flag."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from posjax.errors import InputError
from posjax.tasks.examples import scale_label


def setting(
    meaning: str,
    *,
    between: tuple[float, float] | None = None,
    choices: Collection[str] | None = None,
    default: Any = dataclasses.MISSING,
) -> Any:
    metadata = {"help": meaning, "between": between, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


def allowed_values(field: dataclasses.Field[Any]) -> str | None:
    """A setting's limits in words."""
    if field.metadata["choices"]:
        return f"one of {', '.join(field.metadata['choices'])}"
    if field.metadata["between"]:
        return "from {:,.10g} to {:,.10g}".format(*field.metadata["between"])
    return None


def check_settings(owner: Any, values: Mapping[str, Any]) -> None:
    """Raises InputError for the first value outside the limits that its field declares."""
    for field in dataclasses.fields(owner):
        value = values.get(field.name)
        if value is None:
            continue
        choices, between = field.metadata["choices"], field.metadata["between"]
        if (choices and value not in choices) or (
            between and not between[0] <= value <= between[1]
        ):
            raise InputError(f"--{field.name}={value}: must be {allowed_values(field)}")


def show(value: Any) -> str:
    """A setting's value as a flag takes it."""
    return ",".join(map(scale_label, value)) if isinstance(value, tuple) else str(value)
