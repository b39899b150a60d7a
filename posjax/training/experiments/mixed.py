"""The paper's Transformers on mixed-type prompts."""

from typing import Any

import jax
import numpy as np
import optax

from posjax.models.layouts import LAYOUTS
from posjax.models.mixed_model import MixedModel, PromptPredictor
from posjax.tasks import mixed
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.prompt_text import prompt_texts
from posjax.training.config import Config
from posjax.training.experiments.base import Experiment, on_device, transformer_for

_GATES = 8


class MixedExperiment(Experiment):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.nodes = LAYOUTS[config.layout].nodes
        self._operations = mixed.MIXED_TASKS[str(config.task)]
        self._example = mixed.sample_examples(np.random.default_rng(0), 1, self._operations).inputs
        gates = transformer_for(
            config,
            num_layers=config.gate_layers,
            features=2 * config.width,
            mlp_features=2 * config.mlp_width,
            out_features=_GATES,
            use_bias=True,
        )
        self.model = MixedModel(
            network=transformer_for(config, out_features=_GATES if config.gate_layers else 1),
            gates=gates if config.gate_layers else None,
            layout=config.layout,
            positions_in_input=config.positions_in_input,
            normalize=config.model == "normalized",
        )

    def sample(self, seed: int) -> Splits:
        return mixed.sample_splits(str(self.config.task), self.config.split_spec(seed))

    def initial_params(self, key: jax.Array) -> Any:
        shapes = jax.eval_shape(lambda: self._example)
        return self.model.lazy_init(key, shapes)["params"]

    def fold(self, params: Any) -> tuple[Any, Any]:
        """What `loss` reads: the parameters, or what they fold to."""
        folded = self.model.apply({"params": params}, method="fold")
        return (params, None) if folded is None else ({}, folded)

    def loss(self, weights: tuple[Any, Any], batch: Examples) -> jax.Array:
        params, folded = weights
        outputs = self.model.apply({"params": params}, batch.inputs, folded)
        return optax.squared_error(outputs, batch.targets).mean()

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        return mixed.mixed_metrics(self.predictor(params).answer(examples.inputs), examples)

    def predictor(self, params: Any) -> PromptPredictor:
        return PromptPredictor(self.model, on_device(params), self._operations)

    def attention_maps(self, params: Any) -> np.ndarray:
        return self.predictor(params).attention(*prompt_texts(self._example))
