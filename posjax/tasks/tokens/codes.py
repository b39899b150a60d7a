"""Codes in place of symbols, for a task that means the same under any renaming of them.

In training each example gives its symbols codes at random, so no weight can belong to a symbol,
and a network can only learn to compare codes. A symbol that it never met is then like any other.
"""

import jax
import jax.numpy as jnp

from posjax.types import Array


def shuffled_codes(present: Array, key: Array = None) -> jax.Array:
    """Maps a mask of symbols [..., alphabet] to codes. Those present get 0, 1, ... in any order.

    With no key, as outside training, the order is a fixed one, so that answers repeat.
    """
    if key is None:
        fixed = jax.random.uniform(jax.random.key(0, impl="threefry2x32"), present.shape[-1:])
        lots = jnp.broadcast_to(fixed, present.shape)
    else:
        lots = jax.random.uniform(key, present.shape)
    return ranks(jnp.where(present, lots, 1))


def ranks(numbers: jax.Array) -> jax.Array:
    """Returns their places in a stable sort. For so few, comparing all pairs beats sorting."""
    mine, others = numbers[..., :, None], numbers[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(numbers.shape[-1], k=-1, dtype=bool), mine.ndim)
    return jnp.where(earlier, others <= mine, others < mine).sum(axis=-1, dtype=jnp.int32)
