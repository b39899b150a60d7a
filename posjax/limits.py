"""Size limits for `posjax.theory`, beyond which it would run for minutes or exhaust memory."""

import numbers

from posjax.errors import InputError, named


def check_count(name: str, value: int, most: int | None = None) -> int:
    """Checks that an argument is an integer from 1 to `most`, and returns it."""
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{named(name, value)}: must be a whole number, at least 1")
    if most is not None and int(value) > most:
        raise InputError(f"{named(name, value)}: must be at most {most:,}")
    return int(value)


def check_size(size: int, what: str, most: int) -> None:
    """Raises InputError if `size` exceeds `most`.

    Use it for a size that is computed from several arguments. `what` names the things counted.
    """
    if size > most:
        raise InputError(f"this needs {size:,} {what}, and the limit is {most:,}")
