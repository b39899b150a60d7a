"""What to learn: examples, a loss and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
import optax

from posjax.config.tasks import ArraySettings, DataSettings
from posjax.errors import InputError
from posjax.tasks.arrays import TRAIN, VALIDATION, Reader, named_tests
from posjax.tasks.custom_scores import Score, custom_loss, custom_metrics
from posjax.tasks.examples import Examples, SplitPlan, Splits, StoredData
from posjax.tasks.metrics import class_metrics, error_metrics, mean_loss
from posjax.tasks.specs import ArraySpec, InputSpec
from posjax.types import Array, Json, Values


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A problem for `fit`: its examples, its loss and its metrics.

    Make one with `Task.from_function`, `Task.from_arrays` or `Task.from_automaton`. The loss is
    the mean squared error, or for classes the cross-entropy, unless you give your own.

    Example:
        >>> task = Task.from_function(lambda values: values.argmax(), num_classes=8)
    """

    # A new kind of task overrides `sample`, and whichever of the rest differ for it.
    Settings: ClassVar[type[DataSettings]] = ArraySettings
    SpecType: ClassVar[type[InputSpec]] = ArraySpec
    scores_all_training: ClassVar[bool] = True  # Or else its first `eval_samples`.

    name: str | None = None
    scale_equivariant: bool = False
    custom_loss: Score | None = dataclasses.field(default=None, repr=False)
    custom_metrics: Mapping[str, Score] | None = dataclasses.field(default=None, repr=False)
    stored: StoredData | None = dataclasses.field(default=None, repr=False)
    settings: Any = dataclasses.field(default=None, repr=False)  # Only in a run's copy.

    @staticmethod
    def from_function(
        f: Callable[[np.ndarray], Array],
        *,
        sampler: Callable[[np.random.Generator, int, int], Array] | None = None,
        num_classes: int | None = None,
        per_example: bool | None = None,
        scale_equivariant: bool | None = None,
        tests: Mapping[str, Array] | None = None,
        loss: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
    ) -> "Task":
        """The task of imitating a function, on inputs that are drawn at random.

        Args:
            f: maps one input, a NumPy array, to a target for each of its nodes or to one number.
            sampler: `sampler(rng, count, n)` gives inputs [count, n] or [count, n, d], drawn with
                the NumPy generator `rng`. By default they are lists of values in [-2, 2].
            num_classes: if given, the targets are classes from 0 to `num_classes - 1`.
            per_example: whether the targets are for the whole input. By default they are if `f`
                gives one number; pass True if it gives a vector.
            scale_equivariant: declares that f(c x) = c f(x) for every c > 0, as the decorator of
                that name does.
            tests: further inputs to score the trained model on, by name.
            loss: as in `from_arrays`.
            metrics: as in `from_arrays`.

        Example:
            >>> def digits(rng, count, n):
            ...     return rng.integers(10, size=(count, n))
            >>> task = Task.from_function(lambda x: x.sum() % 2, sampler=digits, num_classes=2)
        """
        from posjax.tasks.functions import function_task  # A subclass of this one.

        return function_task(
            f,
            scale_equivariant,
            sampler=sampler,
            declared={"num_classes": num_classes, "per_example": per_example},
            tests=named_tests(tests),
            custom_loss=loss,
            custom_metrics=metrics,
        )

    @staticmethod
    def from_arrays(
        x: Array,
        y: Array,
        *,
        num_classes: int | None = None,
        per_example: bool | None = None,
        lengths: Array = None,
        validation: tuple[Array, ...] | None = None,
        tests: Mapping[str, tuple[Array, ...]] | None = None,
        loss: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
    ) -> "Task":
        """The task of predicting y from x. They hold S examples of N nodes each.

        Args:
            x: [S, N] or [S, N, d], or a list of examples of different lengths.
            y: [S, N] or [S, N, k] for each node, or [S] or [S, k] for each example.
            num_classes: if given, y holds classes from 0 to `num_classes - 1`.
            per_example: whether y is for whole examples. By default it is unless its second
                axis is N long, so pass True where k happens to equal N.
            lengths: [S], if x and y are padded. What lies past a length is never read.
            validation: `(x, y)` or `(x, y, lengths)`. By default a random tenth is held out.
            tests: more of the same, by name, to score the trained model on.
            loss: `loss(outputs, targets)`, in `jax.numpy`, such as `optax.huber_loss`. It sees
                one example at a time, as a batch of one, and what it returns is averaged.
            metrics: further scores by name, each `metric(outputs, targets)` on a whole split
                in NumPy.

        Example:
            >>> x = np.random.default_rng(0).normal(size=(500, 6, 3))
            >>> task = Task.from_arrays(x, x[:, 0].argmax(axis=-1), num_classes=3)
        """
        parts = {TRAIN: (x, y, lengths), **named_tests(tests)}
        if validation is not None:
            parts[VALIDATION] = validation
        stored = Reader(num_classes, per_example).stored(parts)
        return Task(stored=stored, custom_loss=loss, custom_metrics=metrics)

    @staticmethod
    def from_automaton(transitions: Array, *, outputs: Array = None) -> "Task":
        """The task of tracking a finite automaton, which starts in state 0, on random strings.

        An input is a string of symbols, which are whole numbers from 0. The target at position i
        is the state after symbols 0 to i. With the setting `per_example`, only the last one is.

        Args:
            transitions: `transitions[state, symbol]` is the next state, or -1 if that symbol may
                not come next. There may be up to 4,096 states and 256 symbols.
            outputs: a class for each state, to be the target in place of the state itself.

        Example:
            >>> parity = Task.from_automaton([[0, 1], [1, 0]])
            >>> has_two_ones = Task.from_automaton([[0, 1], [1, 2], [2, 2]], outputs=[0, 0, 1])
        """
        from posjax.tasks.automata import automaton_task  # A subclass of this one.

        return automaton_task(transitions, outputs)

    def __post_init__(self) -> None:
        if not (self.custom_loss is None or callable(self.custom_loss)):
            raise InputError(f"loss={self.own_loss!r}: must be a function of outputs and targets")
        metrics = self.custom_metrics or {}
        if not isinstance(metrics, Mapping) or not all(isinstance(k, str) for k in metrics):
            raise InputError("metrics must be a dict from names to functions")

    def facts(self, choices: Values) -> Values:
        """The settings that the examples decide, given those that the caller chose."""
        return self.stored.settings if self.stored else {}

    def with_settings(self, values: Values) -> Self:
        return dataclasses.replace(self, settings=self.Settings.of(values))

    @property
    def spec(self) -> InputSpec:
        return ArraySpec(**_fields_of(ArraySpec, self.settings))

    def splits(self, seed: int) -> Splits:
        return self.stored.read() if self.stored else self.sample(self.split_plan(seed))

    def split_plan(self, seed: int) -> SplitPlan:
        return SplitPlan(seed=seed, **_fields_of(SplitPlan, self.settings))

    def sample(self, plan: SplitPlan) -> Splits:
        raise InputError("a Task must be made by from_function, from_arrays or from_automaton")

    @property
    def criterion(self) -> str:
        """The metric that is logged on the validation split."""
        return (
            "loss" if self.custom_loss else "cross_entropy" if self.settings.num_classes else "mse"
        )

    def loss(self, outputs: Array, batch: Examples) -> jax.Array:
        if self.custom_loss:
            return custom_loss(self.custom_loss, outputs, batch.targets, self._padding(batch))
        classes = optax.softmax_cross_entropy_with_integer_labels
        each = classes if self.settings.num_classes else optax.squared_error
        return mean_loss(each(outputs, batch.targets), self._padding(batch))

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        arrays = outputs, examples.targets, self._padding(examples)
        scores = (class_metrics if self.settings.num_classes else error_metrics)(*arrays)
        scores |= custom_metrics(self.custom_metrics or {}, *arrays)
        return scores | ({"loss": float(self.loss(outputs, examples))} if self.custom_loss else {})

    def _padding(self, examples: Examples) -> Array:
        """The lengths, if the targets are padded."""
        padded = self.settings.variable_length and not self.settings.per_example
        return examples.lengths if padded else None


def _fields_of(owner: type, settings: DataSettings) -> Values:
    names = {field.name for field in dataclasses.fields(owner)}
    return {name: value for name, value in vars(settings).items() if name in names}
