"""Between the stages of a search: judging the candidates, and starting the next ones."""

import logging

import jax
import numpy as np

from posjax.storage.state import Search, TrainState
from posjax.training.job import Job
from posjax.trees import stack, unstack

_EXACT = 1e-6  # As a relative MSE, or as a share of wrong answers.
_logger = logging.getLogger(__name__)


def is_exact(state: TrainState) -> bool:
    """Whether every seed has found what it searches for, so that the other stages are spared."""
    return state.search is not None and bool(np.all(state.search.error < _EXACT))


def between_stages(job: Job, step: int, states: TrainState) -> TrainState:
    """Ends the stage that ends at this step, if any, and starts the one that starts at it."""
    seeds = enumerate(job.config.run.seeds)
    return stack([_of_one_seed(job, step, unstack(states, index), seed) for index, seed in seeds])


def _of_one_seed(job: Job, step: int, state: TrainState, seed: int) -> TrainState:
    for leg in job.legs:
        if not (leg.stage and state.search) or is_exact(state):
            break
        if leg.first < leg.end == step:
            trained = leg.part_of(state).params
            candidates = [unstack(trained, index) for index in range(leg.stage.candidates)]
            errors = np.fmin(leg.stage.objective.trial_errors(candidates, seed), np.inf)
            best, error = candidates[np.argmin(errors)], np.float32(errors.min())
            _logger.info("seed %d: the best %s network scores %.1e", seed, leg.stage.name, error)
            if error < state.search.error or leg.first == 0:
                params = job.objective.adopt(state.params, leg.stage.name, best)
                state = TrainState(params, search=Search(error, state.search.stages))
        elif leg.first == step:
            key = jax.random.fold_in(jax.random.key(seed), step)
            starts = job.objective.starts(state.params, leg.stage, key)
            state = leg.put_into(state, leg.job.state_of(starts))
    if state.search and 0 < step == job.config.recipe.steps and not is_exact(state):
        _logger.warning(
            "seed %d: no network was exact; the best scores %.1e on lists up to 4 times as long "
            "as it trained on, and may do worse on longer ones",
            seed,
            state.search.error,
        )
    return state
