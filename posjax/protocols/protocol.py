"""`Protocol`, the interface for writing a parallel program with a fixed pattern of messages."""

import math
import numbers
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.limits import check_count
from posjax.protocols.words import (
    LARGEST_WHOLE,
    Flag,
    Input,
    Span,
    Trace,
    Word,
    if_positive,
    maximum,
)
from posjax.tasks.numbers import finite_lists, is_traced, real_numbers
from posjax.types import Array

MOST_MACHINES = 2**24

Pairs = Iterable[tuple[int, int]]  # Sender, receiver.


class Protocol:
    """Machines that all run one program: rounds of messages, with local steps between them.

    A word is a variable that holds one number on each machine. A local step is the arithmetic done
    on words between two calls of `round`.

    Args:
        machines: the number of machines N, up to 2^24. They are numbered from 0.
        words: the most words that a machine may hold at once, counting both those that it keeps and
            those that it receives. None means no limit.

    Example:
        >>> from posjax.theory import interpret
        >>> protocol = Protocol(machines=3, words=2)
        >>> x = protocol.input("x")
        >>> (left,) = protocol.round((x, [(0, 1), (1, 2)]))
        >>> protocol.output(x - left)
        >>> interpret(protocol, [1, 4, 9]).tolist()
        [1.0, 3.0, 5.0]
    """

    def __init__(self, machines: int, words: int | None = None) -> None:
        self.machines = check_count("machines", machines, MOST_MACHINES)
        self.words = None if words is None else check_count("words", words)
        self.trace = Trace(self.machines)

    def input(self, name: str, bound: float | None = None, whole: bool = False) -> Word:
        """Adds an input to the protocol, and returns it as a word: one number on each machine.

        Args:
            name: the input's name in error messages.
            bound: an upper bound on its magnitude, which `if_positive` needs. Larger inputs are
                refused.
            whole: whether it must be an integer. If so, fractional inputs are refused.

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(2)
            >>> protocol.output(protocol.input("x") + protocol.input("k", bound=9, whole=True))
            >>> interpret(protocol, [0.5, 1.5], [1, 2]).tolist()
            [1.5, 3.5]
        """
        if bound is not None and not (isinstance(bound, numbers.Real) and bound > 0):
            raise InputError(f"input {name}: bound={bound!r} must be a positive number")
        limit = math.inf if bound is None else float(bound)
        if whole and limit > LARGEST_WHOLE:
            raise InputError(f"input {name}: whole=True needs a bound up to {LARGEST_WHOLE:,}")
        self.trace.inputs.append(Input(self.trace, str(name), Span(-limit, limit, bool(whole))))
        return self.trace.inputs[-1]

    def constant(self, values: ArrayLike) -> Word:
        """Returns a word whose value on each machine is fixed in advance.

        Use a constant to make machines behave differently, although they run the same program.
        Constants can be compared with each other, which gives 0 or 1. Any word can be multiplied or
        divided by a constant, at the cost of one round.

        Args:
            values: the value on each machine, with shape [machines].

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(3)
            >>> protocol.output(protocol.input("x") / protocol.constant([1, 2, 4]))
            >>> interpret(protocol, [8, 8, 8]).tolist()
            [8.0, 4.0, 2.0]
        """
        column = precise_lists(values)
        if column.shape != (self.machines,):
            raise InputError(f"a constant needs {self.machines} values, got shape {column.shape}")
        return self.trace.constant(column)

    @property
    def index(self) -> Word:
        """Each machine's own number, as a constant.

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(3)
            >>> protocol.output(protocol.input("x") * (protocol.index == 0))
            >>> interpret(protocol, [7, 8, 9]).tolist()
            [7.0, 0.0, 0.0]
        """
        return self.constant(np.arange(self.machines))

    def round(self, *messages: tuple[Word | float, Pairs]) -> tuple[Word, ...]:
        """Sends words between machines, and returns one received word for each message.

        A machine that is sent nothing gets 0. A sender may have many receivers, itself included.

        A round without messages only ends the local step. Use such a round to spread a long chain
        of arithmetic over two Transformer layers, so that each layer needs a shallower MLP.

        Args:
            *messages: tuples of a word and the (sender, receiver) pairs that it travels along.

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(3)
            >>> protocol.output(*protocol.round((protocol.input("x"), [(2, 0), (2, 1)])))
            >>> interpret(protocol, [7, 8, 9]).tolist()
            [9.0, 9.0, 0.0]
        """
        number = len(self.trace.rounds) + 1
        if not all(isinstance(message, tuple) and len(message) == 2 for message in messages):
            raise InputError(f"round {number}: each message must be a tuple (word, pairs)")
        return self.trace.round(
            [(self.trace.word(word), *self._wiring(pairs, number)) for word, pairs in messages]
        )

    def flag(self, test: Word, reason: str, machine: Word | None = None) -> None:
        """Adds a run-time assertion: a call fails if `test` is positive on any machine.

        The compiled network computes the flag as an extra output.

        Args:
            test: an integer word. The flag is raised where it is positive.
            reason: the text of the error message.
            machine: a word that gives the machine to name in the error message. By default, the
                message names the machine on which `test` is positive.

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(2)
            >>> k = protocol.input("k", bound=9, whole=True)
            >>> protocol.flag(-k, "is negative")
            >>> protocol.output(k)
            >>> interpret(protocol, [3, -1])
            Traceback (most recent call last):
            posjax.errors.InputError: round 0, machine 1: is negative
        """
        blamed = self.index if machine is None else maximum(machine, 0)
        self.trace.flags.append(Flag(if_positive(test, blamed + 1, 0), str(reason)))

    def output(self, *words: Word | float) -> None:
        """Adds outputs to the protocol, after any that were declared earlier.

        Args:
            *words: the words to output. Running the protocol gives an array [..., machines] for
                each, and returns a tuple if there are several.

        Example:
            >>> from posjax.theory import interpret
            >>> protocol = Protocol(2)
            >>> x = protocol.input("x")
            >>> protocol.output(x + 1, abs(x))
            >>> [output.tolist() for output in interpret(protocol, [-3, 4])]
            [[-2.0, 5.0], [3.0, 4.0]]
        """
        self.trace.outputs.extend(self.trace.word(word) for word in words)

    def _wiring(self, pairs: Pairs, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Turns the (sender, receiver) pairs of round `number` into two arrays [machines].

        The first holds each machine's sender, or -1 if it has none. The second is 1 for a machine
        that has a sender, and otherwise 0.
        """
        try:
            listed = [(sender, receiver) for sender, receiver in pairs]
        except (TypeError, ValueError):
            raise InputError(f"round {number}: expected (sender, receiver) pairs") from None
        senders = [-1] * self.machines
        for sender, receiver in listed:
            for machine in (sender, receiver):
                if machine not in range(self.machines):
                    raise InputError(
                        f"round {number}: there is no machine {machine}; "
                        f"they are 0 to {self.machines - 1}"
                    )
            if senders[int(receiver)] >= 0:
                raise InputError(
                    f"round {number}, machine {receiver}: messages from machines "
                    f"{senders[int(receiver)]} and {sender} collide in one word"
                )
            senders[int(receiver)] = int(sender)
        return np.array(senders), np.greater_equal(senders, 0).astype(float)


def precise_lists(values: Array) -> Array:
    """Validates lists as `finite_lists` does, but returns them in float64 instead of float32.

    Traced values that are not in float64 already are returned in float32.
    """
    finite_lists(values)
    values = real_numbers(values)
    return values.astype(np.float32 if is_traced(values) and values.dtype != np.float64 else float)
