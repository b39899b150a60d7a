"""The compiled training program: a pmap over devices, a map over replicas, a loop over steps.

A replica is one model in training: one seed of one run. A dispatch is one call of the compiled
program, which takes many training steps before it returns to Python.

Shapes: D local devices, K replicas per device, S steps per dispatch, B examples per device.
"""

import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from posjax.distributed.devices import DEVICE_AXIS, Placement
from posjax.storage.state import TrainState
from posjax.training.step import Replica, Scores, Trainer
from posjax.trees import stacked_shapes, unstack
from posjax.types import Array, Tree

# The id of the random stream that shuffles the training examples. Ids 0 to 2 are taken by the
# streams that sample the data splits.
_ORDER_STREAM = 3

Program = Callable[..., tuple[TrainState, Scores]]


def make_program(trainer: Trainer, placement: Placement) -> Program:
    """Returns `program(states, replicas, rows, first_steps, validates) -> (states, scores)`.

    `states` and `replicas` are trees with leaves of shape [D, K, ...]. `rows` [D, K, S, B] holds
    the indices of each step's training examples, and `first_steps` [D, K] holds the number of each
    replica's first step. `scores` has leaves of shape [D, K, S].

    `validates` [D, K, S] is true at the steps after which the validation loss is computed, and is
    the same for all replicas. It also sets the number of steps to take: the loop ends after the
    last step at which it is true. So one compiled program can take any number of steps up to S.
    """

    def on_one_device(*arguments: Tree) -> tuple[TrainState, Scores]:
        chex.assert_tree_shape_prefix(arguments, (placement.slots,))
        *of_each_replica, validates = arguments
        validates, most = validates[0], validates.shape[1]
        count = most - jnp.argmax(validates[::-1])

        def train_replica(replica_arguments: Tree) -> tuple[TrainState, Scores]:
            state, replica, rows, first_step = replica_arguments

            def take_step(index: Array, carried: tuple[TrainState, Scores]) -> Tree:
                state, scores = trainer.step(
                    placement,
                    replica,
                    carried[0],
                    rows[index],
                    first_step + index,
                    validates[index],
                )
                return state, jax.tree.map(
                    lambda all_, new: all_.at[index].set(new), carried[1], scores
                )

            return jax.lax.fori_loop(0, count, take_step, (state, Scores(*jnp.zeros((3, most)))))

        # Skip vmap for a single replica, since unbatched matrix products are faster on CPUs.
        at_once = placement.at_once if placement.at_once > 1 else None
        return jax.lax.map(train_replica, of_each_replica, batch_size=at_once)

    # pmap must be the outermost transformation. If it ran inside jit or a JAX loop, the mean of the
    # gradients would silently leave out the other hosts.
    return jax.pmap(on_one_device, DEVICE_AXIS, devices=placement.devices, donate_argnums=0)


def argument_shapes(trainer: Trainer, placement: Placement, num_steps: int) -> Tree:
    """Returns the shapes of the program's arguments, as if one host had all the devices."""
    task, shape = trainer.objective.task, jax.ShapeDtypeStruct
    few = vars(task.settings) | {"train_samples": 16, "eval_samples": 16, "lengths": ()}
    splits = task.with_settings(few).splits(0).map(lambda examples: examples.rows(slice(16)))
    sample, state = trainer.replica(splits, 0), trainer.state_shapes

    def with_rows(arrays: Tree, rows: int) -> Tree:
        return jax.tree.map(lambda array: shape((rows, *array.shape[1:]), array.dtype), arrays)

    one_replica = (
        state._replace(params=jax.eval_shape(trainer.stacking.stack, state.params)),
        sample._replace(
            train=with_rows(sample.train, task.settings.train_samples),
            validation=with_rows(sample.validation, task.settings.eval_samples),
        ),
        shape((num_steps, trainer.objective.recipe.batch_size // placement.parts), np.int32),
        shape((), np.int32),
        shape((num_steps,), bool),
    )
    return stacked_shapes(stacked_shapes(one_replica, placement.slots), len(placement.devices))


def compile_program(trainer: Trainer, placement: Placement, num_steps: int) -> jax.stages.Compiled:
    """Compiles the program ahead of time. The devices may be those of a simulated topology."""
    program = make_program(trainer, placement)
    return program.lower(*argument_shapes(trainer, placement, num_steps)).compile()  # type: ignore[attr-defined]


class Dispatcher:
    """Runs the compiled program, and keeps the replicas on the devices between calls."""

    def __init__(
        self,
        trainer: Trainer,
        replicas: Sequence[Replica],
        state: TrainState,
        max_steps: int,
        devices: Sequence[jax.Device] | None = None,
        *,
        first_batch: int = 0,
        programs: dict[Placement, Program] | None = None,
    ) -> None:
        """Copies the replicas and their states to the devices.

        Args:
            trainer: the functions to compile.
            replicas: each replica's data, seed and learning rate.
            state: the replicas' training states, stacked along a leading axis.
            max_steps: the most steps that one dispatch will take.
            devices: the devices to train on. The default is all devices of all hosts.
            first_batch: how many batches of each replica's `DataOrder` to skip. Step 0 trains on
                the batch that follows them.
            programs: a cache of compiled programs, keyed by placement. Dispatchers that run the
                same computation on arrays of the same shapes may share one cache.
        """
        objective, count = trainer.objective, len(replicas)
        self._trainer, self._count, self._max_steps = trainer, count, max_steps
        self._first_batch = first_batch
        sizes = objective.task.settings.train_samples, objective.recipe.batch_size
        self._orders = [DataOrder(int(replica.seed), *sizes) for replica in replicas]
        self._placement = placement = trainer.placement(count, devices)
        programs = {} if programs is None else programs
        self._program = programs.setdefault(placement, make_program(trainer, placement))
        placement.meet()
        stacked = state._replace(params=trainer.stacking.stack(state.params))
        self._replicas = placement.spread(count, lambda index, _: replicas[index])
        self._states = placement.spread(count, lambda index, _: unstack(stacked, index))

    def advance(self, first_steps: Array, num_steps: int) -> Scores:
        """Takes `num_steps` steps, and returns their scores with shape [replicas, num_steps].

        `num_steps` must not exceed `max_steps`. `first_steps` says at which step number the
        replicas start. It is either one number for all replicas, or an array with a number for each
        replica.
        """
        placement, unused = self._placement, (0, self._max_steps - num_steps)
        firsts = np.broadcast_to(first_steps, self._count).astype(np.int32)
        validates = self._trainer.checks_patience(firsts[:, None] + np.arange(num_steps)).any(
            axis=0
        )
        validates[-1] = True

        @functools.cache
        def batches(index: int) -> list[np.ndarray]:
            whole = self._orders[index].batches(self._first_batch + int(firsts[index]), num_steps)
            return np.split(np.pad(whole, (unused, (0, 0))), placement.parts, axis=1)

        def inputs(index: int, part: int) -> Tree:
            return batches(index)[part], firsts[index], np.pad(validates, unused)

        arguments = placement.spread(self._count, inputs)
        self._states, scores = self._program(self._states, self._replicas, *arguments)
        return unstack(placement.collect(self._count, scores), np.s_[:, :num_steps])

    def collect(self) -> TrainState:
        """Copies the state from the devices to every host."""
        state = self._placement.collect(self._count, self._states)
        return state._replace(params=self._trainer.stacking.unstack(state.params))


class DataOrder:
    """The order of the training examples: one seeded permutation per epoch, cut into batches.

    A batch may straddle two epochs, so no example is dropped whatever the batch size.
    """

    def __init__(self, seed: int, num_examples: int, batch_size: int) -> None:
        self._seed, self._num_examples, self._batch_size = seed, num_examples, batch_size
        # Cache the current epoch's permutation, so that a dispatch's cost does not grow with the
        # dataset.
        self._permutation = functools.lru_cache(maxsize=1)(self._draw)

    def batches(self, first_step: int, num_steps: int) -> np.ndarray:
        """Returns the indices of the examples in consecutive batches: [num_steps, batch_size]."""
        start = first_step * self._batch_size
        stop = start + num_steps * self._batch_size
        pieces = []
        while start < stop:
            epoch, offset = divmod(start, self._num_examples)
            pieces.append(self._permutation(epoch)[offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces).reshape(num_steps, self._batch_size)

    def _draw(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, _ORDER_STREAM, epoch])
        return rng.permutation(self._num_examples).astype(np.int32)
