"""The attention layer, as the pure function that the Linen and NNX modules both call.

Shapes: N nodes, M queries, H heads, d stream features, d_p features of P, and d_k and d_v
features per head. `...` is any number of batch dimensions, none included.
"""

import warnings
from collections.abc import Callable
from typing import Protocol

import flax.linen as nn
import jax
from flax.typing import Dtype, Initializer

from posjax.layers import initializers
from posjax.layers.cache import Cache, keys_on_the_query_side
from posjax.layers.dense import DenseByName, DenseLayout, DenseSettings, Layout
from posjax.layers.encodings import append_positions, rotate_by_position
from posjax.layers.fast.chunked import fast_attention
from posjax.layers.formula import split_heads
from posjax.layers.functional import whole_weights
from posjax.layers.inputs import Inputs
from posjax.layers.masks import clear_padding
from posjax.types import Values

_MANY_PARAMETERS = 1_000_000


class AttentionSettings(DenseSettings, Protocol):
    """What a network hands down to its blocks, and a block to its attention."""

    num_heads: int
    qkv_features: int | None
    key_features: int | None
    dropout_rate: float
    decode: bool
    deterministic: bool | None
    broadcast_dropout: bool
    out_kernel_init: Initializer | None
    bias_init: Initializer | None
    out_bias_init: Initializer | None


def apply_attention(
    layer: AttentionSettings,
    kind: str,
    dense: DenseByName,
    inputs: Inputs,
    dropout_rng: jax.Array | None,
    cache: Cache | None,
    sow: Callable[[jax.Array], object] | None,
) -> tuple[jax.Array, Cache | None]:
    """concat_h(softmax(Q_h K_h^T / sqrt(d_k)) X Wv_h) Wo, and the cache with x added."""
    x, p, _, rules = inputs
    heads = (*x.shape[:-2], layer.num_heads)
    rules = rules.with_dropout(layer.dropout_rate, dropout_rng, heads, layer.broadcast_dropout)

    value = split_heads(dense("value")(x), layer.num_heads)
    if cache is None:
        value = clear_padding(value, rules.real_keys(), 2)  # Large padding may have overflowed.
    else:
        rules = rules.replace(rows=cache.position.reshape(1, 1), is_causal=True)
        inputs = inputs._replace(p_query=cache.row_of(p))
        cache = cache.append(value, p.shape[-2], rules)
        value = cache.values.astype(value.dtype)
    # Linen cannot capture a Dense's output under the vjp that spares a step its keys.
    spare_keys = cache is not None and sow is None
    query, key = _query_and_key(kind, dense, inputs, layer.num_heads, value.dtype, spare_keys)

    if sow is not None:
        sow(whole_weights(query, key, rules, layer.precision))
    mixed = fast_attention(query, key, value, rules, layer.precision)
    return dense("out")(jax.lax.collapse(mixed, -2)), cache


def _query_and_key(
    kind: str, dense: DenseByName, inputs: Inputs, num_heads: int, dtype: Dtype, spare_keys: bool
) -> tuple[jax.Array, jax.Array]:
    """Q = P Wq and K = P Wk, or what a baseline has in their place."""
    x, p, p_query, _ = inputs
    source = p if kind == "positional" else append_positions(x, p) if kind == "hybrid" else x
    asking = source if p_query is None else p_query
    query = split_heads(dense("query")(asking.astype(dtype)), num_heads)
    if spare_keys:
        return keys_on_the_query_side(dense("key"), query, source.astype(dtype))
    key = split_heads(dense("key")(source.astype(dtype)), num_heads)
    return (rotate_by_position(query), rotate_by_position(key)) if kind == "rope" else (query, key)


def attention_layout(
    layer: AttentionSettings, kind: str, d: int, d_p: int, out_features: int | None = None
) -> Layout:
    """The layer's four Dense layers, for x with d features and P with d_p."""
    source = {"positional": d_p, "hybrid": d + d_p}.get(kind, d)
    values = value_features(layer.num_heads, layer.qkv_features, d)
    default = source if layer.qkv_features is None else values // layer.num_heads
    keys = layer.num_heads * (layer.key_features or default)
    sized_by_p = layer.qkv_features is None and layer.key_features is None and source > 4 * d
    if sized_by_p and 2 * source * keys > _MANY_PARAMETERS:
        warnings.warn(
            f"P has {d_p} features and x only {d}, so the queries and keys take "
            f"{2 * source * keys:,} parameters. Make P narrower, as with "
            "sinusoidal_positions(N, features=...), or set key_features.",
            stacklevel=2,
        )

    key_init = layer.kernel_init or initializers.paper_query_key
    value_init = layer.kernel_init or initializers.paper_value
    bias_init = layer.bias_init or nn.initializers.zeros
    out_inits = layer.out_kernel_init or value_init, layer.out_bias_init or bias_init
    return {
        "query": DenseLayout(source, keys, key_init, bias_init),
        "key": DenseLayout(source, keys, key_init, bias_init),
        "value": DenseLayout(d, values, value_init, bias_init),
        "out": DenseLayout(values, out_features or d, *out_inits),
    }


def value_features(num_heads: int, qkv_features: int | None, d: int) -> int:
    """H d_v."""
    total = d if qkv_features is None else qkv_features
    if num_heads < 1:
        raise ValueError(f"num_heads={num_heads} must be at least 1")
    if total < 1 or total % num_heads:
        raise ValueError(f"num_heads={num_heads} must divide the width of the values, {total}")
    return total


def attention_settings(owner: AttentionSettings) -> Values:
    """The owner's `AttentionSettings`, as keyword arguments."""
    names = (*DenseSettings.__annotations__, *AttentionSettings.__annotations__)
    return {name: getattr(owner, name) for name in names}
