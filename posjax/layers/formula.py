"""The paper's attention layer and block, as plain functions.

Every faster implementation is tested against these.

Shapes: there are M queries, N keys and H heads. Each head has d_k query and key features, and d_v
value features. `...` stands for zero or more batch dimensions. If Q and K have no batch dimensions,
one matrix of attention weights serves the whole batch.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.dense import DenseByName
from posjax.layers.masks import Rules


def attention_layer(
    dense: DenseByName,
    x: jax.Array,
    p_query: jax.Array,
    p: jax.Array,
    num_heads: int,
    attention: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """Computes concat_h(softmax((P Wq_h)(P Wk_h)^T / sqrt(d_k)) X Wv_h) Wo.

    `attention` maps the queries, keys and values to each head's output, as `plain_attention` does.
    The queries are computed from `p_query`, which in the paper is P itself.
    """
    query = split_heads(dense["query"](p_query), num_heads)
    key = split_heads(dense["key"](p), num_heads)
    value = split_heads(dense["value"](x), num_heads)
    return dense["out"](merge_heads(attention(query, key, value)))


def block_mlp(dense: DenseByName, x: jax.Array, attended: jax.Array, residual: bool) -> jax.Array:
    """Computes MLP(concat(X, attention)). `dense` holds the MLP's layers in their order."""
    *hidden_layers, out = dense.values()
    hidden = jnp.concatenate([x, attended], axis=-1)
    for layer in hidden_layers:
        hidden = jax.nn.relu(layer(hidden))
    update = out(hidden)
    return x.astype(update.dtype) + update if residual else update


def plain_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """Computes softmax(Q K^T / sqrt(d_k) + bias) V, for each head: [..., M, H, d_v]."""
    weights = attention_weights(query, key, rules, precision)
    return mix_values(rules.drop(weights), value, precision)


def attention_weights(
    query: jax.Array, key: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """Computes softmax(Q K^T / sqrt(d_k) + bias) over the visible keys: [..., H, M, N]."""
    logits = attention_logits(query, key, precision)
    if rules.bias is not None:
        logits = jnp.add(*jnp.broadcast_arrays(logits, rules.bias.astype(logits.dtype)))
    return masked_softmax(logits, rules.visible())


def attention_logits(
    query: jax.Array, key: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """Computes Q K^T / sqrt(d_k) in float32 or wider.

    `query` [..., M, H, d_k] and `key` [..., N, H, d_k] give logits [..., H, M, N].
    """
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    products = jnp.einsum(
        "...ihd,...jhd->...hij", query, key, precision=precision, preferred_element_type=dtype
    )
    return products / math.sqrt(query.shape[-1])


def masked_softmax(logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Takes the softmax over the entries where `mask` is True. A fully masked row gives zeros."""
    if mask is None:
        return jax.nn.softmax(logits)
    # Masked logits are set to -inf, except in a fully masked row, where they are set to 0. The
    # softmax of a whole row of -inf would be NaN.
    floor = jnp.where(mask.any(axis=-1, keepdims=True), logits.dtype.type(-jnp.inf), 0)
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, logits, floor)), 0)


def mix_values(weights: jax.Array, value: jax.Array, precision: PrecisionLike) -> jax.Array:
    """Computes A_h V_h: [..., H, M, N] and [..., N, H, d_v] give [..., M, H, d_v]."""
    weights = weights.astype(value.dtype)
    return jnp.einsum("...hij,...jhd->...ihd", weights, value, precision=precision)


def attend(weights: jax.Array, value: jax.Array, precision: PrecisionLike = None) -> jax.Array:
    """Applies each head's weights to its values, and concatenates the heads: [..., M, H d_v]."""
    return merge_heads(mix_values(weights, value, precision))


def split_heads(features: jax.Array, num_heads: int) -> jax.Array:
    """Reshapes [..., H d] to [..., H, d]."""
    return features.reshape(*features.shape[:-1], num_heads, features.shape[-1] // num_heads)


def merge_heads(features: jax.Array) -> jax.Array:
    """Reshapes [..., H, d] to [..., H d]."""
    return jax.lax.collapse(features, -2)
