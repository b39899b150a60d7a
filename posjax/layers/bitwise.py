"""Positional attention that is a product over the bits of the two nodes' indices.

At level l, the weight that node i gives node j is the product of

    for each bit above l:  1 if i and j agree on it, else 0
    for bit l:             at_level[bit of i, bit of j]
    for each bit below l:  below[bit of i, bit of j]

Each row of the two tables is a softmax. `at_level` has a third column: the weight given to the
scratch node, which holds zero. No table depends on the level or on N, a power of two.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

# This many bits are applied in one product, which makes better use of a core than one at a time.
_BITS_PER_FACTOR = 4


class Tables(NamedTuple):
    at_level: jax.Array  # [H, 2, 3]
    below: jax.Array  # [H, 2, 2]


def attend_by_bits(
    tables: Tables, level: jax.typing.ArrayLike, x: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """A_h X for each head, in O(N log N): x [N, ...] gives [H, N, ...]. `level` may be traced."""
    num_bits = len(x).bit_length() - 1
    mixed = x
    for low in reversed(range(0, num_bits, _BITS_PER_FACTOR)):
        high = min(low + _BITS_PER_FACTOR, num_bits)
        factor = _factor(tables, level, range(low, high)).astype(x.dtype)
        if high == num_bits:
            grouped, formula = x.reshape(2 ** (high - low), -1), "hij,jr->hir"
        else:
            grouped = mixed.reshape(len(factor), len(x) >> high, 2 ** (high - low), -1)
            formula = "hij,hbjr->hbir"
        mixed = jnp.einsum(formula, factor, grouped, precision=precision)
    return mixed.reshape(-1, *x.shape)


def dense_weights(tables: Tables, level: jax.typing.ArrayLike, num_nodes: int) -> jax.Array:
    """The same attention as matrices [H, N + 1, N + 1], with the scratch node last."""
    weights = _factor(tables, level, range(num_nodes.bit_length() - 1))
    weights = jnp.pad(weights, ((0, 0), (0, 1), (0, 0)))
    return jnp.concatenate([weights, 1 - weights.sum(axis=-1, keepdims=True)], axis=-1)


def _factor(tables: Tables, level: jax.typing.ArrayLike, bits: range) -> jax.Array:
    """The Kronecker product of these bits' tables: [H, 2^bits, 2^bits]."""

    def table(bit: int) -> jax.Array:
        at_or_above = jnp.where(bit == level, tables.at_level[..., :2], jnp.eye(2)[None])
        return jnp.where(jnp.less(bit, level), tables.below, at_or_above)

    return functools.reduce(jax.vmap(jnp.kron), map(table, reversed(bits)))
