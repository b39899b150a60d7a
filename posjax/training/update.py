"""One step of one member: its gradient, the mean over its devices, and the optimiser's update."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from posjax.distributed.devices import Placement
from posjax.optim.stacks import Stacks
from posjax.storage.state import TrainState
from posjax.training.job import Job, Member
from posjax.trees import unstack
from posjax.types import Array, Tree


def take_step(
    job: Job, layout: Placement, member: Member, state: TrainState, rows: Array, number: Array
) -> tuple[TrainState, jax.Array]:
    """The state after step `number`, and the batch's loss. `rows` are this device's part of it.

    The state's parameters are stacked. Candidates all see the same batch, and the loss is the
    least of theirs.
    """
    descend = functools.partial(_descend, job, layout, member, rows, number)
    if job.candidates is None:
        return descend(state)
    state, losses = side_by_side(descend, len(jax.tree.leaves(state)[0]))(state)
    return state, jnp.nanmin(losses)


def side_by_side(function: Callable[..., Tree], count: int) -> Callable[..., Tree]:
    """vmap, except that one alone keeps plain matrix products, which are faster on CPUs."""
    if count > 1:
        return jax.vmap(function)
    return lambda *args: jax.tree.map(lambda array: array[None], function(*unstack(args, 0)))


def _descend(
    job: Job, layout: Placement, member: Member, rows: Array, number: Array, state: TrainState
) -> tuple[TrainState, jax.Array]:
    stacking = job.stacking
    weights, unfold = jax.vjp(lambda s: job.model.fold(stacking.unstack_by_role(s)), state.params)

    def regularised(loss: jax.Array, stacks: Stacks) -> jax.Array:
        return job.objective.regularised(loss, stacking.unstack(stacks), number)

    def loss_and_gradient(rows: jax.Array) -> tuple[jax.Array, Tree]:
        batch = jax.tree.map(lambda array: array[rows], member.examples)
        # No two micro-batches of a step start with the same example, on any device.
        key = functools.reduce(
            jax.random.fold_in, [member.seed, number, rows[0]], jax.random.key(0)
        )
        return jax.value_and_grad(job.objective.loss)(weights, batch, key, number)

    micro_batch = job.micro_batch(layout)
    over_the_batch = optax.microbatching.microbatch(
        loss_and_gradient,
        argnums=0,
        microbatch_size=micro_batch if micro_batch < len(rows) else None,
        accumulator=optax.microbatching.AccumulationType.MEAN,
    )
    loss, gradient = layout.mean(over_the_batch(rows))
    slope, direct = jax.grad(regularised, (0, 1))(loss, state.params)
    updates, moments = job.optimizer_at(member.rate).update(
        stacking.unstack(optax.tree.add_scale(direct, slope, *unfold(gradient))),
        state.optimizer,
        stacking.unstack(state.params),
        value=loss,
    )
    moved = optax.apply_updates(state.params, stacking.stack(updates))
    return TrainState(moved, moments, state.best), loss
