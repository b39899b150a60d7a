"""Short trials from fresh weights, the best of which is then trained to the end."""

import logging

import jax
import numpy as np
import optax

from posjax.storage.state import TrainState, Trial
from posjax.tasks.examples import Splits
from posjax.training.job import Job
from posjax.trees import stack, unstack
from posjax.types import Tree

_logger = logging.getLogger(__name__)


def end_trial(job: Job, data: list[Splits], step: int, states: TrainState) -> TrainState:
    """On to fresh weights, or after the last trial to the best one's."""
    ends = job.config.recipe.trial_ends

    def of_one_seed(index: int, seed: int) -> TrainState:
        params, moments, best, _ = unstack(states, index)
        error = job.objective.trial_error(params, seed, data[index])
        _logger.info("seed %d: the trial that ended at step %d scores %.1e", seed, step, error)
        if error < best.error or step == ends[0]:
            best = Trial(np.float32(np.fmin(error, np.inf)), params)
        key = jax.random.fold_in(jax.random.key(seed), step)
        params = best.params if step == ends[-1] else job.model.init(key)
        return TrainState(params, restarted(job.optimizer.init(params), moments), best)

    return stack([of_one_seed(*each) for each in enumerate(job.config.run.seeds)])


def restarted(fresh: Tree, previous: Tree) -> Tree:
    """A fresh optimiser's state, with the previous one's place in the schedule."""

    def is_place(node: Tree) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    return jax.tree.map(
        lambda new, old: old if is_place(new) else new, fresh, previous, is_leaf=is_place
    )
