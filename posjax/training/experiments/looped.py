"""The looped model on a list task."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.layers.looped import LoopedTransformer
from posjax.models.looped_model import LoopedModel, LoopedPredictor
from posjax.tasks.examples import VALIDATION, Examples, Splits
from posjax.tasks.list_splits import block_targets
from posjax.tasks.list_tasks import find_task
from posjax.tasks.metrics import list_metrics
from posjax.tasks.sampling import FAMILIES, sample_family
from posjax.training.config import Config
from posjax.training.experiments.base import PRECISION, Experiment, on_device
from posjax.training.experiments.lists import sample_list_task
from posjax.training.optimizers import descend
from posjax.training.step import TrainState
from posjax.training.trials import Best, carry_best, restarted, trial_ends

_SOFTNESS_PENALTY = 0.3
_SMALLEST_SIZE = 1e-3
_TINY_MSE = 1e-20  # Keeps the root's slope finite.
_VALIDATION_STRETCH = 4
# Once the trials have found the algorithm, the whole penalty would only bend it in rare cases.
_FINAL_PENALTY = 0.05

_logger = logging.getLogger(__name__)


class LoopedExperiment(Experiment):
    """Trains on lengths 1, 2, 4, ..., n at once.

    After l levels the model has treated each group of 2^l values as a list by itself, so one
    pass over a list of n also runs all the shorter lists that it can be cut into.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._levels = (config.n - 1).bit_length()
        self.nodes = 2**self._levels
        network = LoopedTransformer(
            features=config.width,
            num_heads=config.num_heads,
            mlp_features=(config.mlp_width,) * config.num_layers,
            inner_loop=config.inner_loop,
            use_bias=config.use_bias,
            precision=PRECISION,
        )
        self.model = LoopedModel(network)
        self.optimizer = optax.chain(descend(self._objective), self.optimizer, carry_best())
        self.revision_steps = trial_ends(config)

    def _objective(self, mse: jax.Array, params: Any, step: jax.Array) -> jax.Array:
        """Of the blocks that fit short lists, one with hard attention and few ReLUs fits long ones.

        Against the root of the MSE, unlike the MSE, a small penalty leaves an exact fit exact.
        """
        network = {"params": params["network"]}
        softness, size = self.model.network.apply(network, method="penalties")
        error = jnp.sqrt(mse + _TINY_MSE)
        penalty = self.config.relu_penalty * size
        if self.revision_steps:
            penalty *= jnp.where(step < self.revision_steps[-1], 1, _FINAL_PENALTY)
        return error * (1 + _SOFTNESS_PENALTY * softness) + penalty

    def sample(self, seed: int) -> Splits:
        return sample_list_task(self.config, seed)

    def initial_params(self, key: jax.Array) -> Any:
        return jax.jit(self.model.init)(key, jnp.zeros((1, 2)))["params"]

    def revise(self, step: int, seed: int, state: TrainState) -> TrainState:
        """Ends a trial: on to fresh weights, or after the last trial to the best one's."""
        best = state.optimizer[-1]
        error = self._error_on_longer_lists(state.params, seed)
        _logger.info("seed %d: the trial that ended at step %d scores %.1e", seed, step, error)
        if error < best.error or step == self.revision_steps[0]:
            best = Best(np.float32(error), state.params)
        key = jax.random.fold_in(jax.random.key(seed), step)
        params = best.params if step == self.revision_steps[-1] else self.initial_params(key)
        return TrainState(params, restarted(self.optimizer.init(params), state.optimizer, best))

    def _error_on_longer_lists(self, params: Any, seed: int) -> float:
        """The worst family's relative MSE. Nearly right algorithms pass on short lists.

        Unlike `relative_error`, it still ranks trials where a family's targets are all zero.
        """
        config, errors = self.config, []
        length = _VALIDATION_STRETCH * config.n
        for family in FAMILIES:
            rng = config.split_spec(seed).rng(VALIDATION, 1, family, str(length))
            lists = sample_family(rng, family, config.eval_samples, length)
            targets = find_task(str(config.task)).targets(lists)
            outputs = self.predictor(params).unchecked(lists).astype(np.float64)
            errors.append(np.mean((outputs - targets) ** 2) / (np.mean(targets**2) + _TINY_MSE))
        return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))

    def training_arrays(self, examples: Examples) -> Examples:
        task = find_task(str(self.config.task))
        return Examples(examples.inputs, block_targets(task, examples.inputs))

    def loss(self, weights: Any, batch: Examples) -> jax.Array:
        """Each list's MSE over its mean square, so that small lists count as much as large."""
        outputs = self.model.apply({"params": weights}, batch.inputs, every_level=True)
        sizes = jnp.mean(batch.inputs**2, axis=1) + _SMALLEST_SIZE
        return jnp.mean(optax.squared_error(outputs, batch.targets).mean(axis=(1, 2)) / sizes)

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        return list_metrics(self.predictor(params).unchecked(examples.inputs), examples)

    def predictor(self, params: Any) -> LoopedPredictor:
        return LoopedPredictor(self.model, on_device(params))

    def attention_maps(self, params: Any) -> np.ndarray:
        return self.predictor(params).attention(np.zeros(self.config.n))

    @property
    def map_labels(self) -> list[str]:
        steps = self.model.network.steps(self._levels)
        return [f"{'inner' if inner else 'level'} {level}" for level, inner in steps]

    @property
    def example_floats(self) -> int:
        return self.config.n * (self._levels + 3)

    @property
    def activation_floats(self) -> int:
        config = self.config
        per_node = 2 * (config.num_heads * config.width + config.num_layers * config.mlp_width)
        return self.nodes * len(self.model.network.steps(self._levels)) * per_node
