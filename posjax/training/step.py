"""The compiled training program: pmap over devices, scan over steps, vmap over seeds.

Shapes: D local devices, S steps a dispatch, K seeds, M micro-batches of B examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

DEVICE_AXIS = "devices"


class Objective(Protocol):
    """A loss in two stages, `loss(fold(params), batch)`, so that micro-batches share the first."""

    optimizer: optax.GradientTransformationExtraArgs

    def fold(self, params: Any) -> Any: ...

    def loss(self, weights: Any, batch: Any) -> jax.Array: ...


class TrainState(NamedTuple):
    params: Any
    optimizer: Any


def make_dispatch(
    objective: Objective,
    devices: list[Any] | None = None,
) -> Callable[..., tuple[TrainState, jax.Array]]:
    """Returns `dispatch(state, data, indices, active) -> (state, losses)`.

    state and data have leaves [D, K, ...], the same on every device. indices [D, S, K, M, B]
    pick each device's examples. A step whose `active` [D, S] is False is skipped, so that one
    program serves a dispatch of any length. losses is [D, S, K].
    """

    def step(state: TrainState, data: Any, indices: jax.Array) -> tuple[TrainState, jax.Array]:
        batches = jax.tree.map(lambda array: array[indices], data)
        weights, unfold = jax.vjp(objective.fold, state.params)
        loss, gradient = _mean_over_devices(
            _mean_loss_and_gradient(objective.loss, weights, batches)
        )
        updates, moments = objective.optimizer.update(
            *unfold(gradient), state.optimizer, state.params, value=loss
        )
        return TrainState(optax.apply_updates(state.params, updates), moments), loss

    def dispatch(
        state: TrainState, data: Any, indices: jax.Array, active: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        chex.assert_rank([indices, active], [4, 1])
        num_seeds = indices.shape[1]

        def step_if_active(state: TrainState, inputs: Any) -> tuple[TrainState, jax.Array]:
            batch_indices, is_active = inputs
            return jax.lax.cond(
                is_active,
                lambda: _over_seeds(step, num_seeds)(state, data, batch_indices),
                lambda: (state, jnp.zeros(num_seeds)),
            )

        return jax.lax.scan(step_if_active, state, (indices, active))

    # pmap stays outermost: under jit or scan, pmean would silently skip the other hosts.
    return jax.pmap(dispatch, DEVICE_AXIS, devices=devices)


def _over_seeds(function: Callable[..., Any], num_seeds: int) -> Callable[..., Any]:
    """vmap, except that one seed keeps plain matrix products, which are faster on CPUs."""
    if num_seeds > 1:
        return jax.vmap(function)

    def single(*args: Any) -> Any:
        outputs = function(*jax.tree.map(lambda array: array[0], args))
        return jax.tree.map(lambda array: array[None], outputs)

    return single


def _mean_over_devices(tree: Any) -> Any:
    """As one vector: CPU devices would otherwise meet once for each array."""
    vector, unravel = ravel_pytree(tree)
    return unravel(jax.lax.pmean(vector, DEVICE_AXIS))


def _mean_loss_and_gradient(
    loss_function: Callable[..., jax.Array], params: Any, batches: Any
) -> tuple[jax.Array, optax.Updates]:
    """Averages over the micro-batches, the leading axis of `batches`."""
    count = len(jax.tree.leaves(batches)[0])
    loss_and_gradient = jax.value_and_grad(loss_function)
    if count == 1:
        return loss_and_gradient(params, jax.tree.map(lambda array: array[0], batches))

    def add(total: Any, batch: Any) -> tuple[Any, None]:
        return optax.tree.add(total, loss_and_gradient(params, batch)), None

    total, _ = jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), batches)
    return optax.tree.scale(1 / count, total)
