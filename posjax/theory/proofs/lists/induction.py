"""Two more questions for Z3: whether a merge of single numbers is a scan, and each length alone."""

import math
from collections.abc import Iterator

import numpy as np
import z3

from posjax.layers.looped.wiring import FIRST, LAST
from posjax.tasks.lists.prefixes import ALL, PREFIX, SUFFIX
from posjax.tasks.specs import axis_of
from posjax.theory.extraction.algorithms import Arithmetic
from posjax.theory.extraction.wiring import LOWER, UPPER
from posjax.theory.folds.fold import Fold
from posjax.theory.proofs.smt import Solver, fractions_in
from posjax.theory.proofs.specifications import Outputs
from posjax.theory.proofs.verdicts import Finding, Items


def by_associativity(solver: Solver, algorithm: Arithmetic, fold: Fold) -> Iterator[Finding]:
    """After each level, a node holds the merge of the values in its range and its block.

    The wiring must bring it the merge of all the other half, from a node that surely exists.
    """
    reader, other = (LOWER, UPPER) if fold.over == SUFFIX else (UPPER, LOWER)
    (a, b, c, x, *state), reals = _variables(solver, 4 + fold.size, 1), solver.reals

    def merge(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return algorithm.next(reader, later, earlier, reals)

    own, start = algorithm.next(other, a, b, reals), algorithm.first(x, reals)
    keeps, merges = _equal(own, a), _equal(own, merge(a, b))
    from_first, from_last = algorithm.wiring == (FIRST,), algorithm.wiring == (LAST,)
    if algorithm.per_example and fold.over != SUFFIX:
        wired = from_last or (len(algorithm.wiring) == 1 and merges)
    else:
        wired = {
            PREFIX: from_last and keeps,
            SUFFIX: from_first and keeps,
            ALL: from_first and merges,
        }[fold.over]
    states = fold.first([x], reals), state, fold.next(state, [x], reals)
    (after_one,), (before,), (after,) = (fold.last(each, reals) for each in states)
    claims = [
        wired,
        _equal(merge(merge(a, b), c), merge(a, merge(b, c))),
        _equal(start, after_one),
        _equal(merge(before, start), after),
    ]
    if solver.exception_to(claims) is None:
        method = "by induction, as the merge is associative and agrees with the task's step"
        yield Finding(method, math.inf)


def length_by_length(
    solver: Solver, algorithm: Outputs, task: Outputs, items: Items, only_last: bool = False
) -> Iterator[Finding]:
    method = "by asking for a failing list of each length"
    for n in range(1, solver.budget.longest + 1):
        x, asked = _variables(solver, n, *axis_of(items.in_features)), slice(-only_last, None)
        given, wanted = algorithm(x, solver.reals), task(x, solver.reals)
        claim = z3.Implies(solver.allowed(x, items), _equal(given[asked], wanted[asked]))
        if (model := solver.exception_to([claim])) is not None:
            yield Finding(method, failing=fractions_in(model, x))
            return
        yield Finding(method, n)


def _variables(solver: Solver, *shape: int) -> np.ndarray:
    return np.array(z3.RealVector("x", math.prod(shape), solver.context), object).reshape(shape)


def _equal(first: np.ndarray, second: np.ndarray) -> z3.BoolRef:
    return z3.And(*(a == b for a, b in zip(first.flat, second.flat, strict=True)))
