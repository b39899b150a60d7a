"""The looped model on a list task."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.layers.looped import LoopedTransformer
from posjax.models.looped_model import LoopedModel, LoopedPredictor
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.list_splits import block_targets
from posjax.tasks.list_tasks import find_task
from posjax.tasks.metrics import list_metrics
from posjax.training.config import Config
from posjax.training.experiments.base import PRECISION, Experiment, on_device
from posjax.training.experiments.lists import sample_list_task
from posjax.training.optimizers import descend

_SOFTNESS_PENALTY = 0.3
_SMALLEST_SIZE = 1e-3
_TINY_MSE = 1e-20  # Keeps the root's slope finite.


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
        self.optimizer = optax.chain(descend(self._objective), self.optimizer)

    def _objective(self, mse: jax.Array, params: Any) -> jax.Array:
        """Many blocks fit short lists. That with hard attention and the fewest ReLUs fits long ones.

        Against the root of the MSE, unlike the MSE, a small penalty leaves an exact fit exact.
        """
        network = {"params": params["network"]}
        softness, size = self.model.network.apply(network, method="penalties")
        error = jnp.sqrt(mse + _TINY_MSE)
        return error * (1 + _SOFTNESS_PENALTY * softness) + self.config.relu_penalty * size

    def sample(self, seed: int) -> Splits:
        return sample_list_task(self.config, seed)

    def initial_params(self, key: jax.Array) -> Any:
        return jax.jit(self.model.init)(key, jnp.zeros((1, 2)))["params"]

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
