"""The number types (floats, fractions, tracers) on which protocols and algorithms can run."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from posjax.tasks.numbers import is_traced
from posjax.types import Array

# Here the reciprocal of 0 is infinite, whereas `Domain.divide` gives 0 for a zero divisor. The
# infinity is needed so that the harmonic mean of a list that contains 0 comes out as 0.
FUNCTIONS = {"reciprocal": np.reciprocal, "sqrt": np.sqrt, "exp": np.exp, "log": np.log}
HUGE = 10**150  # Stands in for an infinite result when computing with fractions.


class Domain(NamedTuple):
    """The arithmetic of one number type, so that the same code can run on any such type.

    The values themselves must support + and *. Protocols use only `number`, `min` and `max`. A
    `Fold` (a loop over a list, recorded symbolically) may use all the operations.
    """

    number: Callable[[Any], Any]  # Converts a constant, or an array of them, to this type.
    min: Callable[[Any, Any], Any]
    max: Callable[[Any, Any], Any]
    divide: Callable[[Any, Any], Any] = lambda a, b: np.where(b == 0, 0, a / np.where(b == 0, 1, b))
    floor: Callable[[Any], Any] = np.floor
    if_less: Callable[..., Any] = lambda a, b, then, otherwise: np.where(a < b, then, otherwise)
    look_up: Callable[..., Any] = lambda table, index: table[_positions(index)].astype(float)
    function: Callable[[str, Any], Any] = lambda name, x: FUNCTIONS[name](x)


@functools.lru_cache(typed=True)
def as_written(number: float | Fraction) -> Fraction:
    """Returns the fraction that a float was meant as: 7/100 for 0.07, and 1/3 for `1 / 3`."""
    if not isinstance(number, float):
        return Fraction(number)
    decimal, simple = Fraction(str(number)), Fraction(number).limit_denominator()
    is_simpler = float(simple) == number and simple.denominator < decimal.denominator
    return simple if is_simpler else decimal


def function_of_fraction(name: str, x: Fraction) -> Fraction:
    """Applies one of `FUNCTIONS` to a fraction.

    The reciprocal is exact, and the other functions are computed in floats. An undefined result
    becomes 0, and an infinite one becomes `HUGE` or `-HUGE`.
    """
    if name == "reciprocal":
        return 1 / Fraction(x) if x else Fraction(HUGE)
    with np.errstate(all="ignore"):
        value = np.nan_to_num(FUNCTIONS[name](float(max(Fraction(-HUGE), min(x, Fraction(HUGE))))))
    return Fraction(np.clip(value, -float(HUGE), float(HUGE)).item())


as_fractions: Callable[[Any], Any] = np.frompyfunc(Fraction, 1, 1)
FLOATS = Domain(lambda c: c if isinstance(c, np.ndarray) else float(c), np.minimum, np.maximum)
FRACTIONS = FLOATS._replace(
    number=np.frompyfunc(as_written, 1, 1),
    # Both branches of an `if_less` are evaluated, and the unused branch may divide by zero. So
    # division must not raise an error.
    divide=np.frompyfunc(lambda a, b: Fraction(a) / b if b else b, 2, 1),
    floor=np.frompyfunc(math.floor, 1, 1),
    look_up=lambda table, index: table[_positions(index)].astype(object),
    function=np.frompyfunc(function_of_fraction, 2, 1),
)
_TRACED = FLOATS._replace(min=jnp.minimum, max=jnp.maximum)


def domain_of(values: Array) -> Domain:
    if is_traced(values):
        return _TRACED
    return FRACTIONS if values.dtype == object else FLOATS


def _positions(index: Any) -> np.ndarray:
    return np.asarray(index).astype(int)
