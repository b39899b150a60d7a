"""Learns a table's rules from the observed values of its cells, without gradient descent.

The rule for the main value d of a cell is found by regression on the neighbouring cells. If no such
rule fits, the fit is tried again with other operands. The cell above is replaced by a running
maximum (or minimum) down the column, and the cell to the left by one along the row. Each of these
running values changes by a constant, the *drift*, at every step. That is how Gotoh's algorithm for
affine gaps makes extending a gap cheaper than opening one.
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
# The tolerance for comparing cells, as a fraction of the largest cell. It allows for a function
# that computes in float32.
_ROUNDING = 1e-5


class RunningExtreme(NamedTuple):
    """An extra value in each cell (a register) that holds a running maximum or minimum of d.

    `drifts` names the neighbours that the value is carried from, each with a constant that is added
    on the way. For example, with `pick="max"` and `drifts={LEFT: -1}`, the register is
    `r[i, j] = max(d[i, j], r[i, j - 1] - 1)`.
    """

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
        """Computes this register in every cell, from the values of d [count, m + 1, n + 1]."""
        accumulate = (np.maximum if self.pick == "max" else np.minimum).accumulate
        for neighbour, drift in self.drifts.items():
            drifted = float(drift) * np.indices(cells.shape)[_AXES[neighbour]]
            cells = accumulate(cells - drifted, axis=_AXES[neighbour]) + drifted
        return cells


def fit_table(observed: Sequence[Observed], num_symbols: int | None) -> PairTable | None:
    """Fits a table whose main value d matches every observed cell, or returns None.

    The first row and column need not match. They hold the answers for an empty sequence, which the
    function may treat as a special case.
    """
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
    """Returns the table with a rule for its final answer, or None if no such rule fits.

    The answer may be d in the last cell, or its square root. It may also be the best d in the last
    row, in the last column, in both, or in the whole table.
    """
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
    """Yields the candidate ways to get the final answer from the table.

    Each is a tuple: the extra registers that it needs, the answer as an expression in the last
    cell's registers, and whether to take the square root of that expression.
    """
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
    """Yields running maxima or minima for an affine gap cost, if the cells suggest such a cost.

    Each dict has the keys `ABOVE` and `LEFT`. Its values are the running maxima or minima that the
    rule reads from those two neighbours, instead of reading their d.

    To estimate the cost of a gap of length k, take all pairs of cells that are k apart in a row or
    column, and find the pair between which d gets worse by the most. The drift is the cost of
    extending a gap by one, so it is the estimate for k = 2 minus the estimate for k = 1.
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
    """Collects the regression data for one region: each cell's operands and its observed value.

    Inner cells next to the first row or column are left out. They read the function's answers for
    an empty sequence, which the function may treat as a special case.
    """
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
    """Yields candidate rules for the corner, the first column and the first row.

    Each candidate comes with a dict of all the symbol scores (see `items.py`) that the table would
    need, including those of the inner rule.

    The first candidate is fitted to the function's answers for an empty sequence. Those answers may
    be missing, or may differ from the values that the function's recurrence starts with. So the
    next candidate uses the inner rule's own gap costs, and the remaining ones are constants.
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
    """Returns the constant that the function answers when either sequence is empty.

    Returns None if those answers are not all the same, or if the table's first row and column
    already give them. `given` holds the table's answers, and `wanted` the function's.
    """
    ours, theirs = (np.r_[cells[:, 0].ravel(), cells[:, :, 0].ravel()] for cells in (given, wanted))
    ours, theirs = ours[~np.isnan(theirs)], theirs[~np.isnan(theirs)]
    if len(np.unique(theirs)) != 1 or np.allclose(ours, theirs):
        return None
    return simple_number(theirs[0])


def _agree(given: np.ndarray, wanted: np.ndarray) -> bool:
    given, wanted = given[:, 1:, 1:], wanted[:, 1:, 1:]
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.isclose(given, wanted, rtol=0, atol=_ROUNDING * size).all())
