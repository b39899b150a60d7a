"""Words: the numbers that machines hold, recorded as a protocol is written.

Arithmetic on words computes nothing. It adds to a `Trace`, which the interpreter evaluates
and the compiler turns into weights.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import NamedTuple

import numpy as np

from posjax.errors import InputError

# Float32 holds whole numbers up to 2^24, and partial sums need some room.
LARGEST_WHOLE = 2**22
_LARGEST_SELECTED = 1e30


class Span(NamedTuple):
    """What is known of a word on every machine, for every allowed input."""

    low: float
    high: float
    whole: bool

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def union(self, other: Span) -> Span:
        return Span(
            min(self.low, other.low), max(self.high, other.high), self.whole and other.whole
        )


class Flag(NamedTuple):
    """Its word is 0 if all is well, and else one more than the machine to blame."""

    word: Word
    reason: str


@dataclasses.dataclass
class Trace:
    """A protocol as written so far. Each word comes after the words that it reads."""

    machines: int
    words: list[Word] = dataclasses.field(default_factory=list)
    inputs: list[Input] = dataclasses.field(default_factory=list)
    constants: dict[bytes, Constant] = dataclasses.field(default_factory=dict)
    rounds: list[tuple[Received, ...]] = dataclasses.field(default_factory=list)
    outputs: list[Word] = dataclasses.field(default_factory=list)
    flags: list[Flag] = dataclasses.field(default_factory=list)

    @property
    def results(self) -> list[Word]:
        """The outputs, then the flags."""
        if not self.inputs or not self.outputs:
            missing = "output" if self.inputs else "input"
            raise InputError(f"the protocol has no {missing}; call protocol.{missing}(...)")
        return [*self.outputs, *(flag.word for flag in self.flags)]

    def constant(self, values: np.ndarray) -> Constant:
        """Equal constants share one input column."""
        key = values.astype(np.float64).tobytes()
        if key not in self.constants:
            self.constants[key] = Constant(self, values.astype(np.float64))
        return self.constants[key]

    @property
    def one(self) -> Constant:
        """Stands in for biases. It is 0 on the scratch node, which therefore stays 0."""
        return self.constant(np.ones(self.machines))

    def word(self, value: Word | float) -> Word:
        """`value` as a word of this trace."""
        if not isinstance(value, Word):
            return Sum(self, [(_finite(value), self.one)])
        if value.trace is not self:
            raise InputError("a word of one protocol cannot be used in another")
        return value


class Word:
    """One number on each machine. It takes +, -, abs, and * or / by a number.

    Attributes:
        step: the local step that makes it, which is the number of rounds before it.
    """

    __array_ufunc__ = None  # So that a NumPy number on the left defers to these operators.

    def __init__(self, trace: Trace, span: Span, *operands: Word) -> None:
        self.trace = trace
        self.span = span._replace(whole=span.whole and span.magnitude <= LARGEST_WHOLE)
        self.operands = operands
        self.step = len(trace.rounds)
        trace.words.append(self)

    def __add__(self, other: Word | float) -> Word:
        return Sum(self.trace, [(1, self), (1, self.trace.word(other))])

    def __sub__(self, other: Word | float) -> Word:
        return Sum(self.trace, [(1, self), (-1, self.trace.word(other))])

    def __rsub__(self, other: float) -> Word:
        return self.trace.word(other) - self

    def __mul__(self, factor: float) -> Word:
        return Sum(self.trace, [(_finite(factor), self)])

    def __truediv__(self, divisor: float) -> Word:
        return self * (1 / _finite(divisor))

    def __neg__(self) -> Word:
        return self * -1

    def __abs__(self) -> Word:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        raise InputError("a word has no value while the protocol is written; use if_positive")

    __radd__, __rmul__ = __add__, __mul__


class Input(Word):
    def __init__(self, trace: Trace, name: str, span: Span) -> None:
        super().__init__(trace, span)
        self.name, self.step = name, 0


class Constant(Word):
    def __init__(self, trace: Trace, values: np.ndarray) -> None:
        whole = bool((values == values.round()).all())
        super().__init__(trace, Span(float(values.min()), float(values.max()), whole))
        self.values, self.step = values, 0


class Received(Word):
    """Another machine's word, or 0. `senders` maps each receiver to its sender."""

    def __init__(self, sent: Word, senders: dict[int, int]) -> None:
        everyone = len(senders) == sent.trace.machines
        span = sent.span if everyone else sent.span.union(Span(0, 0, True))
        super().__init__(sent.trace, span, sent)
        self.senders = senders


class Sum(Word):
    def __init__(self, trace: Trace, terms: list[tuple[float, Word]]) -> None:
        self.terms = [(factor, word) for factor, word in terms if factor]
        ends = [sorted((f * word.span.low, f * word.span.high)) for f, word in self.terms]
        whole = all(factor % 1 == 0 and word.span.whole for factor, word in self.terms)
        span = Span(sum(low for low, _ in ends), sum(high for _, high in ends), whole)
        super().__init__(trace, span, *(word for _, word in self.terms))


class Maximum(Word):
    def __init__(self, first: Word, second: Word) -> None:
        span = first.span.union(second.span)._replace(low=max(first.span.low, second.span.low))
        super().__init__(first.trace, span, first, second)


class IfPositive(Word):
    """`gate` exceeds both branches, so subtracting it shuts a ReLU."""

    def __init__(self, test: Word, then: Word, otherwise: Word) -> None:
        span = then.span.union(otherwise.span)
        if not test.span.whole:
            raise InputError(
                f"if_positive: the test must be a whole number within {LARGEST_WHOLE:,} of 0, "
                "made from inputs declared with whole=True"
            )
        if span.magnitude > _LARGEST_SELECTED:
            raise InputError(
                f"if_positive: both branches need a bound under {_LARGEST_SELECTED:g}; "
                "declare the inputs that they read with bound=..."
            )
        super().__init__(test.trace, span, test, then, otherwise, test.trace.one)
        self.gate = 2 * span.magnitude


def maximum(*values: Word | float) -> Word:
    """The largest of some words and numbers. It takes ceil(log2 count) hidden layers."""
    trace = _trace_of("maximum", *values)
    words = [trace.word(value) for value in values]
    if len(words) == 1:
        return words[0]
    half = (len(words) + 1) // 2
    return Maximum(maximum(*words[:half]), maximum(*words[half:]))


def minimum(*values: Word | float) -> Word:
    """The smallest of some words and numbers."""
    trace = _trace_of("minimum", *values)
    return -maximum(*(-trace.word(value) for value in values))


def if_positive(test: Word, then: Word | float, otherwise: Word | float) -> Word:
    """`then` where `test` is above 0, and `otherwise` elsewhere. It takes two hidden layers.

    A ReLU network is continuous, so the test must be whole, and the branches bounded.
    """
    trace = _trace_of("if_positive's test", test)
    return IfPositive(test, trace.word(then), trace.word(otherwise))


def _trace_of(user: str, *values: Word | float) -> Trace:
    for value in values:
        if isinstance(value, Word):
            return value.trace
    raise InputError(f"{user} needs a word of a protocol, got only {values}")


def _finite(value: object) -> float:
    if isinstance(value, Word):
        raise InputError("a product or ratio of two words is not piecewise linear")
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"expected a word or a finite number, got {value!r}")
    return float(value)
