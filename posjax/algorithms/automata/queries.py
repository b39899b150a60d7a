"""Learns a finite automaton by querying the task for the targets of chosen strings.

This is Angluin's L* (1987), with Rivest and Schapire's handling of counterexamples (1993). The
learner keeps a growing set of *suffixes*. Two strings are taken to reach the same state if
appending any of those suffixes to both gives the same targets. Each counterexample to the resulting
automaton yields one more suffix, and so at least one more state.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from posjax.algorithms.automata.state_merging import MOST_STATES, Machine, minimised
from posjax.tasks.lists.prefixes import ALL, SUFFIX, Prefixes
from posjax.tasks.lists.task import UNDEFINED, ListTask
from posjax.tasks.specs import visited_states

String: TypeAlias = tuple[int, ...]

# Learning gives up if a state can be reached only by a string longer than this. Without a limit, a
# task that counts would add states forever. If some sample is longer than this, that sample's
# length is used as the limit, because the sample may show that the count stops at a maximum.
_MOST_DEPTH = 128
_MOST_ITEMS_ASKED = 4_000_000
_MOST_SECONDS = 5.0  # A limit on CPU time, in case the task's function is slow on long strings.


class _OverBudget(Exception):
    pass


def learn_automaton(
    task: ListTask, over: str, samples: Sequence[Prefixes], most_states: int = MOST_STATES
) -> Machine | None:
    """Returns a minimal automaton that gives all the samples' targets, or None.

    The result is None if more than `most_states` states are needed, or the budget of queries runs
    out. InputError is raised if the task's function fails on a queried string.
    """
    if any(len(np.unique(each.targets[each.scored], axis=0)) > most_states for each in samples):
        return None
    deepest = max(_MOST_DEPTH, *(each.inputs.shape[1] for each in samples))
    table = _ObservationTable(_Teacher(task, over), deepest, most_states)
    try:
        while (string := _shortest_mistake(machine := table.closed(), samples)) is not None:
            if not table.learn_from(string, machine):
                return None
    except _OverBudget:
        return None
    return minimised(_without_forbidden_states(machine) if task.spec.num_classes else machine)


class _Teacher:
    """Answers L*'s queries by calling the task's function.

    The strings are in the order in which a scan reads them, so they are reversed for a task on
    suffixes.
    """

    def __init__(self, task: ListTask, over: str) -> None:
        assert task.spec.num_symbols is not None
        self.num_symbols, self._task, self._over = task.spec.num_symbols, task, over
        self._items_asked, self._deadline = 0, time.process_time() + _MOST_SECONDS

    def targets_along(self, strings: Sequence[String], suffix: String) -> list[np.ndarray]:
        """Returns each string's target, and the target after each symbol of `suffix` is added.

        If the task's target depends on the whole list, only the target of `string + suffix` is
        returned.
        """
        whole = [string + suffix for string in strings]
        self._items_asked += len(whole) * max(map(len, whole))
        if self._items_asked > _MOST_ITEMS_ASKED or time.process_time() > self._deadline:
            raise _OverBudget
        if self._over == ALL:
            return self._of_the_whole(whole)
        longest = max(map(len, whole))
        padded = np.array([each + each[-1:] * (longest - len(each)) for each in whole])
        order = slice(None, None, -1 if self._over == SUFFIX else 1)
        targets = self._task.targets(padded[:, order])[:, order]
        return [
            row[len(string) - 1 : len(string) + len(suffix)]
            for row, string in zip(targets, strings, strict=True)
        ]

    def _of_the_whole(self, strings: Sequence[String]) -> list[np.ndarray]:
        found: dict[String, np.ndarray] = {}
        for _, alike in itertools.groupby(sorted(strings, key=len), key=len):
            targets = self._task.targets(np.array(group := list(alike)))
            last = targets[:, None] if self._task.spec.per_example else targets[:, -1:]
            found |= dict(zip(group, last, strict=True))
        return [found[string] for string in strings]


class _ObservationTable:
    """L*'s table: a string that reaches each state, and the suffixes that tell the states apart.

    The empty string has no target, so it gets a state of its own, which no other string reaches.
    """

    def __init__(self, teacher: _Teacher, deepest: int, most_states: int) -> None:
        self._teacher, self._deepest, self._most_states = teacher, deepest, most_states
        self._states: list[String] = [()]
        self._suffixes: list[String] = [()]
        self._rows: dict[String, list[np.ndarray]] = {}

    def closed(self) -> Machine:
        """Adds states until every transition leads to a known state, and returns the automaton."""
        symbols = range(self._teacher.num_symbols)
        numbers = {self._row(state): at for at, state in enumerate(self._states) if state}
        successors: list[int] = []
        while level := self._states[len(successors) // len(symbols) :]:
            strings = [(*state, symbol) for state in level for symbol in symbols]
            self._fill([string for string in strings if string not in self._rows])
            for string in strings:
                successors.append(numbers.setdefault(self._row(string), len(self._states)))
                if successors[-1] == len(self._states):
                    self._states.append(string)
            if len(self._states) > self._most_states or len(self._states[-1]) > self._deepest:
                raise _OverBudget
        outputs = [self._rows[state or (0,)][0][0] for state in self._states]
        return Machine(np.reshape(successors, (-1, len(symbols))), np.array(outputs))

    def learn_from(self, mistake: String, machine: Machine) -> bool:
        """Adds a suffix that distinguishes two states, found by binary search in a counterexample.

        It returns False if no new suffix is found, which means that the task's function is not
        deterministic.
        """
        states = visited_states(machine.transitions, np.array([mistake]))[0]

        def target_after(read: int) -> bytes:
            """Returns the target of `mistake` after replacing its first `read` symbols.

            Those symbols lead to some state of `machine`. They are replaced by the string that
            represents that state in the table.
            """
            start = self._states[states[read - 1]] if read else ()
            return self._teacher.targets_along([start + mistake[read:]], ())[0].tobytes()

        right, wrong, wanted = 0, len(mistake), target_after(0)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            right, wrong = (middle, wrong) if target_after(middle) == wanted else (right, middle)
        if (suffix := mistake[wrong:]) in self._suffixes:
            return False
        self._suffixes.append(suffix)
        self._add_column(list(self._rows), suffix)
        return True

    def _fill(self, strings: Sequence[String]) -> None:
        self._rows |= {string: [] for string in strings}
        for suffix in self._suffixes if strings else ():
            self._add_column(strings, suffix)

    def _add_column(self, strings: Sequence[String], suffix: String) -> None:
        columns = self._teacher.targets_along(strings, suffix)
        for string, targets in zip(strings, columns, strict=True):
            self._rows[string].append(targets + 0)  # Adding zero turns -0.0 into 0.0.

    def _row(self, string: String) -> bytes:
        return b"".join(targets.tobytes() for targets in self._rows[string])


def _shortest_mistake(machine: Machine, samples: Iterable[Prefixes]) -> String | None:
    for strings, targets, scored in samples:
        outputs = machine.outputs[visited_states(machine.transitions, strings)]
        wrong = (outputs != targets).reshape(*scored.shape, -1).any(axis=-1) & scored
        if wrong.any():
            at, row = np.argwhere(wrong.T)[0]
            return tuple(strings[row, : at + 1].astype(int).tolist())
    return None


def _without_forbidden_states(machine: Machine) -> Machine:
    """Turns each forbidden transition into a self-loop, since no valid input takes it."""
    transitions, outputs = machine
    is_forbidden = (outputs == UNDEFINED)[transitions]
    staying = np.arange(len(transitions))[:, None]
    return Machine(np.where(is_forbidden, staying, transitions), np.maximum(outputs, 0))
