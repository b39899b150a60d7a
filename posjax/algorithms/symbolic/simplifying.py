"""Constant folding and common subexpression elimination, on terms that may be infinite."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from posjax.protocols.domains import FUNCTIONS, function_of_fraction
from posjax.protocols.terms import CONSTANT, VARIABLE, Term, constant

_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "multiply": lambda a, b: a * b if a and b else 0,
    "divide": lambda a, b: a / b if b else 0,
    "floor": math.floor,
    "max": max,
    "min": min,
    **{name: functools.partial(function_of_fraction, name) for name in FUNCTIONS},
}
# Each operation's identity element.
_NEUTRAL = {"add": 0, "multiply": 1, "divide": 1, "max": -math.inf, "min": math.inf}

# A term's *infinity* says which infinite value it may take: 1 for inf, -1 for -inf, 0 for neither,
# and `EITHER` if both are possible.
EITHER = 2


class Simplifier:
    """Builds simplified terms. Equal terms from the same simplifier are the same object."""

    def __init__(self) -> None:
        self._known: dict[object, Term] = {}
        self._infinities: dict[int, int] = {}

    def variable(self, infinity: int = 0) -> Term:
        """Returns a new variable, which may also be inf if `infinity` is 1, or -inf if it is -1."""
        term = Term(VARIABLE)
        self._known[id(term)], self._infinities[id(term)] = term, infinity
        return term

    def constant(self, value: Any) -> Term:
        return self._interned(constant(value))

    def infinity_of(self, term: Term) -> int:
        """Returns 1 if a term may be inf, -1 if it may be -inf, `EITHER` if both, or else 0."""
        return self._infinities.get(id(term), 0)

    def simplified(
        self, terms: Sequence[Term], variables: Sequence[Term] = (), values: Sequence[Any] = ()
    ) -> list[Term]:
        """Returns the terms simplified, after substituting any given `values` for `variables`."""
        rebuilt = {
            id(variable): value if isinstance(value, Term) else self.constant(value)
            for variable, value in zip(variables, values, strict=True)
        }
        for term in subterms(terms):
            if term.operation == VARIABLE:
                rebuilt.setdefault(id(term), term)
            elif term.operation == CONSTANT:
                rebuilt[id(term)] = self._interned(term)
            else:
                operands = (rebuilt[id(operand)] for operand in term.operands)
                rebuilt[id(term)] = self.build(term.operation, *operands, table=term.value)
        return [rebuilt[id(term)] for term in terms]

    def build(self, operation: str, *given: Any, table: Any = None) -> Term:
        """Applies an operation to numbers or simplified terms, and simplifies the result."""
        operands = [each if isinstance(each, Term) else self.constant(each) for each in given]
        if operation == "look_up":
            simpler = self._looked_up(table, *operands)
        elif operation == "if_less":
            simpler = self._chosen(*operands)
        elif all(map(is_constant, operands)):
            simpler = self.constant(_ON_CONSTANTS[operation](*(each.value for each in operands)))
        elif len(operands) == 1:
            simpler = None
        else:
            simpler = self._of_two(operation, *operands)
        if simpler is None:
            return self._interned(Term(operation, *operands, value=table))
        return simpler

    def reduce(self, operation: str, operands: Iterable[Any]) -> Term:
        """Returns the sum, the product, the maximum or the minimum of any number of operands."""
        result = self.constant(_NEUTRAL[operation])
        for operand in operands:
            result = self.build(operation, result, operand)
        return result

    def _looked_up(self, table: Any, index: Term) -> Term | None:
        if is_constant(index):
            return self.constant(table[int(index.value)])
        return self.constant(table[0]) if (table == table[0]).all() else None

    def _chosen(self, a: Term, b: Term, then: Term, otherwise: Term) -> Term | None:
        if is_constant(a) and is_constant(b):
            return then if a.value < b.value else otherwise
        if a is b or then is otherwise or is_constant(a, math.inf) or is_constant(b, -math.inf):
            return otherwise
        is_below_all = is_constant(a, -math.inf) and self.infinity_of(b) in (0, 1)
        is_above_all = is_constant(b, math.inf) and self.infinity_of(a) in (0, -1)
        return then if is_below_all or is_above_all else None

    def _of_two(self, operation: str, a: Term, b: Term) -> Term | None:
        if operation == "divide":
            if is_constant(a, 0) or is_constant(b, 0):
                return self.constant(0)
            return a if is_constant(b, 1) else None
        if is_constant(a):  # From here on, a constant is always the second operand.
            return self.build(operation, b, a)
        if not is_constant(b):
            return a if a is b and operation in ("max", "min") else None
        if b.value == _NEUTRAL[operation]:
            return a
        if b.value == 0 if operation == "multiply" else abs(b.value) == math.inf:
            return b
        if a.operation == operation and is_constant(a.operands[1]):
            return self.build(operation, a.operands[0], self.build(operation, a.operands[1], b))
        return None

    def _interned(self, term: Term) -> Term:
        value = tuple(term.value.tolist()) if term.operation == "look_up" else term.value
        key = term.operation, value, *map(id, term.operands)
        if key not in self._known:
            self._known[key], self._infinities[id(term)] = term, self._infinity_of_new(term)
        return self._known[key]

    def _infinity_of_new(self, term: Term) -> int:
        if term.value is not None:
            values = [term.value] if is_constant(term) else term.value.tolist()
            return any_of([int(math.inf in values), -(-math.inf in values)])
        signs = [self.infinity_of(operand) for operand in term.operands[-2:]]
        if EITHER in signs:
            return EITHER
        if term.operation in ("max", "min"):
            winning = 1 if term.operation == "max" else -1
            return winning if winning in signs else signs[0] if all(signs) else 0
        if term.operation in ("multiply", "divide") and is_constant(term.operands[1]):
            return signs[0] if term.operands[1].value > 0 else -signs[0]
        if term.operation == "if_less" and (tested := tested_for_infinity(term)) is not None:
            return any_of([0 if term.operands[2] is tested else signs[0], signs[1]])
        return any_of(signs)


def any_of(infinities: Iterable[int]) -> int:
    """Returns which infinity a value may take, if it may equal any one of several terms.

    `infinities` holds the result of `Simplifier.infinity_of` for each of those terms.
    """
    signs = set(infinities) - {0}
    return EITHER if len(signs) > 1 else sum(signs)


def is_constant(term: Term, value: float | Fraction | None = None) -> bool:
    return term.operation == CONSTANT and (value is None or term.value == value)


def tested_for_infinity(choice: Term) -> Term | None:
    """Returns `a` if the `if_less` term `choice` tests `-inf < a` or `a < inf`, or else None."""
    a, b, *_ = choice.operands
    return b if is_constant(a, -math.inf) else a if is_constant(b, math.inf) else None


def subterms(terms: Iterable[Term], leaves: Iterable[Term] = ()) -> list[Term]:
    """Lists the terms and all their subterms in topological order, without duplicates.

    Each term comes after its operands. The traversal does not descend into any term in `leaves`.
    """
    ordered: dict[int, Term] = {}
    stops, pending = set(map(id, leaves)), list(terms)[::-1]
    while pending:
        term = pending.pop()
        operands = () if id(term) in stops else term.operands
        if missing := [each for each in operands if id(each) not in ordered]:
            pending += [term, *reversed(missing)]
        else:
            ordered.setdefault(id(term), term)
    return list(ordered.values())
