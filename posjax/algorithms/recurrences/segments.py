"""Learns a (max, +) recurrence for the length of the longest segment with some property.

A segment is a run of consecutive items. For example, the task may ask for the longest segment whose
items increase. No gradient descent is needed, because the task can be used to test for the
property: a string has the property if the task's answer for that string equals the string's length.

If a small automaton recognises the strings with the property, the recurrence gets one register (one
number of its state) for each state of the automaton. That register holds the length of the longest
suffix of the items so far that takes the automaton to that state. One more register holds the
answer, which is the length of the longest segment that the automaton has accepted so far.
"""

import contextlib
import functools

import numpy as np

from posjax.algorithms.automata.queries import learn_automaton
from posjax.algorithms.automata.state_merging import Machine
from posjax.algorithms.family import Evidence
from posjax.errors import InputError
from posjax.layers.looped.scans import FRESH_TERMS
from posjax.tasks.examples import Examples
from posjax.tasks.lists.prefixes import ALL, SUFFIX, Prefixes, prefixes_of
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import visited_states
from posjax.types import Params

_MOST_STATES = 40
_LISTS, _WITNESSES, _LONGEST_COUNTEREXAMPLE = 256, 64, 256
# A segment's score is its length minus an offset: 0 to count its items, or 1 to count the steps
# between them.
_OFFSETS = (0, 1)


def fit_longest_segment(task: ListTask, over: str, evidence: Evidence) -> Params | None:
    """Returns `SemiringScan` weights if the task asks for a longest segment, or else None."""
    with contextlib.suppress(InputError):  # The task's function may reject a query.
        return _fitted(task, over, evidence)
    return None


def _fitted(task: ListTask, over: str, evidence: Evidence) -> Params | None:
    examples = prefixes_of(task, evidence.train.rows(slice(_LISTS)), over)
    offset = next((each for each in _OFFSETS if _is_plausible(task, over, examples, each)), None)
    if offset is None:
        return None
    is_whole = functools.partial(_scores_in_full, task, over, offset)
    membership = ListTask(function=is_whole, settings=task.settings)
    strings = [examples.inputs]
    for each in evidence.counterexamples:
        strings.append(each.inputs[:, :: -1 if over == SUFFIX else 1][:, :_LONGEST_COUNTEREXAMPLE])
    samples = [_all_segments(membership, over, each) for each in strings]
    machine = learn_automaton(membership, over, samples, _MOST_STATES)
    if machine is None or not _gives_targets(machine, offset, examples):
        return None
    return _as_recurrence(machine, offset)


def _is_plausible(task: ListTask, over: str, examples: Prefixes, offset: int) -> bool:
    """Quickly tests whether the answers could be the scores of longest segments.

    The answers for a list's successive prefixes must be integers that never decrease. Wherever the
    answer increases, the longest segment must end at that item. The answer then says where the
    segment begins, and the task must give the same answer for that segment alone.
    """
    strings, targets, scored = examples
    rises = np.diff(targets, axis=1, prepend=0) * scored
    lengths, room = targets.astype(int) + offset, np.arange(1, strings.shape[1] + 1)
    if (targets % 1).any() or (rises < 0).any() or (lengths > room).any() or not rises.any():
        return False
    order = slice(None, None, -1 if over == SUFFIX else 1)
    for row, end in np.argwhere(rises)[:_WITNESSES]:
        segment = strings[row, end + 1 - lengths[row, end] : end + 1]
        if task.targets(segment[None, order]).max() != targets[row, end]:
            return False
    return True


def _scores_in_full(task: ListTask, over: str, offset: int, strings: np.ndarray) -> np.ndarray:
    n = strings.shape[1]
    lengths = n if over == ALL else np.arange(1, n + 1)[:: -1 if over == SUFFIX else 1]
    return (task.targets(strings.astype(int)) == lengths - offset).astype(float)


def _all_segments(membership: ListTask, over: str, strings: np.ndarray) -> Prefixes:
    """Returns an example for every segment of the strings, labelled by the task `membership`.

    Every segment of a string is a prefix of one of the string's rotations, so this labels all the
    prefixes of all the rotations.
    """
    n = strings.shape[1]
    rotations = np.concatenate([np.roll(strings, -start, axis=1) for start in range(n)])
    rotations = rotations[:, :: -1 if over == SUFFIX else 1]
    examples = Examples(rotations, membership.targets(rotations), np.full(len(rotations), n))
    return prefixes_of(membership, examples, over)


def _gives_targets(machine: Machine, offset: int, examples: Prefixes) -> bool:
    """Whether each target is the score of the longest accepted segment so far."""
    strings, targets, scored = examples
    best = np.zeros(strings.shape)
    for start in range(strings.shape[1]):
        accepts = machine.outputs[visited_states(machine.transitions, strings[:, start:])]
        scores = accepts * (np.arange(1, accepts.shape[1] + 1) - offset)
        best[:, start:] = np.maximum(best[:, start:], scores)
    return bool((np.maximum.accumulate(best, axis=1) == targets)[scored].all())


def _as_recurrence(machine: Machine, offset: int) -> Params:
    transitions, accepts = machine.transitions, machine.outputs.astype(bool)
    is_live = accepts  # Whether a state can still lead to an accepting one.
    for _ in transitions:
        is_live = is_live | is_live[transitions].any(axis=1)
    states = [state for state in np.unique(transitions) if is_live[transitions[state]].any()]
    best = len(states)  # The register of the answer.
    # Maps each column of `step` to the automaton state that it continues from. A new segment may
    # begin at any item, so the first term that reads no register continues from the start state, 0.
    sources = {**dict(enumerate(states)), best + 1: 0}
    step = np.full((best + 1, best + 1 + FRESH_TERMS, transitions.shape[1]), -np.inf)
    for column, source in sources.items():
        step[:best, column] = np.where(transitions[source] == np.c_[states], 1, -np.inf)
        step[best, column] = np.where(accepts[transitions[source]], 1 - offset, -np.inf)
    step[best, best], first = 0, step[:, best + 1 :].copy()
    first[best, 0] = first[best, 0].clip(0)
    return {"first": first, "step": step, "readout": np.eye(best + 2, 1, k=-best)}
