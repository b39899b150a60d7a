"""Turns a function of a list into a task, and defines the paper's five tasks on lists."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from posjax.config.symmetry import (
    EQUIVARIANT,
    INVARIANT,
    Standardization,
    Symmetries,
    SymmetrySettings,
)
from posjax.config.tasks import ArraySettings
from posjax.errors import InputError, named
from posjax.tasks.arrays.scaling import Scaling
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.lists import stress, symmetries, targets
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.lists.sampling import FAMILIES, sample_family, sample_lists
from posjax.tasks.lists.shapes import shape_tests
from posjax.tasks.lists.splits import (
    draw_batches,
    joined,
    length_tests,
    lists_at_length,
    sample_splits,
)
from posjax.tasks.lists.time_limit import TimeLimited
from posjax.tasks.lists.units import Units
from posjax.tasks.numbers import real_nodes
from posjax.tasks.specs import ArraySpec, InputSpec
from posjax.types import Values

UNDEFINED = -1  # The class target of an input that the task forbids.
_CHECKED_VALUES = 2**23  # The most training values on which symmetries are checked.
# Limits on the sample from which the standardisation is fitted.
_MEASURED_LISTS, _MEASURED_VALUES = 1000, 2**20
_FEWEST_LISTS = 100  # The symmetry check and the standardisation each use at least this many lists.
_VALIDATION_STRETCH, _SHORT_LENGTHS = 4, (3, 6, 13)

_logger = logging.getLogger(__name__)


class Overflow(InputError):
    """A target is too large for float32."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ListTask(BaseTask):
    """A task whose inputs are random lists, and whose targets are a function of each list.

    The lists come from the paper's sampler, `sample_lists`, unless a subclass replaces it.

    Attributes:
        function: maps float64 [count, n] to [count, n].
        pad_with_max: whether padding a list with its largest value leaves its targets unchanged.
        built_in: the symmetries that the run's model enforces. Standardising the inputs and targets
            must not break them.
        source: when fine-tuning, the input spec of the starting model. Its scaling is reused if it
            suits the new examples.
        memo: a cache of the examples from which the scaling is fitted. All copies of the task share
            it.
    """

    function: Callable[[np.ndarray], np.ndarray]
    pad_with_max: bool = False
    built_in: Symmetries = dataclasses.field(default=Symmetries(), repr=False)
    source: InputSpec | None = dataclasses.field(default=None, repr=False)
    memo: dict[object, Examples] = dataclasses.field(default_factory=dict, repr=False)
    settings: ArraySettings = dataclasses.field(default_factory=ArraySettings, repr=False)

    def facts(self, choices: Values) -> Values:
        return {"num_classes": None, "per_example": False} | super().facts(choices)

    def with_settings(self, values: Values) -> Self:
        laws = SymmetrySettings.of(values).built_in
        # A network without biases is scale-equivariant anyway.
        if not values.get("use_bias", True):
            laws = laws._replace(scale_symmetry=laws.scale_symmetry or EQUIVARIANT)
        return dataclasses.replace(super().with_settings(values), built_in=laws)

    @property
    def spec(self) -> ArraySpec:
        spec = ArraySpec.of(self.settings, scaling=self._scaling)
        fills = self.pad_with_max and spec.maps_lists_to_lists
        return dataclasses.replace(spec, pad_with_max=fills)

    @property
    def has_papers_lists(self) -> bool:
        return True

    def draw(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        """Draws lists, and rounds them to the precision in which the model will read them.

        Their targets are then computed from exactly the values that the model sees.
        """
        return self.rounded(self.draw_unrounded(rng, count, n, scale, strict))

    def draw_unrounded(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        return sample_lists(rng, count, n, scale, strict)

    def rounded(self, lists: np.ndarray) -> np.ndarray:
        """Rounds floating-point lists to float32.

        Values that lie too far from zero for float32, such as timestamps, are left as they are,
        because their mean must first be subtracted in float64.
        """
        is_kept = lists.dtype.kind in "iu" or self._scaling.needs_float64
        return lists if is_kept else lists.astype(np.float32)

    def find_symmetries(self) -> Symmetries:
        settings, rng = self.settings, np.random.default_rng(0)
        if settings.num_symbols:
            return Symmetries()
        # A function often treats its shortest lists as special cases.
        shortest = range(1, min(4, settings.n)) if settings.variable_length else ()

        def draw(rng: np.random.Generator, count: int, n: int, *_: object) -> np.ndarray:
            lists = self.draw_unrounded(rng, count, n)
            return lists if self._units.inputs.is_lost_in_float32 else lists.astype(np.float32)

        def draw_probes() -> Iterator[np.ndarray]:
            return (draw(rng, symmetries.LISTS_IN_A_PROBE, n) for n in (settings.n, *shortest))

        def draw_training() -> Iterator[Examples]:
            count = max(min(settings.train_samples, _CHECKED_VALUES // settings.n), _FEWEST_LISTS)
            # The preset has not yet chosen which shapes of list to train on, so a symmetry must
            # hold on all of them.
            plan = dataclasses.replace(self.split_plan(0), mixed_shapes=self.has_papers_lists)
            return draw_batches(self._precise_targets, plan, TRAIN, count, sample=draw)

        # If the model outputs logits or logarithms, only invariance can be enforced. Scaling or
        # shifting such outputs would not scale or shift the targets that they predict.
        kinds = (INVARIANT, EQUIVARIANT) if self._outputs_are_quantities else (INVARIANT,)
        with np.errstate(all="ignore"):
            found = symmetries.find_symmetries(self.evaluate, draw_probes, draw_training, kinds)
        is_declared = self.scale_equivariant and EQUIVARIANT in kinds
        return found._replace(scale_symmetry=EQUIVARIANT) if is_declared else found

    def standardization(self, laws: Symmetries) -> Standardization:
        if self.settings.num_symbols and self.settings.num_classes:
            return Standardization(laws)
        # The values in the paper's lists have a magnitude of about 1 ("unit size"), but a target
        # such as their sum can be n times as large. So leave the targets unscaled if they are
        # within a factor of n of unit size.
        needed = self._units.standardization(laws, self.settings.n if self.has_papers_lists else 1)
        return needed._replace(targets=needed.targets and self._outputs_are_quantities)

    def splits(self, seed: int) -> Splits:
        """Returns the examples scaled for the network, whereas `sample` returns them unscaled."""
        splits = super().splits(seed)
        return splits if self._scaling.changes_nothing else splits.map(self._scaled)

    def _scaled(self, examples: Examples) -> Examples:
        scaled = self._scaling.examples(examples)
        return scaled._replace(inputs=examples.inputs) if self.settings.num_symbols else scaled

    def sample(self, plan: SplitPlan) -> Splits:
        splits = sample_splits(self.targets, plan, self.draw, self.settings.per_example)
        if self.scale_equivariant:
            self._check_declaration(self.draw(plan.rng(VALIDATION), 100, plan.n))
        return splits._replace(others=self.other_tests(plan)).map(self._with_typed_inputs)

    def _with_typed_inputs(self, examples: Examples) -> Examples:
        floats = np.float64 if self._scaling.needs_float64 else np.float32
        dtype = np.int32 if self.settings.num_symbols else floats
        return examples._replace(inputs=examples.inputs.astype(dtype, copy=False))

    def tested_lengths(self) -> set[int]:
        """Returns the lengths of the lists in `other_tests`."""
        return set(self.settings.lengths)

    def larger_validation_sets(self, seed: int, count: int) -> Iterator[Examples]:
        """Yields validation sets of several lengths.

        All are padded to the longest length, so that the model has to be compiled only once.
        """
        plan, longest = self.split_plan(seed), _VALIDATION_STRETCH * self.settings.n
        # At each level of a looped model, a node reads one other node, its partner. If the length
        # is a power of two, every node has a partner, so a model that mishandles a missing partner
        # would go unnoticed. The lengths other than `longest` are therefore not powers of two.
        lengths = [longest, 5 * longest // 8 | 1, *(n for n in _SHORT_LENGTHS if n < longest)]
        for length, (number, family) in itertools.product(lengths, enumerate(FAMILIES)):
            rng = plan.rng(VALIDATION, 1, f"{length} {number}")
            if plan.families:
                lists = sample_family(rng, family, count, length)
            elif number == 0:
                lists = self.draw(rng, count, length)
            else:
                continue
            # A product may overflow on a long list. Skip that set.
            with contextlib.suppress(Overflow):
                examples = Examples(lists, self.targets(lists), np.full(count, length, np.int32))
                yield examples.padded(longest, self.settings.per_example)

    def stress_tests(self, seed: int) -> Iterator[Examples]:
        rng = self.split_plan(seed).rng(VALIDATION, 1, "stress")
        drawn = self.draw(rng, stress.POOLED_LISTS, self.settings.n)
        limits = self.sampled_limits(Examples(drawn, None))
        batches = stress.short_lists(rng, drawn, any_scale=self.has_papers_lists)
        yield from stress.as_tests(self.defined_targets, batches, self.spec.per_example)
        for batch in stress.lists_outside(rng, drawn, limits) if limits else ():
            targets_of = TimeLimited(self.defined_targets)
            yield from stress.as_tests(targets_of, [batch], self.spec.per_example)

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
        """Returns a test set for each shape of list and each length.

        A length at which the targets overflow float32 is skipped, with a warning.
        """
        tests = shape_tests(self.targets, plan) if plan.shape_tests else {}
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
        return {f"tests/length {n}": Examples(inputs, self.targets(inputs), lengths)}

    def evaluate(self, lists: np.ndarray) -> np.ndarray:
        return self.function(lists.astype(np.float64))

    def targets(self, lists: np.ndarray) -> np.ndarray:
        """Computes the targets in float64, and rounds them once, to float32.

        If the scaling has an `origin` (a large offset), the targets are returned in float64, so
        that the offset can be subtracted before they are rounded.
        """
        precise = self._precise_targets(lists)
        return precise.astype(np.float32) if self._scaling.origin is None else precise

    def _precise_targets(self, lists: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = (precise := self.evaluate(lists)).astype(np.float32)
        finite = np.isfinite(result).reshape(len(lists), -1).all(axis=1)
        if not finite.all():
            culprit = np.argmin(finite)
            text = f"targets must be finite in float32, but not for {lists[culprit].tolist()}"
            outgrows = np.isinf(result[culprit][np.isfinite(precise[culprit])]).any()
            raise (Overflow if outgrows else InputError)(str(self._refusal(text)))
        return precise

    @functools.cached_property
    def _scaling(self) -> Scaling:
        if not (self.settings.standardize_inputs or self.settings.standardize_targets):
            return Scaling()
        if (source := self.source) and self._can_keep_scaling_of(source):
            return source.scaling

        def target_of(lists: np.ndarray) -> np.ndarray | None:
            if self.stored or self.settings.num_symbols:
                return None
            try:
                return self._precise_targets(lists).astype(np.float64)
            except InputError:
                return None

        return self._units.scaling(self.built_in, target_of)

    def _can_keep_scaling_of(self, source: InputSpec) -> bool:
        """Returns whether to reuse the starting model's scaling.

        A scaling with a linear skip connection (`weights`) is never reused.
        """
        is_alike = source == ArraySpec.of(self.settings) and source.scaling.weights is None
        return is_alike and self._units.can_keep(source.scaling)

    @functools.cached_property
    def _units(self) -> Units:
        if self.stored:
            splits = self.stored.read()
            examples = splits.train.rows(slice(_MEASURED_LISTS))
            lengths = {test.inputs.shape[1] for test in splits.others.values()}
        else:
            examples, lengths = self._measured_examples(), self.tested_lengths()
        x, y = np.float64(examples.inputs), np.float64(examples.targets)
        has_other_lengths = bool(lengths - {self.settings.n})
        return Units(Examples(x, y, examples.lengths), self.settings, has_other_lengths)

    def _measured_examples(self) -> Examples:
        """Returns the examples from which the scaling is fitted.

        They are drawn only once, so that all copies of the task and all seeds share one scaling.
        """
        settings = self.settings
        key = settings.n, settings.variable_length, settings.per_example
        if key not in self.memo:
            count = max(min(_MEASURED_LISTS, _MEASURED_VALUES // settings.n), _FEWEST_LISTS)
            plan = dataclasses.replace(self.split_plan(0), families=False, mixed_shapes=False)
            draw = self.draw_unrounded
            batches = draw_batches(self._precise_targets, plan, TRAIN, count, sample=draw)
            self.memo[key] = joined(batches, plan, settings.per_example)
        return self.memo[key]

    @functools.cached_property
    def _outputs_are_quantities(self) -> bool:
        """Whether the model's outputs are in the targets' units, and not logits or logarithms."""
        if self.settings.num_classes or not self.custom_loss:
            return not self.settings.num_classes
        return self.loss_is_least_at_targets(self._units.examples, self._units.targets.deviation)

    def _check_declaration(self, lists: np.ndarray) -> None:
        for factor in (0.25, 8.0):
            if not symmetries.is_nearly_equivariant(self.targets, lists, factor):
                raise self._refusal(
                    f"is declared scale_equivariant, but f({factor:g} x) is not {factor:g} f(x); "
                    "remove the declaration"
                )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('task', self.name)}: {reason}")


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
