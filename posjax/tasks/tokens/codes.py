"""Random codes: data augmentation for tasks that are invariant to renaming their symbols.

In training, each example's symbols are replaced by randomly assigned codes. No weight can then
specialise to one symbol, so the network can only learn to compare codes. A symbol that never
occurred in training is then handled like any other.
"""

import jax
import jax.numpy as jnp

from posjax.types import Array


def shuffled_codes(present: Array, key: Array = None) -> jax.Array:
    """Assigns the codes 0, 1, ..., in random order, to the symbols that occur in an example.

    `present` is a mask [..., alphabet], and the result holds the code of each symbol. Outside
    training, no random `key` is given, and the order is fixed so that answers are repeatable.
    """
    if key is None:
        fixed = jax.random.uniform(jax.random.key(0, impl="threefry2x32"), present.shape[-1:])
        lots = jnp.broadcast_to(fixed, present.shape)
    else:
        lots = jax.random.uniform(key, present.shape)
    return ranks(jnp.where(present, lots, 1))


def ranks(numbers: jax.Array) -> jax.Array:
    """Returns the index that each number would have after a stable sort of the last axis.

    That axis is short, so comparing all pairs is faster than sorting.
    """
    mine, others = numbers[..., :, None], numbers[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(numbers.shape[-1], k=-1, dtype=bool), mine.ndim)
    return jnp.where(earlier, others <= mine, others < mine).sum(axis=-1, dtype=jnp.int32)
