"""The search behind `--trials`, which trains several initialisations briefly and keeps the best."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping

import jax

from posjax.errors import InputError, named
from posjax.models.base import Model
from posjax.models.objective import Objective
from posjax.models.search import Descend, Descent, Search, decided_on_process_zero
from posjax.storage.state import SearchState, Weights
from posjax.tasks.examples import Splits
from posjax.trees import from_paths, stack
from posjax.types import Params

# The fraction of the run's steps that all the trials use together. The remaining steps go to
# training the best trial further.
_TRIALS_SHARE = 0.7
# The best trial is trained further at this fraction of the learning rate. That is high enough to
# improve its weights, and low enough not to undo what they have learned.
_LEARNING_RATE_AFTER_TRIALS = 0.3

_logger = logging.getLogger(__name__)


def trials_of(objective: Objective, start: Params) -> Search | None:
    """Returns the search that runs the recipe's trials.

    It returns None if the recipe asks for no trials, or has too few steps to give each trial at
    least one.
    """
    recipe = objective.recipe
    if recipe.trials and start is not None:
        raise InputError(f"{named('trials')}: would discard {named('init_from')}; drop one")
    length = int(_TRIALS_SHARE * recipe.steps / recipe.trials) if recipe.trials else 0
    return Trials(objective, length) if length else None


@dataclasses.dataclass(frozen=True)
class Trials(Search):
    """Trains short trials in turn, and then trains the best one further.

    A *trial* trains one random initialisation. Each trial goes through a whole learning-rate
    schedule, because the trials' losses are comparable only after the learning rate has decayed.

    Attributes:
        length: the number of steps in each trial.
    """

    objective: Objective
    length: int

    @functools.cached_property
    def descents(self) -> list[Descent]:
        recipe = self.objective.recipe
        spent = recipe.trials * self.length
        trial = Descent("trial", self.objective).with_recipe(steps=self.length)
        trials = [dataclasses.replace(trial, first_batch=at) for at in range(0, spent, self.length)]
        rest = Descent("best trial", self.objective, first_batch=spent).with_recipe(
            steps=recipe.steps - spent,
            learning_rate=_LEARNING_RATE_AFTER_TRIALS * recipe.learning_rate,
        )
        return [*trials, rest]

    def run(
        self, state: SearchState | None, data: Mapping[int, Splits], descend: Descend
    ) -> SearchState:
        model, (*trials, rest) = self.objective.model, self.descents
        if state is None:
            best = [Weights.of(self._initial_params(seed, trials[0])) for seed in data]
            state = SearchState(best, {"trial": 0, "errors": [math.inf] * len(data)})

        for trial in trials[state.position["trial"] :]:
            initial = {seed: stack([self._initial_params(seed, trial)]) for seed in data}
            state, trained = descend(trial, state, initial)
            keep_best = functools.partial(self._keep_best, state, trained, data)
            state = decided_on_process_zero(keep_best)

        shapes = model.param_shapes()
        winners = [stack([from_paths(weights.arrays, shapes)]) for weights in state.best]
        state, trained = descend(rest, state, dict(zip(data, winners, strict=True)))
        return state._replace(best=[Weights.of(params) for (params,) in trained.values()])

    def model_of(self, weights: Weights) -> Model:
        return self.objective.model

    def _initial_params(self, seed: int, trial: Descent) -> Params:
        """Initialises a trial. The first trial gets the same weights as a run without trials."""
        key = jax.random.key(seed)
        key = jax.random.fold_in(key, trial.first_batch) if trial.first_batch else key
        return jax.device_get(self.objective.model.init(key))

    def _keep_best(
        self, state: SearchState, trained: Mapping[int, list[Params]], data: Mapping[int, Splits]
    ) -> SearchState:
        best, errors = list(state.best), list(state.position["errors"])
        number = state.position["trial"] + 1
        for index, (seed, (params,)) in enumerate(trained.items()):
            error = self.objective.validation_score(params, data[seed].validation)
            _logger.info("seed %d: trial %d scores %.1e", seed, number, error)
            if error < errors[index]:
                best[index], errors[index] = Weights.of(params), float(error)
        return state._replace(best=best, position={"trial": number, "errors": errors})
