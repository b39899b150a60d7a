"""Fits the rule that computes a cell's main value d, from observed operands and results.

Each region of the table (the first column, the first row and the inner cells) has its own rule.
"""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from posjax.algorithms.steps.max_min import Form, MaxMin, Numbers
from posjax.algorithms.steps.regression import fit_best_operand, fit_max_min, fits
from posjax.algorithms.symbolic.expressions import Expression
from posjax.algorithms.tables.pairs.items import (
    EQUALITY,
    FEATURES,
    OF_A,
    OF_B,
    OF_BOTH,
    SymbolScore,
    cases_of,
)
from posjax.algorithms.tables.pairs.learning.observing import MOST_SCORED_SYMBOLS
from posjax.algorithms.tables.pairs.table import FIRST_COLUMN, FIRST_ROW, INNER, simple_number
from posjax.algorithms.tables.rules import constant_rule
from posjax.protocols.domains import FLOATS

# For each region, the ways in which its rule may depend on the items, simplest first: sets of
# features if the items are numbers, and kinds of score if they are symbols (see `items.py`).
_FEATURES_TO_TRY: dict[str, list[tuple[str, ...]]] = {
    FIRST_COLUMN: [(), ("size_of_a",), ("a",)],
    FIRST_ROW: [(), ("size_of_b",), ("b",)],
    INNER: [
        ("distance",),
        ("squared_distance",),
        ("distance", "size_of_a", "size_of_b"),
        ("a", "b"),
        ("product", "a", "b"),
    ],
}
_KINDS_TO_TRY: dict[str, list[str | None]] = {
    FIRST_COLUMN: [None, OF_A],
    FIRST_ROW: [None, OF_B],
    INNER: [EQUALITY, OF_BOTH],
}
_SCORE_NAMES = {EQUALITY: "match_score", OF_A: "a_score", OF_B: "b_score", OF_BOTH: "score"}
# Stands in for an infinite score, as the constants of a `Form` (an affine function) must be finite.
_FORBIDDING = Fraction(2**100)
# A move is one operand of a rule's min or max. If a move attains the cell's value in less than this
# fraction of the cells, those matches may be coincidences.
_RARE = 0.02


class Rows(NamedTuple):
    """The regression data for one region. Every array has one entry for each observed cell.

    `neighbours` holds the values that the cell reads, by variable name. `a` and `b` are the cell's
    two items, and `targets` is its observed value.
    """

    neighbours: Mapping[str, np.ndarray]
    a: np.ndarray
    b: np.ndarray
    targets: np.ndarray


def fit_rule(
    region: str, rows: Rows, num_symbols: int | None, scores: dict[str, SymbolScore]
) -> "Expression | None":
    """Returns a rule that reproduces every finite cell, or None if none is found.

    Any new symbol scores that the rule reads are added to `scores`, in place.
    """
    if len(distinct := np.unique(rows.targets)) == 1 and not np.isnan(distinct[0]):
        return constant_rule(simple_number(distinct[0]))
    is_finite = np.isfinite([rows.targets, *rows.neighbours.values()]).all(axis=0)
    neighbours = {name: values[is_finite] for name, values in rows.neighbours.items()}
    rows = Rows(neighbours, *(array[is_finite] for array in rows[1:]))
    if num_symbols:
        return _rule_on_symbols(region, rows, num_symbols, scores)
    a, b = rows.a.astype(float), rows.b.astype(float)
    for names in _FEATURES_TO_TRY[region]:
        operands = neighbours | {name: FEATURES[name].compute(a, b, FLOATS) for name in names}
        if step := fit_max_min(np.stack([*operands.values()], axis=1), rows.targets):
            return step.expression([*operands])
    return None


def _rule_on_symbols(
    region: str, rows: Rows, num_symbols: int, scores: dict[str, SymbolScore]
) -> "Expression | None":
    operands = np.stack([*rows.neighbours.values()], axis=1)
    for fit, kind in itertools.product((fit_best_operand, fit_max_min), _KINDS_TO_TRY[region]):
        if kind == OF_BOTH and num_symbols > MOST_SCORED_SYMBOLS:
            continue
        cases = None if kind is None else cases_of(kind, rows.a, rows.b, num_symbols)
        expected = {None: 1, EQUALITY: 2, OF_BOTH: num_symbols**2}.get(kind, num_symbols)
        if cases is not None and len(np.unique(cases)) < expected:
            continue
        if step := fit(operands, rows.targets, cases):
            break
    else:
        return None
    if cases is not None:
        step = _simplified(step, kind, num_symbols, operands, rows.targets, cases)

    def look_up(constants: Numbers) -> str:
        assert kind is not None
        score = _score_of(constants, kind, num_symbols)
        for name, known in scores.items():
            if known == score:
                return name
        name = _SCORE_NAMES[score.kind]
        name = f"{name}_{len(scores) + 1}" if name in scores else name
        scores[name] = score
        return name

    return step.expression([*rows.neighbours], look_up)


def _simplified(
    step: MaxMin,
    kind: str | None,
    num_symbols: int,
    operands: np.ndarray,
    targets: np.ndarray,
    cases: np.ndarray,
) -> MaxMin:
    """Makes cautious choices for the scores that the examples leave undetermined.

    A move is one operand of the rule's min or max. If a move is never the best one in the examples,
    the fit gives it the most favourable score that is consistent with them, so the table might
    wrongly take that move on longer sequences.

    Two changes prevent that, and each is kept only if the rule still fits the examples. First, a
    score that depends on both symbols is replaced by a score that depends on only one of them, as
    the cost of a gap does. Second, if a move is rarely the best when the two symbols differ, it
    gets an infinite score in that case, which forbids it.
    """
    worst = min if len(step.groups) > 1 else max
    for form in step.forms:
        if len(form.constants) == 1:
            continue
        options: list[Numbers] = []
        if kind == OF_BOTH:
            table = np.reshape(np.array(form.constants), (num_symbols, num_symbols))
            by_a, by_b = ([worst(line) for line in lines] for lines in (table, table.T))
            options = [tuple(np.repeat(by_a, num_symbols)), tuple(by_b * num_symbols)]
        elif kind == EQUALITY:
            wins = fits(MaxMin.of([[form]]), operands, targets, cases)
            if wins[cases == 1].mean() < _RARE:
                options = [(form.constants[0], worst(-_FORBIDDING, _FORBIDDING))]
        for constants in options:
            other = Form(form.factors, constants)
            trial = MaxMin.of([other if f == form else f for f in group] for group in step.groups)
            if fits(trial, operands, targets, cases).all():
                step = trial
                break
    return step


def _score_of(constants: Numbers, kind: str, num_symbols: int) -> SymbolScore:
    if kind == OF_BOTH:
        by_a, by_b = constants[::num_symbols], constants[:num_symbols]
        if constants == by_b * num_symbols:
            return SymbolScore(OF_B, by_b)
        if constants == tuple(value for value in by_a for _ in range(num_symbols)):
            return SymbolScore(OF_A, by_a)
    values = (math.copysign(math.inf, c) if abs(c) > _FORBIDDING / 2 else c for c in constants)
    return SymbolScore(kind, tuple(values))
