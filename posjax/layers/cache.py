"""Decoding one node at a time. The cache holds values only, since the keys come from P."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Dtype

from posjax.layers.dense import Dense
from posjax.layers.faults import refuse_or_poison
from posjax.layers.formula import split_heads
from posjax.layers.masks import Rules, clear_padding
from posjax.layers.sharding import auto_sharded, spec_of


class Cache(NamedTuple):
    values: jax.Array  # [..., N, H, d_v]
    position: jax.Array  # The index of the next node.

    @classmethod
    def empty(
        cls, nodes: tuple[int, ...], num_heads: int, value_features: int, dtype: Dtype
    ) -> "Cache":
        """For `nodes` [..., N], each with H d_v = `value_features`."""
        values = split_heads(jnp.zeros((*nodes, value_features), dtype), num_heads)
        return cls(values, jnp.zeros((), jnp.int32))

    def append(self, value: jax.Array, num_nodes: int, rules: Rules) -> "Cache":
        """With the next node's `value` [..., 1, H, d_v]."""
        *batch, capacity, _, _ = self.values.shape
        if (*value.shape[:-2], num_nodes) != (*batch, 1, capacity):
            raise ValueError(
                f"this cache takes x {[*batch, 1]} + [d] and all {capacity} rows of p, "
                f"got x {list(value.shape[:-2])} + [d] and {num_nodes} rows"
            )
        poison = refuse_or_poison(
            self.position >= capacity, f"the cache is full: it holds {capacity} nodes"
        )
        if (real := rules.real_keys()) is not None:
            value = clear_padding(value, self._pick(real, -1), 2)
        value = (value if poison is None else value + poison).astype(self.values.dtype)

        def write(values: jax.Array, value: jax.Array, position: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(values, value, position, axis=-3)

        values = auto_sharded(write, spec_of(value), self.values, value, self.position)
        return Cache(values, self.position + 1)

    def row_of(self, p: jax.Array) -> jax.Array:
        """The next node's row of P: [..., 1, d_p]."""
        return self._pick(p, -2)

    def _pick(self, array: jax.Array, axis: int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, self.position, 1, axis)


def keys_on_the_query_side(
    key_dense: Dense, query: jax.Array, p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Queries Wk_h q_h, and P itself as keys. They give the same weights as Q and P Wk.

    One step then costs O(N d_p) a head, where making every key again would cost O(N d_p d_k).
    The keys' bias goes: softmax ignores a constant in each row.
    """
    num_heads, key_features = query.shape[-2:]
    p = jnp.repeat(p[..., None, :], num_heads, axis=-2)  # [..., N, H, d_p]
    own_head = jnp.repeat(jnp.eye(num_heads, dtype=bool), key_features, axis=1)  # [H, H d_k]
    # A pull-back multiplies by the transposed kernel, whatever kind of layer holds it.
    _, times_transposed = jax.vjp(key_dense, p[..., :1, :, :])
    (query,) = times_transposed(jnp.where(own_head, jnp.tile(query, num_heads), 0))
    return query * math.sqrt(p.shape[-1] / key_features), p
