"""Positional attention that is a product over the bits of the two nodes' indices.

At level l, the weight that node i gives node j is the product of

    for each bit above l:  1 if i and j agree on it, else 0
    for bit l:             at_level[bit of i, bit of j]
    for each bit below l:  below[bit of i, bit of j]

Each row of the two tables is a softmax. `at_level` has a third column: the weight given to the
scratch node, which holds zero. No table depends on the level or on N, a power of two.
"""

import functools
import math
import operator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.sharding import replicate
from posjax.types import Array, Params

# This many bits are applied in one product, which makes better use of a core than one at a time.
_BITS_PER_FACTOR = 4
# Any weight that strays is multiplied up by a long list. With this gain the softmaxes saturate.
_LOGIT_GAIN = 4.0
_COLUMNS = {"at_level": 3, "below": 2}
TABLE_INIT = nn.initializers.normal(1 / _LOGIT_GAIN)


class Tables(NamedTuple):
    at_level: jax.Array  # [H, 2, 3]
    below: jax.Array  # [H, 2, 2]

    @classmethod
    def of(cls, params: Params, num_heads: int) -> "Tables":
        """From the stored logits, with a leading axis for the loops."""

        def table(name: str) -> jax.Array:
            logits = replicate(params[name]).reshape(-1, num_heads, 2, _COLUMNS[name])
            logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
            return jax.nn.softmax(_LOGIT_GAIN * logits)

        return cls(*map(table, cls._fields))

    def of_loop(self, loop: jax.typing.ArrayLike) -> "Tables":
        return Tables(self.at_level[loop], self.below[loop])


def table_shapes(num_heads: int, loops: int = 1) -> dict[str, tuple[int]]:
    """Of the logits. They are vectors, whose entries optimisers leave unmixed and undecayed."""
    if num_heads < 1:
        raise ValueError(f"num_heads={num_heads} must be at least 1")
    return {name: (loops * num_heads * 2 * columns,) for name, columns in _COLUMNS.items()}


def count_levels(num_nodes: int) -> int:
    """ceil(log2 N)."""
    return (operator.index(num_nodes) - 1).bit_length()


def check_nodes(x: Array) -> None:
    if x.ndim < 2 or x.shape[-2] < 1:
        raise ValueError(f"expected x [..., N, d] with at least one node, got {x.shape}")


def attend_by_bits(
    tables: Tables, level: jax.typing.ArrayLike, x: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """A_h X for each head, in O(N log N): x [N, ...] gives [H, N, ...]. `level` may be traced."""
    num_bits, features = count_levels(len(x)), math.prod(x.shape[1:])
    mixed = x
    for low in reversed(range(0, num_bits, _BITS_PER_FACTOR)):
        high = min(low + _BITS_PER_FACTOR, num_bits)
        factor = _factor(tables, level, range(low, high)).astype(x.dtype)
        group = 2 ** (high - low), 2**low * features
        if high == num_bits:
            grouped, formula = x.reshape(group), "hij,jr->hir"
        else:
            grouped = mixed.reshape(len(factor), len(x) >> high, *group)
            formula = "hij,hbjr->hbir"
        mixed = jnp.einsum(formula, factor, grouped, precision=precision)
    return mixed.reshape(len(tables.below), *x.shape)


def dense_weights(tables: Tables, level: jax.typing.ArrayLike, num_nodes: int) -> jax.Array:
    """The same attention as matrices [H, N + 1, N + 1], with the scratch node last."""
    weights = _factor(tables, level, range(count_levels(num_nodes)))
    weights = jnp.pad(weights, ((0, 0), (0, 1), (0, 0)))
    return jnp.concatenate([weights, 1 - weights.sum(axis=-1, keepdims=True)], axis=-1)


def _factor(tables: Tables, level: jax.typing.ArrayLike, bits: range) -> jax.Array:
    """The Kronecker product of these bits' tables: [H, 2^bits, 2^bits]."""

    def table(bit: int) -> jax.Array:
        at_or_above = jnp.where(bit == level, tables.at_level[..., :2], jnp.eye(2)[None])
        return jnp.where(jnp.less(bit, level), tables.below, at_or_above)

    return functools.reduce(jax.vmap(jnp.kron), map(table, reversed(bits)))
