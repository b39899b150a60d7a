"""Positional attention as public functions of arrays, for building your own layers."""

import functools

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.fast.tiled import tiled_attention
from posjax.layers.formula import attention_weights
from posjax.layers.inputs import as_array, as_floats, broadcasts_to, read_rules
from posjax.layers.masks import Rules, clear_padding
from posjax.layers.sharding import auto_sharded
from posjax.types import Array


def positional_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    bias: Array | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Computes softmax(Q K^T / sqrt(d_k) + bias) V, with weights that a batch can share.

    If Q and K have no batch dimensions, the attention weights are computed once for the whole
    batch, even if each example has its own padding mask. For a long input, the weight matrix is
    computed one tile at a time, so memory grows only linearly with the input's length.

    Args:
        query: [M, H, d_k], or [..., M, H, d_k] if each example has its own.
        key: [N, H, d_k], or [..., N, H, d_k] if each example has its own.
        value: [..., N, H, d_v].
        mask: True or 1 where a query may attend; broadcasts to [..., H, M, N].
        bias: added to the logits; broadcasts like `mask`.
        is_causal: whether query i attends to nodes 0 to i only.
        dropout_rate: the probability that an attention weight is dropped.
        dropout_rng: the random key for dropout. It is required if `dropout_rate` is above 0.
        broadcast_dropout: whether all examples and heads drop the same weights.
        precision: the precision of both matrix products.

    Returns:
        [..., M, H, d_v], in the dtype of `value`. A query with nothing to attend to gives zeros.

    Example:
        >>> query = key = jnp.zeros((2, 1, 4))
        >>> value = jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> positional_attention(query, key, value, is_causal=True).ravel().tolist()
        [2.0, 3.0]
    """
    query, key, value = as_floats("query", query), as_floats("key", key), as_floats("value", value)
    if value.ndim < 3 or value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            "expected key [..., N, H, d_k] and value [..., N, H, d_v], "
            f"got {key.shape} and {value.shape}"
        )
    if dropout_rate > 0 and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs dropout_rng")
    batch = value.shape[:-3]
    query, key, rules = _checked_inputs(batch, query, key, mask, bias, is_causal)
    rules = rules.with_dropout(
        dropout_rate, dropout_rng, (*batch, key.shape[-2]), broadcast_dropout
    )
    value = clear_padding(value, rules.real_keys(), 2)
    return tiled_attention(query, key, value, rules, precision)


def positional_attention_weights(
    query: Array,
    key: Array,
    mask: Array | None = None,
    *,
    bias: Array | None = None,
    is_causal: bool = False,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Returns the full matrices of attention weights that `positional_attention` uses.

    Args:
        query: [..., M, H, d_k].
        key: [..., N, H, d_k].
        mask: True or 1 where a query may attend; broadcasts with [..., H, M, N].
        bias: added to the logits; broadcasts like `mask`.
        is_causal: whether query i attends to nodes 0 to i only.
        precision: the precision of the matrix product.

    Returns:
        [..., H, M, N], in float32 or wider. The batch dimensions are those of the arguments,
        broadcast together, so there are none if no argument has any. Each row sums to one, or to
        zero if its query has nothing to attend to.

    Example:
        >>> query = key = jnp.zeros((2, 1, 4))
        >>> positional_attention_weights(query, key, is_causal=True).tolist()
        [[[1.0, 0.0], [0.5, 0.5]]]
    """
    query, key = as_floats("query", query), as_floats("key", key)
    given = {"query": query, "key": key, "mask": mask, "bias": bias}
    arrays = [as_array(name, array) for name, array in given.items() if array is not None]
    batch = jnp.broadcast_shapes(*(array.shape[:-3] for array in arrays))
    return whole_weights(*_checked_inputs(batch, query, key, mask, bias, is_causal), precision)


def whole_weights(
    query: jax.Array, key: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """Computes `attention_weights` in a way that also works on an Explicit mesh."""
    return auto_sharded(
        functools.partial(attention_weights, precision=precision), (), query, key, rules
    )


def _checked_inputs(
    batch: tuple[int, ...], query: Array, key: Array, mask: Array, bias: Array, is_causal: bool
) -> tuple[jax.Array, jax.Array, Rules]:
    """Checks the arguments' shapes, and clears any NaN or infinity from padded queries and keys."""
    fit = all(side.ndim >= 3 and broadcasts_to(side.shape[:-3], batch) for side in (query, key))
    if not fit or query.shape[-2:] != key.shape[-2:]:
        raise ValueError(
            "expected query [..., M, H, d_k] and key [..., N, H, d_k] whose batch dimensions "
            f"broadcast to {batch}, got {query.shape} and {key.shape}"
        )
    shape = (*batch, key.shape[-2], query.shape[-3], key.shape[-3])
    rules = read_rules(shape, mask, bias, is_causal)
    query = clear_padding(query, rules.real_queries(), 2)
    return query, clear_padding(key, rules.real_keys(), 2), rules
