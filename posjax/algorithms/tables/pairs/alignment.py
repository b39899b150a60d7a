"""Traceback: finds an optimal alignment by following each cell's choice back through the table.

A cell holds one or more named values, called registers. The main one is d (see `table.py`).
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from posjax.algorithms.symbolic.expressions import Expression, Extreme, Linear
from posjax.algorithms.tables.pairs.table import (
    CORNER,
    FIRST_COLUMN,
    FIRST_ROW,
    INNER,
    MAIN,
    OFFSETS,
    PairTable,
    gap_rule,
    read_from,
)
from posjax.algorithms.tables.rules import evaluate, operands_of, parts_in, variables_in
from posjax.errors import InputError
from posjax.protocols.domains import FLOATS

Column: TypeAlias = tuple[int | None, int | None]  # An index into a and one into b. None is a gap.


def optimal_alignment(table: PairTable, a: np.ndarray, b: np.ndarray) -> list[Column]:
    """Aligns two unpadded sequences. On a tie, it prefers aligning two items to leaving a gap."""
    choices, cells = _Choices(table), table.filled(a[None], b[None])
    if not table.num_symbols:
        a, b = a.astype(float), b.astype(float)
    i, j = len(a), len(b)

    def known_at(i: int, j: int) -> tuple[str, dict[str, float]]:
        region = (INNER if j else FIRST_COLUMN) if i else (FIRST_ROW if j else CORNER)
        known = table.operands(region, cells, a[None], b[None], i, j)
        known |= dict(zip(table.names, cells[:, :, i, j], strict=True))
        return region, {name: value.item() for name, value in known.items()}

    _, last = known_at(i, j)
    if not np.isfinite(evaluate(table.answer, last, FLOATS)):
        raise InputError("these two sequences have no alignment, as their answer is infinite")
    # Time warping has no gaps: when it advances in only one sequence, it aligns the current item of
    # the other sequence again.
    inner = table.rules(INNER)[MAIN]
    has_gaps = any(gap_rule(inner, side, table.scores) for side in (FIRST_COLUMN, FIRST_ROW))
    columns: list[Column] = []
    source, has_begun = choices.source(table.answer, last), False
    while source is not None and (has_gaps or not has_begun or (i and j)):
        register, down, across = choices.moves[source]
        # In local alignment, the answer is read from a register that holds the best d so far. The
        # traceback first follows that register to the cell whose d was the best, which is where the
        # alignment ends. It records no columns until it gets there.
        if has_begun and (down or across):
            columns.append(
                (i - 1 if down or not has_gaps else None, j - 1 if across or not has_gaps else None)
            )
        i, j, has_begun = i - down, j - across, has_begun or register == MAIN
        region, known = known_at(i, j)
        source = choices.source(table.rules(region)[register], known)
    # If leading gaps cost nothing, the traceback of a global alignment can stop before it reaches
    # cell (0, 0). Add those gaps.
    if table.answer == MAIN and has_gaps and not choices.can_restart:
        columns += [(at, None) for at in reversed(range(i))]
        columns += [(None, at) for at in reversed(range(j))]
    return columns[::-1]


class _Choices:
    """Works out which operand won a rule's min or max, and so which cell to trace back to.

    Attributes:
        moves: maps each variable that reads a register to (the register's name, rows up, columns to
            the left). For example, "d_above" maps to ("d", 1, 0).
        can_restart: whether an inner cell's min or max has a constant operand, like the 0 of local
            alignment. An alignment can then begin at any cell.
    """

    def __init__(self, table: PairTable) -> None:
        self.moves = {name: (name, 0, 0) for name in table.names}
        for name in table.names:
            self.moves |= {read_from(name, side): (name, *back) for side, back in OFFSETS.items()}
        parts = list(parts_in(table.rules(INNER)[MAIN]))
        extremes = [part for part in parts if isinstance(part, Extreme)]
        self._picks = {e.pick for e in extremes if len(self._reading_cells(operands_of(e))) > 1}
        self.can_restart = any(not variables_in(o) for e in extremes for o in operands_of(e))
        sums = ([term for _, term in part.terms] for part in parts if isinstance(part, Linear))
        if len(self._picks) > 1 or any(len(self._reading_cells(terms)) > 1 for terms in sums):
            raise InputError("this table's answer is not that of one best path through it")

    def source(self, rule: Expression, known: Mapping[str, Any]) -> str | None:
        """Returns the variable that the rule chose, or None if the path begins here."""
        if isinstance(rule, str):
            return rule if rule in self.moves else None
        if isinstance(rule, Linear):
            paths = self._reading_cells([term for _, term in rule.terms])
            return self.source(paths[0], known) if paths else None
        options = operands_of(rule)
        if self._picks and rule.pick not in self._picks:
            # This min or max only combines costs along a path, as in the Fréchet distance, and does
            # not choose a move.
            options = self._reading_cells(options) or options
        value = evaluate(rule, known, FLOATS)
        winners = [option for option in options if evaluate(option, known, FLOATS) == value]
        sources = [self.source(option, known) for option in winners or options]
        return min(sources, key=self._preference)

    def _preference(self, source: str | None) -> int:
        """Ranks tied choices, lowest first.

        The first preference is to begin the alignment at this cell. The second is another register
        of the same cell, and the third is the diagonal neighbour. The neighbours above and to the
        left come last.
        """
        if source is None:
            return 0
        return {(0, 0): 1, (1, 1): 2}.get(self.moves[source][1:], 3)

    def _reading_cells(self, rules: list[Expression]) -> list[Expression]:
        return [rule for rule in rules if variables_in(rule) & self.moves.keys()]
