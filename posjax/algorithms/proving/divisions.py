"""Proves that a fold never divides by zero, so that its result is defined on every list."""

import math
import time

from posjax.algorithms.proving.bounded import length_by_length
from posjax.algorithms.proving.invariants import by_invariant
from posjax.algorithms.proving.pairs import LONG_SEARCH, SHORT_SEARCH, Pair, by_search
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.verdicts import Budget, Finding, Items
from posjax.algorithms.symbolic.fold import BuiltFold, Fold


def where_defined(fold: Fold, items: Items, budget: Budget) -> Finding:
    """Finds the length up to which the fold never divides by zero, or a list on which it does."""
    if (flags := fold.zero_divisions) is None:
        return Finding("", math.inf)
    # Use at most half of the remaining time. The main proof needs the rest.
    budget = budget._replace(deadline=time.monotonic() + budget.seconds_left / 2)
    never = BuiltFold(lambda *_: 0, start=0, in_features=fold.in_features)
    pair = Pair(flags, never)
    if items.num_symbols and _is_settled(found := by_search(pair, budget, SHORT_SEARCH)):
        return found

    if _is_settled(found := Solver(budget).attempt(by_invariant, pair, items)):
        return found
    if items.num_symbols:
        return by_search(pair, budget, LONG_SEARCH)
    return Solver(budget).attempt(length_by_length, never.outputs, flags.outputs, items)


def _is_settled(finding: Finding) -> bool:
    return finding.failing is not None or finding.longest == math.inf
