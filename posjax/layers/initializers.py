"""The paper's initial weights."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, Shape

paper_value: Initializer = nn.initializers.xavier_uniform()


def uniform_within(bound: float) -> Initializer:
    """Uniform in [-bound, bound]."""

    def init(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init


def paper_dense(fan_in: int) -> Initializer:
    """For the kernel and the bias of a Dense outside attention."""
    return uniform_within(1 / math.sqrt(fan_in))


def paper_query_key(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> jax.Array:
    """Xavier uniform with twice the fan-out: the paper draws Q and K as one matrix."""
    fan_in, fan_out = shape
    return uniform_within(math.sqrt(6 / (fan_in + 2 * fan_out)))(key, shape, dtype)


def unit_rows(features: int) -> Initializer:
    """For a learned P: rows of about unit length, like those of the identity."""
    return nn.initializers.normal(features**-0.5)
