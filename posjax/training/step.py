"""One training step of one model: the gradient, the optimiser's update, and validation."""

import dataclasses
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.distributed.devices import Placement, micro_batch_size
from posjax.models.objective import Objective
from posjax.optim.recipe import make_optimizer
from posjax.optim.stacks import Stacking, Stacks
from posjax.storage.state import Best, TrainState
from posjax.tasks.examples import Splits
from posjax.trees import by_path, from_paths, stack
from posjax.types import Array, Params, Tree

# Early stopping checks the validation loss about this many times in every `patience` steps.
_VALIDATIONS_IN_PATIENCE = 10
# A sweep prepares its runs in parallel threads, which all build their initial states on the same
# device. This lock makes them take turns.
_one_state_at_a_time = threading.Lock()


class Replica(NamedTuple):
    """The inputs of one model in training, which is one seed of one run.

    These are arguments of the compiled program, so replicas that differ only in their data, seed or
    learning rate can share that program.
    """

    train: Tree
    validation: Tree
    seed: Array
    learning_rate: Array


class Scores(NamedTuple):
    """What each step logs. Nothing else is copied from the devices between checkpoints."""

    loss: Array
    validation_loss: Array  # Zero if the validation loss was not computed at this step.
    out_of_patience: Array  # 1 if early stopping says to stop, and otherwise 0.


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """The pure functions that train one set of weights on an objective."""

    objective: Objective

    def replica(self, splits: Splits, seed: int) -> Replica:
        return Replica(
            self.objective.training_arrays(splits.train),
            self.objective.validation_arrays(splits.validation),
            np.uint32(seed),
            np.float32(self.objective.recipe.learning_rate),
        )

    def init(self, params: Params) -> TrainState:
        recipe = self.objective.recipe
        best = Best(jnp.float32(np.inf), jnp.int32(0), params) if recipe.patience else None
        return TrainState(params, self.optimizer(recipe.learning_rate).init(params), best)

    def initial_states(self, params: Iterable[Params]) -> TrainState:
        """Returns an initial state for each tree in `params`, stacked as NumPy arrays.

        Each state is copied off the device before the next is built, since a device may have enough
        memory for only the seeds that it trains. For the same reason, `params` should be a
        generator, or should hold NumPy arrays.
        """
        init = jax.jit(self.init)
        with _one_state_at_a_time:
            return stack(list(map(jax.device_get, map(init, params))))

    def step(
        self,
        placement: Placement,
        replica: Replica,
        state: TrainState,
        rows: Array,
        number: Array,
        validate: Array,
    ) -> tuple[TrainState, Scores]:
        """Takes one training step, and then computes the validation loss if `validate` is true.

        `number` is the index of the step. `rows` holds the indices of the examples in this device's
        part of the batch. `state.params` is not the model's usual parameter tree, but the result of
        `self.stacking.stack`, which stacks together arrays of equal shape.
        """
        objective, stacking = self.objective, self.stacking
        micro_batch = self.micro_batch(placement)
        # `Model.fold` precomputes whatever does not depend on the batch, such as products of
        # adjacent weight matrices. Do that once per step, and let all micro-batches share the
        # result.
        weights, unfold = jax.vjp(
            lambda stacks: objective.model.fold(stacking.unstack_by_role(stacks)), state.params
        )

        def batch_and_key(rows: jax.Array) -> tuple[Tree, jax.Array]:
            # Folding in the first row's index gives each micro-batch a different dropout key.
            labels = [replica.seed, number, rows[0]]
            key = functools.reduce(jax.random.fold_in, labels, jax.random.key(0))
            return jax.tree.map(lambda array: array[rows], replica.train), key

        def loss_and_gradient(rows: jax.Array) -> tuple[jax.Array, Tree]:
            return jax.value_and_grad(objective.loss)(weights, *batch_and_key(rows), number)

        def regularised(loss: jax.Array, stacks: Stacks) -> jax.Array:
            return objective.regularised(loss, stacking.unstack(stacks), number)

        over_the_batch = optax.microbatching.microbatch(
            loss_and_gradient,
            argnums=0,
            microbatch_size=micro_batch if micro_batch < len(rows) else None,
            accumulator=optax.microbatching.AccumulationType.MEAN,
        )
        loss, gradient = placement.mean(over_the_batch(rows))
        # The quantity to minimise is `regularised(loss(params), params)`. Let `slope` be its
        # derivative with respect to the first argument, and `direct` its gradient with respect to
        # the second. By the chain rule, the full gradient is `direct + slope * (the gradient of the
        # loss)`.
        slope, direct = jax.grad(regularised, (0, 1))(loss, state.params)
        updates, moments = self.optimizer(replica.learning_rate).update(
            stacking.unstack(optax.tree.add_scale(direct, slope, *unfold(gradient))),
            state.optimizer,
            stacking.unstack(state.params),
            value=loss,
        )
        stacks = optax.apply_updates(state.params, stacking.stack(updates))
        if objective.model.needs_whole_batch:  # A model with batch statistics updates them here.
            changed = objective.next_state(stacking.unstack(state.params), *batch_and_key(rows))
            params = by_path(stacking.unstack(stacks)) | by_path(changed)
            stacks = stacking.stack(from_paths(params, self.param_shapes))

        def validation_loss(stacks: Stacks) -> jax.Array:
            params = stacking.unstack_by_role(stacks)
            return objective.validation_loss(params, replica.validation, micro_batch)

        validation = jax.lax.cond(validate, validation_loss, lambda _: jnp.float32(0), stacks)
        best, out_of_patience = self._keep_best(state.best, stacks, validation, number)
        return TrainState(stacks, moments, best), Scores(loss, validation, out_of_patience)

    def checks_patience(self, number: Array) -> Array:
        """Returns whether early stopping checks the validation loss at this step.

        The steps at which it checks depend only on the training settings, so changing `log_every`
        does not change when a run stops.
        """
        recipe = self.objective.recipe
        interval = math.ceil(recipe.patience / _VALIDATIONS_IN_PATIENCE) or 1
        return (recipe.patience > 0) & ((number % interval == 0) | (number == recipe.steps - 1))

    def final_params(self, state: TrainState) -> Params:
        return state.best.params if state.best else state.params

    def optimizer(self, learning_rate: Array) -> optax.GradientTransformationExtraArgs:
        train_samples = self.objective.task.settings.train_samples
        return make_optimizer(self.objective.recipe, train_samples, learning_rate)

    def placement(self, replicas: int, devices: Sequence[jax.Device] | None = None) -> Placement:
        parts = 1 if self.objective.needs_whole_batch else self.objective.recipe.batch_size
        return Placement.of(replicas, parts, devices)

    def micro_batch(self, placement: Placement) -> int:
        share = self.objective.recipe.batch_size // placement.parts
        if placement.devices[0].platform != "cpu" or self.objective.needs_whole_batch:
            return share
        return micro_batch_size(share, self.objective.model.footprint.cpu_micro_batch)

    @functools.cached_property
    def param_shapes(self) -> Params:
        return self.objective.model.param_shapes()

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self.init, self.param_shapes)

    @functools.cached_property
    def stacking(self) -> Stacking:
        return Stacking(self.param_shapes)

    def _keep_best(
        self, best: Best | None, stacks: Stacks, loss: Array, number: Array
    ) -> tuple[Best | None, jax.Array]:
        """Updates the best weights for early stopping, and returns whether patience has run out.

        Once a replica has gone `patience` steps without improving, its best weights are final, even
        if training continues for the sake of other replicas.
        """
        if best is None:
            return None, jnp.float32(0)
        patience = self.objective.recipe.patience
        improved = (
            self.checks_patience(number) & (loss < best.loss) & (number - best.step <= patience)
        )
        best = optax.tree.where(improved, Best(loss, number, self.stacking.unstack(stacks)), best)
        return best, jnp.float32(number - best.step >= patience)
