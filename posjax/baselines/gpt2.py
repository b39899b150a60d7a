"""GPT-2 (Radford et al. 2019) in Flax, with greedy decoding from a key-value cache.

The parameters are named as in the published weights. Batches are padded on the left, and the mask
`real` [B, T] is True for the tokens that are not padding.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.layers.formula import attend, attention_logits, masked_softmax
from posjax.types import Array, Tree, Variables

_PRECISION = "highest"
_dense = functools.partial(nn.Dense, precision=_PRECISION)

# One array for each layer, with its keys and values stacked: [2, B, T, heads, head features].
Cache = list[jax.Array]


class _Block(nn.Module):
    num_heads: int
    epsilon: float

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array, cache: jax.Array | None, start: Array
    ) -> tuple[jax.Array, jax.Array]:
        width = x.shape[-1]
        norm = functools.partial(nn.LayerNorm, self.epsilon, use_fast_variance=False)
        projected = _dense(3 * width, name="attn_c_attn")(norm(name="ln_1")(x))
        heads = jnp.moveaxis(projected.reshape(*x.shape[:2], 3, self.num_heads, -1), 2, 0)
        query, keys_values = heads[0], heads[1:]
        if cache is not None:
            keys_values = jax.lax.dynamic_update_slice_in_dim(cache, keys_values, start, axis=2)
        weights = masked_softmax(attention_logits(query, keys_values[0], _PRECISION), mask)
        x += _dense(width, name="attn_c_proj")(attend(weights, keys_values[1], _PRECISION))
        hidden = nn.gelu(_dense(4 * width, name="mlp_c_fc")(norm(name="ln_2")(x)))
        return x + _dense(width, name="mlp_c_proj")(hidden), keys_values


class GPT2(nn.Module):
    """GPT-2 without dropout. The attributes are named as in its `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        real: jax.Array,
        last: int | None = None,
        cache: Cache | None = None,
        start: Array = 0,
    ) -> tuple[jax.Array, Cache]:
        """Returns next-token logits [B, last, vocabulary], and the updated key-value cache.

        Args:
            tokens: [B, T]. With a cache, only the new tokens, which begin at index `start`.
            real: [B, T]. It covers the whole sequence, including any tokens in the cache.
            last: how many of the final tokens to give logits for; all by default.
        """
        slots = start + jnp.arange(tokens.shape[1])
        positions = jnp.maximum(real.cumsum(axis=1) - 1, 0)[:, slots]
        causal = jnp.arange(real.shape[1])[None, :] <= slots[:, None]
        mask = real[:, None, None, :] & causal[None, None]
        words = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        x = words(tokens) + nn.Embed(self.n_positions, self.n_embd, name="wpe")(positions)
        updated = []
        for index in range(self.n_layer):
            block = _Block(self.n_head, self.layer_norm_epsilon, name=f"h_{index}")
            x, keys_values = block(x, mask, None if cache is None else cache[index], start)
            updated.append(keys_values)
        x = nn.LayerNorm(self.layer_norm_epsilon, use_fast_variance=False, name="ln_f")(x)
        x = x if last is None else x[:, -last:]
        return jnp.einsum("btd,vd->btv", x, words.embedding, precision=_PRECISION), updated


@functools.partial(jax.jit, static_argnums=(0, 4))
def greedy_decode(
    model: GPT2, variables: Variables, tokens: jax.Array, real: jax.Array, count: int
) -> jax.Array:
    """Returns the `count` tokens that follow each prompt: [B, count]."""
    apply: Any = functools.partial(model.apply, variables)
    logits, cache = apply(tokens, real, last=1)
    first = logits[:, 0].argmax(axis=-1)
    cache = [
        jnp.pad(keys_values, ((0, 0), (0, 0), (0, count), (0, 0), (0, 0))) for keys_values in cache
    ]
    real = jnp.pad(real, ((0, 0), (0, count)), constant_values=True)

    def extend(carry: tuple[jax.Array, Cache], slot: jax.Array) -> tuple[Tree, jax.Array]:
        token, cache = carry
        logits, cache = apply(token[:, None], real, cache=cache, start=slot)
        token = logits[:, 0].argmax(axis=-1)
        return (token, cache), token

    _, rest = jax.lax.scan(extend, (first, cache), tokens.shape[1] + jnp.arange(count - 1))
    return jnp.column_stack([first, rest.T])
