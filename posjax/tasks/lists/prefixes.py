"""Puts lists in the order in which a scan reads them, and computes every prefix's target."""

from typing import NamedTuple

import numpy as np
import scipy.spatial

from posjax.tasks.examples import TRAIN, Examples
from posjax.tasks.lists.task import ListTask
from posjax.tasks.numbers import real_nodes
from posjax.types import Array

# A task's "range" says which items the target at position i depends on: items 0 to i (`PREFIX`),
# items i to the end (`SUFFIX`), or the whole list (`ALL`).
RANGES = PREFIX, SUFFIX, ALL = "prefix", "suffix", "all"
_PROBED_LISTS, _COMPARED_LISTS = 64, 2000
# When the scan's direction is guessed from stored examples, it is taken to be backwards only if the
# evidence is clear: `disagreement` (see `_range_of_logs`) must be this many times smaller at the
# last item than at the first.
_CLEARLY = 2
_MOST_PREFIXES_ASKED = 1024


class Prefixes(NamedTuple):
    """A batch of lists, with a target for each of their prefixes.

    `targets[:, i]` is the answer for `inputs[:, : i + 1]`. It is valid only where `scored` is True.
    """

    inputs: Array  # [count, n, ...]
    targets: Array  # [count, n, ...]
    scored: Array  # [count, n]


def find_range(task: ListTask) -> str | None:
    """Detects whether each target depends on a prefix, a suffix or the whole of its list.

    Returns one of `RANGES`, or None if none of them fits.
    """
    settings = task.settings
    if task.has_own_data:
        return _range_of_logs(task.splits(0).train.rows(slice(_COMPARED_LISTS)))
    if settings.per_example:
        return ALL
    lists = task.draw(task.split_plan(0).rng(TRAIN, 1, "range"), _PROBED_LISTS, settings.n)
    targets, cuts = task.targets(lists), {1, settings.n // 2, settings.n - 1}

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, rtol=1e-5, atol=1e-6 * np.median(np.abs(targets)))

    if all(agree(task.targets(lists[:, :cut]), targets[:, :cut]) for cut in cuts):
        return PREFIX
    if all(agree(task.targets(lists[:, cut:]), targets[:, cut:]) for cut in cuts):
        return SUFFIX
    return ALL if agree(targets, targets[:, :1]) else None


def _range_of_logs(examples: Examples) -> str:
    """Guesses a scan's direction from stored examples, when there is no function to call.

    The target of the first item that a scan reads depends on that item alone. So if a scan runs
    forwards, two lists with similar first items have similar first targets, while the same need not
    hold for their last items. For a backward scan, it is the other way round.

    `disagreement` measures this at one position. It pairs each list with the list whose item at
    that position is nearest, and averages the difference between their targets.
    """
    inputs, targets, lengths, _ = examples
    rows = np.arange(len(inputs))

    def disagreement(at: Array) -> float:
        items, answers = (np.float64(a[rows, at]).reshape(len(rows), -1) for a in (inputs, targets))
        items = items / np.where(items.std(axis=0) > 0, items.std(axis=0), 1)
        nearest = scipy.spatial.KDTree(items).query(items, k=2)[1]
        neighbours = np.where(nearest[:, 0] == rows, nearest[:, 1], nearest[:, 0])
        return float(np.abs(answers - answers[neighbours]).mean())

    if len(rows) < 2:
        return PREFIX
    return SUFFIX if _CLEARLY * disagreement(lengths - 1) < disagreement(0) else PREFIX


def prefixes_of(task: ListTask, examples: Examples, over: str) -> Prefixes:
    """Returns the lists in scan order, with the target of each of their prefixes.

    `over` is one of `RANGES`. For `ALL`, each prefix needs its own call of the task's function, so
    the lists are truncated to `_MOST_PREFIXES_ASKED` items.
    """
    inputs, targets, lengths, _ = examples
    scored = real_nodes(lengths, inputs[..., 0] if inputs.ndim == 3 else inputs)
    if over == SUFFIX:
        order = np.arange(len(inputs))[:, None], reversal(lengths, inputs.shape[1])
        return Prefixes(inputs[order], targets[order], scored)
    if over == PREFIX:
        return Prefixes(inputs, targets, scored)
    inputs, scored = inputs[:, :_MOST_PREFIXES_ASKED], scored[:, :_MOST_PREFIXES_ASKED]
    answer = targets.shape[1 if task.settings.per_example else 2 :]
    targets = np.zeros(scored.shape + answer, targets.dtype)
    for at, rows in enumerate(scored.T):
        if rows.any():
            found = task.targets(inputs[rows, : at + 1])
            targets[rows, at] = found if task.settings.per_example else found[:, -1]
    return Prefixes(inputs, targets, scored)


def reversal(lengths: Array, n: int) -> Array:
    """Returns indices [count, n] that reverse each padded list, and keep its padding at the end."""
    return (lengths[:, None] - 1 - np.arange(n)[None]) % n
