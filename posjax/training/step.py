"""The compiled training program: pmap over devices, scan over steps, vmap over seeds.

Shapes: D local devices, S steps a dispatch, K seeds, B examples for each device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from posjax.cluster import devices
from posjax.cluster.devices import DEVICE_AXIS
from posjax.runs.state import TrainState
from posjax.runs.trees import stack, stacked_shapes
from posjax.tasks.examples import Splits
from posjax.training.data_order import DataOrder
from posjax.training.job import Job
from posjax.types import Array, Tree

_Step = Callable[..., tuple[TrainState, jax.Array]]
_IDLE = -1


def make_dispatch(job: Job, micro_batch: int, on: Sequence[Any] | None = None) -> _Step:
    """Returns `dispatch(state, data, indices, steps) -> (state, losses)`.

    state and data have leaves [D, K, ...], the same on every device. indices [D, S, K, B] pick
    each device's examples, and steps [D, S] number the steps. A negative one is skipped, so that
    one program serves a dispatch of any length. losses is [D, S, K].
    """
    objective, seeds = job.objective, job.config.run.seeds

    def step(state: TrainState, data: Tree, indices: Array, seed: Array, number: Array) -> Tree:
        weights, unfold = jax.vjp(job.model.fold, state.params)

        def loss_and_gradient(rows: jax.Array) -> tuple[jax.Array, Tree]:
            batch = jax.tree.map(lambda array: array[rows], data)
            # No two micro-batches of a step start with the same example, on any device.
            key = functools.reduce(jax.random.fold_in, [seed, number, rows[0]], jax.random.key(0))
            return jax.value_and_grad(objective.loss)(weights, batch, key)

        over_the_batch = optax.microbatching.microbatch(
            loss_and_gradient,
            argnums=0,
            microbatch_size=micro_batch if micro_batch < len(indices) else None,
            accumulator=optax.microbatching.AccumulationType.MEAN,
        )
        loss, gradient = _mean_over_devices(over_the_batch(indices))
        slope, direct = jax.grad(objective.regularised, (0, 1))(loss, state.params, number)
        updates, moments = job.optimizer.update(
            optax.tree.add_scale(direct, slope, *unfold(gradient)),
            state.optimizer,
            state.params,
            value=loss,
        )
        return TrainState(optax.apply_updates(state.params, updates), moments, state.best), loss

    def dispatch(state: TrainState, data: Tree, indices: Array, steps: Array) -> Tree:
        chex.assert_rank([indices, steps], [3, 1])

        def step_unless_idle(state: TrainState, inputs: tuple[Array, Array]) -> Tree:
            rows, number = inputs
            each_seed = _over_seeds(functools.partial(step, number=number), len(seeds))
            return jax.lax.cond(
                number != _IDLE,
                lambda: each_seed(state, data, rows, np.array(seeds, np.uint32)),
                lambda: (state, jnp.zeros(len(seeds))),
            )

        return jax.lax.scan(step_unless_idle, state, (indices, steps))

    # pmap stays outermost: under jit or scan, pmean would silently skip the other hosts.
    return jax.pmap(dispatch, DEVICE_AXIS, devices=on)


def dispatch_shapes(job: Job, num_devices: int, num_steps: int) -> Tree:
    """One device's part of the arguments of `make_dispatch`'s function, as shapes."""
    task, seeds = job.config.task, job.config.run.num_seeds
    few = vars(task.settings) | {"train_samples": 16, "eval_samples": 1, "lengths": ()}
    sample = job.objective.arrays(task.with_settings(few).splits(0).train.rows(slice(16)))
    rows, share = (seeds, task.settings.train_samples), job.config.recipe.batch_size // num_devices
    return (
        job.state_shapes,
        jax.tree.map(lambda a: jax.ShapeDtypeStruct((*rows, *a.shape[1:]), a.dtype), sample),
        jax.ShapeDtypeStruct((num_steps, seeds, share), np.int32),
        jax.ShapeDtypeStruct((num_steps,), np.int32),
    )


def compile_dispatch(job: Job, on: Sequence[Any], num_steps: int) -> Any:
    """Ahead of time, for these devices, which need not be real."""
    dispatch: Any = make_dispatch(job, job.micro_batch(len(on), on[0].platform), list(on))
    shapes = stacked_shapes(dispatch_shapes(job, len(on), num_steps), len(on))
    return dispatch.lower(*shapes).compile()


class Dispatcher:
    """The state and the data on the devices. A call takes up to `max_steps` steps."""

    def __init__(self, job: Job, data: list[Splits], state: TrainState, max_steps: int) -> None:
        config = job.config
        sizes = config.task.settings.train_samples, config.recipe.batch_size
        self._max_steps = max_steps
        self._orders = [DataOrder(seed, *sizes) for seed in config.run.seeds]
        micro_batch = job.micro_batch(jax.device_count(), jax.default_backend())
        self._dispatch = make_dispatch(job, micro_batch)
        self._data = devices.replicate(stack([job.objective.arrays(s.train) for s in data]))
        self.load(state)

    def load(self, state: TrainState) -> None:
        self._state = devices.replicate(state)

    def advance(self, first_step: int, num_steps: int) -> tuple[TrainState, np.ndarray]:
        """Returns a host copy of the new state, and the losses [num_steps, seeds]."""
        idle = (0, self._max_steps - num_steps)
        indices = np.stack([order.batches(first_step, num_steps) for order in self._orders], axis=1)
        local = devices.local_indices(np.pad(indices, (idle, (0, 0), (0, 0))))
        numbers = np.arange(first_step, first_step + num_steps, dtype=np.int32)
        steps = np.tile(np.pad(numbers, idle, constant_values=_IDLE), (len(local), 1))
        self._state, losses = self._dispatch(self._state, self._data, local, steps)
        return devices.first_replica(self._state), devices.first_replica(losses)[:num_steps]


def _over_seeds(function: _Step, num_seeds: int) -> _Step:
    """vmap, except that one seed keeps plain matrix products, which are faster on CPUs."""
    if num_seeds > 1:
        return jax.vmap(function)

    def single(*args: Tree) -> Tree:
        outputs = function(*jax.tree.map(lambda array: array[0], args))
        return jax.tree.map(lambda array: array[None], outputs)

    return single


def _mean_over_devices(tree: Tree) -> Tree:
    """As one vector: CPU devices would otherwise meet once for each array."""
    vector, unravel = ravel_pytree(tree)
    return unravel(jax.lax.pmean(vector, DEVICE_AXIS))
