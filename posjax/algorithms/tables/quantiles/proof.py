"""Proves that a `QuantileAlgorithm` gives a quantile of every prefix, at every length.

The invariant is that the algorithm's row holds the items so far in sorted order. Inserting x into a
sorted row keeps the cells before x's position, puts x at that position, and shifts the later cells
right by one. Z3 checks that the step is right in all three cases, both in the middle of the row and
next to the infinite sentinels at its two ends.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import z3

from posjax.algorithms.algorithm import X
from posjax.algorithms.proving.lists import prove_on_lists
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.specifications import BUILT_IN, Specification, specification_of
from posjax.algorithms.proving.verdicts import Budget, Finding, Items, Verdict
from posjax.algorithms.tables.quantiles.algorithm import QuantileAlgorithm
from posjax.algorithms.tables.quantiles.positions import LINEAR, QuantilePosition
from posjax.algorithms.tables.quantiles.writing import ABOVE, DIAGONAL
from posjax.algorithms.tables.rules import is_unbounded, number_text
from posjax.tasks.lists import targets

_METHOD = "by induction, as the step inserts an item into a sorted row"
_MEDIAN = QuantilePosition(Fraction(1, 2))
_LONGEST_COUNTEREXAMPLE = 256  # A counterexample is checked in exact fractions, which is slow.


def prove_quantile(algorithm: QuantileAlgorithm, task: object, budget: Budget) -> Verdict:
    def own_methods(specification: Specification) -> Iterator[Finding]:
        if specification is BUILT_IN[targets.cummedian]:
            yield _as_the_median(algorithm, budget)

    verdict = prove_on_lists(algorithm, task, budget, own_methods)
    is_unreadable = specification_of(getattr(task, "function", task)) is None
    if is_unreadable and verdict.counterexample is None and _sorts(algorithm, budget):
        shown = (
            "Undecided: the extracted algorithm agrees with the task on random lists, but a prover "
            f"cannot read a function.\nFor every length it is proved to compute "
            f"{_described(algorithm.position)}. The proof is {_METHOD}."
        )
        return dataclasses.replace(verdict, text=shown)
    return verdict


def _as_the_median(algorithm: QuantileAlgorithm, budget: Budget) -> Finding:
    """Proves that the algorithm computes the running median.

    The row must stay sorted, and the algorithm's position must be the median's at every length.
    If the algorithm's quantile is 1/2, then both positions grow by exactly 2 whenever the length
    grows by 4, whatever the rounding method. So it is enough to compare the positions at the first
    few lengths.
    """
    if not _sorts(algorithm, budget):
        return Finding("")
    position = algorithm.position
    for n in range(1, _LONGEST_COUNTEREXAMPLE + 1):
        if position(n) != _MEDIAN(n):
            ((low, high, _),) = Items(limits=budget.limits).ranges
            return Finding("", failing=np.linspace(low, high, n))
    # Any other quantile drifts away from the middle on some longer list.
    if position.quantile != _MEDIAN.quantile:
        return Finding("")
    return Finding(f"{_METHOD}, and the answer is read at its middle", math.inf)


def _sorts(algorithm: QuantileAlgorithm, budget: Budget) -> bool:
    return Solver(budget).attempt(_by_insertion, algorithm).longest == math.inf


def _by_insertion(solver: Solver, algorithm: QuantileAlgorithm) -> Iterator[Finding]:
    if algorithm.ends != (-math.inf, math.inf):
        return
    previous, own, x = z3.Reals("previous own x", solver.context)
    claims: list[Any] = []
    for low, high in itertools.product((previous, -math.inf), (own, math.inf)):
        cell = algorithm.next({DIAGONAL: low, ABOVE: high, X: x}, solver.reals)
        # After the insertion, the cell must hold the median of its left neighbour, its own old
        # value and x. Check that for each of the three places where x can fall.
        for order in ((low, high, x), (low, x, high), (x, low, high)):
            if is_unbounded(order[1]):  # A real x is never beyond an infinite end.
                continue
            finite = [value for value in order if not is_unbounded(value)]
            is_ordered = z3.And(*(a <= b for a, b in itertools.pairwise(finite)), solver.context)
            claims.append(not is_unbounded(cell) and z3.Implies(is_ordered, cell == order[1]))
    if solver.find_counterexample(claims) is None:
        yield Finding(_METHOD, math.inf)


def _described(position: QuantilePosition) -> str:
    if position.offset:
        return "the value at the printed position p of each sorted prefix"
    method = "" if position.rounding == LINEAR else f", by NumPy's method {position.rounding!r}"
    return f"the {number_text(position.quantile)} quantile of each prefix{method}"
