"""The paper's Transformers on a list task."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from posjax.models.list_model import ListModel
from posjax.models.predictor import Predictor, apply_to_lists
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.list_splits import length_tests, sample_splits
from posjax.tasks.list_tasks import TASKS, check_symmetry, find_task
from posjax.tasks.metrics import list_metrics, mse_loss
from posjax.training.config import Config
from posjax.training.experiments.base import Experiment, on_device, transformer_for


def sample_list_task(config: Config, seed: int) -> Splits:
    task, spec = find_task(str(config.task)), config.split_spec(seed)
    splits = sample_splits(task, spec)
    check_symmetry(task, splits.validation.inputs[:100])
    return splits._replace(others=length_tests(task, spec, config.lengths))


class ListExperiment(Experiment):
    def __init__(self, config: Config, folded: bool = True) -> None:
        super().__init__(config)
        self._folded = folded
        self.nodes = config.n + 1
        self.model = ListModel(
            transformer_for(config),
            n=config.n,
            encoding=config.encoding,
            positions_in_input=config.positions_in_input,
            normalize=config.model == "normalized",
        )

    def sample(self, seed: int) -> Splits:
        return sample_list_task(self.config, seed)

    def initial_params(self, key: jax.Array) -> Any:
        values = jax.ShapeDtypeStruct((1, self.config.n), jnp.float32)
        return self.model.lazy_init(key, values)["params"]

    def fold(self, params: Any) -> tuple[Any, Any]:
        """What `loss` reads, as (params, folded)."""
        if not self._folded:
            return params, None
        folded = self.model.apply({"params": params}, method="fold")
        # Of the parameters, the tuned path still reads only a learned P.
        return {name: tree for name, tree in params.items() if name != "network"}, folded

    def loss(self, weights: tuple[Any, Any], batch: Examples) -> jax.Array:
        params, folded = weights
        lengths = batch.lengths if self.config.variable_length else None
        return mse_loss(self.model.apply({"params": params}, batch.inputs, lengths, folded), batch)

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        n, length = self.config.n, examples.inputs.shape[1]
        if length > n:
            model = self.model.clone(n=length, sinusoids=n + 1)
            outputs = apply_to_lists(model, on_device(params), examples.inputs, None)
        elif length < n:
            outputs = self.predictor(params)(examples.inputs)
        else:
            lengths = examples.lengths if self.config.variable_length else None
            outputs = apply_to_lists(self.model, on_device(params), examples.inputs, lengths)
        return list_metrics(outputs, examples)

    def predictor(self, params: Any) -> Predictor:
        config = self.config
        return Predictor(
            self.model, on_device(params), config.variable_length, pad_with_max=config.task in TASKS
        )

    def attention_maps(self, params: Any) -> np.ndarray:
        values = np.random.default_rng(0).uniform(-2, 2, self.config.n)
        return self.predictor(params).attention(values)
