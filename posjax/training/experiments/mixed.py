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


class MixedExperiment(Experiment):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.nodes = LAYOUTS[config.layout].nodes
        self._operations = mixed.MIXED_TASKS[str(config.task)]
        self._example = mixed.sample_examples(np.random.default_rng(0), 1, self._operations).inputs
        attributes: dict[str, Any] = {
            "layout": config.layout,
            "positions_in_input": config.positions_in_input,
            "normalize": config.model == "normalized",
            "text_gain": config.text_gain,
        }
        network = transformer_for(config)
        if config.gate_layers:
            self.model = MixedModel.gated(network, config.gate_layers, **attributes)
        else:
            self.model = MixedModel(network, **attributes)

    def sample(self, seed: int) -> Splits:
        return mixed.sample_splits(str(self.config.task), self.config.split_spec(seed))

    def initial_params(self, key: jax.Array) -> Any:
        shapes = jax.eval_shape(lambda: self._example)
        return self.model.lazy_init(key, shapes)["params"]

    def fold(self, params: Any) -> Any:
        return self.model.apply({"params": params}, method="fold")

    def loss(self, weights: Any, batch: Examples) -> jax.Array:
        outputs = self.model.apply({}, batch.inputs, weights)
        return optax.squared_error(outputs, batch.targets).mean()

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        return mixed.mixed_metrics(self.predictor(params).answer(examples.inputs), examples)

    def predictor(self, params: Any) -> PromptPredictor:
        return PromptPredictor(self.model, on_device(params), self._operations)

    def attention_maps(self, params: Any) -> np.ndarray:
        return self.predictor(params).attention(*prompt_texts(self._example))

    @property
    def map_labels(self) -> list[str]:
        gates = [f"gate layer {index}" for index in range(self.config.gate_layers)]
        return [*gates, *["lead-in layer"] * bool(gates), *super().map_labels]
