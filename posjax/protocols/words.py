"""Words: the variables of a protocol, each of which holds one number on every machine.

A word is symbolic, like a JAX tracer: arithmetic on words is recorded in a `Trace`. The interpreter
evaluates the trace, and the compiler turns it into weights.
"""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from posjax.errors import InputError
from posjax.protocols.domains import FLOATS, Domain, as_written
from posjax.protocols.terms import largest
from posjax.types import Array

# Float32 represents integers exactly up to 2^24. This limit leaves a margin for partial sums.
LARGEST_WHOLE = 2**22
_LARGEST_SELECTED, _LARGEST = 1e30, sys.float_info.max


class Span(NamedTuple):
    """A word's range over all machines and allowed inputs, and whether it is always an integer."""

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
    """A run-time assertion.

    `word` is 0 where the assertion holds. Where it fails, `word` is 1 plus the index of the machine
    to name in the error message.
    """

    word: Word
    reason: str


@dataclasses.dataclass(eq=False)
class Trace:
    """The operations of a protocol recorded so far. Each word comes after its operands."""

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
        return [*self.outputs, *(flag.word for flag in self.flags)]

    def check_complete(self) -> None:
        if not self.inputs or not self.outputs:
            missing = "output" if self.inputs else "input"
            raise InputError(f"the protocol has no {missing}; call protocol.{missing}(...)")

    def constant(self, values: np.ndarray) -> Constant:
        """Returns the constant word with these values, one for each machine.

        Equal constants are the same object, so they share one input column of the compiled network.
        """
        key = values.astype(np.float64).tobytes()
        if key not in self.constants:
            self.constants[key] = Constant(self, values.astype(np.float64))
        return self.constants[key]

    def round(self, messages: list[tuple[Word, np.ndarray, np.ndarray]]) -> tuple[Received, ...]:
        """Records a round of communication, and returns the words that arrive.

        Each message is a tuple (word, senders, shares), the arguments of `Received`.
        """
        # Open the round first, so that the received words belong to the new local step.
        self.rounds.append(())
        self.rounds[-1] = tuple(Received(*message) for message in messages)
        return self.rounds[-1]

    @property
    def one(self) -> Constant:
        """The constant that is 1 on every machine, whose multiples take the place of biases.

        The compiled network has an extra node, the scratch node, whose features must stay 0. A bias
        would be added at every node, including that one. This constant is instead an input column,
        which is 1 on the machines and 0 on the scratch node.
        """
        return self.constant(np.ones(self.machines))

    def word(self, value: Word | float) -> Word:
        """Returns a word or a number as a word of this trace, refusing another trace's word."""
        if not isinstance(value, Word):
            return Sum(self, [(_finite(value), self.one)])
        if value.trace is not self:
            raise InputError("a word of one protocol cannot be used in another")
        return value


def _comparison(holds: np.ufunc) -> Callable[[Word, object], Word]:
    def compare(word: Word, other: object) -> Word:
        ours = word.fixed
        theirs = word.trace.word(other).fixed if isinstance(other, Word) else _finite(other)
        if ours is None or theirs is None:
            raise InputError("only constants can be compared; for other words, use if_positive")
        return word.trace.constant(holds(ours, theirs))

    return compare


class Word:
    """A variable that holds one number on each machine.

    It supports +, - and abs, and also * and / by a plain number or a constant.

    Attributes:
        step: the index of the local step that computes it, which is the number of earlier rounds.
        fixed: its value on each machine if it depends on no input, and otherwise None.
    """

    __array_ufunc__ = None  # So that a NumPy number on the left defers to these operators.

    def __init__(self, trace: Trace, span: Span, *operands: Word) -> None:
        self.trace = trace
        self.span = span._replace(whole=span.whole and span.magnitude <= LARGEST_WHOLE)
        self.operands = operands
        self.step = len(trace.rounds)
        known = [operand.fixed for operand in operands if operand.fixed is not None]
        varies = isinstance(self, Input) or len(known) < len(operands)
        self.fixed: np.ndarray | None = None if varies else self.evaluate(FLOATS, *known)
        trace.words.append(self)

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        """Computes its value [..., machines] from those of its operands."""
        raise NotImplementedError

    def __add__(self, other: Word | float) -> Word:
        return Sum(self.trace, [(1, self), (1, self.trace.word(other))])

    def __sub__(self, other: Word | float) -> Word:
        return Sum(self.trace, [(1, self), (-1, self.trace.word(other))])

    def __rsub__(self, other: float) -> Word:
        return self.trace.word(other) - self

    def __mul__(self, factor: Word | float) -> Word:
        if not isinstance(factor, Word):
            return Sum(self.trace, [(_finite(factor), self)])
        if self.fixed is not None:
            return _scaled(self.trace.word(factor), self.fixed)
        return _scaled(self, self._factors(factor))

    def __truediv__(self, divisor: Word | float) -> Word:
        divisors = self._factors(divisor)
        if not divisors.all():
            raise InputError(f"division by zero on machine {np.argmin(divisors != 0)}")
        if isinstance(divisor, Word):
            return _scaled(self, 1 / divisors)
        return Sum(self.trace, [(_finite(1 / as_written(_finite(divisor))), self)])

    def __rtruediv__(self, other: float) -> Word:
        return self.trace.word(other) / self

    def __neg__(self) -> Word:
        return self * -1

    def __abs__(self) -> Word:
        return Maximum(self, -self)

    def __bool__(self) -> bool:
        raise InputError("a word has no value while the protocol is written; use if_positive")

    def _factors(self, other: Word | float) -> np.ndarray:
        if not isinstance(other, Word):
            return np.array([_finite(other)])
        if (fixed := self.trace.word(other).fixed) is None:
            raise InputError("a product or ratio of two words is not piecewise linear")
        return fixed

    __radd__, __rmul__ = __add__, __mul__
    # Override ==, because Python's default would return False for two different words, and
    # arithmetic would silently treat that as 0. As a result, `in` and `.index` do not work on lists
    # of words.
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)  # type: ignore[assignment]
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __hash__ = object.__hash__


class Input(Word):
    def __init__(self, trace: Trace, name: str, span: Span) -> None:
        super().__init__(trace, span)
        self.name, self.step = name, 0


class Constant(Word):
    def __init__(self, trace: Trace, values: np.ndarray) -> None:
        self.values, whole = values, bool((values == values.round()).all())
        super().__init__(trace, Span(float(values.min()), float(values.max()), whole))
        self.step = 0

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        return domain.number(self.values)


class Received(Word):
    """A word that arrives in a round.

    Machine i receives the value that machine `senders[i]` holds, multiplied by `shares[i]`. A share
    is the attention weight on the sender: 1 for an ordinary message, 0 for no message, and a
    fraction when the round is used to multiply by a constant (see `_scaled`).
    """

    def __init__(self, sent: Word, senders: np.ndarray, shares: np.ndarray) -> None:
        self.senders, self.shares = senders, shares
        nothing = Span(0, 0, whole=bool((shares % 1 == 0).all()))
        span = sent.span if shares.min() == 1 else sent.span.union(nothing)
        super().__init__(sent.trace, span, sent)

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        return operands[0][..., self.senders] * domain.number(self.shares) + 0  # Turns -0 into 0.


class Sum(Word):
    def __init__(self, trace: Trace, terms: Sequence[tuple[float | Fraction, Word]]) -> None:
        self.terms = [(factor, word) for factor, word in terms if factor]
        ends = [sorted((f * word.span.low, f * word.span.high)) for f, word in self.terms]
        whole = all(factor % 1 == 0 and word.span.whole for factor, word in self.terms)
        span = Span(sum(low for low, _ in ends), sum(high for _, high in ends), whole)
        super().__init__(trace, span, *(word for _, word in self.terms))

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        if not self.terms:
            return domain.number(np.zeros(self.trace.machines))
        factors = (domain.number(factor) for factor, _ in self.terms)
        return sum(value * factor for value, factor in zip(operands, factors, strict=True))


class Maximum(Word):
    def __init__(self, first: Word, second: Word) -> None:
        span = first.span.union(second.span)._replace(low=max(first.span.low, second.span.low))
        super().__init__(first.trace, span, first, second)

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        return domain.max(*operands)


class IfPositive(Word):
    """The word that is `then` where `test` is positive, and `otherwise` elsewhere.

    `gate` is a number larger in magnitude than either branch can be. The compiled MLP subtracts it
    from the inputs of the ReLUs that carry the unselected branch, which makes their outputs 0.
    """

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

    def evaluate(self, domain: Domain, *operands: Array) -> Array:
        test, then, otherwise, _ = operands
        return test.__array_namespace__().where(test > 0, then, otherwise)


def maximum(*values: Word | float) -> Word:
    """Returns the maximum of words and numbers, on each machine.

    When compiled, the maximum of k values needs ceil(log2 k) hidden layers of the MLP.

    Args:
        *values: words or numbers. If one of them may be hugely negative, put it last. The network
            computes max(a, b) as `a + relu(b - a)`, so a hugely negative a would round b away.

    Example:
        >>> from posjax.theory import Protocol, interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(maximum(protocol.input("x"), 0))
        >>> interpret(protocol, [-1, 2, 3]).tolist()
        [0.0, 2.0, 3.0]
    """
    # If no value is a word, they are plain numbers, or the symbolic `Term`s with which a `Fold` is
    # recorded.
    if not any(isinstance(value, Word) for value in values):
        return largest(*values)
    trace = _trace_of("maximum", *values)
    words = [trace.word(value) for value in values]
    if len(words) == 1:
        return words[0]
    half = (len(words) + 1) // 2
    return Maximum(maximum(*words[:half]), maximum(*words[half:]))


def minimum(*values: Word | float) -> Word:
    """Returns the minimum of words and numbers, on each machine.

    When compiled, the minimum of k values needs ceil(log2 k) hidden layers of the MLP.

    Args:
        *values: words or numbers. If one of them may be hugely positive, put it last. The network
            computes min(a, b) as `a - relu(a - b)`, so a hugely positive a would round b away.

    Example:
        >>> from posjax.theory import Protocol, interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(minimum(protocol.input("x"), 2))
        >>> interpret(protocol, [1, 2, 3]).tolist()
        [1.0, 2.0, 2.0]
    """
    if not any(isinstance(value, Word) for value in values):
        return -largest(*(-value for value in values))
    trace = _trace_of("minimum", *values)
    return -maximum(*(-trace.word(value) for value in values))


def if_positive(test: Word, then: Word | float, otherwise: Word | float) -> Word:
    """Returns `then` where `test` is positive, and `otherwise` elsewhere.

    When compiled, this needs two hidden layers of the MLP. A ReLU network is continuous, so it can
    select exactly only if the test is an integer and both branches are bounded.

    Args:
        test: an integer word, computed from constants and from inputs declared with `whole=True`.
        then: the result where `test` is above 0. Every input on which it depends must be declared
            with a `bound`.
        otherwise: the result elsewhere. Its inputs need a `bound` too.

    Example:
        >>> from posjax.theory import Protocol, interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(if_positive(protocol.index, protocol.input("x", bound=10), -1))
        >>> interpret(protocol, [4, 5, 6]).tolist()
        [-1.0, 5.0, 6.0]
    """
    trace = _trace_of("if_positive's test", test)
    return IfPositive(test, trace.word(then), trace.word(otherwise))


def _trace_of(user: str, *values: Word | float) -> Trace:
    for value in values:
        if isinstance(value, Word):
            return value.trace
    raise InputError(f"{user} needs a word of a protocol, got only {values}")


def _scaled(word: Word, factors: np.ndarray) -> Word:
    """Multiplies a word by a different factor on each machine.

    The MLP cannot do this, because all machines share its weights. Attention can, in one round.
    Each machine attends to itself in proportion to its factor, and gives the rest of its attention
    to the scratch node, an extra node that holds 0. Positive and negative factors take one head
    each.
    """
    trace = word.trace
    if (factors == factors[0]).all():
        return word * factors[0]
    if word.fixed is not None:
        return trace.constant(word.fixed * factors)
    peaks = [float(peak) for peak in (factors.max(initial=0), factors.min(initial=0)) if peak]
    own = np.arange(trace.machines)
    parts = trace.round([(word, own, np.maximum(factors / peak, 0)) for peak in peaks])
    return Sum(trace, list(zip(peaks, parts, strict=True)))


def _finite(value: object) -> float | Fraction:
    """Checks that a value is a finite number. Integers and fractions stay exact, for the prover."""
    if isinstance(value, numbers.Rational):
        value = Fraction(int(value.numerator), int(value.denominator))
    elif isinstance(value, numbers.Real):
        value = float(value)
    if not isinstance(value, float | Fraction) or not -_LARGEST <= value <= _LARGEST:
        raise InputError(f"expected a word or a finite number, got {value!r}")
    return value
