"""Proves that two folds agree at every length, by finding an inductive invariant of their states.

A candidate invariant, which is a relation between the two folds' states, is fitted to runs on
random lists. Z3 then looks for a counterexample to induction: a pair of states that satisfies the
relation, but no longer does after one more item. The relation is widened to include the new pair,
and this is repeated until no counterexample remains. The relation is then inductive, and the proof
is complete if the folds' outputs agree on every pair of states that satisfies it.
"""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import z3

from posjax.algorithms.proving.pairs import Pair
from posjax.algorithms.proving.relations import MOST_CELLS, Relation
from posjax.algorithms.proving.smt import Solver, fractions_in
from posjax.algorithms.proving.verdicts import Finding, Items
from posjax.algorithms.symbolic.fold import Columns
from posjax.protocols.domains import FRACTIONS, Domain, as_fractions, as_written
from posjax.tasks.lists.sampling import sample_symbols
from posjax.tasks.lists.task import UNDEFINED

_LISTS, _LENGTH, _GRID = 48, 20, 64
_MOST_QUESTIONS, _MOST_PROBES = 100, 4


class _Attempt(NamedTuple):
    """A template for the invariant. Its variables include both folds' states and the latest item.

    Attributes:
        most_values: a variable with at most this many distinct values is treated as discrete, and
            the relation has a separate cell (set of constraints) for each of its values.
        looks_ahead: whether the variables also include the states that would follow if the next
            item were one of a few fixed values. This helps when the two folds apply the same
            operation one step apart, for example if one clips a sum at 0 at the end of a step and
            the other at the start of the next step.
        with_signs: whether the variables also include the sign of each state component, and the
            sign of the difference of each pair of components.
    """

    most_values: int = 0
    with_bounds: bool = True
    looks_ahead: bool = False
    with_signs: bool = False

    def variables(
        self, pair: Pair, items: Items, state: Columns, item: Columns, domain: Domain
    ) -> list[np.ndarray]:
        def constant(value: float) -> np.ndarray:
            return np.full_like(state[0], domain.number(value))

        variables = [*state, *item]
        ends = [end for end in items.features[0][:2] if math.isfinite(end)]
        probes = range(items.num_symbols) if items.num_symbols else (0, *ends)
        for probe in probes[:_MOST_PROBES] if self.looks_ahead else ():
            variables += pair.next(state, [constant(probe)] * len(item), domain)
        for a, b in itertools.combinations([*state, constant(0)] if self.with_signs else (), 2):
            variables.append(domain.if_less(a, b, constant(1), constant(0)))
        return variables


_ATTEMPTS = [
    _Attempt(with_bounds=False),
    _Attempt(looks_ahead=True),
    _Attempt(3, looks_ahead=True),
    _Attempt(16, looks_ahead=True),
    _Attempt(3, with_bounds=False, with_signs=True),
    _Attempt(3, with_signs=True),
    _Attempt(MOST_CELLS, with_bounds=False),
]


def by_invariant(solver: Solver, pair: Pair, items: Items) -> Iterator[Finding]:
    lists = _random_lists(items)
    states = [pair.first(list(lists[0]), FRACTIONS)]
    for item in lists[1:]:
        states.append(pair.next(states[-1], list(item), FRACTIONS))
    for at, state in enumerate(states):
        if (wrong := pair.judge(state)[1]).any():
            failing = lists[: at + 1, :, wrong.argmax()]
            yield Finding("", failing=pair.as_list(failing if items.in_features else failing[:, 0]))
            return
    seen = np.hstack([[*state, *item] for state, item in zip(states, lists, strict=True)])
    seen = np.array(list(dict.fromkeys(zip(*seen, strict=True))), object).T
    state, item = list(seen[: len(states[0])]), list(seen[len(states[0]) :])
    for attempt in _ATTEMPTS:
        points = np.transpose(attempt.variables(pair, items, state, item, FRACTIONS))
        bounded = len(seen) if attempt.with_bounds else 0
        relation = Relation(points, attempt.most_values, bounded, solver.context)
        if _becomes_inductive(solver, pair, items, attempt, relation):
            method = "by induction, on a relation between its state and the task's that Z3 checks"
            yield Finding(method, math.inf)
            return


def _becomes_inductive(
    solver: Solver, pair: Pair, items: Items, attempt: _Attempt, relation: Relation
) -> bool:
    reals, size = solver.reals, pair.task.size + pair.algorithm.size
    x = np.array(z3.RealVector("x", 2 * (items.in_features or 1), solver.context), object)
    allowed, (item, next_item) = solver.allowed(x, items), map(list, x.reshape(2, -1, 1))

    def described(state: Columns, item: Columns) -> tuple[np.ndarray, z3.BoolRef]:
        """Returns the values of the relation's variables, and a formula for "the outputs agree"."""
        wanted, given = map(np.ravel, pair.outputs(state, reals))
        agree = z3.And(*(a == b for a, b in zip(wanted, given, strict=True)))
        agree = z3.Or(agree, wanted[0] == UNDEFINED) if pair.is_partial else agree
        return np.ravel(attempt.variables(pair, items, state, item, reals)), agree

    state = [np.array([z3.Real(f"s{at}", solver.context)], object) for at in range(size)]
    if items.num_symbols and pair.task.stays_whole:
        state[: pair.task.size] = np.array(
            [[z3.ToReal(s)] for s in z3.IntVector("w", pair.task.size, solver.context)]
        )
    before, agreed = described(state, item)
    base = described(pair.first(item, reals), item)
    step = described(pair.next(state, next_item, reals), next_item)
    # Settle the base case first, since it stays true as the relation is widened.
    for case in base, step:
        point, agree = case
        for questions in itertools.count():
            if questions == _MOST_QUESTIONS or relation.is_too_large:
                return False
            assumed = [relation.holds(before), agreed] if case is step else []
            claim = z3.Implies(z3.And(allowed, *assumed), z3.And(relation.holds(point), agree))
            if (model := solver.find_counterexample([claim])) is None:
                break
            if not z3.is_true(model.eval(agree, model_completion=True)):
                return False
            relation.add(fractions_in(model, point[None]))
    return True


def _random_lists(items: Items) -> np.ndarray:
    """Draws random lists, as an array [length, features, lists] of fractions.

    If the items are numbers, half of the lists span the items' whole range, and each of the others
    is confined to a random part of that range.
    """
    rng = np.random.default_rng(0)
    if items.num_symbols:
        strings = sample_symbols(rng, _LISTS, _LENGTH, items.num_symbols)
        return as_fractions(strings.T[:, None].astype(object))
    ends = np.sort(rng.integers(_GRID + 1, size=(2, _LISTS)), axis=0)
    ends[:, ::2] = [[0], [_GRID]]
    steps = rng.integers(ends[0], ends[1], (_LENGTH, items.in_features or 1, _LISTS), endpoint=True)
    lists = steps.astype(object)
    for feature, (low, high, whole) in enumerate(items.ranges):
        spacing = Fraction(as_written(high) - as_written(low), _GRID)
        values = as_written(low) + lists[:, feature] * spacing
        lists[:, feature] = (values + Fraction(1, 2)) // 1 if whole else values
    return as_fractions(lists)
