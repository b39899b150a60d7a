"""What the trainer needs to know of a task and a model."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from posjax.layers.transformer import PositionalTransformer
from posjax.models.list_model import MODELS
from posjax.models.predictor import AnyPredictor
from posjax.tasks.examples import Examples, Splits
from posjax.training.config import Config
from posjax.training.optimizers import make_optimizer
from posjax.training.step import TrainState

# TPUs and GPUs otherwise round float32 products too coarsely for losses near 1e-6.
PRECISION = "highest"
# A micro-batch's widest activation holds about this many floats, so that it stays in cache.
_CPU_ACTIVATION_FLOATS = 30_000


class Experiment(abc.ABC):
    """The data, the model, its loss and its scores. `params` are always one seed's.

    Attributes:
        model: the Flax module.
        nodes: in one example.
        criterion: the score that is logged on the validation split.
        revision_steps: the steps after which training goes on from `revise` of its state.
    """

    model: Any
    nodes: int
    criterion = "mse"
    revision_steps: Sequence[int] = ()

    def __init__(self, config: Config) -> None:
        self.config = config
        self.optimizer = make_optimizer(config)

    @abc.abstractmethod
    def sample(self, seed: int) -> Splits: ...

    @abc.abstractmethod
    def initial_params(self, key: jax.Array) -> Any: ...

    @abc.abstractmethod
    def loss(self, weights: Any, batch: Any) -> jax.Array:
        """Of the result of `fold`, on rows of `training_arrays`."""

    @abc.abstractmethod
    def score(self, params: Any, examples: Examples) -> dict[str, Any]:
        """The task's metrics, counting each example once."""

    @abc.abstractmethod
    def predictor(self, params: Any) -> AnyPredictor: ...

    @abc.abstractmethod
    def attention_maps(self, params: Any) -> np.ndarray | None:
        """[layers, heads, N, N], on one fixed input."""

    def fold(self, params: Any) -> Any:
        """The part of the loss that needs no batch."""
        return params

    def revise(self, step: int, seed: int, state: TrainState) -> TrainState:
        """One seed's state to go on from."""
        return state

    def training_arrays(self, examples: Examples) -> Any:
        """What goes to the devices: a tree of arrays with a row for each example."""
        return examples

    def validation_loss(self, params: Any, examples: Examples) -> float:
        return float(self.score(params, examples)[self.criterion])

    def training_score(self, params: Any, examples: Examples) -> dict[str, Any]:
        return self.score(params, examples)

    @property
    def map_labels(self) -> Sequence[str]:
        """A name for each of `attention_maps`."""
        return [f"layer {index}" for index in range(self.config.num_layers)]

    @property
    def files(self) -> Mapping[str, bytes]:
        """What a run must store to be opened again, besides its config and weights."""
        return {}

    @property
    def cpu_micro_batch(self) -> float:
        """The ideal number of examples for a CPU core to take at once."""
        widest = max(self.config.width, self.config.mlp_width)
        return _CPU_ACTIVATION_FLOATS / (self.nodes * widest)

    @property
    def example_floats(self) -> int:
        """Roughly what one example takes to store."""
        return 2 * self.nodes

    @property
    def activation_floats(self) -> int:
        """Roughly what the backward pass keeps of one example."""
        config = self.config
        per_node = 4 * config.width + 2 * config.mlp_width
        if config.model != "positional" or config.variable_length:
            per_node += 3 * config.num_heads * (self.nodes + config.width)
        return self.nodes * config.num_layers * per_node

    def initial_state(self) -> TrainState:
        """NumPy arrays with a leading axis of seeds. Each seed starts as it would alone."""
        each = [self.initial_params(jax.random.key(seed)) for seed in self.config.seeds]
        return stack([TrainState(params, self.optimizer.init(params)) for params in each])

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes of `initial_state`, without building it."""
        params = self.param_shapes()
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self.config.num_seeds, *leaf.shape), leaf.dtype),
            TrainState(params, jax.eval_shape(self.optimizer.init, params)),
        )

    def param_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))


def transformer_for(config: Config, **changes: Any) -> PositionalTransformer:
    network = PositionalTransformer(
        num_layers=config.num_layers,
        features=config.width,
        num_heads=config.num_heads,
        mlp_features=config.mlp_width,
        attention=MODELS[config.model],
        residual=config.residual,
        use_bias=config.use_bias,
        precision=PRECISION,
    )
    return network.clone(**changes)


def on_device(params: Any) -> dict[str, Any]:
    """A module's variables."""
    return {"params": jax.device_put(params)}


def stack(trees: list[Any]) -> Any:
    """One tree with a leading axis of seeds."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Any, index: int) -> Any:
    """One seed's part of a stacked tree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
