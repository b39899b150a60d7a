"""Exact arithmetic for evaluating a `Fold`, with Python's unbounded integers and fractions."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from posjax.protocols.domains import FRACTIONS, FUNCTIONS, as_written
from posjax.tasks.lists.task import Overflow

EXACT_IN_FLOAT64 = 2**53  # Float64 represents every integer up to this one.
# The most bits that an integer may have. Without a limit, a state that is squared at every step
# would exhaust memory.
_MOST_BITS = 2**15


def _quotient(dividend: Any, divisor: Any) -> Any:
    if not divisor:  # Both branches of an `if` are evaluated, so this must not raise.
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return Fraction(dividend, divisor)  # A rounded quotient could have the wrong floor.
    return dividend / divisor


def _int_or_float(number: Any) -> int | float:
    if isinstance(number, float) or number.denominator != 1:
        return float(number)
    if number.numerator.bit_length() > _MOST_BITS:
        raise Overflow(f"the fold reaches a whole number of over {_MOST_BITS:,} bits")
    return number.numerator


as_ints_or_floats: Callable[[Any], Any] = np.frompyfunc(_int_or_float, 1, 1)
# A `Domain` with Python's own arithmetic: ints are exact at any size, and floats round.
PYTHON_NUMBERS = FRACTIONS._replace(
    number=_int_or_float,
    divide=np.frompyfunc(_quotient, 2, 1),
    floor=np.frompyfunc(lambda a: a // 1 if isinstance(a, float) else math.floor(a), 1, 1),
    function=lambda name, x: FUNCTIONS[name](x.astype(float)).astype(object),
)


def nearest_floats(numbers: np.ndarray) -> np.ndarray:
    """Rounds to float64. An integer beyond its range is clipped to the largest float."""
    if numbers.dtype != object:
        return numbers
    most = int(np.finfo(float).max)
    clipped = np.frompyfunc(lambda a: max(-most, min(a, most)) if isinstance(a, int) else a, 1, 1)
    return clipped(numbers).astype(float)


class Real(Fraction):
    """A fraction that stays exact in arithmetic with floats.

    A float operand is converted to the fraction that its author presumably meant, and not to its
    binary value. For example, 0.1 becomes exactly 1/10.
    """

    @classmethod
    def of(cls, number: Any) -> "Real":
        number = number.item() if isinstance(number, np.generic) else number
        return cls(as_written(number) if isinstance(number, float) else number)

    def __neg__(self) -> "Real":
        return Real(-Fraction(self))

    def __abs__(self) -> "Real":
        return Real(abs(Fraction(self)))

    def __floor__(self) -> Any:
        return self // 1

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    __array_ufunc__ = None  # So that a NumPy number on the left defers to these operators.


def _exactly(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: Real, other: Any) -> Real | bool:
        operands = Fraction(self), Fraction(Real.of(other))
        result = operation(*operands[:: -1 if is_reflected else 1])
        return result if isinstance(result, bool) else Real(result)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(Real, f"__{_name}__", _exactly(getattr(operator, _name)))
    setattr(Real, f"__r{_name}__", _exactly(getattr(operator, _name), is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Real, f"__{_name}__", _exactly(getattr(operator, _name)))
