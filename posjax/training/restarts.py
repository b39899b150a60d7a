"""Trains many random restarts of one network in parallel, on behalf of a search.

A search tries several networks or initialisations, and keeps the best. A *restart* is one random
initialisation of a network, and a *descent* is one round of gradient descent on all its restarts.
`posjax.models.search` defines the interface.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from posjax.distributed import hosts
from posjax.distributed.devices import Placement
from posjax.models.objective import Objective
from posjax.models.search import Descent, Search
from posjax.storage.state import SearchState, TrainState
from posjax.tasks.examples import Splits
from posjax.training.dispatch import Dispatcher, Program
from posjax.training.loop import TrainingLoop
from posjax.training.run import Run
from posjax.training.step import Replica, Scores, Trainer
from posjax.trees import by_path, from_paths, stacked_shapes, unstack
from posjax.types import Array, Params, Tree


def descend(
    run: Run,
    loop: TrainingLoop,
    descent: Descent,
    state: SearchState,
    initial: Mapping[int, Params],
) -> tuple[SearchState, dict[int, list[Params]]]:
    """Trains the restarts of one descent, for each seed in `initial`.

    This implements the `Descend` protocol in `posjax.models.search`, which documents `descent`,
    `state`, `initial` and the result. A search is given this function with `run` and `loop` already
    bound.
    """
    trainer = RestartTrainer(descent.objective, descent.restarts)
    run.training_seeds = list(initial)
    start = _resumed(trainer, state, len(initial), run.step)
    if start is None:
        state = state._replace(steps_spent=run.step)
        start = trainer.initial_states(initial.values())
        start = hosts.from_process_zero(start, like=start)

    def keep(run: Run, restarts: TrainState) -> None:
        run.state = state._replace(restarts=by_path(restarts))

    # If the previous descent ended on a step at which a checkpoint is due, that checkpoint has not
    # been written yet, so write it now.
    if run.step and run.checkpoint_is_due:
        keep(run, start)
        hosts.on_process_zero(run.save)
    dispatcher = RestartDispatcher(
        trainer,
        [trainer.replica(descent.recode(run.data_by_seed[seed]), seed) for seed in initial],
        start,
        run.longest_dispatch(descent.steps),
        first_step=state.steps_spent,
        first_batch=descent.first_batch,
        programs=loop.programs[descent.name, descent.steps],
    )
    ((_, end),) = loop.advance([run], dispatcher, state.steps_spent + descent.steps, keep)
    params = trainer.final_params(end)
    trained = {
        seed: [unstack(params, (index, restart)) for restart in range(descent.restarts)]
        for index, seed in enumerate(initial)
    }
    return state._replace(steps_spent=run.step, restarts=None), trained


def trainers_of(objective: Objective, search: Search | None) -> list[Trainer]:
    """Returns every trainer that a run may use: one per descent of its search, or else just one."""
    descents = search.descents if search else []
    trainers: list[Trainer] = [RestartTrainer(each.objective, each.restarts) for each in descents]
    return trainers or [Trainer(objective)]


@dataclasses.dataclass(frozen=True, eq=False)
class RestartTrainer(Trainer):
    """A trainer for many restarts at once. Each array of its state has a leading restart axis.

    The loss that it logs is the lowest among the restarts.
    """

    restarts: int

    def replica(self, splits: Splits, seed: int) -> Replica:
        """Builds a replica that keeps only the first 1 / `restarts` of the validation examples.

        Validating all the restarts on those examples then costs as much as validating one model on
        the full split.
        """
        count = math.ceil(len(splits.validation.targets) / self.restarts)
        fewer = splits._replace(validation=splits.validation.rows(slice(count)))
        return super().replica(fewer, seed)

    def init(self, params: Params) -> TrainState:
        return jax.vmap(super().init)(params)

    def step(
        self, placement: Placement, replica: Replica, state: TrainState, *inputs: Array
    ) -> tuple[TrainState, Scores]:
        step = functools.partial(super().step, placement, replica)
        state, scores = _map_restarts(lambda restart: step(restart, *inputs), state)
        # Ignore NaN, since some restarts may diverge.
        return state, jax.tree.map(jnp.nanmin, scores)

    def placement(self, replicas: int, devices: Sequence[jax.Device] | None = None) -> Placement:
        """Assigns replicas to devices, and splits a batch only if there is a single restart.

        With several restarts, `RestartDispatcher` uses any spare devices by dividing the restarts
        among them.
        """
        if self.restarts == 1:
            return super().placement(replicas, devices)
        return Placement.of(replicas, 1, devices)

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self.init, stacked_shapes(self.param_shapes, self.restarts))


class RestartDispatcher(Dispatcher):
    """A dispatcher that divides each seed's restarts among the devices available to that seed.

    A seed's restarts are divided into equal groups, and each group is trained as a separate
    replica. Callers do not see the groups: the methods return one result per seed. The step numbers
    that `advance` takes are counted from the start of the run, not from the start of the descent.
    """

    def __init__(
        self,
        trainer: RestartTrainer,
        replicas: Sequence[Replica],
        state: TrainState,
        max_steps: int,
        devices: Sequence[jax.Device] | None = None,
        *,
        first_step: int = 0,
        first_batch: int = 0,
        programs: dict[Placement, Program] | None = None,
    ) -> None:
        """Takes the arguments of `Dispatcher`, and also `first_step`.

        `first_step` is the number of steps that the run had taken when this descent began.
        """
        self._seeds, self._first_step = len(replicas), first_step
        spare_devices = max(1, len(devices or jax.devices()) // self._seeds)
        self._groups = math.gcd(trainer.restarts, spare_devices)
        super().__init__(
            trainer,
            [replica for replica in replicas for _ in range(self._groups)],
            _regrouped(state, self._seeds * self._groups),
            max_steps,
            devices,
            first_batch=first_batch,
            programs=programs,
        )

    def advance(self, first_steps: Array, num_steps: int) -> Scores:
        by_group = np.broadcast_to(first_steps, self._seeds).repeat(self._groups)
        scores = super().advance(by_group - self._first_step, num_steps)
        return jax.tree.map(
            lambda each: np.fmin.reduce(each.reshape(self._seeds, self._groups, -1), axis=1), scores
        )

    def collect(self) -> TrainState:
        return _regrouped(super().collect(), self._seeds)


def _resumed(
    trainer: RestartTrainer, state: SearchState, seeds: int, step: int
) -> TrainState | None:
    """Returns the restarts' state from a checkpoint, or None if they must start afresh.

    They start afresh if the checkpoint holds no restarts. They also do so if its restarts have the
    wrong shapes, or have already used up the descent's steps. Either can happen if another version
    of posjax wrote the checkpoint.
    """
    if state.restarts and step < state.steps_spent + trainer.objective.recipe.steps:
        with contextlib.suppress(ValueError):
            return from_paths(state.restarts, stacked_shapes(trainer.state_shapes, seeds))
    return None


def _map_restarts(function: Callable[[Tree], Tree], restarts: Tree) -> Tree:
    """Like vmap, but a single restart runs unbatched, which is faster on CPUs."""
    if len(jax.tree.leaves(restarts)[0]) > 1:
        return jax.vmap(function)(restarts)
    return jax.tree.map(lambda array: array[None], function(unstack(restarts, 0)))


def _regrouped(state: Tree, count: int) -> Tree:
    """Reshapes [replicas, restarts, ...] to `count` replicas, keeping the restarts' order."""
    return jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[2:]), state)
