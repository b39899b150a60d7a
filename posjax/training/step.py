"""The compiled training program: pmap over devices, scan over steps, vmap over seeds.

Shapes: D local devices, S steps a dispatch, K seeds, M micro-batches of B examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

DEVICE_AXIS = "devices"

LossFunction = Callable[[optax.Params, Any], jax.Array]


class TrainState(NamedTuple):
    params: Any
    optimizer: Any


def make_dispatch(
    loss_function: LossFunction,
    optimizer: optax.GradientTransformationExtraArgs,
    devices: list[Any] | None = None,
) -> Callable[..., tuple[TrainState, jax.Array]]:
    """Returns `dispatch(state, data, indices, active) -> (state, losses)`.

    state and data have leaves [D, K, ...], the same on every device. indices [D, S, K, M, B]
    pick each device's examples. A step whose `active` [D, S] is False is skipped, so that one
    program serves a dispatch of any length. losses is [D, S, K].
    """

    def step(state: TrainState, data: Any, indices: jax.Array) -> tuple[TrainState, jax.Array]:
        batches = jax.tree.map(lambda array: array[indices], data)
        local = _mean_loss_and_gradient(loss_function, state.params, batches)
        loss, gradient = jax.lax.pmean(local, DEVICE_AXIS)
        updates, moments = optimizer.update(gradient, state.optimizer, state.params, value=loss)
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


def _mean_loss_and_gradient(
    loss_function: LossFunction, params: optax.Params, batches: Any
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
