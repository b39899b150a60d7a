"""A task's function as a black box that answers queries."""

import contextlib
import functools
import warnings
from collections.abc import Sequence

import numpy as np

from posjax.algorithms.family import Evidence
from posjax.errors import InputError
from posjax.tasks.examples import TRAIN, Examples
from posjax.tasks.lists.prefixes import ALL, SUFFIX, Prefixes, prefixes_of
from posjax.tasks.lists.task import ListTask

# The relative error below which a fit counts as exact, for float64 and for float32 answers.
DOUBLE_TOLERANCE, SINGLE_TOLERANCE = 1e-9, 2e-5
_DRAWN_LISTS = 64
# Lengths are padded to a multiple of this, so that lists of similar length share a batch.
_LENGTH_STEP = 4
_LONGEST_TEST = 64


class OutOfQueries(Exception):
    """A learner has used up its queries, and must give up."""


class Oracle:
    """Answers a learner's queries by calling the task's function.

    A query is one list. After `most_queries` lists, a further call raises `OutOfQueries`.

    Lists are given in the order in which the scan reads them, so they are reversed for a scan over
    suffixes. Every item is a float64 vector, even if the task's items are single numbers or
    symbols.

    Attributes:
        rng: the random generator that the learner uses for all its choices.
        drawn: [count, n, width], lists from the task's sampler.
        has_whole_items: whether the sampler's lists have an integer dtype.
    """

    def __init__(self, task: ListTask, over: str, evidence: Evidence, most_queries: int) -> None:
        self.spec, self.rng = task.spec, task.split_plan(evidence.seed).rng(TRAIN, 1, "queries")
        self._task, self._over, self._evidence = task, over, evidence
        self._queries_left = most_queries
        drawn = task.draw(self.rng, _DRAWN_LISTS, self.spec.n)
        self.drawn, self.has_whole_items = _with_last_axis(drawn), drawn.dtype.kind in "iu"

    def __call__(self, lists: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        """Returns the final answer [count, outputs] for each of the lists [count, n, width].

        An answer is NaN where the function fails. If `lengths` is given, the padding must consist
        of valid items, because the function may be called on it.
        """
        self._queries_left -= len(lists)
        if self._queries_left < 0:
            raise OutOfQueries
        lengths = np.full(len(lists), lists.shape[1]) if lengths is None else lengths
        step = 1 if self._over == ALL else _LENGTH_STEP
        padded = np.minimum(-(-lengths // step) * step, lists.shape[1])
        as_ints = self.has_whole_items & (lists % 1 == 0).all(axis=(1, 2))
        answers = np.empty((len(lists), self.spec.out_features or 1))
        for n, are_ints in sorted(set(zip(padded.tolist(), as_ints.tolist(), strict=True))):
            rows = (padded == n) & (as_ints == are_ints)
            batch = lists[rows, :n].astype(int if are_ints else float)
            answers[rows] = self._answers(batch, lengths[rows])
        return np.where(np.isfinite(answers), answers, np.nan)

    @functools.cached_property
    def tolerance(self) -> float:
        """The relative error below which a fit counts as exact.

        It is larger if the function's answers appear to have been rounded to float32.
        """
        answers = self(self.drawn[:, :6])
        with np.errstate(all="ignore"):
            is_rounded = (np.float32(answers) == answers).all() and (answers * 64 % 1).any()
        return SINGLE_TOLERANCE if is_rounded else DOUBLE_TOLERANCE

    def ignores_order(self) -> bool:
        lists, allowed = self.drawn[:, :6], 100 * self.tolerance
        answers = self(lists)
        others = [self(self.rng.permutation(lists, axis=1)), self(np.roll(lists, 1, axis=1))]
        return np.allclose(others, answers, rtol=allowed, atol=allowed * np.abs(answers).mean())

    def training_prefixes(self, count: int) -> Prefixes:
        """Returns the prefixes and targets of the first `count` training lists.

        If each prefix needs its own call of the function, only a quarter as many lists are used.
        """
        count = count // 4 if self._over == ALL else count
        return as_vectors(self._task, self._evidence.train.rows(slice(count)), self._over)

    def with_runs(self, words: Sequence[np.ndarray]) -> list[Prefixes]:
        """Returns long test lists with their targets, or [] if the task rejects them.

        Each list is a concatenation of randomly chosen `words`, which are short lists
        [length, width]. Some of its items are then repeated, to make runs of equal items.
        """
        lists = []
        for chance in np.linspace(1, 0.1, 8 if self._over == ALL else 48):
            chosen = self.rng.integers(len(words), size=_LONGEST_TEST)
            items = np.concatenate([words[at] for at in chosen])
            repeats = self.rng.geometric(chance, len(items))
            repeats[self.rng.random(len(items)) < 0.5] = 1
            lists.append(items.repeat(repeats, axis=0)[:_LONGEST_TEST])
        inputs = np.array(lists)[:, :: -1 if self._over == SUFFIX else 1]
        inputs = inputs.astype(int) if self.has_whole_items and not (inputs % 1).any() else inputs
        inputs = inputs if self.spec.in_features else inputs[..., 0]
        with contextlib.suppress(InputError):  # A product may overflow.
            return [
                as_vectors(self._task, Examples(inputs, self._task.targets(inputs)), self._over)
            ]
        return []

    @functools.cached_property
    def counterexamples(self) -> list[Prefixes]:
        """The counterexamples, each cut to its first `_LONGEST_TEST` items.

        The later items are dropped because an error that first appears so late could be fixed only
        with a larger state than the learners try.
        """
        starts = []
        for examples in self._evidence.counterexamples:
            if self._over != ALL or examples.inputs.shape[1] <= _LONGEST_TEST:
                prefixes = as_vectors(self._task, examples, self._over)
                starts.append(Prefixes(*(part[:, :_LONGEST_TEST] for part in prefixes)))
        return starts

    def _answers(self, lists: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        inputs = lists if self.spec.in_features else lists[..., 0]
        try:
            # posjax chose these inputs and the user did not, so hide any warnings that they cause.
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                targets = self._task.evaluate(inputs[:, :: -1 if self._over == SUFFIX else 1])
        except InputError:
            if len(lists) == 1:
                return np.full((1, self.spec.out_features or 1), np.nan)
            halves = zip(np.array_split(lists, 2), np.array_split(lengths, 2), strict=True)
            return np.concatenate([self._answers(*half) for half in halves])
        if not self.spec.per_example:
            places = -lengths if self._over == SUFFIX else lengths - 1
            targets = targets[np.arange(len(lists)), places]
        return targets.reshape(len(lists), -1)


def as_vectors(task: ListTask, examples: Examples, over: str) -> Prefixes:
    """Returns every prefix with its target. Items and targets are vectors of float64."""
    if examples.lengths is None:
        count, n = examples.inputs.shape[:2]
        examples = examples._replace(lengths=np.full(count, n))
    inputs, targets, scored = prefixes_of(task, examples, over)
    return Prefixes(_with_last_axis(inputs), _with_last_axis(targets), scored)


def _with_last_axis(lists: np.ndarray) -> np.ndarray:
    return np.asarray(lists, float).reshape(*lists.shape[:2], -1)
