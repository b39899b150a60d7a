"""`BaseTask`, the interface that every task implements: examples, a loss and metrics."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import ClassVar, Self

import jax
import numpy as np
import optax

from posjax.config.symmetry import EQUIVARIANT, Standardization, Symmetries
from posjax.config.tasks import ArraySettings, DataSettings
from posjax.errors import InputError
from posjax.tasks.custom_metrics import Answers, score_of
from posjax.tasks.custom_scores import BatchLoss, Score, batch_loss, masked_loss
from posjax.tasks.examples import Examples, SplitPlan, Splits, StoredData
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.metrics import class_metrics, error_metrics, mean_loss
from posjax.tasks.specs import ArraySpec, InputSpec, fields_of
from posjax.types import Array, Json, Values

# A custom metric may not have one of these names. posjax looks these scores up by name when it
# writes reports, and when it checks whether a model is exact.
_RESERVED_METRICS = ("relative_error", "wrong_infinities", "floor_mse", "unparsed", "worst_error")
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BaseTask:
    """The base class of every task.

    To add a kind of task, subclass `BaseTask`, override `sample` and any other methods that differ,
    and list an instance in `registry.TASKS`.

    Attributes:
        scores_all_training: whether the final training score uses every training example, or only
            the first `eval_samples`.
        has_own_data: whether the examples are a user's arrays, rather than samples of a known
            function.
        stored: the examples, if they are read from arrays or files instead of sampled.
        settings: the task's settings. They have their default values until `with_settings` supplies
            those of a run.
    """

    Settings: ClassVar[type[DataSettings]] = ArraySettings
    SpecType: ClassVar[type[InputSpec]] = ArraySpec
    scores_all_training: ClassVar[bool] = True
    has_own_data: ClassVar[bool] = False

    name: str | None = None
    scale_equivariant: bool = False
    custom_loss: Score | None = dataclasses.field(default=None, repr=False)
    custom_metrics: Mapping[str, Score] | None = dataclasses.field(default=None, repr=False)
    stored: StoredData | None = dataclasses.field(default=None, repr=False)
    settings: DataSettings = dataclasses.field(default_factory=ArraySettings, repr=False)

    def __post_init__(self) -> None:
        if not (self.custom_loss is None or callable(self.custom_loss)):
            raise InputError(f"loss={self.custom_loss!r}: must be a function of outputs, targets")
        metrics = self.custom_metrics or {}
        if not isinstance(metrics, Mapping) or not all(isinstance(k, str) for k in metrics):
            raise InputError("metrics must be a dict from names to functions")

    def facts(self, choices: Values) -> Values:
        """Returns the settings that the task's data determines, such as the number of classes.

        `choices` holds the settings that the user chose.
        """
        return self.stored.settings if self.stored else {}

    def sizes(self, values: Values) -> Values:
        """Returns the sizes of the splits, if they follow from the run's other settings."""
        return {}

    def find_symmetries(self) -> Symmetries:
        """Returns how the targets respond when the input is scaled or shifted.

        This default reports only a declared `scale_equivariant`. Detecting a symmetry needs a
        function to call on new inputs, which stored examples do not provide.
        """
        return Symmetries(EQUIVARIANT if self.scale_equivariant else None)

    def standardization(self, laws: Symmetries) -> Standardization:
        """Returns whether the sampled inputs and targets need to be standardised.

        `laws` holds the scale and shift symmetries that the model is to have.
        """
        return Standardization(laws)

    def with_settings(self, values: Values) -> Self:
        return dataclasses.replace(self, settings=self.Settings.of(values))

    @property
    def spec(self) -> InputSpec:
        return ArraySpec.of(self.settings)

    def splits(self, seed: int) -> Splits:
        return self.stored.read() if self.stored else self.sample(self.split_plan(seed))

    def split_plan(self, seed: int) -> SplitPlan:
        return SplitPlan(seed=seed, **fields_of(SplitPlan, self.settings))

    def sample(self, plan: SplitPlan) -> Splits:
        raise InputError("a Task must be made by from_function, from_arrays or from_automaton")

    def larger_validation_sets(self, seed: int, count: int) -> Iterator[Examples]:
        """Yields validation sets of `count` examples each, on which learned algorithms are checked.

        This default yields only the ordinary validation split. A task with a sampler overrides it
        to include inputs larger than those in training.
        """
        yield self.splits(seed).validation

    def stress_tests(self, seed: int) -> Iterator[Examples]:
        """Yields edge cases that random sampling hardly ever draws, such as constant lists.

        They serve as counterexamples to a learned algorithm that is right on typical inputs only.
        """
        yield from ()

    def long_tests(self, seed: int) -> Iterator[Examples]:
        """Yields much larger stress tests, for an algorithm that has not been proved correct."""
        yield from ()

    def example_of(self, given: np.ndarray) -> Examples | None:
        """Computes the targets of `given`, an input that a prover proposes as a counterexample.

        Returns a batch of one example, or None if the task has no targets for that input.
        """
        return None

    def sampled_limits(self, train: Examples) -> ItemLimits | None:
        """Returns the range of the values that a custom sampler drew in `train`, or None.

        A model that is correct only within that range can then refuse inputs outside it.
        """
        return None

    @property
    def criterion(self) -> str:
        """The metric that is logged on the validation split."""
        if self.custom_loss:
            return "loss"
        return "cross_entropy" if self.spec.num_classes else "mse"

    @property
    def loss_unit(self) -> float:
        """The number by which the training loss is divided.

        The division makes the gradients independent of the targets' units. The number is the mean
        square of the scaling's `gain`, which converts the network's outputs to those units.
        """
        gain = self.spec.scaling.gain
        unit = 1.0 if gain is None else float(np.mean(np.float64(gain) ** 2))
        # A custom loss may grow more slowly than the squared error does, so never divide it by more
        # than 1. If that leaves its gradient too large, gradient clipping limits the step.
        return min(unit, 1.0) if self.custom_loss else unit

    def loss(self, outputs: Array, batch: Examples) -> jax.Array:
        outputs = self.spec.scaling.outputs(outputs, batch.inputs)
        if self._batch_loss:
            lengths = self._padding(batch)
            return masked_loss(self._batch_loss, outputs, batch.targets, lengths, batch.weights)
        classes = optax.softmax_cross_entropy_with_integer_labels
        each = classes if self.spec.num_classes else optax.squared_error
        return mean_loss(each(outputs, batch.targets), self._padding(batch), batch.weights)

    def loss_is_least_at_targets(self, examples: Examples, deviation: np.ndarray) -> bool:
        """Returns whether the loss is smallest when the outputs equal the targets.

        That is false for a custom loss that expects the outputs to be logits or logarithms. With
        such a loss, the outputs must not be rescaled to the targets' units.
        """
        unscaled = BaseTask(custom_loss=self.custom_loss, settings=self.settings)
        if not self.custom_loss or unscaled.spec.num_classes:
            return True
        guesses = (examples.targets + step * deviation for step in (-0.1, 0, 0.1))
        below, at, above = (unscaled.loss(np.float32(guess), examples) for guess in guesses)
        return bool(at <= min(below, above))

    def training_loss(self, outputs: Array, batch: Examples) -> jax.Array:
        return self.loss(outputs, batch)

    @property
    def loss_needs_whole_batch(self) -> bool:
        return bool(self._batch_loss and self._batch_loss.needs_whole_batch)

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        """Returns a split's scores, given the network's outputs."""
        scaling = self.spec.scaling
        answers = scaling.absolute(scaling.outputs(outputs, examples.inputs))
        targets = scaling.absolute(examples.targets)
        arrays = answers, targets, self._padding(examples), examples.weights
        scores = (class_metrics if self.spec.num_classes else error_metrics)(*arrays)
        for name, metric in (self.custom_metrics or {}).items():
            if name in scores:  # `check_metrics` has verified that it equals the built-in score.
                continue
            try:
                scores[name] = score_of(name, metric, Answers.of(*arrays, self.spec.classes))
            except InputError as error:
                # For example, Poisson deviance is undefined for a negative output. Only warn,
                # because raising here would lose the trained model.
                _logger.warning("%s, so it has no value for these answers", error)
                scores[name] = np.nan
        return scores | ({"loss": float(self.loss(outputs, examples))} if self.custom_loss else {})

    def check_metrics(self, splits: Splits) -> None:
        """Raises InputError if a custom metric fails on dummy outputs, or its name is taken.

        A metric may share the name of a built-in score only if the two have the same values.
        """
        for name, metric in (self.custom_metrics or {}).items():
            is_taken = name in _RESERVED_METRICS or bool(name == "loss" and self.custom_loss)
            for examples in (*splits.held_out.values(), splits.train):
                arrays = self._trial_answers(examples)
                score = score_of(name, metric, Answers.of(*arrays, self.spec.classes))
                built_in = (class_metrics if self.spec.num_classes else error_metrics)(*arrays)
                if name not in built_in:
                    break
                # A metric like {"accuracy": accuracy_score} is allowed if it equals the built-in
                # score on every split.
                is_taken |= not np.isclose(score, built_in[name], rtol=1e-4, atol=0)
            if is_taken:
                raise InputError(
                    f"metrics[{name!r}]: a built-in score has that name and other values; "
                    f"give yours another name, such as 'my_{name}'"
                )

    def baselines(self) -> dict[str, Json]:
        """Returns the metrics of simple baselines, keyed by baseline and then by split."""
        return {}

    @functools.cached_property
    def _batch_loss(self) -> BatchLoss | None:
        return batch_loss(self.custom_loss, self.spec) if self.custom_loss else None

    def _trial_answers(self, examples: Examples) -> tuple[Array, Array, Array, Array]:
        """Returns (outputs, targets, lengths, weights) on which to try out a custom metric.

        The outputs are random, and are chosen so that any metric should accept them.
        """
        rng, targets = np.random.default_rng(0), self.spec.scaling.absolute(examples.targets)
        if self.spec.num_classes:
            answers = rng.standard_normal((*targets.shape, self.spec.num_classes), np.float32)
        # Stay within the targets' range, so that the outputs are positive if the targets are.
        else:
            low, high = np.float64(targets.min()), np.float64(targets.max())
            high = high if high > low else low + max(abs(low), 1)
            answers = low + (high - low) * rng.uniform(0.1, 0.9, targets.shape)
        return answers, targets, self._padding(examples), examples.weights

    def _padding(self, examples: Examples) -> Array:
        """Returns the lengths if the targets are padded, and otherwise None."""
        padded = self.spec.variable_length and not self.spec.per_example
        return examples.lengths if padded else None
