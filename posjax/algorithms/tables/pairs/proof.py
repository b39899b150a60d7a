"""Proves that a learned table computes a task's recurrence, for sequences of all lengths.

If two tables have the same corner, and their rules give the same cell from the same neighbours,
then they are equal, by induction on i + j. Z3 checks that the rules agree for all real neighbours
and items. Z3's reals have no infinity, so the cells next to an infinite border are checked as
separate cases.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import z3

from posjax.algorithms.proving.claims import shown
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.verdicts import Budget, Finding, Verdict
from posjax.algorithms.tables.pairs.algorithm import TableAlgorithm
from posjax.algorithms.tables.pairs.table import (
    ABOVE,
    CORNER,
    DIAGONAL,
    FIRST_COLUMN,
    FIRST_ROW,
    INNER,
    LEFT,
    MAIN,
    PairTable,
    read_from,
)
from posjax.algorithms.tables.rules import extreme, is_unbounded
from posjax.errors import InputError
from posjax.tasks.base import BaseTask
from posjax.tasks.pairs.reading import Alphabet, SequencePairs, read_sequence_pairs
from posjax.tasks.pairs.recurrences import Operations, PairRecurrence
from posjax.tasks.pairs.task import SequencePairTask

# How many random pairs to test, for each maximum sequence length.
_SAMPLED = {2: 64, 5: 256, 16: 256, 64: 16}
_SCALES = (1, 1e-3, 1e3)
_ROUNDING, _FLOAT32_ROUNDING = 1e-12, 1e-4


def prove_on_pairs(algorithm: TableAlgorithm, task: object, budget: Budget) -> Verdict:
    if budget.limits:
        raise InputError("between: is for tasks on one list; drop it")
    if not isinstance(task, SequencePairTask):
        if isinstance(task, BaseTask):
            raise InputError("this algorithm is on two sequences, so the task must be too")
        task = SequencePairTask(function=task, num_symbols=algorithm.table.num_symbols)  # type: ignore[arg-type]
    name, table, found = task.name or "the task", algorithm.table, Finding("")
    is_readable = isinstance(task.function, PairRecurrence)
    reads_all_items = (
        table.alphabet.is_open if task.num_symbols else table.alphabet == Alphabet(None)
    )
    if is_readable and reads_all_items:
        found = Solver(budget).attempt(_by_induction, table, task.function)
    # Test on samples even after a proof, in case the proof method has a bug.
    for pairs in _samples(task):
        if (refutation := _refutation(algorithm, task, name, pairs)) is not None:
            return refutation
    if not is_readable:
        return Verdict(
            f"Undecided: the extracted algorithm agrees with {name} on random pairs, but a prover "
            "cannot read a function."
        )
    if found.longest < math.inf:
        cause = "the time ran out" if budget.seconds_left <= 0 else "no proof method applies"
        return Verdict(f"Undecided: no pair was found on which the algorithm fails, but {cause}.")
    items = "any symbols" if task.num_symbols else "real numbers"
    text = (
        f"Proved for every two lengths: the extracted algorithm computes {name} on all sequences "
        f"of {items}.\nThe proof is {found.method}. It is of the algorithm, over the reals."
    )
    return Verdict(text, True, math.inf)


def _by_induction(solver: Solver, table: PairTable, task: PairRecurrence) -> Iterator[Finding]:
    scores = [value for score in table.scores.values() for value in score.values]
    if table.names != [MAIN] or table.takes_root or table.if_empty is not None:
        return
    if table.answer != MAIN or any(map(is_unbounded, scores)):
        return
    reals = solver.reals
    above, left, diagonal, a, b = z3.Reals("above left diagonal a b", solver.context)
    zero, one = reals.number(0), reals.number(1)
    operations = Operations(
        min=functools.partial(extreme, "min", domain=reals),
        max=functools.partial(extreme, "max", domain=reals),
        differ=lambda a, b: z3.If(a == b, zero, one),
    )
    scored = {n: z3.If(a == b, *map(reals.number, s.values)) for n, s in table.scores.items()}

    def ours(region: str, **neighbours: Any) -> Any:
        known = {read_from(MAIN, neighbour): value for neighbour, value in neighbours.items()}
        return table.cell(region, known | scored | table.features(region, a, b, reals), reals)[0]

    # Each entry of `steps` is a pair (before, after). If a cell in the first row or column holds
    # `before`, the task's recurrence gives `after` for the next cell along that border.
    if math.isinf(task.gap):
        steps = [(zero, task.gap), (task.gap, task.gap)]
    elif task.gap:
        steps = [(above, above + reals.number(task.gap))]
    else:
        steps = [(zero, zero)]
    claims = [_same(ours(CORNER), zero)]
    for before, after in steps:
        claims.append(_same(ours(FIRST_COLUMN, **{ABOVE: before}), after))
        claims.append(_same(ours(FIRST_ROW, **{LEFT: before}), after))
    cases = [(above, left, diagonal)]
    # If the borders are infinite, the cells next to them have infinite neighbours. Add three cases:
    # cell (1, 1), the other cells of row 1, and the other cells of column 1.
    if math.isinf(border := task.gap):
        cases += [(border, border, zero), (border, left, border), (above, border, border)]
    for case in cases:
        theirs = task.step(operations, *case, a, b)
        neighbours = dict(zip((ABOVE, LEFT, DIAGONAL), case, strict=True))
        # The cases assume that inner cells are finite, so the claim must establish that too.
        claims.append(not is_unbounded(theirs) and _same(ours(INNER, **neighbours), theirs))
    if solver.find_counterexample(claims) is None:
        method = "by induction on i + j, as its borders and its step are the task's recurrence"
        yield Finding(method, math.inf)


def _same(ours: Any, theirs: Any) -> Any:
    if is_unbounded(ours) or is_unbounded(theirs):
        return is_unbounded(ours) and is_unbounded(theirs) and ours == theirs
    return ours == theirs


def _samples(task: SequencePairTask) -> Iterator[SequencePairs]:
    rng = np.random.default_rng(0)
    scales = _SCALES[:1] if task.num_symbols or task.sampler else _SCALES
    for scale, (n, count) in itertools.product(scales, _SAMPLED.items()):
        pairs = task.draw_ragged(rng, count, n)
        if not task.num_symbols:
            pairs = pairs._replace(a=scale * np.float64(pairs.a), b=scale * np.float64(pairs.b))
        yield pairs


def _refutation(
    algorithm: TableAlgorithm, task: SequencePairTask, name: str, pairs: SequencePairs
) -> Verdict | None:
    """Returns a verdict with the shortest of `pairs` on which the algorithm fails, or None."""
    try:
        wanted = task.evaluate(pairs)
    except InputError:  # A pair that the task refuses is not a counterexample.
        return None
    order = np.argsort(pairs.a_length + pairs.b_length, kind="stable")
    for index in order:
        try:
            read_sequence_pairs(*pairs.pair(index), None, algorithm.table.alphabet)
        except InputError as error:
            return _refuted(pairs.pair(index), f"cannot run ({error})")
    given = algorithm(pairs.a, pairs.b, lengths=(pairs.a_length, pairs.b_length))
    tolerance = _ROUNDING if isinstance(task.function, PairRecurrence) else _FLOAT32_ROUNDING
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    is_wrong = ~np.isclose(given, wanted, 0, tolerance * size) & ~np.isnan(wanted)
    for index in order[is_wrong[order]][:1]:
        outcome = f"gives {given[index]:.15g}, and {name} gives {wanted[index]:.15g}"
        return _refuted(pairs.pair(index), outcome)
    return None


def _refuted(pair: tuple[np.ndarray, np.ndarray], outcome: str) -> Verdict:
    # `Verdict` expects one array, but this counterexample is a tuple of two.
    counterexample = cast(np.ndarray, pair)
    text = f"Refuted: on {shown(counterexample)} the extracted algorithm {outcome}."
    return Verdict(text, counterexample=counterexample)
