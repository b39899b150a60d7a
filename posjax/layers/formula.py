"""The paper's attention, written plainly. Every faster way is tested against this one.

Shapes: M queries, N keys, H heads, and d_k and d_v features per head. `...` is any number of
batch dimensions, none included. Where Q and K have none, one matrix serves the whole batch.
"""

import math

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.masks import Rules


def plain_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """softmax(Q K^T / sqrt(d_k) + bias) V, for each head: [..., M, H, d_v]."""
    weights = attention_weights(query, key, rules, precision)
    return mix_values(rules.drop(weights), value, precision)


def attention_weights(
    query: jax.Array, key: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """softmax(Q K^T / sqrt(d_k) + bias) over the visible keys: [..., H, M, N]."""
    logits = attention_logits(query, key, precision)
    if rules.bias is not None:
        logits = jnp.add(*jnp.broadcast_arrays(logits, rules.bias.astype(logits.dtype)))
    return masked_softmax(logits, rules.visible(key.shape[-3]))


def attention_logits(
    query: jax.Array, key: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """Q K^T / sqrt(d_k), in float32 or wider: [..., M, H, d_k] and [..., N, H, d_k]."""
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    products = jnp.einsum(
        "...ihd,...jhd->...hij", query, key, precision=precision, preferred_element_type=dtype
    )
    return products / math.sqrt(query.shape[-1])


def masked_softmax(logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Softmax over the entries where `mask` is True. A row with none is all zeros."""
    if mask is None:
        return jax.nn.softmax(logits)
    # A whole row of -inf would give NaN.
    floor = jnp.where(mask.any(axis=-1, keepdims=True), -jnp.inf, 0)
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, logits, floor)), 0)


def mix_values(weights: jax.Array, value: jax.Array, precision: PrecisionLike) -> jax.Array:
    """A_h V_h: [..., H, M, N] and [..., N, H, d_v] give [..., M, H, d_v]."""
    weights = weights.astype(value.dtype)
    return jnp.einsum("...hij,...jhd->...ihd", weights, value, precision=precision)


def attend(weights: jax.Array, value: jax.Array, precision: PrecisionLike = None) -> jax.Array:
    """concat_h(A_h V_h): [..., M, H d_v]."""
    return jax.lax.collapse(mix_values(weights, value, precision), -2)


def split_heads(features: jax.Array, num_heads: int) -> jax.Array:
    """[..., H d] to [..., H, d]."""
    return features.reshape(*features.shape[:-1], num_heads, features.shape[-1] // num_heads)
