"""A layer's attention in the folded path: from what is carried to the first hidden layer.

Shapes: B lists, N nodes, H heads, d features carried, and m in the first hidden layer.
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

# Up to this many, a copy of the weights for each feature costs less than reordering the values.
_MOST_REPEATED_WEIGHTS = 8192


class PositionalHeads(NamedTuple):
    """Maps [d, N, B] to [m, N, B]. With lists last every product is wide, however small d is."""

    logits: jax.Array  # [H, N, N]
    weights: jax.Array  # Their softmax, which does for every list unless there is a mask.
    value: Affine  # If it is the identity, every head mixes all that is carried.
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
        elif width * weights.size <= _MOST_REPEATED_WEIGHTS:
            each = jnp.broadcast_to(weights[:, None], (num_heads, width, *weights.shape[1:]))
            mixed = jnp.matmul(each, values, precision=precision)
        else:
            mixed = jnp.einsum("hij,hcjb->hicb", weights, values, precision=precision).swapaxes(
                1, 2
            )
        return self.out(jax.lax.collapse(mixed, 0, 2), precision, axis=0)


class RuledHeads(NamedTuple):
    """Maps [..., N, d] to [..., N, m], by the layer's own mixing: under any rules, at any length.

    A row of weights may be empty here, so the values keep their bias.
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
    """Maps [B, N, d] to [B, N, m].

    Every head mixes the carried features themselves, so a list needs one product for all of
    them, of [N H, N] weights. Products this small cost by their number, not their size.
    """

    logits: "_Bilinear | _Rotary"  # Gives [B, N H, N].
    out: Affine  # [H d, m]: each head's Wv, and all that follows it.

    def __call__(
        self, carried: jax.Array, mask: jax.Array | None, precision: PrecisionLike
    ) -> jax.Array:
        num_heads = len(self.out.kernel) // carried.shape[-1]
        weights = masked_softmax(self.logits(carried, num_heads, precision), mask)
        mixed = jnp.matmul(weights.astype(carried.dtype), carried, precision=precision)
        return self.out(mixed.reshape(*carried.shape[:2], len(self.out.kernel)), precision)


Heads: TypeAlias = PositionalHeads | RuledHeads | ContentHeads


class _Bilinear(NamedTuple):
    """The logits g_h(s_i) . s_j, where s is what is carried, and P beside it if given."""

    g: Affine
    p: jax.Array | None

    def __call__(self, carried: jax.Array, num_heads: int, precision: PrecisionLike) -> jax.Array:
        source = carried if self.p is None else append_positions(carried, self.p)
        queries = jax.lax.collapse(split_heads(self.g(source, precision), num_heads), 1, 3)
        dtype = jnp.promote_types(source.dtype, jnp.float32)
        return jnp.einsum(
            "bqd,bjd->bqj", queries, source, precision=precision, preferred_element_type=dtype
        )


class _Rotated(NamedTuple):
    """RoPE's queries or keys, [B, N, H, d_k]. The quarter turn is folded into a second Dense."""

    dense: Affine
    turned: Affine

    @classmethod
    def of(cls, dense: Affine, num_heads: int) -> "_Rotated":
        return cls(dense, Affine.join(jax.tree.map(quarter_turn, dense.split(num_heads))))

    def __call__(self, carried: jax.Array, num_heads: int, precision: PrecisionLike) -> jax.Array:
        return rotate_by_position(
            *(split_heads(dense(carried, precision), num_heads) for dense in self)
        )


class _Rotary(NamedTuple):
    """RoPE's logits. The rotation lies between Wq and Wk, so they stay apart."""

    query: _Rotated
    key: _Rotated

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
    """Returns what attention adds to the first hidden layer, without the two biases.

    `value` leads from what is carried to the values, and `out` from their mixture to that layer.
    """
    values, outs = jnp.split(value.kernel, num_heads, axis=1), jnp.split(out.kernel, num_heads)
    whole_way = Affine(jnp.concatenate(list(map(matmul, values, outs))))
    query, key = block.query, block.key
    if kind == "positional":
        queries, keys = (split_heads(dense(p), num_heads) for dense in (query, key))
        logits = attention_logits(queries, keys, "highest")
        attention = logits, masked_softmax(logits, None)
        # The raw input is narrower than a head's values, so it is the cheaper thing to mix.
        if values[0].shape[0] < values[0].shape[1]:
            return PositionalHeads(*attention, Affine(), whole_way)
        return PositionalHeads(*attention, Affine(value.kernel), Affine(out.kernel))

    to_source = to_stream.beside_identity(p.shape[1]) if kind == "hybrid" else to_stream
    query, key = to_source.then(query), to_source.then(key)
    if kind == "rope":
        sides = (_Rotated.of(side, num_heads) for side in (query, key))
        return ContentHeads(_Rotary(*sides), whole_way)
    g = Affine.join(list(map(_key_on_the_query_side, query.split(num_heads), key.split(num_heads))))
    return ContentHeads(_Bilinear(g, p if kind == "hybrid" else None), whole_way)


def _key_on_the_query_side(query: Affine, key: Affine) -> Affine:
    """Multiplies Wq by Wk. The key's bias goes, as softmax ignores a constant in each row."""
    return query.then(Affine(key.kernel.T / math.sqrt(key.kernel.shape[1])))
