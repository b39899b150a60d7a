"""What training minimises, and how it judges the weights."""

import dataclasses
from typing import Any, NamedTuple

import jax

from posjax.config.recipe import Recipe
from posjax.models.base import Model
from posjax.tasks.examples import Examples, Splits
from posjax.types import Array, Json, Params, Tree


class Stage(NamedTuple):
    """Part of a search: starts that are trained side by side, for its objective's recipe."""

    name: str  # The key of its weights among the whole model's.
    objective: Any
    candidates: int

    @property
    def steps(self) -> int:
        return self.objective.recipe.steps


@dataclasses.dataclass(frozen=True)
class Objective:
    """The task's own loss and metrics, unless a kind of model needs others."""

    model: Model
    task: Any
    settings: Any  # Those of the model's kind.
    recipe: Recipe

    def stages(self, start: Params = None) -> list[Stage]:
        """If the model is not trained whole, but searched for, from these weights or afresh."""
        return []

    def starts(self, params: Params, stage: Stage, key: Array) -> Params:
        """The weights that the stage's candidates start from, along a leading axis."""
        raise NotImplementedError

    def adopt(self, params: Params, stage: str, weights: Params) -> Params:
        """The model that answers with these weights from this stage."""
        raise NotImplementedError

    def arrays(self, examples: Examples) -> Tree:
        """What goes to the devices, with a row for each example."""
        return examples

    def loss(self, weights: Tree, batch: Tree, key: Array, step: Array = 0) -> jax.Array:
        """Of the model's folded weights, on rows of `arrays`."""
        outputs = self.model.apply(weights, *self.model.filled(batch.inputs, batch.lengths), key)
        return self.task.loss(outputs, batch)

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """What is descended. `loss` is the whole batch's, so the devices' count does not matter."""
        return loss

    def score(self, params: Params, examples: Examples) -> Json:
        outputs = self.model.predict(params, examples.inputs, examples.lengths)
        return self.task.metrics(outputs, examples)

    def training_score(self, params: Params, examples: Examples) -> Json:
        count = None if self.task.scores_all_training else self.task.settings.eval_samples
        return self.score(params, examples.rows(slice(count)))

    def validate(self, params: Params, examples: Examples) -> tuple[str, float]:
        """The name and the value of the score that is logged."""
        return self.task.criterion, float(self.score(params, examples)[self.task.criterion])

    def trial_error(self, params: Params, seed: int, splits: Splits) -> float:
        return self.validate(params, splits.validation)[1]
