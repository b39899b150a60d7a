"""A pretrained GPT-2, fine-tuned on mixed-type prompts as text."""

import dataclasses
import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.baselines.gpt2_prompts import ANSWER_TOKENS, Texts, decode_answers, tokenize_examples
from posjax.baselines.pretrained import Pretrained
from posjax.config import presets
from posjax.config.models import GPT2Settings
from posjax.errors import InputError
from posjax.models.base import Footprint, Model
from posjax.models.kind import (
    Blueprint,
    ModelKind,
)
from posjax.models.objective import Objective, in_batches
from posjax.tasks.examples import Examples
from posjax.tasks.numbers import is_traced
from posjax.tasks.tokens.mixed import Prompts, coded
from posjax.tasks.tokens.mixed_task import PromptSpec
from posjax.types import Array, Json, Params, Tree

_FOLDER = "pretrained"
_TOKENS = 80  # The approximate length of a prompt and its answer.
# The micro-batch size. The weights do not fit in cache, so a large batch amortises reading them.
_BATCH = 16


@dataclasses.dataclass(frozen=True, eq=False)
class FineTuned(Model):
    module: nn.Module
    spec: PromptSpec
    source: Pretrained

    def init(self, key: jax.Array) -> Params:
        return self.source.params(self.param_shapes())

    def param_shapes(self) -> Params:
        tokens, real = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)
        return jax.eval_shape(lambda: self.module.init(jax.random.key(0), tokens, real))["params"]

    def predict(self, params: Params, inputs: Tree, lengths: Array = None) -> Array:
        if is_traced(params):
            raise InputError("GPT-2 answers in text, so it cannot run under jit, grad or vmap")
        return decode_answers(self.source, {"params": jax.device_put(params)}, self.shown(inputs))

    def shown(self, prompts: Prompts, key: Array = None) -> Prompts:
        """Returns the prompts as the network sees them.

        If the task uses `random_codes`, the names in each prompt are replaced by randomly assigned
        ones (see `coded`).
        """
        return jax.device_get(coded(prompts, key)) if self.spec.random_codes else prompts

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        raise InputError("GPT-2 keeps no attention weights")

    @property
    def files(self) -> Mapping[str, bytes]:
        return {f"{_FOLDER}/{name}": data for name, data in self.source.files.items()}


class NextToken(Objective):
    model: FineTuned
    settings: GPT2Settings
    criterion = "cross_entropy"

    def training_arrays(self, examples: Examples) -> Texts:
        prompts = self.model.shown(examples.inputs, jax.random.key(0))
        return tokenize_examples(self.model.source, examples._replace(inputs=prompts))

    validation_arrays = training_arrays

    def loss(self, weights: Params, batch: Texts, key: Array = None, step: Array = 0) -> jax.Array:
        return self._losses(weights, batch).mean()

    def _losses(self, weights: Params, batch: Texts) -> jax.Array:
        """Returns the mean cross-entropy of each text."""
        whole = self.settings.loss_on_prompt
        last = batch.tokens.shape[1] - 1 if whole else ANSWER_TOKENS
        logits, _ = self.model.module.apply(
            {"params": weights}, batch.tokens[:, :-1], batch.real[:, :-1], last
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tokens[:, -last:])
        # A text's first token has no context, so it is not scored.
        scored = batch.real[:, :-1] if whole else batch.in_answer[:, -last:]
        return jnp.mean(losses, axis=1, where=scored)

    def score(self, params: Params, examples: Examples) -> Json:
        outputs = self.model.predict(params, examples.inputs)
        return {**self.task.metrics(outputs, examples), "unparsed": np.isnan(outputs).mean()}

    def training_score(self, params: Params, examples: Examples) -> Json:
        """Scores only the first `eval_samples` training examples.

        Generating an answer for every example would take as long as training.
        """
        return self.score(params, examples.rows(slice(self.task.settings.eval_samples)))

    def validation_loss(self, params: Params, examples: Texts, batch_size: int) -> jax.Array:
        """Returns the mean cross-entropy of the texts.

        The MSE is not used, because it is undefined if no generated answer can be read as a number.
        """
        return in_batches(functools.partial(self._losses, params), examples, batch_size).mean()

    def validation_score(self, params: Params, examples: Examples) -> float:
        loss = jax.jit(functools.partial(self.validation_loss, batch_size=_BATCH))
        return float(loss(params, self.validation_arrays(examples)))


def _build(blueprint: Blueprint[GPT2Settings, PromptSpec]) -> FineTuned:
    _, settings, spec, folder, *_ = blueprint
    source = Pretrained(str(folder / _FOLDER) if folder else settings.pretrained)
    module, scored = source.model, _TOKENS if settings.loss_on_prompt else ANSWER_TOKENS
    kept = 24 * _TOKENS * module.n_layer * module.n_embd + 3 * scored * module.vocab_size
    return FineTuned(module, spec, Footprint(_TOKENS, kept, _BATCH), source)


KIND = ModelKind(
    ["gpt2"], PromptSpec, GPT2Settings, _build, presets.GPT2, NextToken, pretrained=True
)
