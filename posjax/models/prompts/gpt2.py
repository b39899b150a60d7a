"""A pretrained GPT-2, fine-tuned on mixed-type prompts as text."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.baselines.gpt2_prompts import ANSWER_TOKENS, Texts, decode_answers, tokenize_examples
from posjax.baselines.pretrained import Pretrained
from posjax.config.models import GPT2Settings
from posjax.errors import InputError
from posjax.models.base import Footprint, Model
from posjax.models.kind import (
    Blueprint,
    ModelKind,
    steps_of,
)
from posjax.models.objective import Objective
from posjax.tasks.base import Task
from posjax.tasks.examples import Examples
from posjax.tasks.numbers import is_traced
from posjax.tasks.tokens.mixed import Prompts, coded
from posjax.tasks.tokens.mixed_task import PromptSpec
from posjax.types import Array, Json, Params, Tree, Values

_FOLDER = "pretrained"
_TOKENS = 80  # About those of a prompt and its answer.
_BATCH = 16  # The weights do not fit in cache, so it pays to read them seldom.


@dataclasses.dataclass(frozen=True, eq=False)
class FineTuned(Model):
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
        """As the network reads them."""
        return jax.device_get(coded(prompts, key)) if self.spec.random_codes else prompts

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        raise InputError("GPT-2 keeps no attention weights")

    @property
    def files(self) -> Mapping[str, bytes]:
        return {f"{_FOLDER}/{name}": data for name, data in self.source.files.items()}


class NextToken(Objective):
    model: FineTuned

    def arrays(self, examples: Examples) -> Texts:
        prompts = self.model.shown(examples.inputs, jax.random.key(0))
        return tokenize_examples(self.model.source, examples._replace(inputs=prompts))

    def loss(self, weights: Params, batch: Texts, key: Array = None, step: Array = 0) -> jax.Array:
        """Cross-entropy: the mean over each text, then over the batch."""
        whole = self.settings.loss_on_prompt
        last = batch.tokens.shape[1] - 1 if whole else ANSWER_TOKENS
        logits, _ = self.model.module.apply(
            {"params": weights}, batch.tokens[:, :-1], batch.real[:, :-1], last
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tokens[:, -last:])
        # Nothing comes before a text's first token, so that is not predicted.
        scored = batch.real[:, :-1] if whole else batch.in_answer[:, -last:]
        return jnp.mean(losses, axis=1, where=scored).mean()

    def score(self, params: Params, examples: Examples) -> Json:
        outputs = self.model.predict(params, examples.inputs)
        return {**self.task.metrics(outputs, examples), "unparsed": np.isnan(outputs).mean()}

    def training_score(self, params: Params, examples: Examples) -> Json:
        """Of the first `eval_samples`: decoding them all would take as long as training."""
        return self.score(params, examples.rows(slice(self.task.settings.eval_samples)))

    def validate(self, params: Params, examples: Examples) -> tuple[str, float]:
        """The training loss, which exists even while no answer parses."""
        texts, params = self.arrays(examples), jax.device_put(params)
        starts = range(0, len(texts.tokens), _BATCH)
        batches = [Texts(*(array[at : at + _BATCH] for array in texts)) for at in starts]
        losses = [self._compiled_loss(params, batch) for batch in batches]
        return "cross_entropy", float(np.average(losses, weights=[len(b.tokens) for b in batches]))

    @functools.cached_property
    def _compiled_loss(self) -> Callable[..., jax.Array]:
        return jax.jit(lambda *args: self.loss(*args))


def _build(blueprint: Blueprint) -> FineTuned:
    _, settings, spec, folder, _ = blueprint
    source = Pretrained(str(folder / _FOLDER) if folder else settings.pretrained)
    module, scored = source.model, _TOKENS if settings.loss_on_prompt else ANSWER_TOKENS
    kept = 24 * _TOKENS * module.n_layer * module.n_embd + 3 * scored * module.vocab_size
    return FineTuned(module, spec, Footprint(_TOKENS, kept, _BATCH), source)


def _paper(chosen: Values, task: Task) -> Values:
    source = {"pretrained": "openai-community/gpt2-large", "loss_on_prompt": True}
    sizes = {"train_samples": 50_000, "batch_size": 16}
    adam = {"optimizer": "adam", "learning_rate": 2e-5, "warmup_steps": 100}
    return {**source, **sizes, **adam, "steps": steps_of(3, sizes | chosen), "unseen_names": True}


def _fast(chosen: Values, task: Task) -> Values:
    source = {"pretrained": "distilbert/distilgpt2", "loss_on_prompt": False}
    sizes = {"train_samples": 50_000, "eval_samples": 32, "steps": 60, "batch_size": 8}
    return {**source, **sizes, "optimizer": "adam", "learning_rate": 2e-4, "warmup_steps": 5}


_PRESETS = {"fast": _fast, "paper": _paper}
KIND = ModelKind(["gpt2"], PromptSpec, GPT2Settings, _build, _PRESETS, NextToken, pretrained=True)
