"""The attention of one block in the folded path (see `folded.py`).

Each class here maps the array that is carried between blocks to the attention's contribution to the
block's first hidden layer.

Shapes: B examples, N nodes, H heads, d carried features, and m units in that hidden layer.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.encodings import append_positions, quarter_turn, rotate_by_position
from posjax.layers.fast.affine import Affine, matmul
from posjax.layers.fast.tiled import tiled_attention
from posjax.layers.formula import attention_logits, masked_softmax, split_heads
from posjax.layers.masks import Rules, clear_padding
from posjax.layers.weights import BlockWeights

# `PositionalHeads` can either copy the attention weights once for each value feature, or transpose
# the values. Copying is faster, and is used, if the copies have at most this many entries in total.
_MAX_REPEATED_WEIGHTS = 8192


class PositionalHeads(NamedTuple):
    """Positional attention with precomputed weights. It maps [d, N, B] to [m, N, B].

    The batch is the last axis, so that every matrix product has many columns, which keeps it
    efficient even if d is small.
    """

    logits: jax.Array  # [H, N, N]
    weights: jax.Array  # The softmax of the logits, used unless there is a mask.
    # The value projection. If it is the identity, every head averages all the carried features,
    # and Wv is folded into `out` instead.
    value: Affine
    out: Affine

    def __call__(
        self, carried: jax.Array, mask: jax.Array | None, precision: PrecisionLike
    ) -> jax.Array:
        num_heads, nodes = len(self.logits), carried.shape[1:]
        if self.value.kernel is None:
            values = jnp.broadcast_to(carried, (num_heads, *carried.shape))
        else:
            values = self.value(carried, precision, axis=0)
            values = values.reshape(num_heads, len(values) // num_heads, *nodes)
        weights = self.weights if mask is None else masked_softmax(self.logits[:, None], mask[None])
        weights, width = weights.astype(values.dtype), values.shape[1]
        if mask is not None:
            mixed = jnp.einsum("hbij,hcjb->hcib", weights, values, precision=precision)
        elif width * weights.size <= _MAX_REPEATED_WEIGHTS:
            each = jnp.broadcast_to(weights[:, None], (num_heads, width, *weights.shape[1:]))
            mixed = jnp.matmul(each, values, precision=precision)
        else:
            mixed = jnp.einsum("hij,hcjb->hicb", weights, values, precision=precision).swapaxes(
                1, 2
            )
        return self.out(jax.lax.collapse(mixed, 0, 2), precision, axis=0)


class RuledHeads(NamedTuple):
    """Positional attention that follows `Rules` (a mask, a bias or causality), at any length.

    It maps [..., N, d] to [..., N, m] through `tiled_attention`. Unlike the other classes, it adds
    the values' bias itself. That bias can be folded into the hidden layer's bias only if each row
    of attention weights sums to one, and a fully masked row sums to zero.
    """

    query: jax.Array
    key: jax.Array
    value: Affine
    out: Affine

    def __call__(self, carried: jax.Array, rules: Rules, precision: PrecisionLike) -> jax.Array:
        values = split_heads(self.value(carried, precision), self.key.shape[-2])
        values = clear_padding(values, rules.real_keys(), 2)
        mixed = tiled_attention(self.query, self.key, values, rules, precision)
        return self.out(jax.lax.collapse(mixed, -2), precision)


class ContentHeads(NamedTuple):
    """Attention whose weights depend on x. It maps [B, N, d] to [B, N, m].

    Wv is folded into `out`, so every head averages the same carried features. All heads of an
    example can then be computed in one product with an [N H, N] matrix of weights. That is faster
    than one product for each head, because the time of such small products depends on how many
    there are, and hardly on their size.
    """

    logits: "_BilinearLogits | _RotaryLogits"  # Gives [B, N H, N].
    out: Affine  # [H d, m]: each head's Wv, folded with Wo and the MLP's first matrix.

    def __call__(
        self, carried: jax.Array, mask: jax.Array | None, precision: PrecisionLike
    ) -> jax.Array:
        num_heads = len(self.out.kernel) // carried.shape[-1]
        weights = masked_softmax(self.logits(carried, num_heads, precision), mask)
        mixed = jnp.matmul(weights.astype(carried.dtype), carried, precision=precision)
        return self.out(mixed.reshape(*carried.shape[:2], len(self.out.kernel)), precision)


Heads: TypeAlias = PositionalHeads | RuledHeads | ContentHeads


class _BilinearLogits(NamedTuple):
    """Computes head h's logit for nodes i and j as the dot product g_h(s_i) . s_j.

    g_h is the head's Wq times its transposed Wk. s is the carried array, concatenated with P if `p`
    is given.
    """

    g: Affine
    p: jax.Array | None

    def __call__(self, carried: jax.Array, num_heads: int, precision: PrecisionLike) -> jax.Array:
        source = carried if self.p is None else append_positions(carried, self.p)
        queries = jax.lax.collapse(split_heads(self.g(source, precision), num_heads), 1, 3)
        dtype = jnp.promote_types(source.dtype, jnp.float32)
        return jnp.einsum(
            "bqd,bjd->bqj", queries, source, precision=precision, preferred_element_type=dtype
        )


class _RotatedProjection(NamedTuple):
    """Computes RoPE's rotated queries or keys, [B, N, H, d_k].

    `turned` is `dense` followed by `quarter_turn`, folded into one matrix.
    """

    dense: Affine
    turned: Affine

    @classmethod
    def of(cls, dense: Affine, num_heads: int) -> "_RotatedProjection":
        return cls(dense, Affine.join(jax.tree.map(quarter_turn, dense.split(num_heads))))

    def __call__(self, carried: jax.Array, num_heads: int, precision: PrecisionLike) -> jax.Array:
        return rotate_by_position(
            *(split_heads(dense(carried, precision), num_heads) for dense in self)
        )


class _RotaryLogits(NamedTuple):
    """Computes the logits of attention with rotary embeddings (RoPE).

    Wq and Wk cannot be multiplied together in advance, because the rotation between them depends on
    the nodes' positions.
    """

    query: _RotatedProjection
    key: _RotatedProjection

    def __call__(self, carried: jax.Array, num_heads: int, precision: PrecisionLike) -> jax.Array:
        queries, keys = (side(carried, num_heads, precision) for side in self)
        return jax.lax.collapse(attention_logits(queries, keys, precision).swapaxes(1, 2), 1, 3)


def fold_attention(
    kind: str,
    block: BlockWeights,
    num_heads: int,
    p: jax.Array,
    to_stream: Affine,
    value: Affine,
    out: Affine,
) -> Heads:
    """Returns a block's folded attention, without the biases of Wv and Wo.

    `to_stream` maps the carried array to the block's input, and `value` maps it to the values.
    `out` maps the weighted values to the first hidden layer.
    """
    values, outs = jnp.split(value.kernel, num_heads, axis=1), jnp.split(out.kernel, num_heads)
    value_then_out = Affine(jnp.concatenate(list(map(matmul, values, outs))))
    query, key = block.query, block.key
    if kind == "positional":
        queries, keys = (split_heads(dense(p), num_heads) for dense in (query, key))
        logits = attention_logits(queries, keys, "highest")
        attention = logits, masked_softmax(logits, None)
        # If the carried array is narrower than one head's values, as the network's input often is,
        # it is cheaper to average it first and apply Wv afterwards.
        if values[0].shape[0] < values[0].shape[1]:
            return PositionalHeads(*attention, Affine(), value_then_out)
        return PositionalHeads(*attention, Affine(value.kernel), Affine(out.kernel))

    to_source = to_stream.beside_identity(p.shape[1]) if kind == "hybrid" else to_stream
    query, key = to_source.then(query), to_source.then(key)
    if kind == "rope":
        sides = (_RotatedProjection.of(side, num_heads) for side in (query, key))
        return ContentHeads(_RotaryLogits(*sides), value_then_out)
    g = Affine.join(list(map(_fold_key_into_query, query.split(num_heads), key.split(num_heads))))
    return ContentHeads(_BilinearLogits(g, p if kind == "hybrid" else None), value_then_out)


def _fold_key_into_query(query: Affine, key: Affine) -> Affine:
    """Returns one head's query projection, followed by Wk transposed and divided by sqrt(d_k).

    The key's bias is dropped, because it adds the same constant to a whole row of logits, which
    does not change their softmax.
    """
    return query.then(Affine(key.kernel.T / math.sqrt(key.kernel.shape[1])))
