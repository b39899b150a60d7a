"""Cuts lists into pieces of 1, 2, 4, ... values, and computes each piece's targets separately.

The looped model merges blocks that double in size at each level. With the targets of the pieces,
training can apply a loss at every level, and not only to the final output.
"""

from typing import NamedTuple

import numpy as np

from posjax.tasks.examples import Examples
from posjax.tasks.lists.task import UNDEFINED, ListTask
from posjax.trees import checksum
from posjax.types import Array


class Pieces(NamedTuple):
    """A batch of lists, with the targets of their pieces at every level.

    `targets` and `scored` have shape [count, levels + 1, n]. Level l holds the targets of the
    pieces of 2^l values, and `scored` marks the nodes that have a target. If the task has one
    target per example, a piece's target is stored at its last node.
    """

    inputs: Array
    targets: Array
    scored: Array
    lengths: Array  # None if all lists have n values.


class PieceCutter:
    """`cut_into_pieces` with a cache, so that each batch is cut only once.

    Cutting is slow, because it calls the task's function about 2n times for each list.
    """

    def __init__(self, task: ListTask) -> None:
        self._task, self._pieces = task, dict[int, Pieces]()

    def __call__(self, examples: Examples) -> Pieces:
        if (key := checksum(examples)) not in self._pieces:
            self._pieces[key] = cut_into_pieces(self._task, examples)
        return self._pieces[key]


def cut_into_pieces(task: ListTask, examples: Examples) -> Pieces:
    settings, (count, n) = task.settings, examples.inputs.shape[:2]
    shape = count, (n - 1).bit_length() + 1, n
    answer = examples.targets.shape[1 if settings.per_example else 2 :]
    targets, scored = np.zeros(shape + answer, examples.targets.dtype), np.zeros(shape, bool)
    lengths = examples.lengths if settings.variable_length else np.full(count, n)
    for level in range(shape[1]):
        for start in range(0, n, 2**level):
            ends = np.minimum(lengths, start + 2**level)
            for end in np.unique(ends[ends > start]):
                rows = np.flatnonzero(ends == end)
                nodes = end - 1 if settings.per_example else slice(start, end)
                targets[rows, level, nodes] = task.targets(examples.inputs[rows, start:end])
                scored[rows, level, nodes] = True
    if settings.num_classes:
        scored &= targets != UNDEFINED
    return Pieces(examples.inputs, targets, scored, lengths if settings.variable_length else None)
