"""The training state and data on the devices, and the dispatches that advance them."""

import jax
import numpy as np

from posjax.tasks.examples import Splits
from posjax.training import devices
from posjax.training.data_order import DataOrder
from posjax.training.experiments.base import Experiment, stack
from posjax.training.step import TrainState, make_dispatch


class Stepper:
    """Runs up to `max_steps` optimiser steps a call, all through one compiled program."""

    def __init__(
        self, experiment: Experiment, data: list[Splits], state: TrainState, max_steps: int
    ) -> None:
        config = experiment.config
        self._max_steps = max_steps
        self._micro = devices.micro_batches(experiment, jax.device_count(), jax.default_backend())
        self._orders = [
            DataOrder(seed, config.train_samples, config.batch_size) for seed in config.seeds
        ]
        self._dispatch = make_dispatch(experiment)
        arrays = [experiment.training_arrays(splits.train) for splits in data]
        self._data = devices.replicate(stack(arrays))
        self.load(state)

    def load(self, state: TrainState) -> None:
        self._state = devices.replicate(state)

    def advance(self, first_step: int, num_steps: int) -> tuple[TrainState, np.ndarray]:
        """Returns a host copy of the new state, and the losses [num_steps, seeds]."""
        indices = np.stack([order.batches(first_step, num_steps) for order in self._orders], axis=1)
        padded = np.pad(indices, ((0, self._max_steps - num_steps), (0, 0), (0, 0)))
        local = devices.local_indices(padded, *self._micro)
        active = np.tile(np.arange(self._max_steps) < num_steps, (len(local), 1))
        self._state, losses = self._dispatch(self._state, self._data, local, active)
        return devices.first_replica(self._state), devices.first_replica(losses)[:num_steps]
