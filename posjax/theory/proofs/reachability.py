"""Checks finite tables against an automaton at every length, for any wiring of one loop.

After each level, a block's states depend on its own symbols alone. All that later levels can tell
of one place in a block is a summary, and there are finitely many. So the set of summaries that a
place can have is followed up the levels, as the lower half or as the upper, until none is new.
"""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posjax.tasks.automata import AutomatonTask
from posjax.tasks.lists.task import UNDEFINED
from posjax.theory.extraction.algorithms import Tables
from posjax.theory.extraction.wiring import FIRST, LAST, LOWER, SIDES, UPPER
from posjax.theory.proofs.verdicts import Budget, Finding

# A summary has the state at the place, and at the place that its partners have in their blocks.
# Then come the effects on the automaton of the symbols up to the place, and of them all.
_OWN, _READ, _PREFIX, _WHOLE = range(4)
_NONE = -1  # The state of a node past the end, and the prefix of one whose output is not asked for.
MOST_EFFECTS = 2048  # The different ways in which strings can move an automaton's states.
MOST_PAIRS = 2**23  # The pairs of blocks that are joined at one level.
_DEEPEST = 22  # A failing string has up to 2 to this many symbols.


class _GivingUp(Exception):
    pass


class _Blocks(NamedTuple):
    summaries: np.ndarray  # [count, 4]
    spell: Callable[[int], list[int]]  # The symbols of a block that has this row's summary.


_EMPTY = _Blocks(np.array([[_NONE, _NONE, _NONE, 0]]), lambda _: [])


def by_reachability(tables: Tables, task: AutomatonTask, budget: Budget) -> Finding:
    found = Finding("by following all the states that can meet, at every level")
    if len(tables.wiring) > 1 or task.transitions.shape[1] > len(tables.start):
        return found
    try:
        failing = _Search(tables, task, budget).failing_string()
    except _GivingUp:
        return found
    return found._replace(longest=math.inf if failing is None else 0, failing=failing)


class _Search:
    def __init__(self, tables: Tables, task: AutomatonTask, budget: Budget) -> None:
        self._tables, self._outputs, self._budget = tables, task.outputs, budget
        self._reads_one_place = tables.wiring[0] in (FIRST, LAST)
        self._of_symbols, self._reached, products = _effects(task.transitions, budget)
        # Indexed by `_NONE`, the last rows and columns say what a missing operand gives.
        self._products = np.pad(products, (0, 1), constant_values=_NONE)
        self._steps = np.pad(tables.steps, ((0, 0), (0, 1), (0, 1)), constant_values=_NONE)
        self._steps[:, :-1, _NONE] = np.arange(len(tables.classes))

    def failing_string(self) -> np.ndarray | None:
        start = self._tables.start[: len(self._of_symbols)]
        symbols = _Blocks(np.c_[start, start, self._of_symbols, self._of_symbols], lambda s: [s])
        # For one place: the blocks that are full, and those of any length.
        queue = collections.deque([(symbols, symbols, 0)])
        seen: list[tuple[np.ndarray, np.ndarray]] = []
        while queue:
            full, any_length, level = queue.popleft()
            keys = _keys(full.summaries), _keys(any_length.summaries)
            if any(
                all(np.isin(*pair).all() for pair in zip(keys, old, strict=True)) for old in seen
            ):
                continue
            seen.append(keys)
            if (wrong := self._wrong(any_length.summaries)).any():
                return np.array(any_length.spell(int(wrong.argmax())))
            if level == _DEEPEST:
                raise _GivingUp
            places = [self._next_level(full, any_length, side) for side in SIDES]
            if self._reads_one_place:  # Then no place is tied to its own in the other half.
                places = [tuple(map(_union, *places))]
            queue.extend((of_full, of_any, level + 1) for of_full, of_any in places)
        return None

    def _next_level(self, full: _Blocks, any_length: _Blocks, side: int) -> tuple[_Blocks, ...]:
        longer = self._join(any_length, _EMPTY, side), self._join(full, any_length, side)
        return self._join(full, full, side), _union(*longer)

    def _wrong(self, summaries: np.ndarray) -> np.ndarray:
        own, _, prefix, whole = summaries.T
        counts = (prefix != _NONE) & (self._reached[whole] != UNDEFINED)
        return counts & (self._tables.classes[own] != self._outputs[self._reached[prefix]])

    def _join(self, lower: _Blocks, upper: _Blocks, side: int) -> _Blocks:
        """Joins each lower half with each upper half, for a place in the one that `side` names."""
        (wiring,), halves = self._tables.wiring, [lower, upper]
        read_by_read = _READ if self._reads_one_place else _OWN
        # Of the other half, keep only what is used. That is far fewer pairs.
        other = halves[1 - side].summaries[:, [read_by_read, _READ, _WHOLE, _WHOLE]]
        halves[1 - side] = _distinct(halves[1 - side]._replace(summaries=other))
        shape = [len(half.summaries) for half in halves]
        if math.prod(shape) > MOST_PAIRS or self._budget.seconds_left <= 0:
            raise _GivingUp
        of = halves[LOWER].summaries.T[:, :, None], halves[UPPER].summaries.T[:, None]

        own = self._steps[side, of[side][_OWN], of[1 - side][_READ]]
        there = wiring[side]
        read = self._steps[there, of[there][_READ], of[1 - there][read_by_read]]
        prefix = of[LOWER][_PREFIX]
        if side == UPPER:
            prefix = self._products[of[LOWER][_WHOLE], of[UPPER][_PREFIX]]
        elif self._tables.per_example and upper is not _EMPTY:
            prefix = np.array(_NONE)
        whole = self._products[of[LOWER][_WHOLE], of[UPPER][_WHOLE]]

        def spell(row: int) -> list[int]:
            first, second = divmod(row, shape[UPPER])
            return halves[LOWER].spell(first) + halves[UPPER].spell(second)

        summaries = np.stack(np.broadcast_arrays(own, read, prefix, whole), axis=-1)
        return _distinct(_Blocks(summaries.reshape(-1, 4), spell))


def _effects(transitions: np.ndarray, budget: Budget) -> tuple[np.ndarray, ...]:
    """Numbers the maps of states to states that strings give, with the empty string's as 0.

    Returns each symbol's effect, the state to which each effect takes the start, and the table of
    one effect followed by another.
    """
    moves = np.vstack([transitions, np.full(transitions.shape[1], UNDEFINED)])
    effects = [np.arange(len(transitions))]
    numbers, extended, made_from = {effects[0].tobytes(): 0}, [], []
    for number, effect in enumerate(effects):  # The list grows as effects are found.
        for symbol, longer in enumerate(moves[effect].T):
            if numbers.setdefault(longer.tobytes(), len(effects)) == len(effects):
                effects.append(longer.copy())
                made_from.append((number, symbol))
            extended.append(numbers[longer.tobytes()])
        if len(effects) > MOST_EFFECTS or budget.seconds_left <= 0:
            raise _GivingUp
    by_symbol, columns = np.reshape(extended, (len(effects), -1)), [np.arange(len(effects))]
    for number, symbol in made_from:
        columns.append(by_symbol[columns[number], symbol])
    return by_symbol[0], np.array([effect[0] for effect in effects]), np.stack(columns, axis=1)


def _keys(summaries: np.ndarray) -> np.ndarray:
    return (summaries - _NONE) @ 2 ** np.arange(0, 60, 15)


def _distinct(blocks: _Blocks) -> _Blocks:
    """Drops repeated summaries and keeps the order, which has the shorter blocks first."""
    rows, spell = np.sort(np.unique(_keys(blocks.summaries), return_index=True)[1]), blocks.spell
    return _Blocks(blocks.summaries[rows], lambda row: spell(rows[row]))


def _union(first: _Blocks, second: _Blocks) -> _Blocks:
    count, both = len(first.summaries), np.vstack([first.summaries, second.summaries])
    return _distinct(
        _Blocks(both, lambda row: first.spell(row) if row < count else second.spell(row - count))
    )
