"""A function of a list as a task, and the paper's five."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator

import numpy as np

from posjax.config.symmetry import EQUIVARIANT, Symmetries
from posjax.config.tasks import ArraySettings
from posjax.errors import InputError, named
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import TEST, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.item_limits import ItemLimits
from posjax.tasks.lists import stress, targets
from posjax.tasks.lists.sampling import FAMILIES, sample_family, sample_lists
from posjax.tasks.lists.splits import length_tests, lists_at_length, sample_splits
from posjax.tasks.lists.symmetries import find_symmetries, follows_scale
from posjax.tasks.numbers import real_nodes
from posjax.tasks.specs import ArraySpec
from posjax.types import Values

UNDEFINED = -1  # In place of a class, for an input that the task does not allow.
_LISTS_IN_A_PROBE = 30
_TOLERANCE_IF_DECLARED = 1e-4  # A declaration is for a function that is only nearly equivariant.
_VALIDATION_STRETCH, _SHORT_LENGTHS = 4, (3, 6, 13)

_logger = logging.getLogger(__name__)


class Overflow(InputError):
    """A target is too large for float32."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ListTask(BaseTask):
    """Lists from the paper's sampler, with targets from a function.

    Attributes:
        function: maps float64 [count, n] to [count, n].
        pad_with_max: whether filling a list up with its largest value changes no target.
    """

    function: Callable[[np.ndarray], np.ndarray]
    pad_with_max: bool = False
    settings: ArraySettings = dataclasses.field(default_factory=ArraySettings, repr=False)

    def facts(self, choices: Values) -> Values:
        return {"num_classes": None, "per_example": False} | super().facts(choices)

    @property
    def spec(self) -> ArraySpec:
        spec = ArraySpec.of(self.settings)
        fills = self.pad_with_max and spec.maps_lists_to_lists
        return dataclasses.replace(spec, pad_with_max=fills)

    @property
    def has_papers_lists(self) -> bool:
        return True

    def draw(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        return sample_lists(rng, count, n, scale, strict)

    def find_symmetries(self) -> Symmetries:
        settings, rng = self.settings, np.random.default_rng(0)
        if settings.num_symbols:
            return Symmetries()
        # A function often treats its shortest lists as special cases.
        shortest = range(1, min(4, settings.n)) if settings.variable_length else ()

        def draw() -> Iterator[np.ndarray]:
            return (self.draw(rng, _LISTS_IN_A_PROBE, n) for n in (settings.n, *shortest))

        with np.errstate(all="ignore"):
            found = find_symmetries(self.evaluate, draw)
        return found._replace(scale_symmetry=EQUIVARIANT) if self.scale_equivariant else found

    def sample(self, plan: SplitPlan) -> Splits:
        splits = sample_splits(self.targets, plan, self.draw, self.settings.per_example)
        if self.scale_equivariant:
            self._check_declaration(self.draw(plan.rng(VALIDATION), 100, plan.n))
        splits = splits._replace(others=self.other_tests(plan))
        return splits.map(_with_ids) if self.settings.num_symbols else splits

    def larger_validation_sets(self, seed: int, count: int) -> Iterator[Examples]:
        """All are padded to one length, so that a model is compiled only once for them."""
        plan, longest = self.split_plan(seed), _VALIDATION_STRETCH * self.settings.n
        # A power of two gives every node a partner, so the other lengths are none.
        lengths = [longest, 5 * longest // 8 | 1, *(n for n in _SHORT_LENGTHS if n < longest)]
        for length, (number, family) in itertools.product(lengths, enumerate(FAMILIES)):
            rng = plan.rng(VALIDATION, 1, f"{length} {number}")
            if plan.families:
                lists = sample_family(rng, family, count, length)
            elif number == 0:
                lists = self.draw(rng, count, length)
            else:
                continue
            with contextlib.suppress(Overflow):  # A product has no answer on a long list.
                examples = Examples(lists, self.targets(lists), np.full(count, length, np.int32))
                yield examples.padded(longest, self.settings.per_example)

    def stress_tests(self, seed: int) -> Iterator[Examples]:
        rng = self.split_plan(seed).rng(VALIDATION, 1, "stress")
        drawn = self.draw(rng, stress.POOLED_LISTS, self.settings.n)
        limits = self.sampled_limits(Examples(drawn, None))
        batches = stress.short_lists(rng, drawn, limits, any_scale=self.has_papers_lists)
        return stress.as_tests(self.defined_targets, batches, self.spec.per_example)

    def long_tests(self, seed: int) -> Iterator[Examples]:
        rng = self.split_plan(seed).rng(VALIDATION, 1, "long")
        batch = stress.long_lists(rng, self.draw(rng, stress.POOLED_LISTS, self.settings.n))
        return stress.as_tests(self.defined_targets, [batch], self.spec.per_example)

    def example_of(self, given: np.ndarray) -> Examples | None:
        with contextlib.suppress(InputError, OverflowError), np.errstate(all="ignore"):
            lists = given[None].astype(np.int32 if self.settings.num_symbols else np.float32)
            return Examples(lists, self.defined_targets(lists), np.array([len(given)], np.int32))
        return None

    def sampled_limits(self, train: Examples) -> ItemLimits | None:
        if self.has_papers_lists or self.settings.num_symbols:
            return None
        items = train.inputs.reshape(*train.inputs.shape[:2], -1)
        if train.lengths is not None:
            items = items[real_nodes(train.lengths, items[..., 0])]
        return ItemLimits.around(items.reshape(-1, items.shape[-1]))

    def defined_targets(self, lists: np.ndarray) -> np.ndarray:
        """Returns the targets, or raises InputError if the task forbids one of the lists."""
        targets = self.targets(lists)
        if self.settings.num_classes and (targets == UNDEFINED).any():
            raise self._refusal("forbids one of these lists")
        return targets

    def other_tests(self, plan: SplitPlan) -> dict[str, Examples]:
        """Tests each length, except one at which the targets outgrow float32, as products do."""
        tests: dict[str, Examples] = {}
        for n in self.settings.lengths:
            try:
                tests |= self._length_tests(plan, n)
            except Overflow:
                _logger.warning("lists of %d are not tested, as their targets overflow float32", n)
        return tests

    def _length_tests(self, plan: SplitPlan, n: int) -> dict[str, Examples]:
        if self.has_papers_lists and not self.settings.num_classes:
            return length_tests(self.targets, plan, [n])
        inputs = self.draw(plan.rng(TEST, 1, str(n)), lists_at_length(plan.eval_samples, n), n)
        lengths = np.full(len(inputs), n, np.int32)
        return {f"tests/length {n}": Examples(np.float32(inputs), self.targets(inputs), lengths)}

    def evaluate(self, lists: np.ndarray) -> np.ndarray:
        return self.function(lists.astype(np.float64))

    def targets(self, lists: np.ndarray) -> np.ndarray:
        """Works out the targets in float64, and rounds them once, to float32."""
        with np.errstate(all="ignore"):
            result = (precise := self.evaluate(lists)).astype(np.float32)
        finite = np.isfinite(result).reshape(len(lists), -1).all(axis=1)
        if not finite.all():
            culprit = np.argmin(finite)
            text = f"targets must be finite in float32, but not for {lists[culprit].tolist()}"
            outgrows = np.isinf(result[culprit][np.isfinite(precise[culprit])]).any()
            raise (Overflow if outgrows else InputError)(str(self._refusal(text)))
        return result

    def _check_declaration(self, lists: np.ndarray) -> None:
        for factor in (0.25, 8.0):
            if not follows_scale(self.targets, lists, factor, EQUIVARIANT, _TOLERANCE_IF_DECLARED):
                raise self._refusal(
                    f"is declared scale_equivariant, but f({factor:g} x) is not {factor:g} f(x); "
                    "remove the declaration"
                )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('task', self.name)}: {reason}")


def _with_ids(examples: Examples) -> Examples:
    return examples._replace(inputs=examples.inputs.astype(np.int32))


LIST_TASKS = {
    function.__name__: ListTask(
        name=function.__name__,
        function=function,
        scale_equivariant=True,
        pad_with_max=True,
    )
    for function in (
        targets.cumsum,
        targets.cummin,
        targets.cummedian,
        targets.sort,
        targets.maxsubarray,
    )
}
