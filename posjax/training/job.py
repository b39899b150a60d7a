"""A config made ready to train: its model, objective and optimiser."""

import functools

import jax
import numpy as np

from posjax.cluster.devices import micro_batch_size
from posjax.errors import InputError, named
from posjax.models.configs import Config
from posjax.optim.recipe import make_optimizer
from posjax.runs.state import TrainState, Trial
from posjax.runs.trees import stack, stacked_shapes
from posjax.types import Params


class Job:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model = config.build()
        self.objective = config.kind.objective(
            self.model, config.task, config.network, config.recipe
        )
        self.optimizer = make_optimizer(config.recipe, config.task.settings.train_samples)
        lengths = config.stored["lengths"]
        try:
            for length in lengths:
                self.model.check_length(length, in_a_test=True)
        except InputError as error:
            raise InputError(f"{named('lengths', lengths)}: {error}") from None

    def initial_state(self) -> TrainState:
        """NumPy arrays with a leading axis of seeds. Each seed starts as it would alone."""
        keys = map(jax.random.key, self.config.run.seeds)
        return stack([self._state_of(self.model.init(key)) for key in keys])

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes of `initial_state`, without building it."""
        one_seed = jax.eval_shape(self._state_of, self.model.param_shapes())
        return stacked_shapes(one_seed, self.config.run.num_seeds)

    def micro_batch(self, num_devices: int, platform: str) -> int:
        ideal = self.model.footprint.cpu_micro_batch if platform == "cpu" else None
        return micro_batch_size(self.config.recipe.batch_size, num_devices, ideal)

    def _state_of(self, params: Params) -> TrainState:
        best = Trial(np.float32(np.inf), params) if self.config.recipe.trial_ends else None
        return TrainState(params, self.optimizer.init(params), best)
