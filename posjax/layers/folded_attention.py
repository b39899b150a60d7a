"""A layer's attention in the tuned path: from what is carried to the first hidden layer.

Shapes: B lists, N nodes, H heads, d features carried, and m in the first hidden layer.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from posjax.layers.affine import Affine, einsum, matmul
from posjax.layers.attention import append_positions, attention_logits, masked_softmax
from posjax.layers.encodings import quarter_turn, rotate_by_position
from posjax.layers.weights import BlockWeights


class PositionalHead(NamedTuple):
    """Maps [N, B, d] to [N, B, m]. With nodes first, mixing them is one plain product."""

    logits: jax.Array  # [N, N]
    value: Affine
    out: Affine

    def __call__(self, carried: jax.Array, mask: jax.Array | None) -> jax.Array:
        values, weights = self.value(carried), masked_softmax(self.logits, mask)
        if mask is not None:
            return self.out(einsum("bij,jbd->ibd", weights, values))
        return self.out(matmul(weights, values.reshape(len(values), -1)).reshape(values.shape))


class ContentHeads(NamedTuple):
    """Maps [B, N, d] to [B, N, m].

    Every head mixes the carried features themselves, so a list needs one product for all of
    them, of [N H, N] weights. Products this small cost by their number, not their size.
    """

    logits: "_Bilinear | _Rotary"  # Gives [B, N H, N].
    out: Affine  # [H d, m]: each head's Wv, and all that follows it.

    def __call__(self, carried: jax.Array, mask: jax.Array | None) -> jax.Array:
        num_heads = len(self.out.kernel) // carried.shape[-1]
        mixed = matmul(masked_softmax(self.logits(carried, num_heads), mask), carried)
        return self.out(mixed.reshape(*carried.shape[:2], -1))


class _Bilinear(NamedTuple):
    """The logits g_h(s_i) . s_j, where s is what is carried, and P beside it if given."""

    g: Affine
    p: jax.Array | None

    def __call__(self, carried: jax.Array, num_heads: int) -> jax.Array:
        source = carried if self.p is None else append_positions(carried, self.p)
        queries = self.g(source).reshape(len(source), source.shape[1] * num_heads, -1)
        return einsum("bqd,bjd->bqj", queries, source)


class _Rotated(NamedTuple):
    """RoPE's queries or keys, [B, N, H, d_k]. The quarter turn is folded into a second Dense."""

    dense: Affine
    turned: Affine

    @classmethod
    def of(cls, dense: Affine, num_heads: int) -> "_Rotated":
        return cls(dense, Affine.join(jax.tree.map(quarter_turn, dense.split(num_heads))))

    def __call__(self, carried: jax.Array, num_heads: int) -> jax.Array:
        shape = (*carried.shape[:2], num_heads, -1)
        return rotate_by_position(*(dense(carried).reshape(shape) for dense in self))


class _Rotary(NamedTuple):
    """The rotation lies between Wq and Wk, so they stay apart."""

    query: _Rotated
    key: _Rotated

    def __call__(self, carried: jax.Array, num_heads: int) -> jax.Array:
        queries, keys = self.query(carried, num_heads), self.key(carried, num_heads)
        return jax.lax.collapse(attention_logits(queries, keys, "highest").swapaxes(1, 2), 1, 3)


def fold_attention(
    kind: str,
    block: BlockWeights,
    p: jax.Array,
    to_stream: Affine,
    paths: list[tuple[jax.Array, jax.Array]],
) -> list[PositionalHead] | list[ContentHeads]:
    """The terms that attention adds to the first hidden layer.

    `paths` has two matrices for each head: to its values, and from them to that layer.
    """
    num_heads = len(paths)
    query, key = block.query, block.key
    if kind == "positional":
        queries, keys = (dense(p).reshape(len(p), num_heads, -1) for dense in (query, key))
        logits = attention_logits(queries, keys, "highest")
        return [_positional_head(head, *path) for head, path in zip(logits, paths, strict=True)]

    to_source = to_stream.beside_identity(p.shape[1]) if kind == "hybrid" else to_stream
    query, key = to_source.then(query), to_source.then(key)
    out = Affine(jnp.concatenate([matmul(*path) for path in paths]))
    if kind == "rope":
        return [
            ContentHeads(_Rotary(*(_Rotated.of(side, num_heads) for side in (query, key))), out)
        ]
    g = Affine.join(list(map(_key_on_the_query_side, query.split(num_heads), key.split(num_heads))))
    return [ContentHeads(_Bilinear(g, p if kind == "hybrid" else None), out)]


def _positional_head(logits: jax.Array, value: jax.Array, out: jax.Array) -> PositionalHead:
    # The raw input is narrower than a head's values, so it is the cheaper thing to mix.
    if value.shape[0] < value.shape[1]:
        return PositionalHead(logits, Affine(), Affine(matmul(value, out)))
    return PositionalHead(logits, Affine(value), Affine(out))


def _key_on_the_query_side(query: Affine, key: Affine) -> Affine:
    """The key's bias goes: softmax ignores a constant in each row."""
    return query.then(Affine(key.kernel.T / math.sqrt(key.kernel.shape[1])))
