"""A pretrained GPT-2, fine-tuned on mixed-type prompts as text."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

from posjax.baselines.gpt2_prompts import ANSWER_TOKENS, GPT2Predictor, Texts, tokenize_examples
from posjax.baselines.pretrained import Pretrained
from posjax.tasks import mixed
from posjax.tasks.examples import Examples, Splits
from posjax.training.config import Config
from posjax.training.experiments.base import Experiment, on_device

_FOLDER = "pretrained"
_VALIDATION_BATCH = 16


class GPT2Experiment(Experiment):
    criterion = "cross_entropy"
    nodes = 80  # About the tokens of a prompt and its answer.

    def __init__(self, config: Config, workdir: epath.Path | None) -> None:
        super().__init__(config)
        self._pretrained = Pretrained(str(workdir / _FOLDER if workdir else config.pretrained))
        self.model = self._pretrained.model
        self._compiled_loss = jax.jit(self.loss)

    def sample(self, seed: int) -> Splits:
        return mixed.sample_splits(str(self.config.task), self.config.split_spec(seed))

    def param_shapes(self) -> Any:
        tokens, real = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)
        return jax.eval_shape(lambda: self.model.init(jax.random.key(0), tokens, real))["params"]

    def initial_params(self, key: jax.Array) -> Any:
        return self._pretrained.params(self.param_shapes())

    def training_arrays(self, examples: Examples) -> Texts:
        return tokenize_examples(self._pretrained, examples)

    def loss(self, weights: Any, batch: Texts) -> jax.Array:
        """Next-token cross-entropy: the mean over each text, then over the batch."""
        whole = self.config.loss_on_prompt
        last = batch.tokens.shape[1] - 1 if whole else ANSWER_TOKENS
        logits, _ = self.model.apply(
            {"params": weights}, batch.tokens[:, :-1], batch.real[:, :-1], last
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tokens[:, -last:])
        # Nothing comes before a text's first token, so that is not predicted.
        scored = batch.real[:, :-1] if whole else batch.in_answer[:, -last:]
        return jnp.mean(losses, axis=1, where=scored).mean()

    def validation_loss(self, params: Any, examples: Examples) -> float:
        """The training loss, which exists even while no answer parses."""
        texts, params = self.training_arrays(examples), jax.device_put(params)
        starts = range(0, len(texts.tokens), _VALIDATION_BATCH)
        batches = [Texts(*(a[at : at + _VALIDATION_BATCH] for a in texts)) for at in starts]
        losses = [self._compiled_loss(params, batch) for batch in batches]
        return float(np.average(losses, weights=[len(batch.tokens) for batch in batches]))

    def score(self, params: Any, examples: Examples) -> dict[str, float]:
        outputs = self.predictor(params).answer(examples.inputs)
        return {**mixed.mixed_metrics(outputs, examples), "unparsed": np.isnan(outputs).mean()}

    def training_score(self, params: Any, examples: Examples) -> dict[str, float]:
        """Of the first `eval_samples`: decoding them all would take as long as training."""
        return self.score(params, examples.rows(slice(self.config.eval_samples)))

    def predictor(self, params: Any) -> GPT2Predictor:
        operations = mixed.MIXED_TASKS[str(self.config.task)]
        return GPT2Predictor(self._pretrained, on_device(params), operations)

    def attention_maps(self, params: Any) -> None:
        return None

    @property
    def files(self) -> Mapping[str, bytes]:
        return {f"{_FOLDER}/{name}": data for name, data in self._pretrained.files.items()}

    @property
    def cpu_micro_batch(self) -> float:
        # The weights do not fit in cache, so it pays to read them seldom.
        return 16

    @property
    def activation_floats(self) -> int:
        scored = self.nodes if self.config.loss_on_prompt else ANSWER_TOKENS
        layers = 24 * self.nodes * self.model.n_layer * self.model.n_embd
        return int(layers + 3 * scored * self.model.vocab_size)
