"""Terms: symbolic numbers that record the arithmetic and branching of a Python function."""

from __future__ import annotations

import contextvars
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from posjax.errors import InputError
from posjax.protocols.domains import as_written

Operand: TypeAlias = "Term | float | Fraction"

VARIABLE, CONSTANT = "variable", "constant"
# A function is recorded by running it once for each execution path (see `on_path`). This iterator
# gives the outcome, True or False, of each remaining `if` test on the current path.
_outcomes: contextvars.ContextVar[Iterator[bool]] = contextvars.ContextVar("outcomes")
# The non-constant divisors that the function has used so far on that path.
_divisors: contextvars.ContextVar[list[Term]] = contextvars.ContextVar("divisors")


class Branch(BaseException):
    """Raised when an `if` tests a term whose outcome has not been chosen yet.

    It derives from BaseException, so that a user's `except Exception` does not catch it.
    """

    def __init__(self, test: Term) -> None:
        self.test = test


def _both_ways(build: Callable[[Term, Term], Term]) -> tuple[Callable[[Term, Any], Term], ...]:
    """Returns a binary operator's two methods, such as `__add__` and `__radd__`."""
    return lambda term, other: build(term, as_term(other)), lambda t, o: build(as_term(o), t)


class Term:
    """A symbolic number: a node of an expression graph.

    A term is a variable, a constant, or an arithmetic operation on other terms. A comparison gives
    a term whose value is 0 or 1.

    Attributes:
        value: the value of a constant, or the table of a look-up.
    """

    __array_ufunc__ = None  # So that a NumPy number on the left defers to these operators.

    def __init__(self, operation: str, *operands: Term, value: Any = None) -> None:
        self.operation, self.operands, self.value = operation, operands, value

    __add__, __radd__ = _both_ways(lambda a, b: Term("add", a, b))
    __sub__, __rsub__ = _both_ways(lambda a, b: a + -b)
    __mul__, __rmul__ = _both_ways(lambda a, b: Term("multiply", a, b))
    __truediv__, __rtruediv__ = _both_ways(lambda a, b: _quotient(a, b))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: Term("floor", a / b))
    __mod__, __rmod__ = _both_ways(lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _both_ways(lambda a, b: (a // b, a % b))  # type: ignore[arg-type, return-value]
    __lt__, __gt__ = _both_ways(lambda a, b: if_less(a, b, 1, 0))
    __ge__, __le__ = _both_ways(lambda a, b: if_less(a, b, 0, 1))
    __eq__, _ = _both_ways(lambda a, b: if_less(a, b, 0, a <= b))  # type: ignore[assignment]
    __ne__, _ = _both_ways(lambda a, b: if_less(a, b, 1, a > b))  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]  # A set or dict could not detect equal terms.

    def __neg__(self) -> Term:
        return as_term(-self.value) if self.operation == CONSTANT else self * -1

    def __abs__(self) -> Term:
        return Term("max", self, -self)

    def __floor__(self) -> Term:
        return Term("floor", self)

    def __bool__(self) -> bool:
        if (outcome := next(_outcomes.get(), None)) is None:
            raise Branch(self)
        return outcome

    def __index__(self) -> int:
        raise InputError(
            "a state has no value while the fold is recorded, so it cannot be an index, or be "
            "given to int or float; for a table, use Task.from_automaton"
        )

    def __repr__(self) -> str:
        raise InputError("a state has no value while the fold is recorded, so it cannot be text")


# The constant 0, meaning "never divides by zero". `on_path` returns it as its flag when the path
# divides only by constants.
NEVER = Term(CONSTANT, value=Fraction(0))


def as_term(value: Operand) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, numbers.Rational | np.bool_):
        return Term(
            CONSTANT, value=Fraction(value.item() if isinstance(value, np.generic) else value)
        )
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return Term(CONSTANT, value=as_written(float(value)))
    raise InputError(f"expected a finite number, got {value!r}")


def constant(value: Operand) -> Term:
    """Converts a number to a term. Unlike `as_term`, it also accepts inf and -inf."""
    return Term(CONSTANT, value=float(value)) if _is_infinite(value) else as_term(value)  # type: ignore[arg-type]


def largest(*values: Any) -> Any:
    """Returns the maximum of terms and numbers.

    Python's `max` would branch on each comparison, and each branch is another execution path to
    record. This function builds "max" terms instead, with no branching.
    """
    return _extreme(max, values)


def smallest(*values: Any) -> Any:
    return _extreme(min, values)


def if_less(a: Operand, b: Operand, then: Operand, otherwise: Operand) -> Term:
    return Term("if_less", *map(constant, (a, b, then, otherwise)))


def choose(test: Operand, then: Operand, otherwise: Operand) -> Term:
    """Returns the term for `then if test else otherwise`."""
    test = as_term(test)
    if then is otherwise or test.operation == CONSTANT:
        return as_term(then if test.value else otherwise)
    if test.operation == "if_less" and any(o.operation == CONSTANT for o in test.operands[2:]):
        a, b, *outcomes = test.operands
        return if_less(a, b, *(choose(outcome, then, otherwise) for outcome in outcomes))
    return if_less(0, abs(test), then, otherwise)


def look_up(table: Sequence[Any], index: Term) -> Term:
    entries: list[Any] = [constant(entry).value for entry in table]
    entries = [int(entry) if entry % 1 == 0 else entry for entry in entries]
    fit_int64 = all(abs(entry) < 2**63 for entry in entries)
    return Term("look_up", index, value=np.array(entries, None if fit_int64 else object))


def on_path(outcomes: Sequence[bool], function: Callable[[], Sequence[Any]]) -> list[Term]:
    """Records one execution path of a function, on which its `if` tests take the given outcomes.

    If the function reaches more tests than there are outcomes, `Branch` is raised. Returns the
    function's results, followed by a flag that is 1 if the path divides by zero, even in a quotient
    that is never used.
    """
    divisors: list[Term] = []
    outcomes_token, divisors_token = _outcomes.set(iter(outcomes)), _divisors.set(divisors)
    try:
        results = function()
    finally:
        _outcomes.reset(outcomes_token)
        _divisors.reset(divisors_token)
    flag = largest(*(divisor == 0 for divisor in divisors)) if divisors else NEVER
    return [*map(as_term, results), flag]


def _extreme(pick: Callable[..., Any], values: Sequence[Any]) -> Any:
    if not any(isinstance(value, Term) for value in values):
        return pick(values)
    first, *rest = values
    return Term(pick.__name__, constant(first), constant(_extreme(pick, rest))) if rest else first


def _is_infinite(value: Operand) -> bool:
    return isinstance(value, float | np.floating) and math.isinf(value)


def _quotient(dividend: Term, divisor: Term) -> Term:
    if divisor.operation == CONSTANT and not divisor.value:
        raise ZeroDivisionError("division by zero")
    if divisor.operation != CONSTANT:
        _divisors.get().append(divisor)
    return Term("divide", dividend, divisor)
