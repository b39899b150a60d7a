"""The cache for autoregressive decoding.

It holds only the attention's value vectors. The keys need no cache, because they are computed from
the positional encodings P, which every call is given in full.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Dtype

from posjax.layers.dense import Dense
from posjax.layers.formula import split_heads
from posjax.layers.inputs import refuse_or_poison
from posjax.layers.masks import Rules, clear_padding
from posjax.layers.sharding import auto_sharded, spec_of


class Cache(NamedTuple):
    values: jax.Array  # [..., N, H, d_v]
    position: jax.Array  # The number of nodes stored so far, which is the next node's index.

    @classmethod
    def empty(
        cls, nodes: tuple[int, ...], num_heads: int, value_features: int, dtype: Dtype
    ) -> "Cache":
        """Returns a cache of zeros for inputs [..., N, d]. `nodes` is the shape [..., N]."""
        values = split_heads(jnp.zeros((*nodes, value_features), dtype), num_heads)
        return cls(values, jnp.zeros((), jnp.int32))

    def append(self, value: jax.Array, rules: Rules) -> "Cache":
        """Returns the cache with the next nodes' `value` [..., T, H, d_v] added."""
        *batch, capacity, _, _ = self.values.shape
        count, num_nodes = value.shape[-3], rules.columns.size
        if (*value.shape[:-3], num_nodes) != (*batch, capacity):
            raise ValueError(
                f"this cache takes x {batch} + [T, d] and all {capacity} rows of p, "
                f"got x {list(value.shape[:-3])} + [T, d] and {num_nodes} rows"
            )
        poison = refuse_or_poison(
            self.position + count > capacity,
            f"the cache is full: it holds {capacity} nodes, and has no room for {count} more",
        )
        if (real := rules.real_keys()) is not None:
            real = jnp.broadcast_to(real, (*real.shape[:-1], capacity))[..., None]
            value = clear_padding(value, self.next_rows(real, count)[..., 0], 2)
        value = (value if poison is None else value + poison).astype(self.values.dtype)

        def write(values: jax.Array, value: jax.Array, position: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(values, value, position, axis=-3)

        values = auto_sharded(write, spec_of(value), self.values, value, self.position)
        return Cache(values, self.position + count)

    def next_rows(self, nodes: jax.Array, count: int) -> jax.Array:
        """Returns the `count` rows of `nodes` [..., N, d] that start at `position`."""
        return jax.lax.dynamic_slice_in_dim(nodes, self.position, count, axis=-2)


def absorb_key_projection(
    key_dense: Dense, query: jax.Array, p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves the key projection Wk from the keys to the query, to make a decoding step cheaper.

    Since q . (p Wk) = (Wk q) . p, the queries and keys that this returns give the same attention
    weights as the original ones. The new keys are P itself, so a decoding step costs O(N d_p) for
    each head. Projecting all N keys again would cost O(N d_p d_k). The keys' bias is dropped, as it
    adds a constant to a row of logits, which softmax ignores.
    """
    num_heads, key_features = query.shape[-2:]
    p = jnp.repeat(p[..., None, :], num_heads, axis=-2)  # [..., N, H, d_p]
    own_head = jnp.repeat(jnp.eye(num_heads, dtype=bool), key_features, axis=1)  # [H, H d_k]
    # The VJP of a linear layer multiplies by its transposed kernel. This works for Linen and NNX
    # layers alike, without reading their parameters.
    _, times_transposed = jax.vjp(key_dense, p[..., :1, :, :])
    (query,) = times_transposed(jnp.where(own_head, jnp.tile(query, num_heads), 0))
    return query * math.sqrt(p.shape[-1] / key_features), p
