"""`Objective`: the loss that training minimises, and the metrics that evaluate the result."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from posjax.config.fields import Settings
from posjax.config.recipe import Recipe
from posjax.models.base import Model
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples
from posjax.types import Array, Json, Params, Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss and metrics with which a model is trained and scored.

    By default they are the task's. A kind of model may subclass this class to change them.
    """

    model: Model
    task: BaseTask
    settings: Settings  # The model's settings.
    recipe: Recipe

    @property
    def criterion(self) -> str:
        """The name under which `validation_loss` is logged."""
        return self.task.criterion

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a batch's examples interact, so that the batch must not be split."""
        return self.model.needs_whole_batch or self.task.loss_needs_whole_batch

    def progress(self, step: Array) -> Array:
        """Returns the fraction of the training steps that is done."""
        return step / max(self.recipe.steps, 1)

    def training_arrays(self, examples: Examples) -> Tree:
        """Converts the training examples to the arrays from which `loss` gets its batches."""
        return examples

    def validation_arrays(self, examples: Examples) -> Tree:
        """Converts the validation examples to the arrays that `validation_loss` takes."""
        return examples

    def loss(self, weights: Tree, batch: Tree, key: Array, step: Array = 0) -> jax.Array:
        """Returns the loss on one batch. `weights` is the result of `Model.fold`."""
        return self.task.training_loss(self.outputs(weights, batch, key), batch)

    def outputs(self, weights: Tree, batch: Examples, key: Array) -> jax.Array:
        return self.model.apply(weights, *self.model.filled(batch.inputs, batch.lengths), key)

    def next_state(self, params: Params, batch: Examples, key: Array) -> Tree:
        return self.model.next_state(params, *self.model.filled(batch.inputs, batch.lengths), key)

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """Returns the quantity that the optimiser minimises.

        `loss` is the batch's loss, already averaged over all devices. By default it is only divided
        by the task's `loss_unit`. A subclass may add penalties on `params`.
        """
        return loss / self.task.loss_unit

    def validation_loss(self, params: Params, examples: Tree, batch_size: int) -> jax.Array:
        """Returns the loss on a whole data split, computed in batches of `batch_size`.

        This method is called under `jit`, so that the weights need not be copied to the host.
        """
        outputs = in_batches(
            lambda rows: self.model.predict(params, rows.inputs, rows.lengths), examples, batch_size
        )
        return self.task.loss(outputs, examples)

    def score(self, params: Params, examples: Examples) -> Json:
        """Returns the metrics of `results.json` for one split."""
        outputs = self.model.predict(params, examples.inputs, examples.lengths)
        return self.task.metrics(outputs, examples)

    def validation_score(self, params: Params, examples: Examples) -> float:
        """Returns the `criterion` metric on one split. Candidate weights are ranked by it."""
        return self.score(params, examples)[self.criterion]

    def training_score(self, params: Params, examples: Examples) -> Json:
        count = None if self.task.scores_all_training else self.task.settings.eval_samples
        return self.score(params, examples.rows(slice(count)))


def in_batches(function: Callable[[Tree], Array], rows: Tree, batch_size: int) -> jax.Array:
    """Applies a function to `rows` in batches, and concatenates the outputs.

    The function must treat each row independently. The last batch is filled up with rows from the
    start, whose outputs are dropped.
    """
    count = len(jax.tree.leaves(rows)[0])
    size = min(batch_size, count)
    batches = jnp.arange(-(-count // size) * size).reshape(-1, size) % count
    outputs = jax.lax.map(lambda at: function(jax.tree.map(lambda a: a[at], rows)), batches)
    return outputs.reshape(-1, *outputs.shape[2:])[:count]
