"""Proofs about a partner network's algorithm: that it is a scan, or that it sorts."""

import math
from collections.abc import Iterator

import numpy as np

from posjax.algorithms.networks import sorting
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.proving.bounded import all_equal, real_variables
from posjax.algorithms.proving.lists import prove_on_lists
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.specifications import Specification, in_order
from posjax.algorithms.proving.verdicts import Budget, Finding, Verdict
from posjax.algorithms.symbolic.fold import Fold
from posjax.algorithms.wiring import LOWER, UPPER
from posjax.layers.looped.wiring import FIRST, LAST
from posjax.tasks.lists.prefixes import ALL, PREFIX, SUFFIX


def prove_partner_algorithm(algorithm: PartnerAlgorithm, task: object, budget: Budget) -> Verdict:
    def own_methods(specification: Specification) -> Iterator[Finding]:
        if isinstance(specification, Fold):
            yield Solver(budget).attempt(by_associativity, algorithm, specification)
        is_a_sorting_network = sorting.only_compares(algorithm) and not algorithm.per_example
        if specification is in_order and is_a_sorting_network:
            yield Solver(budget).attempt(sorting.by_bitonic_induction, algorithm)
            yield Solver(budget).attempt(sorting.level_by_level, algorithm)

    return prove_on_lists(algorithm, task, budget, own_methods)


def by_associativity(solver: Solver, algorithm: PartnerAlgorithm, fold: Fold) -> Iterator[Finding]:
    """Proves that the algorithm computes a fold, by showing that its merge is associative.

    A fold is a loop over the list that carries a state, such as a running sum. The *merge* is the
    step by which a node combines its own state with its partner's.

    The proof is by induction on the levels. Its invariant is that after each level, a node holds
    the merge of all the values in its block on which its answer depends. For a prefix scan, these
    are the values from the start of the block up to the node.

    To preserve the invariant, a node's partner must hold the merge of the whole other half of the
    block, and that partner must exist whatever the length of the list. The variable `wired` states
    that condition. The other claims given to the solver say that the merge is associative, and that
    it agrees with the fold on the first item and on each later item.
    """
    reader, other = (LOWER, UPPER) if fold.over == SUFFIX else (UPPER, LOWER)
    (a, b, c, x, *state), reals = real_variables(solver, 4 + fold.size, 1), solver.reals

    def merge(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return algorithm.next(reader, later, earlier, reals)

    own, start = algorithm.next(other, a, b, reals), algorithm.first(x, reals)
    keeps, merges = all_equal(own, a), all_equal(own, merge(a, b))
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
        all_equal(merge(merge(a, b), c), merge(a, merge(b, c))),
        all_equal(start, after_one),
        all_equal(merge(before, start), after),
    ]
    if solver.find_counterexample(claims) is None:
        method = "by induction, as the merge is associative and agrees with the task's step"
        yield Finding(method, math.inf)
