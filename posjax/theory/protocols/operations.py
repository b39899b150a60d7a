"""The functions of words that a local step may use, besides Python's operators."""

from posjax.errors import InputError
from posjax.theory.protocols.words import IfPositive, Maximum, Trace, Word


def maximum(*values: Word | float) -> Word:
    """The largest of some words and numbers. It takes ceil(log2 count) hidden layers.

    Args:
        *values: at least one is a word. Put one that may be huge, and then lose, last.

    Example:
        >>> from posjax.theory import Protocol, interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(maximum(protocol.input("x"), 0))
        >>> interpret(protocol, [-1, 2, 3]).tolist()
        [0.0, 2.0, 3.0]
    """
    trace = _trace_of("maximum", *values)
    words = [trace.word(value) for value in values]
    if len(words) == 1:
        return words[0]
    half = (len(words) + 1) // 2
    return Maximum(maximum(*words[:half]), maximum(*words[half:]))


def minimum(*values: Word | float) -> Word:
    """The smallest of some words and numbers. It takes ceil(log2 count) hidden layers.

    Args:
        *values: at least one is a word. Put one that may be huge, and then lose, last.

    Example:
        >>> from posjax.theory import Protocol, interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(minimum(protocol.input("x"), 2))
        >>> interpret(protocol, [1, 2, 3]).tolist()
        [1.0, 2.0, 2.0]
    """
    trace = _trace_of("minimum", *values)
    return -maximum(*(-trace.word(value) for value in values))


def if_positive(test: Word, then: Word | float, otherwise: Word | float) -> Word:
    """One of two words, as a third decides on each machine. It takes two hidden layers.

    A ReLU network is continuous, so the test must be whole, and the branches bounded.

    Args:
        test: made from constants, and from inputs declared with `whole=True`.
        then: the result where `test` is above 0. The inputs that it reads need a `bound`.
        otherwise: the result elsewhere, with the same need.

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
