"""What a config trains: the model, its loss, its first state and its scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.transformer import PositionalTransformer
from posjax.models.list_model import MODELS, ListModel
from posjax.models.predictor import Predictor, apply_in_slices
from posjax.tasks.examples import Examples
from posjax.tasks.list_tasks import TASKS
from posjax.tasks.metrics import list_metrics, mse_loss
from posjax.training.config import Config
from posjax.training.optimizers import make_optimizer
from posjax.training.step import TrainState


class Experiment:
    """Everything that the loop needs to know of the task and the model."""

    def __init__(self, config: Config, folded: bool = True) -> None:
        self.config = config
        self.folded = folded
        self.optimizer = make_optimizer(config)
        network = PositionalTransformer(
            num_layers=config.num_layers,
            features=config.width,
            num_heads=config.num_heads,
            mlp_features=config.mlp_width,
            attention=MODELS[config.model],
            residual=config.residual,
            use_bias=config.use_bias,
            # TPUs and GPUs otherwise round float32 products too coarsely for losses near 1e-6.
            precision="highest",
        )
        self.model = ListModel(
            network,
            n=config.n,
            encoding=config.encoding,
            positions_in_input=config.positions_in_input,
            normalize=config.model == "normalized",
        )

    def fold(self, params: Any) -> tuple[Any, Any]:
        """The part of the loss that needs no batch: what `loss` reads, as (params, folded)."""
        folded = self.model.apply({"params": params}, method="fold") if self.folded else None
        if folded is None:
            return params, None
        # Of the parameters, the tuned path still reads only a learned P.
        return {name: tree for name, tree in params.items() if name != "network"}, folded

    def loss(self, weights: tuple[Any, Any], batch: Examples) -> jax.Array:
        params, folded = weights
        outputs: Any = self.model.apply(
            {"params": params}, batch.inputs, self._lengths(batch), folded
        )
        return mse_loss(outputs, batch)

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        """The task's metrics for one seed's parameters, counting each example once."""
        variables = {"params": jax.device_put(params)}
        outputs = apply_in_slices(self.model, variables, examples.inputs, self._lengths(examples))
        return list_metrics(outputs, examples)

    def predictor(self, params: Any) -> Predictor:
        variables = {"params": jax.device_put(params)}
        return Predictor(
            self.model,
            variables,
            self.config.variable_length,
            pad_with_max=self.config.task in TASKS,
        )

    def initial_state(self) -> TrainState:
        """NumPy arrays with a leading axis of seeds. Each seed starts as it would alone."""
        return stack([self._seed_state(seed) for seed in self.config.seeds])

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes of `initial_state`, without building it."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self.config.num_seeds, *leaf.shape), leaf.dtype),
            jax.eval_shape(lambda: self._seed_state(0)),
        )

    def _seed_state(self, seed: int) -> TrainState:
        values = jax.ShapeDtypeStruct((1, self.config.n), jnp.float32)
        params = self.model.lazy_init(jax.random.key(seed), values)["params"]
        return TrainState(params, self.optimizer.init(params))

    def _lengths(self, examples: Examples) -> Any:
        return examples.lengths if self.config.variable_length else None


def stack(trees: list[Any]) -> Any:
    """One tree with a leading axis of seeds."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Any, index: int) -> Any:
    """One seed's part of a stacked tree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
