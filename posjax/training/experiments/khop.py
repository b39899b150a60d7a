"""A causal Transformer on k-hop induction heads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.causal import CausalBlock
from posjax.models.khop_model import KHopModel, KHopPredictor
from posjax.tasks import khop
from posjax.tasks.examples import Examples, Splits
from posjax.training.config import Config
from posjax.training.experiments.base import PRECISION, Experiment, on_device


class KHopExperiment(Experiment):
    criterion = "cross_entropy"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.nodes = config.n
        block = CausalBlock(
            config.num_heads, config.mlp_width, config.model, config.use_bias, PRECISION
        )
        self.model = KHopModel(
            block, config.num_layers, config.width, config.n, config.positions_in_input
        )

    def sample(self, seed: int) -> Splits:
        return khop.sample_splits(self.config.split_spec(seed))

    def initial_params(self, key: jax.Array) -> Any:
        return self.model.lazy_init(key, jax.ShapeDtypeStruct((1, self.nodes), jnp.int32))["params"]

    def loss(self, weights: Any, batch: Examples) -> jax.Array:
        return khop.cross_entropy_loss(self.model.apply({"params": weights}, batch.inputs), batch)

    def score(self, params: Any, examples: Examples) -> dict[str, Any]:
        return khop.khop_metrics(self.predictor(params)(examples.inputs), examples)

    def training_score(self, params: Any, examples: Examples) -> dict[str, Any]:
        """Of the first `eval_samples`: the logits of all would take more memory than the run."""
        return self.score(params, examples.rows(slice(self.config.eval_samples)))

    def predictor(self, params: Any) -> KHopPredictor:
        return KHopPredictor(self.model, on_device(params))

    def attention_maps(self, params: Any) -> np.ndarray:
        example = khop.sample_examples(np.random.default_rng(0), 1, self.nodes)
        return self.predictor(params).attention(example.inputs[0])
