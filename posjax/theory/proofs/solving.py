"""Proofs about algorithms on numbers. Each is a few questions to Z3."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.theory.extraction.expressions import FRACTIONS, Domain, Extreme
from posjax.theory.extraction.extracted import PARTNER, STATE, Arithmetic, X
from posjax.theory.extraction.wiring import (
    FIRST,
    LAST,
    LOWER,
    MIRROR,
    SAME,
    UPPER,
    communicate,
    steps_of,
)
from posjax.theory.proofs.meanings import Fold, Meaning
from posjax.theory.proofs.verdicts import Budget, Finding

try:
    import z3
except ImportError as error:
    raise InputError("a proof about numbers needs Z3: install the `proofs` extra") from error

_REALS = FRACTIONS._replace(
    min=np.frompyfunc(lambda a, b: z3.If(a <= b, a, b), 2, 1),
    max=np.frompyfunc(lambda a, b: z3.If(a <= b, b, a), 2, 1),
)
_BITS = Domain(bool, np.frompyfunc(z3.And, 2, 1), np.frompyfunc(z3.Or, 2, 1))
_COMPARATOR = Extreme("min", STATE, PARTNER), Extreme("max", STATE, PARTNER)
_LONGEST_TIMEOUT = 2**31  # Z3 counts milliseconds in 32 bits.


class _OutOfTime(Exception):
    pass


def by_induction(algorithm: Arithmetic, fold: Fold, budget: Budget) -> Finding:
    """After each level, a node holds the merge of the values in its range and its block.

    The wiring must bring it the merge of all the other half, from a node that surely exists.
    """
    reader, other = (LOWER, UPPER) if fold.over == "suffix" else (UPPER, LOWER)
    a, b, c, x = z3.Reals("a b c x")
    state = z3.RealVector("s", fold.size)

    def merge(earlier: Any, later: Any) -> Any:
        return algorithm.next(reader, later, earlier, _REALS)

    own, start = algorithm.next(other, a, b, _REALS), algorithm.first(x, _REALS)
    keeps, merges = own == a, own == merge(a, b)
    from_first, from_last = algorithm.wiring == (FIRST,), algorithm.wiring == (LAST,)
    if algorithm.per_example and fold.over != "suffix":
        wired = from_last or (len(algorithm.wiring) == 1 and merges)
    else:
        wired = {
            "prefix": from_last and keeps,
            "suffix": from_first and keeps,
            "all": from_first and merges,
        }[fold.over]
    claims = [
        wired,
        merge(merge(a, b), c) == merge(a, merge(b, c)),
        start == fold.last(fold.first(x, _REALS), _REALS),
        merge(fold.last(state, _REALS), start) == fold.last(fold.next(state, x, _REALS), _REALS),
    ]
    method = "by induction, as the merge is associative and agrees with the task's step"
    try:
        return Finding(method, math.inf if _exception_to(claims, budget) is None else 0)
    except _OutOfTime:
        return Finding(method)


def by_zeros_and_ones(algorithm: Arithmetic, budget: Budget) -> Finding:
    """Comparators that sort all lists of 0s and 1s sort all lists.

    Each puts the smaller value first. So they leave a sorted half as it is, and it is enough that
    each level merges two sorted halves. And a missing node acts as one that holds a 1, so a power
    of two covers the lengths below it.
    """
    found = Finding("by the 0-1 principle, as each level's comparisons merge two sorted halves")
    is_paired = set(algorithm.wiring) <= {SAME, MIRROR}
    if (algorithm.start, algorithm.steps) != (X, _COMPARATOR) or not is_paired:
        return found
    found, n = found._replace(longest=1), 2

    def compare(side: int, own: np.ndarray, partner: np.ndarray) -> np.ndarray:
        if budget.seconds_left <= 0:
            raise _OutOfTime
        return algorithm.next(side, own, partner, _BITS)

    try:
        while found.longest < budget.longest:
            bits = np.array(z3.BoolVector("x", n), object)
            level = steps_of(algorithm.wiring, n)[len(steps_of(algorithm.wiring, n // 2)) :]
            merged = communicate(algorithm.wiring, bits, compare, level)
            given = z3.And(*map(_ascends, np.split(bits, 2)))
            if (model := _exception_to([z3.Implies(given, _ascends(merged))], budget)) is not None:
                failing = [z3.is_true(model.eval(bit, model_completion=True)) for bit in bits]
                return found._replace(failing=np.array(failing, np.float64))
            found, n = found._replace(longest=n), 2 * n
    except _OutOfTime:
        pass
    return found


def length_by_length(algorithm: Arithmetic, meaning: Meaning, budget: Budget) -> Finding:
    found = Finding("by asking for a failing list of each length")
    try:
        for n in range(1, budget.longest + 1):
            x = np.array(z3.RealVector("x", n), object)
            ours, theirs = algorithm.outputs(x, _REALS), meaning(x, _REALS)
            pairs = list(zip(ours, theirs, strict=True))[-1 if algorithm.per_example else 0 :]
            if (model := _exception_to([a == b for a, b in pairs], budget)) is not None:
                failing = [model.eval(value, model_completion=True).as_fraction() for value in x]
                return found._replace(failing=np.array(failing, np.float64))
            found = found._replace(longest=n)
    except _OutOfTime:
        pass
    return found


def _ascends(bits: np.ndarray) -> Any:
    return z3.And(*map(z3.Implies, bits[:-1], bits[1:]))


def _exception_to(claims: Sequence[Any], budget: Budget) -> Any:
    """Values at which some claim fails, or None if they all always hold."""
    if (left := budget.seconds_left) <= 0:
        raise _OutOfTime
    solver = z3.Solver()
    solver.set(timeout=math.ceil(min(1000 * left, _LONGEST_TIMEOUT)))
    solver.add(z3.Not(z3.And(*claims)))
    outcome = solver.check()
    if outcome == z3.unknown:
        raise _OutOfTime
    return solver.model() if outcome == z3.sat else None
