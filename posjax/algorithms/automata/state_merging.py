"""Fits a finite automaton by evidence-driven state merging (Lang, Pearlmutter and Price, 1998).

The examples form a prefix tree, with a target at each node. Working outwards from the root, each
prefix is compared with the existing states, on the continuations for which both have targets. The
prefix is merged into the state that agrees on the most continuations and conflicts on none. If
every state conflicts, the prefix becomes a new state.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from posjax.tasks.lists.prefixes import Prefixes
from posjax.tasks.specs import visited_states

MOST_STATES = 1024
# The first fit uses `_FIRST_SAMPLE` strings, and each retry uses `_GROWTH` times as many. A small
# sample usually suffices, and is much faster to fit.
_FIRST_SAMPLE, _GROWTH = 500, 7
# Limits on the pairs of tree nodes that are compared: for one possible merge, and in total.
_MOST_COMPARED, _MOST_COMPARED_IN_ALL = 2000, 2_000_000


class Machine(NamedTuple):
    """An automaton that starts in state 0."""

    transitions: np.ndarray  # [states, symbols]
    outputs: np.ndarray  # [states, ...]


def fit_automaton(prefixes: Prefixes, num_symbols: int) -> Machine | None:
    """Returns a minimal automaton that reproduces every target, or None if none is found."""
    strings, targets, scored = prefixes
    values, numbers = np.unique(
        targets[scored], axis=0 if targets.ndim > 2 else None, return_inverse=True
    )
    labels, count = np.zeros(scored.shape, int), _FIRST_SAMPLE
    labels[scored] = numbers.ravel()
    while len(values) <= MOST_STATES:
        tree = _prefix_tree(strings[:count], labels[:count], scored[:count].sum(axis=1))
        if (table := _Merger(tree).table(num_symbols)) is None:
            break
        if (table.outputs[visited_states(table.transitions, strings)] == labels)[scored].all():
            transitions, outputs = minimised(table)
            return Machine(transitions, values[outputs])
        if count >= len(strings):
            break
        count *= _GROWTH
    return None


def minimised(table: Machine) -> Machine:
    """Merges equivalent states, and renumbers the rest in breadth-first order."""
    transitions, outputs = table
    groups, count = np.unique(outputs, axis=0, return_inverse=True)[1].ravel(), 0
    while count < (count := groups.max() + 1):
        signatures = np.c_[groups, groups[transitions]]
        groups = np.unique(signatures, axis=0, return_inverse=True)[1].ravel()
    # The empty string has no target, so the start state can be replaced by any state with the same
    # transitions.
    alike = np.flatnonzero((groups[transitions] == groups[transitions[0]]).all(axis=1))
    start = next((state for state in alike if (groups[transitions] == groups[state]).any()), 0)
    members, numbers = [int(start)], {groups[start]: 0}
    for member in members:  # The list grows as states are reached.
        for successor in transitions[member]:
            if numbers.setdefault(groups[successor], len(members)) == len(members):
                members.append(successor)
    return Machine(np.vectorize(numbers.get)(groups[transitions[members]]), outputs[members])


@dataclasses.dataclass(slots=True, eq=False)
class _Prefix:
    label: int | None
    strings: int = 0  # How many example strings pass through it.
    children: dict[int, "_Prefix"] = dataclasses.field(default_factory=dict)


def _prefix_tree(strings: np.ndarray, labels: np.ndarray, lengths: np.ndarray) -> _Prefix:
    root = _Prefix(None)
    for string, its_labels, length in zip(strings.tolist(), labels.tolist(), lengths, strict=True):
        prefix = root
        for symbol, label in zip(string[:length], its_labels, strict=False):
            if symbol not in prefix.children:
                prefix.children[symbol] = _Prefix(label)
            prefix = prefix.children[symbol]
            prefix.strings += 1
    return root


class _Merger:
    def __init__(self, root: _Prefix) -> None:
        self._numbers, self._compared = {root: 0}, 0
        self._by_label = collections.defaultdict[int | None, list[_Prefix]](list)

    def table(self, num_symbols: int) -> Machine | None:
        """Merges the tree into an automaton. A transition with no example becomes a self-loop."""
        while fringe := self._best_known_fringe():
            for parent, symbol in fringe:
                self._place(parent, symbol)
                if len(self._numbers) > MOST_STATES or self._compared > _MOST_COMPARED_IN_ALL:
                    return None
        transitions = [
            [self._numbers[state.children.get(symbol, state)] for symbol in range(num_symbols)]
            for state in self._numbers
        ]
        return Machine(
            np.array(transitions), np.array([state.label or 0 for state in self._numbers])
        )

    def _best_known_fringe(self) -> list[tuple[_Prefix, int]]:
        """Returns the edges (state, symbol) whose child prefixes should be merged next.

        An edge qualifies if it leads from a state to a prefix that is not yet merged, and at least
        half as many examples pass through it as through the busiest such edge. The other edges are
        left for later, since merges may add to the evidence for them.
        """
        strings = {
            (state, symbol): child.strings
            for state in self._numbers
            for symbol, child in state.children.items()
            if child not in self._numbers
        }
        enough = max(strings.values(), default=0) / 2
        return sorted((e for e in strings if strings[e] >= enough), key=lambda e: -strings[e])

    def _place(self, parent: _Prefix, symbol: int) -> None:
        prefix, evidence = parent.children[symbol], {}
        for state in self._by_label[prefix.label]:
            parent.children[symbol] = state
            if agreements := self._agreements(state, prefix):
                evidence[state] = agreements
        parent.children[symbol] = max(evidence, key=evidence.__getitem__, default=prefix)
        if evidence:
            self._fold(parent.children[symbol], prefix)
        else:
            self._numbers[prefix] = len(self._numbers)
            self._by_label[prefix.label].append(prefix)

    def _agreements(self, state: _Prefix, prefix: _Prefix) -> int:
        """Counts the continuations that `state` and `prefix` share, as evidence for merging them.

        It returns 0 if any shared continuation has conflicting targets.
        """
        pairs = [(state, prefix)]
        # Appending to the list while iterating makes this breadth-first, so the shortest
        # continuations are compared first.
        for known, new in pairs:
            self._compared += 1
            for symbol, child in new.children.items():
                if counterpart := known.children.get(symbol):
                    if counterpart.label != child.label:
                        return 0
                    pairs.append((counterpart, child))
            if len(pairs) > _MOST_COMPARED:
                break
        return len(pairs)

    def _fold(self, state: _Prefix, prefix: _Prefix) -> None:
        pairs = [(state, prefix)]
        while pairs:
            known, new = pairs.pop()
            known.strings += new.strings
            for symbol, child in new.children.items():
                if known.children.setdefault(symbol, child) is not child:
                    pairs.append((known.children[symbol], child))
