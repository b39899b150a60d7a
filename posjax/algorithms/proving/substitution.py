"""Proves that two folds agree, when the state of one is a polynomial in the state of the other.

For example, one fold may keep a sum of squares, while the other keeps the count, the mean and m2,
the sum of squared deviations. Then the sum of squares equals `m2 + count * mean^2`.

Such polynomials are fitted to runs on random lists, and substituted for one fold's state. The
induction step then becomes an identity that Z3 checks quickly. If the same equations were stated as
an invariant between the two states, as in `invariants.py`, Z3 would time out.
"""

import math
from collections.abc import Iterator

import numpy as np
import z3

from posjax.algorithms.probing.features import (
    Feature,
    feature_of,
    highest_degree,
    monomials,
)
from posjax.algorithms.probing.regression import simplified, sparse_fit
from posjax.algorithms.proving.pairs import Pair
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.verdicts import Finding, Items
from posjax.algorithms.symbolic.fold import Columns, Fold
from posjax.protocols.domains import FLOATS

_LISTS, _LENGTH = 64, 10
_MOST_MONOMIALS, _HIGHEST_DEGREE = 260, 5
_TOLERANCE, _NEGLIGIBLE = 1e-9, 1e-6


def by_substitution(solver: Solver, pair: Pair, items: Items) -> Iterator[Finding]:
    rng, (low, high, _) = np.random.default_rng(0), np.transpose(items.ranges)
    lists = rng.uniform(low[:, None], high[:, None], (_LENGTH, items.in_features or 1, _LISTS))
    folds = pair.task, pair.algorithm
    with np.errstate(all="ignore"):
        runs = [fold.states(lists, FLOATS).reshape(fold.size, -1).T for fold in folds]
    if not all(np.isfinite(run).all() for run in runs):
        return
    for free, bound in (1, 0), (0, 1):
        polynomials = _polynomials(runs[free], runs[bound])
        if polynomials and _is_inductive(
            solver, items, folds[free], folds[bound], runs[free], *polynomials
        ):
            method = "by induction, on polynomials between its state and the task's that Z3 checks"
            yield Finding(method, math.inf)
            return


def _polynomials(states: np.ndarray, others: np.ndarray) -> tuple[list[Feature], np.ndarray] | None:
    """Fits each column of `others` as a polynomial in the columns of `states` [count, size].

    It returns the monomials and each polynomial's coefficients, or None if no polynomials of low
    degree fit.
    """
    size, scales = states.shape[1], np.abs(others).max(axis=0) + 1
    for degree in range(1, highest_degree(size, _MOST_MONOMIALS, _HIGHEST_DEGREE) + 1):
        if fit := sparse_fit(monomials(size, degree), states, others / scales, _TOLERANCE):
            factors = fit.coefficients * scales
            return fit.features, simplified(
                factors * (np.abs(factors) > _NEGLIGIBLE), _NEGLIGIBLE
            ).T
    return None


def _is_inductive(
    solver: Solver,
    items: Items,
    free: Fold,
    bound: Fold,
    seen: np.ndarray,
    features: list[Feature],
    factors: np.ndarray,
) -> bool:
    """Checks by induction that the polynomials map the state of `free` to the state of `bound`.

    It also checks that the two folds then have the same outputs. `features` are the monomials, and
    `factors` their coefficients.

    `seen` holds sampled states of `free`. A component that is a non-negative integer in all of them
    is treated as a count. The induction hypothesis includes a lower bound on each count, so that
    bound is proved as well. The bound is 1 if the count is at least 1 in every sample, and
    otherwise 0.
    """
    reals, zero = solver.reals, solver.number(0)
    x = np.array(z3.RealVector("x", items.in_features or 1, solver.context), object)
    state = list(np.array(z3.RealVector("s", free.size, solver.context), object)[:, None])
    item, is_count = list(x[:, None]), ((seen % 1 == 0) & (seen >= 0)).all(axis=0)
    least = {at: int(seen[:, at].min() >= 1) for at in np.flatnonzero(is_count).tolist()}

    def mapped(state: Columns) -> list[np.ndarray]:
        values = [feature_of(feature, [column[0] for column in state]) for feature in features]
        totals = (
            sum((solver.number(f) * v for f, v in zip(row, values, strict=True) if f), zero)
            for row in factors.tolist()
        )
        return [np.array([total], object) for total in totals]

    def equal(a: Columns, b: Columns) -> list[z3.BoolRef]:
        return [ours[0] == theirs[0] for ours, theirs in zip(a, b, strict=True)]

    def are_counts(state: Columns) -> list[z3.BoolRef]:
        return [state[at][0] >= lowest for at, lowest in least.items()]

    first, after = free.first(item, reals), free.next(state, item, reals)
    claims = [
        *are_counts(first),
        *are_counts(after),
        *equal(bound.first(item, reals), mapped(first)),
        *equal(bound.next(mapped(state), item, reals), mapped(after)),
        *equal(bound.last(mapped(state), reals), free.last(state, reals)),
    ]
    assumed = z3.And(solver.allowed(x, items), *are_counts(state), solver.context)
    return all(solver.find_counterexample([z3.Implies(assumed, each)]) is None for each in claims)
