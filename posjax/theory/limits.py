"""The largest sizes that `theory` takes. Past them it would run for minutes, or fill memory."""

import numbers

from posjax.errors import InputError, named

MOST_MACHINES = 2**24
# The attention tables hold layers x heads x n^2 numbers, and cummedian has n layers.
LONGEST_LIST = 128
LONGEST_RANKED_LIST = 512
MOST_WEIGHTS = 2**31
MOST_HIDDEN_LAYERS = 2**14  # Over all rounds. XLA takes minutes to compile that many.
MOST_BENES_WIRES = 2**20
MOST_SELF_ROUTED_WIRES = 2**17
MOST_SELF_ROUTED_MESSAGES = 1024  # On a machine, where each is compared with all the others.
MOST_TABLE_STATES = 512  # Of an extracted algorithm.
MOST_EFFECTS = 2048  # The different ways in which strings can move an automaton's states.
MOST_PAIRS = 2**23  # Of blocks that a proof joins in one go.
MOST_ENUMERATED = 2**22  # Symbols, in all the strings of one length.


def check_count(name: str, value: int, most: int | None = None) -> int:
    """Of an argument."""
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{named(name, value)}: must be a whole number, at least 1")
    if most is not None and int(value) > most:
        raise InputError(f"{named(name, value)}: must be at most {most:,}")
    return int(value)


def check_size(size: int, what: str, most: int) -> None:
    """Of what the arguments add up to."""
    if size > most:
        raise InputError(f"this needs {size:,} {what}, and the limit is {most:,}")
