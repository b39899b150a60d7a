"""Learning a table from observed cells, with no gradient step.

The rule for the main register d is found by regression on the neighbouring cells. If no such rule
fits, the cells above and to the left are replaced by running extremes of their column and row,
which change by a constant (the drift) at each step. That is how Gotoh's algorithm makes extending a
gap cheaper than opening one.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.symbolic.expressions import Expression, Extreme, linear
from posjax.algorithms.tables.pairs.items import SymbolScore
from posjax.algorithms.tables.pairs.learning.observing import Observed
from posjax.algorithms.tables.pairs.learning.regression import Rows, fit_rule
from posjax.algorithms.tables.pairs.table import (
    ABOVE,
    FIRST_COLUMN,
    FIRST_ROW,
    INNER,
    LEFT,
    MAIN,
    NEIGHBOURS,
    OFFSETS,
    PairTable,
    TableRegister,
    gap_rule,
    read_from,
    simple_number,
)
from posjax.algorithms.tables.rules import constant_rule, evaluate
from posjax.protocols.domains import FLOATS

_Borders: TypeAlias = tuple[Expression, Expression, Expression]
_PICKS: tuple[Literal["max", "min"], ...] = "max", "min"
_AXES = {ABOVE: 1, LEFT: 2}
_ROUNDING = 1e-5  # As a share of the largest cell. It allows for a function in float32.


class RunningExtreme(NamedTuple):
    """A register that keeps the best d so far, plus a drift for each step in each direction."""

    name: str
    pick: Literal["max", "min"]
    drifts: Mapping[str, Fraction]

    def register(self) -> TableRegister:
        rule: Expression = MAIN
        for neighbour, drift in self.drifts.items():
            carried = linear((Fraction(1), read_from(self.name, neighbour)), constant=drift)
            rule = Extreme(self.pick, rule, carried)
        return TableRegister.from_inner(self.name, rule)

    def of(self, cells: np.ndarray) -> np.ndarray:
        """Computes it from tables of d, [count, m + 1, n + 1]."""
        accumulate = (np.maximum if self.pick == "max" else np.minimum).accumulate
        for neighbour, drift in self.drifts.items():
            drifted = float(drift) * np.indices(cells.shape)[_AXES[neighbour]]
            cells = accumulate(cells - drifted, axis=_AXES[neighbour]) + drifted
        return cells


def fit_table(observed: Sequence[Observed], num_symbols: int | None) -> PairTable | None:
    """Returns a table whose d is the observed cells, on every pair that has no empty side."""
    whole = [each for each in observed if each.has_borders]
    for memories in ({}, *_gap_memories(whole)):
        scores: dict[str, SymbolScore] = {}
        inner = fit_rule(INNER, _rows(INNER, observed, memories), num_symbols, scores)
        if inner is None:
            continue
        others = [memory.register() for memory in memories.values()]
        for borders, all_scores in _borders(whole, memories, num_symbols, inner, scores):
            registers = TableRegister(MAIN, *borders, inner), *others
            table = PairTable(num_symbols, registers, all_scores)
            if all(_agree(table.filled(each.a, each.b)[0], each.cells) for each in whole):
                return table
    return None


def with_answer(table: PairTable, answers: Sequence[Observed]) -> PairTable | None:
    """Finds how the function's own answers follow from d: its last cell, or the best of several."""
    whole = [each for each in answers if each.has_borders]
    tables = [table.filled(each.a, each.b)[0] for each in whole]
    for extremes, answer, takes_root in _readouts():
        given = []
        for cells in tables:
            known = {MAIN: cells, **{extreme.name: extreme.of(cells) for extreme in extremes}}
            with np.errstate(invalid="ignore"):
                result = evaluate(answer, known, FLOATS)
                given.append(np.sqrt(result) if takes_root else result)
        if all(_agree(ours, each.cells) for ours, each in zip(given, whole, strict=True)):
            return dataclasses.replace(
                table,
                registers=(*table.registers, *(extreme.register() for extreme in extremes)),
                answer=answer,
                takes_root=takes_root,
                if_empty=_answer_if_empty(given[0], whole[0].cells),
            )
    return None


def _readouts() -> Iterator[tuple[list[RunningExtreme], Expression, bool]]:
    """Yields the registers that a readout adds, its rule, and whether it takes the root."""
    yield [], MAIN, False
    yield [], MAIN, True
    zero = Fraction(0)
    for pick in _PICKS:
        in_row = RunningExtreme("best_in_row", pick, {LEFT: zero})
        in_column = RunningExtreme("best_in_column", pick, {ABOVE: zero})
        anywhere = RunningExtreme("best", pick, {ABOVE: zero, LEFT: zero})
        for extreme in (in_row, in_column, anywhere):
            yield [extreme], extreme.name, False
        yield [in_row, in_column], Extreme(pick, in_row.name, in_column.name), False


def _gap_memories(observed: Sequence[Observed]) -> Iterator[dict[str, RunningExtreme]]:
    """Yields the running extremes to read in place of the cells above and to the left.

    The cost of a gap of length k is estimated as the most that d worsens between two cells that are
    k apart in a row or column. The drift is the cost of extending a gap by one, so it is the
    estimate for k = 2 minus the estimate for k = 1.
    """
    for pick in _PICKS:
        memories, is_affine = {}, False
        for name, neighbour in (("down", ABOVE), ("across", LEFT)):
            lines = [np.moveaxis(each.cells, _AXES[neighbour], 0) for each in observed]
            with np.errstate(invalid="ignore"):
                changes = [
                    np.concatenate([(x[k:] - x[:-k]).ravel() for x in lines]) for k in (1, 2)
                ]
            if not all(len(each) and np.isfinite(each).all() for each in changes):
                return
            one, two = (each.min() if pick == "max" else each.max() for each in changes)
            is_affine |= not np.isclose(two, 2 * one)
            memories[neighbour] = RunningExtreme(name, pick, {neighbour: as_fraction(two - one)})
        if is_affine:
            yield memories


def _rows(
    region: str, observed: Sequence[Observed], memories: Mapping[str, RunningExtreme]
) -> Rows:
    """Skips inner cells next to a border, as a function may treat empty input specially."""
    parts = []
    for each in observed:
        m, n = each.a.shape[1], each.b.shape[1]
        rows, columns = {
            FIRST_COLUMN: (slice(1, m + 1), slice(0, 1)),
            FIRST_ROW: (slice(0, 1), slice(1, n + 1)),
            INNER: (slice(2, m + 1), slice(2, n + 1)),
        }[region]
        pair, i, j = np.mgrid[: len(each.a), rows, columns].reshape(3, -1)
        neighbours = {}
        for neighbour in NEIGHBOURS[region]:
            memory, (down, across) = memories.get(neighbour), OFFSETS[neighbour]
            name, cells = (memory.name, memory.of(each.cells)) if memory else (MAIN, each.cells)
            neighbours[read_from(name, neighbour)] = cells[pair, i - down, j - across]
        parts.append(
            Rows(neighbours, each.a[pair, i - 1], each.b[pair, j - 1], each.cells[pair, i, j])
        )
    joined = {
        name: np.concatenate([p.neighbours[name] for p in parts]) for name in parts[0].neighbours
    }
    return Rows(joined, *(np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[1:]))


def _borders(
    observed: Sequence[Observed],
    memories: Mapping[str, RunningExtreme],
    num_symbols: int | None,
    inner: Expression,
    scores: Mapping[str, SymbolScore],
) -> Iterator[tuple[_Borders, dict[str, SymbolScore]]]:
    """Yields rules for the corner, the first column and the first row, with all scores in use.

    The first candidates are fitted to the function's answers for an empty sequence. Those may be
    missing, or may differ from what its recurrence starts with. So the next candidates use the
    inner rule's own gap costs, and the last are constants.
    """
    corner, more_scores = observed[0].cells[0, 0, 0], dict(scores)
    column, row = (
        fit_rule(region, _rows(region, observed, memories), num_symbols, more_scores)
        for region in (FIRST_COLUMN, FIRST_ROW)
    )
    if column is not None and row is not None:
        start = constant_rule(as_fraction(corner) if np.isfinite(corner) else 0)
        yield (start, column, row), more_scores
    column, row = gap_rule(inner, FIRST_COLUMN, scores), gap_rule(inner, FIRST_ROW, scores)
    if column is not None and row is not None:
        yield (constant_rule(0), column, row), dict(scores)
    for column, row in itertools.product(map(constant_rule, (math.inf, -math.inf, 0)), repeat=2):
        yield (constant_rule(0), column, row), dict(scores)


def _answer_if_empty(given: np.ndarray, wanted: np.ndarray) -> Fraction | float | None:
    """Returns the function's one answer for an empty sequence, if the borders do not give it."""
    ours, theirs = (np.r_[cells[:, 0].ravel(), cells[:, :, 0].ravel()] for cells in (given, wanted))
    ours, theirs = ours[~np.isnan(theirs)], theirs[~np.isnan(theirs)]
    if len(np.unique(theirs)) != 1 or np.allclose(ours, theirs):
        return None
    return simple_number(theirs[0])


def _agree(given: np.ndarray, wanted: np.ndarray) -> bool:
    given, wanted = given[:, 1:, 1:], wanted[:, 1:, 1:]
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.isclose(given, wanted, rtol=0, atol=_ROUNDING * size).all())
