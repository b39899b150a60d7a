"""Traces a Python function into terms, and runs the traced program on any type of number."""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.protocols.domains import FUNCTIONS, Domain
from posjax.protocols.terms import (
    CONSTANT,
    VARIABLE,
    Branch,
    Term,
    as_term,
    choose,
    look_up,
    on_path,
)
from posjax.types import Array

MOST_PATHS, _MOST_TESTS_ON_A_PATH = 1024, 64
_ARITHMETIC = {"add": operator.add, "multiply": operator.mul}


class Program:
    """A straight-line program that computes `results` from `variables`, one operation per step."""

    def __init__(self, variables: Sequence[Term], results: Sequence[Term]) -> None:
        """Orders the terms topologically, and merges equal subterms.

        Duplicates are common, since each path through a traced function records its own copies.
        """
        self._num_variables = len(variables)
        self._steps: list[tuple[Term, list[int]]] = []
        places = {id(variable): place for place, variable in enumerate(variables)}
        known: dict[object, int] = {}

        def place_of(term: Term) -> int:
            if term.operation == CONSTANT:
                # Called only to raise an error if the constant is infinite.
                as_term(term.value)
            operands = [places[id(operand)] for operand in term.operands]
            if term.operation == "if_less" and operands[2] == operands[3]:
                return operands[2]
            key = term.operation, *operands, *np.ravel(term.value).tolist()
            if key not in known:
                known[key] = len(variables) + len(self._steps)
                self._steps.append((term, operands))
            return known[key]

        pending = list(results)
        while pending:
            term = pending.pop()
            if missing := [each for each in term.operands if id(each) not in places]:
                pending += [term, *missing]
            elif id(term) not in places:
                places[id(term)] = place_of(term)
        self._results = [places[id(result)] for result in results]

    def __len__(self) -> int:
        return len(self._results)

    @property
    def keeps_whole(self) -> bool:
        """Whether integer variables are guaranteed to give integer results."""
        is_whole = [True] * self._num_variables
        for term, places in self._steps:
            if term.value is not None:
                is_whole.append(bool(np.all(term.value % 1 == 0)))
            else:
                may_break = term.operation in ("divide", *FUNCTIONS)
                passes_on = not may_break and all(is_whole[at] for at in places[-2:])
                is_whole.append(passes_on or term.operation == "floor")
        return all(is_whole[place] for place in self._results)

    @property
    def divides_by_a_variable(self) -> bool:
        divisions = (term for term, _ in self._steps if term.operation == "divide")
        return any(term.operands[1].operation != CONSTANT for term in divisions)

    def largest_number(self, bounds: Sequence[np.ndarray]) -> np.ndarray:
        """Returns an upper bound on the magnitude of every integer that the program computes.

        `bounds` holds an upper bound on the magnitude of each variable.
        """
        sizes: list[Any] = list(bounds)
        constants: dict[int, float] = {}
        for term, places in self._steps:
            operands = [sizes[place] for place in places]
            if term.value is not None:
                size = float(min(np.max(np.abs(term.value)), sys.float_info.max))
                if term.operation == CONSTANT:
                    constants[len(sizes)] = size
            # A nonzero integer divisor is at least 1 in magnitude.
            elif term.operation == "divide":
                size = operands[0] / constants.get(places[1], 1)
            elif term.operation in ("floor", *FUNCTIONS):
                size = operands[0] + 1
            else:
                size = _ARITHMETIC.get(term.operation, np.maximum)(*operands[-2:])
            sizes.append(size)
        return functools.reduce(np.maximum, sizes)

    def __call__(self, variables: Sequence[Array], domain: Domain) -> list[Array]:
        """Runs the program in `domain`. The variables and results are arrays of the same shape."""
        values = list(variables)
        for term, places in self._steps:
            operands = [values[place] for place in places]
            if term.operation == CONSTANT:
                values.append(np.array([domain.number(term.value)], variables[0].dtype))
            elif term.value is not None:
                values.append(domain.look_up(term.value, *operands))
            elif term.operation in FUNCTIONS:
                values.append(domain.function(term.operation, *operands))
            else:
                function = _ARITHMETIC.get(term.operation) or getattr(domain, term.operation)
                values.append(function(*operands))
        return [np.broadcast_to(values[place], variables[0].shape) for place in self._results]


def variables(count: int) -> list[Term]:
    return [Term(VARIABLE) for _ in range(count)]


def recorded(function: Callable[[], Sequence[Any]]) -> list[Term]:
    """Traces a function by calling it once for each path through its `if` statements.

    The results of all the paths are combined into terms that select a result by the same
    conditions. One extra term is appended: a flag that is 1 where the function divides by zero.
    """
    paths = 0

    def from_here(*outcomes: bool) -> list[Term]:
        nonlocal paths
        if paths == MOST_PATHS or len(outcomes) > _MOST_TESTS_ON_A_PATH:
            raise InputError(
                f"it has over {MOST_PATHS:,} paths, or a loop that depends on a number"
            )
        try:
            results = on_path(outcomes, function)
        except Branch as branch:
            sides = from_here(*outcomes, True), from_here(*outcomes, False)
            return [choose(branch.test, *pair) for pair in zip(*_of_one_size(sides), strict=True)]
        paths += 1
        return results

    return from_here()


def by_symbol(symbol: Term, results: Sequence[list[Term]]) -> list[Term]:
    """Combines the terms traced for each symbol into terms that are functions of `symbol`.

    Where the symbols' terms differ only in a constant, that constant becomes a table look-up. For
    example, `h + 1` for symbol 0 and `h + 5` for symbol 1 become `h + [1, 5][symbol]`.
    """
    joined: dict[tuple[tuple[int, int], ...], Term] = {}

    def join(terms: dict[int, Term]) -> Term:
        key = tuple((number, id(term)) for number, term in terms.items())
        if key not in joined:
            alike = collections.defaultdict[object, dict[int, Term]](dict)
            for number, term in terms.items():
                alike[_form(term)][number] = term
            first, *others = alike.values()
            joined[key] = functools.reduce(or_else, others, join_alike(first))
        return joined[key]

    def or_else(so_far: Term, terms: dict[int, Term]) -> Term:
        is_one_of_them = look_up([int(number in terms) for number in range(len(results))], symbol)
        return choose(is_one_of_them, join_alike(terms), so_far)

    def join_alike(terms: dict[int, Term]) -> Term:
        first = next(iter(terms.values()))
        if first.operands:
            columns = zip(*(term.operands for term in terms.values()), strict=True)
            operands = (join(dict(zip(terms, column, strict=True))) for column in columns)
            return Term(first.operation, *operands, value=first.value)
        if all(term.value == first.value for term in terms.values()):
            return first
        return look_up([terms.get(number, first).value for number in range(len(results))], symbol)

    return [join(dict(enumerate(column))) for column in zip(*_of_one_size(results), strict=True)]


def _form(term: Term) -> object:
    """Returns a key that is equal for terms which `by_symbol` may merge into one operation.

    The constant operand of a product or quotient is part of the key. Replacing that constant with a
    look-up would give a product of two unknowns, which would make the proof nonlinear.
    """
    if term.operation in ("multiply", "divide"):
        return term.operation, *(operand.value for operand in term.operands)
    if term.operation == "look_up":
        return term.operation, *term.value.tolist()
    return id(term) if term.operation == VARIABLE else term.operation


def _of_one_size(results: Sequence[list[Term]]) -> Sequence[list[Term]]:
    if len(sizes := sorted({len(each) - 1 for each in results})) > 1:
        raise InputError(f"it gives {sizes[0]} numbers in some cases, and {sizes[1]} in others")
    return results
