"""What to learn: examples, a loss and metrics."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from posjax.tasks.examples import Examples, Splits, SplitSpec
from posjax.tasks.forms import Arrays, Form
from posjax.tasks.metrics import list_metrics, mse_loss
from posjax.tasks.settings import ArraySettings, DataSettings
from posjax.types import Json, Values


class StoredData(NamedTuple):
    """Examples that are read, not sampled."""

    settings: Values  # Those that the examples decide.
    read: Callable[[], Splits]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A kind of task overrides `sample`, and whichever of the rest differ for it.

    Attributes:
        scale_equivariant: whether f(c x) = c f(x) for every c > 0.
        settings: an instance of `Settings`, in the copy that a run works on.
    """

    Settings: ClassVar[type[DataSettings]] = ArraySettings
    FormType: ClassVar[type] = Arrays
    # Whether the results score all of the training set, or its first `eval_samples`.
    scores_all_training: ClassVar[bool] = True

    name: str | None = None
    scale_equivariant: bool = False
    stored: StoredData | None = dataclasses.field(default=None, repr=False)
    settings: Any = dataclasses.field(default=None, repr=False)

    def with_settings(self, values: Values) -> Self:
        return dataclasses.replace(self, settings=self.Settings.of(values))

    @property
    def form(self) -> Form:
        return Arrays(self.settings.n, self.settings.variable_length)

    def splits(self, seed: int) -> Splits:
        return self.stored.read() if self.stored else self.sample(self.spec(seed))

    def spec(self, seed: int) -> SplitSpec:
        names = {field.name for field in dataclasses.fields(SplitSpec)}
        return SplitSpec(seed=seed, **{k: v for k, v in vars(self.settings).items() if k in names})

    def sample(self, spec: SplitSpec) -> Splits:
        raise NotImplementedError

    @property
    def criterion(self) -> str:
        """The metric that is logged on the validation split."""
        return "mse"

    def loss(self, outputs: jax.Array, batch: Examples) -> jax.Array:
        return mse_loss(outputs, batch)

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        return list_metrics(outputs, examples)
