"""Writing a parallel protocol whose pattern of messages is fixed in advance."""

import math
import numbers
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError, named
from posjax.tasks.numbers import finite_lists
from posjax.theory.words import (
    LARGEST_WHOLE,
    Flag,
    Input,
    Received,
    Span,
    Trace,
    Word,
    if_positive,
    maximum,
)

Pairs = Iterable[tuple[int, int]]  # Sender, receiver.


class Protocol:
    """Machines that all run one program: rounds of messages, with local steps between them.

    The local step is whatever arithmetic is done on words between two calls of `round`.

    >>> from posjax.theory import interpret
    >>> protocol = Protocol(machines=3, words=2)
    >>> x = protocol.input("x")
    >>> (left,) = protocol.round((x, [(0, 1), (1, 2)]))
    >>> protocol.output(x - left)
    >>> interpret(protocol, [1, 4, 9]).tolist()
    [1.0, 3.0, 5.0]

    Attributes:
        machines: N. They are numbered from 0.
        words: the most that a machine may hold at once, kept and received; None for no limit.
    """

    def __init__(self, machines: int, words: int | None = None) -> None:
        self.machines = check_count("machines", machines)
        self.words = None if words is None else check_count("words", words)
        self.trace = Trace(self.machines)

    def input(self, name: str, bound: float | None = None, whole: bool = False) -> Word:
        """Declares the next argument of the protocol: one number for each machine.

        Args:
            name: for error messages.
            bound: on its magnitude, which `if_positive` needs. Larger inputs are refused.
            whole: whether it is a whole number. Other inputs are then refused.
        """
        if bound is not None and not (isinstance(bound, numbers.Real) and bound > 0):
            raise InputError(f"input {name}: bound={bound!r} must be a positive number")
        limit = math.inf if bound is None else float(bound)
        if whole and limit > LARGEST_WHOLE:
            raise InputError(f"input {name}: whole=True needs a bound up to {LARGEST_WHOLE:,}")
        self.trace.inputs.append(Input(self.trace, name, Span(-limit, limit, whole)))
        return self.trace.inputs[-1]

    def constant(self, values: ArrayLike) -> Word:
        """A number for each machine, fixed in advance. It is how machines tell their roles."""
        column = finite_lists(values)
        if column.shape != (self.machines,):
            raise InputError(f"a constant needs {self.machines} values, got shape {column.shape}")
        return self.trace.constant(column)

    @property
    def index(self) -> Word:
        """Each machine's own number."""
        return self.constant(np.arange(self.machines))

    def round(self, *messages: tuple[Word | float, Pairs]) -> tuple[Word, ...]:
        """Sends each word along its (sender, receiver) pairs, and returns what arrives.

        A machine that is sent nothing gets 0. A sender may have many receivers, itself included.
        A round without messages only ends the local step, so that a deep one takes two layers.
        """
        number = len(self.trace.rounds) + 1
        if not all(isinstance(message, tuple) and len(message) == 2 for message in messages):
            raise InputError(f"round {number}: each message must be a tuple (word, pairs)")
        sent = [(self.trace.word(word), self._senders(pairs, number)) for word, pairs in messages]
        self.trace.rounds.append(())  # First, so that the arrivals belong to the new step.
        self.trace.rounds[-1] = tuple(Received(word, senders) for word, senders in sent)
        return self.trace.rounds[-1]

    def flag(self, test: Word, reason: str, machine: Word | None = None) -> None:
        """Makes a run fail with `reason` if the whole number `test` is positive on any machine.

        The network computes the flag as an output. `machine` is the one to name in the error;
        by default, the one that raised the flag.
        """
        blamed = self.index if machine is None else maximum(machine, 0)
        self.trace.flags.append(Flag(if_positive(test, blamed + 1, 0), reason))

    def output(self, *words: Word | float) -> None:
        """Declares the next results of the protocol."""
        self.trace.outputs.extend(self.trace.word(word) for word in words)

    def _senders(self, pairs: Pairs, number: int) -> dict[int, int]:
        try:
            listed = [(sender, receiver) for sender, receiver in pairs]
        except (TypeError, ValueError):
            raise InputError(f"round {number}: expected (sender, receiver) pairs") from None
        senders: dict[int, int] = {}
        for sender, receiver in listed:
            for machine in (sender, receiver):
                if machine not in range(self.machines):
                    raise InputError(
                        f"round {number}: there is no machine {machine}; "
                        f"they are 0 to {self.machines - 1}"
                    )
            if receiver in senders:
                raise InputError(
                    f"round {number}, machine {receiver}: messages from machines "
                    f"{senders[receiver]} and {sender} collide in one word"
                )
            senders[int(receiver)] = int(sender)
        return senders


def check_count(name: str, value: int) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{named(name, value)}: must be a whole number, at least 1")
    return int(value)
