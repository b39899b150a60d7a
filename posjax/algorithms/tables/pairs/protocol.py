"""Writes a dynamic program on two sequences as a `Protocol`.

Machine i holds row i + 1 of the table, and each round fills one anti-diagonal.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from posjax.algorithms.scans.protocols import looked_up
from posjax.algorithms.tables.pairs.items import EQUALITY, SymbolScore, cases_of
from posjax.algorithms.tables.pairs.table import (
    ABOVE,
    CORNER,
    FIRST_COLUMN,
    FIRST_ROW,
    INNER,
    LEFT,
    NEIGHBOURS,
    OFFSETS,
    REGIONS,
    PairTable,
    read_from,
)
from posjax.algorithms.tables.rounds import WORDS, Held, Job, Value, gathered, run_round
from posjax.algorithms.tables.rules import evaluate, is_unbounded
from posjax.errors import InputError
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import LARGEST_WHOLE, Word, minimum

_LARGEST_OPEN_SYMBOL = LARGEST_WHOLE // 2  # This exceeds every Unicode code point.


def table_protocol(table: PairTable, n: int) -> Protocol:
    """Returns a protocol whose inputs are two sequences, a and b, of n items each.

    Machine i outputs the answer for a[: i + 1] and all of b.
    """
    if table.takes_root or any(is_unbounded(v) for s in table.scores.values() for v in s.values):
        raise InputError("a protocol is piecewise linear, so it has no root and no infinite score")
    protocol = Protocol(n)
    a, b = _side(protocol, table, "a"), _side(protocol, table, "b")
    steps = {region: functools.partial(_cell, table, region) for region in REGIONS}
    cells: dict[tuple[int, int], list[Value]] = {}

    def compute(region: str, places: Mapping[int, tuple[int, int]]) -> None:
        """Computes one cell on each machine in `places`, which maps a machine to its (i, j)."""
        jobs, wanted = {}, table.variables(region)
        for machine, (i, j) in places.items():
            operands: dict[str, Value] = {}
            for neighbour in NEIGHBOURS[region]:
                down, across = OFFSETS[neighbour]
                for name, value in zip(table.names, cells[i - down, j - across], strict=True):
                    operands[read_from(name, neighbour)] = value
            reads_items = wanted - operands.keys() - set(table.names)
            operands = {name: value for name, value in operands.items() if name in wanted}
            if reads_items and ABOVE in NEIGHBOURS[region]:
                operands["a"] = Held(a, i - 1)
            if reads_items and LEFT in NEIGHBOURS[region]:
                operands["b"] = Held(b, j - 1)
            jobs[machine] = Job(steps[region], operands)
        cells.update({places[at]: cell for at, cell in run_round(protocol, jobs).items()})

    compute(CORNER, {0: (0, 0)})
    for k in range(1, n + 1):
        compute(FIRST_COLUMN, {k - 1: (k, 0)})
        compute(FIRST_ROW, {k - 1: (0, k)})
    for total in range(2, 2 * n + 1):
        rows = range(max(1, total - n), min(n + 1, total))
        compute(INNER, {i - 1: (i, total - i) for i in rows})
    last = {name: {i: cells[i + 1, n][at] for i in range(n)} for at, name in enumerate(table.names)}
    if any(is_unbounded(value) for values in last.values() for value in values.values()):
        raise InputError("some of this table's answers are infinite, which no word can be")
    protocol.output(evaluate(table.answer, gathered(protocol, last), WORDS))
    return protocol


def _side(protocol: Protocol, table: PairTable, name: str) -> Word:
    if not table.num_symbols:
        return protocol.input(name)
    if table.alphabet.is_open:
        return protocol.input(name, bound=_LARGEST_OPEN_SYMBOL, whole=True)
    symbols = protocol.input(name, bound=table.num_symbols - 1, whole=True)
    protocol.flag(-symbols, f"has a negative symbol in {name}")
    return symbols


def _cell(table: PairTable, region: str, operands: Mapping[str, Any]) -> list[Any]:
    a, b = operands.get("a"), operands.get("b")
    known = {**operands, **table.features(region, a, b, WORDS)}
    for name in sorted(table.variables(region) & table.scores.keys()):
        known[name] = _score(table.scores[name], a, b, table.num_symbols or 0)
    return table.cell(region, known, WORDS)


def _score(score: SymbolScore, a: Any, b: Any, num_symbols: int) -> Word | float:
    values = np.array(score.values, float)
    if score.kind == EQUALITY:
        return minimum(1, abs(a - b)) * float(values[1] - values[0]) + float(values[0])
    return looked_up(values, cases_of(score.kind, a, b, num_symbols))
