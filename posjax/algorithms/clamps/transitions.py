"""Turns the answers for a list's prefixes into examples of a single step, to regress on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from posjax.algorithms.clamps.rules import PREVIOUS
from posjax.errors import InputError
from posjax.tasks.examples import Examples
from posjax.tasks.lists.prefixes import ALL, Prefixes, prefixes_of
from posjax.tasks.lists.task import ListTask
from posjax.tasks.lists.time_limit import TimeLimited
from posjax.tasks.specs import ArraySpec

# Lists are multiplied by these, so that the state hits limits far beyond the training data.
_SCALES = [sign * 8**power for power in range(12) for sign in (1, -1)][1:]
_LISTS_AT_A_SCALE = 4
# Some tasks need a separate call for each prefix of a counterexample. Only the longest prefixes are
# then evaluated: as many as hold about `_MOST_ITEMS_ASKED` items in total, but at least
# `_FEWEST_PREFIXES` of them.
_MOST_ITEMS_ASKED, _FEWEST_PREFIXES = 2**15, 3


class Transitions(NamedTuple):
    """Examples of a single step, with one row for each item.

    A list's first item has no previous answers, so those operands are 0.
    """

    operands: np.ndarray  # [count, operands], in the order that `ClampRules` gives.
    answers: np.ndarray  # [count, answers]
    symbols: np.ndarray  # [count], which are all 0 if the items are numbers.
    is_first: np.ndarray  # [count]

    @classmethod
    def of(cls, batches: Iterable[Prefixes], spec: ArraySpec, memory: str | None) -> Self:
        parts = [_transitions(batch, spec, memory) for batch in batches]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, chosen: np.ndarray) -> "Transitions":
        return Transitions(*(array[chosen] for array in self))


def _transitions(prefixes: Prefixes, spec: ArraySpec, memory: str | None) -> Transitions:
    shape = prefixes.scored.shape
    answers = np.asarray(prefixes.targets, float).reshape(*shape, -1)
    if spec.num_symbols:
        symbols, items = prefixes.inputs, np.zeros((*shape, 0))
    else:
        symbols, items = np.zeros(shape, int), np.float64(prefixes.inputs).reshape(*shape, -1)
    hidden = [items if memory == PREVIOUS else items.cumsum(axis=1)] if memory else []
    operands = np.concatenate([*map(_delayed, [answers, *hidden]), items], axis=-1)
    is_first = np.broadcast_to(np.arange(shape[1]) == 0, shape)
    is_known = prefixes.scored & (_delayed(prefixes.scored) | is_first)
    return Transitions(operands, answers, symbols, is_first).rows(is_known)


def _delayed(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(values[:, :1]), values[:, :-1]], axis=1)


def scaled_prefixes(task: ListTask, examples: Examples, over: str) -> Iterator[Prefixes]:
    """Yields prefixes and targets for some lists multiplied by each of `_SCALES`.

    A scale is skipped if the task rejects the scaled lists.
    """
    longest = examples.inputs[examples.lengths == examples.inputs.shape[1]]
    targets_of = TimeLimited(task.targets)
    for index, scale in enumerate(_SCALES if len(longest) else ()):
        chosen = (index * _LISTS_AT_A_SCALE + np.arange(_LISTS_AT_A_SCALE)) % len(longest)
        lists = scale * longest[chosen].astype(np.float32)
        lengths = np.full(len(lists), lists.shape[1])
        with contextlib.suppress(InputError):
            yield prefixes_of(task, Examples(lists, targets_of(lists), lengths), over)


def counterexample_prefixes(task: ListTask, example: Examples, over: str) -> Iterator[Prefixes]:
    """Yields a counterexample's prefixes with their targets.

    If each prefix needs its own call of the task, only the longest few prefixes get a target.
    """
    n = example.inputs.shape[1] if example.lengths is None else int(example.lengths[0])
    if over != ALL:
        yield prefixes_of(task, example._replace(lengths=np.array([n])), over)
        return
    asked = np.arange(n) >= n - max(_MOST_ITEMS_ASKED // n, _FEWEST_PREFIXES)
    with contextlib.suppress(InputError):
        found = [task.targets(example.inputs[:, : at + 1])[0] for at in np.flatnonzero(asked)]
        answers = np.array([each if task.spec.per_example else each[-1] for each in found])
        targets = np.zeros((1, n, *answers.shape[1:]))
        targets[0, asked] = answers
        yield Prefixes(example.inputs[:, :n], targets, asked[None])
