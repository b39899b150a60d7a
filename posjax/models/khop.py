"""A GPT-style Transformer on tokens, as in the paper's k-hop experiment."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.config import presets
from posjax.config.models import CausalSettings
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.transformer import SMALL_NORMAL, CausalBlock
from posjax.models.base import PRECISION, Model, check_between
from posjax.models.kind import Blueprint, ModelKind, footprint_of
from posjax.tasks.tokens.khop import VOCABULARY, TokenSpec, through_codes
from posjax.types import Array, Params


class KHopModel(nn.Module):
    """Maps token ids [..., length] to logits [..., length, 16], with causal attention.

    Attributes:
        block: the template for the layers. Each layer is a copy of it with separate parameters.
        n: the maximum input length, which is the number of rows of the learned positional encodings
            P.
        positions_in_input: whether P is also added to the token embeddings.
        random_codes: whether each letter in the input is replaced by a randomly assigned token, its
            code, before the network sees it. See `through_codes`.
    """

    block: CausalBlock
    num_layers: int
    features: int
    n: int
    positions_in_input: bool
    random_codes: bool = False

    @nn.compact
    def __call__(self, ids: jax.Array, key: Array = None) -> jax.Array:
        """Returns the logits. In training, `key` makes the relabelling of the letters random."""
        ids = jnp.asarray(ids)
        return through_codes(self._logits, ids, key) if self.random_codes else self._logits(ids)

    def _logits(self, ids: jax.Array) -> jax.Array:
        p = self.param("positions", SMALL_NORMAL, (self.n, self.features))[: ids.shape[-1]]
        x = nn.Embed(VOCABULARY, self.features, embedding_init=SMALL_NORMAL, name="embedding")(ids)
        if self.positions_in_input:
            x += jnp.broadcast_to(p, x.shape)
        for index in range(self.num_layers):
            x = self.block.copy(name=f"layer_{index}")(x, p)
        return nn.Dense(
            VOCABULARY,
            use_bias=self.block.use_bias,
            precision=self.block.precision,
            kernel_init=SMALL_NORMAL,
            name="decoder",
        )(x)


class CausalTransformer(Model):
    def apply(self, weights: Params, inputs: Array, lengths: Array, key: Array = None) -> jax.Array:
        # The built-in layers use no dropout here. The key is passed for a user's attention layer,
        # which may.
        rngs = None if key is None else {"dropout": key}
        return self.module.apply({"params": weights}, inputs, key, rngs=rngs)

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, self.spec.n)


def _build(blueprint: Blueprint[CausalSettings, TokenSpec]) -> CausalTransformer:
    name, sizes, spec, *_ = blueprint
    attention = blueprint.attention or name
    block = CausalBlock(sizes.num_heads, sizes.mlp_width, attention, sizes.use_bias, PRECISION)
    module = KHopModel(
        block,
        sizes.num_layers,
        sizes.width,
        spec.n,
        sizes.positions_in_input,
        spec.random_codes,
    )
    return CausalTransformer(module, spec, footprint_of(sizes, spec.n, attention == "positional"))


KIND = ModelKind(ATTENTION_TYPES, TokenSpec, CausalSettings, _build, presets.KHOP)
