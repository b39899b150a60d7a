"""Turns a function of two sequences into a task, and defines the built-in tasks of this kind."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from posjax.config.fields import setting
from posjax.config.tasks import ScaleSettings
from posjax.errors import USERS_ERRORS, InputError, describe, named, users_code
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.functions import name_of, on_the_cpu
from posjax.tasks.graphs.task import metrics_with_infinities
from posjax.tasks.lists.splits import LENGTH_GROUPS, lists_at_length
from posjax.tasks.numbers import finite_lists, real_numbers
from posjax.tasks.pairs import recurrences
from posjax.tasks.pairs.reading import SequencePairs, check_sequence_length
from posjax.tasks.pairs.recurrences import PairRecurrence
from posjax.tasks.pairs.sampling import sample_sides
from posjax.tasks.pairs.spec import SequencePairSpec
from posjax.tasks.specs import MOST_SYMBOLS, as_ids
from posjax.types import Array, Json, Values

_VALIDATION_STRETCH = 4
_STRESSED_LENGTH, _STRESSED_PAIRS, _STRESSED_SCALES = 200, 4, (1e-3, 1e3)
_LONG_LENGTH, _LONGEST_TEST, _MOST_SHOWN = 1000, 10_000, 16

_Sides: TypeAlias = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequencePairSettings(ScaleSettings):
    n: int = setting("the most items in a training sequence", 12, between=(4, 32))
    lengths: tuple[int, ...] = setting("lengths to test at", ())
    num_symbols: int | None = setting(None, None)

    def check_sampling(self, sampled: bool) -> None:
        super().check_sampling(sampled)
        if not sampled:
            raise InputError(f"{named('dataset')}: a task on pairs draws its own pairs; drop it")
        for length in self.lengths:
            if length < 1:
                raise InputError(f"{named('lengths', self.lengths)}: must be at least 1")
            check_sequence_length(length, _LONGEST_TEST, f" in {named('lengths')}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SequencePairTask(BaseTask):
    """The task of imitating a function of two sequences, on random pairs of sequences.

    The function returns one number, which may be infinite.
    """

    Settings, SpecType = SequencePairSettings, SequencePairSpec

    function: Callable[[np.ndarray, np.ndarray], Any] | None = None
    num_symbols: int | None = None
    sampler: Callable[[np.random.Generator, int, int], Array] | None = None
    settings: SequencePairSettings = dataclasses.field(
        default_factory=SequencePairSettings, repr=False
    )

    @classmethod
    def of(cls, function: Any, num_symbols: Any = None, sampler: Any = None) -> Self:
        if not callable(function):
            raise InputError(f"f={function!r}: must be a function of two sequences")
        if num_symbols not in (None, *range(2, MOST_SYMBOLS + 1)):
            raise InputError(f"num_symbols={num_symbols!r}: must be from 2 to {MOST_SYMBOLS}")
        if not (sampler is None or callable(sampler)):
            raise InputError(f"sampler={sampler!r}: must be a function of rng, count and n")
        symbols = num_symbols and int(num_symbols)
        return cls(name=name_of(function), function=function, num_symbols=symbols, sampler=sampler)

    @property
    def spec(self) -> SequencePairSpec:
        return SequencePairSpec(self.settings.n, self.settings.num_symbols)

    def facts(self, choices: Values) -> Values:
        """Returns the settings that the task determines.

        A task on symbols is tested only at scale 1. A task with a custom sampler is also tested
        only at scale 1, unless the user chooses other `scales`.
        """
        facts: Values = {"num_symbols": self.num_symbols}
        if self.num_symbols or self.sampler:
            facts["scales"] = (1,) if self.num_symbols else choices.get("scales", (1,))
        return facts

    def draw(self, rng: np.random.Generator, count: int, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples the sequences a and b, each [count, n]. Real numbers are rounded to float32."""
        if self.sampler is None:
            return sample_sides(rng, count, n, self.num_symbols)
        with users_code(f"sampler(rng, {2 * count}, {n}) failed"), on_the_cpu():
            drawn = real_numbers(self.sampler(rng, 2 * count, n), "its sequences")
            if drawn.shape != (2 * count, n):
                raise InputError(f"it must give shape [{2 * count}, {n}], but gave {drawn.shape}")
            drawn = as_ids(drawn, self.num_symbols) if self.num_symbols else finite_lists(drawn)
        return drawn[::2], drawn[1::2]

    def draw_ragged(self, rng: np.random.Generator, count: int, n: int) -> SequencePairs:
        """Draws pairs in which each sequence has its own random length, from 0 to n.

        In half of the pairs, both lengths are at least n // 2.
        """
        shortest = np.arange(count) // 2 % 2 * (n // 2)
        return SequencePairs.cut(
            *self.draw(rng, count, n), *rng.integers(shortest, n + 1, (2, count))
        )

    def evaluate(self, pairs: SequencePairs) -> np.ndarray:
        """Returns the targets, as float64 [count].

        A target is NaN if the pair has an empty sequence and the function fails on that pair.
        """
        if isinstance(self.function, PairRecurrence):
            return self.function.of_batch(pairs)
        with on_the_cpu():
            return np.array([self._answer(*pairs.pair(index)) for index in range(len(pairs.a))])

    def examples(self, pairs: SequencePairs) -> Examples:
        """Returns the pairs with their targets.

        If the function fails on a pair with an empty sequence, that sequence is replaced by a
        sequence of one item.
        """
        targets = self.evaluate(pairs)
        if (is_undefined := np.isnan(targets)).any():
            return self.examples(self._with_one_item(pairs, is_undefined))
        with np.errstate(over="ignore"):
            rounded = np.float32(targets)
        if (np.isinf(rounded) & np.isfinite(targets)).any():
            raise InputError(f"{named('task', self.name)}: its answers overflow float32")
        return Examples(pairs, rounded)

    def example_of(self, given: Any) -> Examples:
        return self.examples(SequencePairs.unpadded(*(side[None] for side in given)))

    def sample(self, plan: SplitPlan) -> Splits:
        def split(which: int, count: int, scale: float = 1) -> Examples:
            pairs = self.draw_ragged(plan.rng(which, scale), count, plan.n)
            return self.examples(_scaled(pairs, scale))

        longer = {}
        for n in self.settings.lengths:
            count = lists_at_length(plan.eval_samples, n * n)
            pairs = SequencePairs.unpadded(*self.draw(plan.rng(TEST, 1, str(n)), count, n))
            for group, factor in LENGTH_GROUPS.items():
                if factor == 1 or self._takes_any_number:
                    longer[f"{group}/{n}/pairs"] = self.examples(_scaled(pairs, factor))
        tests = {scale: split(TEST, plan.eval_samples, scale) for scale in plan.scales}
        train, validation = split(TRAIN, plan.train_samples), split(VALIDATION, plan.eval_samples)
        return Splits(train, validation, tests, longer)

    def larger_validation_sets(self, seed: int, count: int) -> Iterator[Examples]:
        for n in (self.settings.n, _VALIDATION_STRETCH * self.settings.n):
            rng = self.split_plan(seed).rng(VALIDATION, 1, f"larger {n}")
            yield self.examples(self.draw_ragged(rng, count, n))

    def stress_tests(self, seed: int) -> Iterator[Examples]:
        """Yields edge cases that random sampling hardly ever draws.

        These are pairs of very different lengths, and pairs of equal, nearly equal or constant
        sequences. For real numbers, they also include tied, tiny and huge values.
        """
        rng = self.split_plan(seed).rng(VALIDATION, 1, "stress")
        a, b = self.draw(rng, _STRESSED_PAIRS, _STRESSED_LENGTH)
        sides = [(a, b), (a, a), (a, b[:, :1]), (a[:, :3], b)]
        if self.sampler is None:  # These variants could violate an assumption of a custom sampler.
            constant = [np.repeat(side[:, :1], side.shape[1], axis=1) for side in (a, b)]
            sides += [*_nearly_equal(a, b), (constant[0], constant[1])]
        if self._takes_any_number:
            sides += [(a.round(), b.round()), *((c * a, c * b) for c in _STRESSED_SCALES)]
        return self._where_defined(sides)

    def long_tests(self, seed: int) -> Iterator[Examples]:
        """Yields pairs of long sequences.

        A learned recurrence may have a spurious term that wins its minimum or maximum only after
        hundreds of items have matched. Short pairs would not expose such a term.
        """
        a, b = self.draw(self.split_plan(seed).rng(VALIDATION, 1, "long"), 1, _LONG_LENGTH)
        sides = [(a, b[:, :_STRESSED_LENGTH])]
        return self._where_defined(sides if self.sampler else sides + _nearly_equal(a, b))

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        return metrics_with_infinities(outputs, examples.targets)

    @property
    def _takes_any_number(self) -> bool:
        return not (self.num_symbols or self.sampler)

    @functools.cached_property
    def _some_item(self) -> Array:
        return self.draw(np.random.default_rng(0), 1, self.settings.n)[0][0, 0]

    def _where_defined(self, sides: Iterable[_Sides]) -> Iterator[Examples]:
        for a, b in sides:
            # Skip pairs on which the function fails, as when it exceeds the recursion limit.
            with contextlib.suppress(InputError):
                yield self.examples(SequencePairs.unpadded(a, b))

    def _with_one_item(self, pairs: SequencePairs, chosen: np.ndarray) -> SequencePairs:
        sides, lengths = [], []
        for items, length in zip(pairs[:2], pairs[2:], strict=True):
            items = np.pad(items, ((0, 0), (0, int(not items.shape[1]))))
            items[chosen & (length == 0), 0] = self._some_item
            sides.append(items)
            lengths.append(np.maximum(length, chosen))
        return SequencePairs(*sides, *lengths)

    def _answer(self, a: np.ndarray, b: np.ndarray) -> float:
        assert self.function is not None
        dtype = int if self.num_symbols else float
        try:
            # The conversion copies, so the function may edit its arguments.
            answer = real_numbers(self.function(a.astype(dtype), b.astype(dtype)), "its answer")
            if answer.shape or np.isnan(answer):
                got = f"shape {answer.shape}" if answer.shape else "NaN"
                raise InputError(f"it must give one number, not {got}")
        except USERS_ERRORS as error:
            if not (len(a) and len(b)):
                return math.nan
            raise InputError(
                f"{named('task', self.name)}: failed on {_shown(a)} and "
                f"{_shown(b)} ({describe(error)})"
            ) from error
        return float(answer)


def _shown(items: np.ndarray) -> str:
    if len(items) > _MOST_SHOWN:
        return f"a sequence of {len(items):,} items"
    return f"[{', '.join(f'{item:.9g}' for item in items)}]"


def _nearly_equal(a: np.ndarray, b: np.ndarray) -> list[_Sides]:
    """Pairs `a` with two edited copies of itself.

    In the first copy, a few items in the middle are replaced by those of `b`. In the second, a run
    of items is deleted, and items of `b` are appended to restore the length.
    """
    n = a.shape[1]
    substituted = np.where(abs(np.arange(n) - n // 2) < 2, b, a)
    return [(a, substituted), (a, np.c_[a[:, : n // 3], a[:, n // 2 :], b[:, n // 3 : n // 2]])]


def _scaled(pairs: SequencePairs, scale: float) -> SequencePairs:
    return pairs if scale == 1 else pairs._replace(a=scale * pairs.a, b=scale * pairs.b)


PAIR_TASKS = {
    name: SequencePairTask(name=name, function=function, num_symbols=num_symbols)
    for name, function, num_symbols in (
        ("edit_distance", recurrences.EDIT_DISTANCE, 4),
        ("lcs", recurrences.LONGEST_COMMON_SUBSEQUENCE, 4),
        ("dtw", recurrences.TIME_WARPING, None),
    )
}
