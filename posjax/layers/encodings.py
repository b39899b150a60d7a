"""Positional encodings P, one row per node, and RoPE's rotation."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

_WAVELENGTH_BASE = 10_000.0


def one_hot_positions(num_nodes: int) -> jax.Array:
    """The [N, N] identity: the paper's P."""
    return jnp.eye(num_nodes)


def binary_positions(num_nodes: int) -> jax.Array:
    """The bits of each index as -1 and 1, highest first: [N, ceil(log2 N)].

    >>> binary_positions(3).tolist()
    [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0]]
    """
    shifts = jnp.arange(max(1, (num_nodes - 1).bit_length()))[::-1]
    return 2.0 * ((jnp.arange(num_nodes)[:, None] >> shifts[None, :]) & 1) - 1.0


def sinusoidal_positions(num_nodes: int, features: int | None = None) -> jax.Array:
    """Sines and cosines in alternate columns: [N, features], with N features by default."""
    features = num_nodes if features is None else features
    angles = _angles(num_nodes, features)
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return jax.lax.collapse(waves, -2)[:, :features]


class LearnedPositions(nn.Module):
    """A trained [num_nodes, features] table. Call it once and give the result to every layer."""

    num_nodes: int
    features: int

    @nn.compact
    def __call__(self) -> jax.Array:
        # Rows of about unit length, like those of the identity.
        init = nn.initializers.normal(self.features**-0.5)
        return self.param("table", init, (self.num_nodes, self.features))


FIXED_ENCODINGS: dict[str, Callable[[int], jax.Array]] = {
    "one_hot": one_hot_positions,
    "binary": binary_positions,
    "sinusoidal": sinusoidal_positions,
}


def rotate_by_position(x: jax.Array, turned: jax.Array | None = None) -> jax.Array:
    """Turns feature pairs of x [..., N, H, d] by angles proportional to the node's index.

    `turned` is `quarter_turn(x)`, where the caller has a cheaper way to it.
    """
    num_nodes, _, features = x.shape[-3:]
    # As constants: XLA would otherwise compute each sine again for every example.
    with jax.ensure_compile_time_eval():
        angles = _angles(num_nodes, features - features % 2)
        angles = jnp.pad(jnp.tile(angles, 2), ((0, 0), (0, features % 2)))
        angles = angles.reshape((1,) * (x.ndim - 3) + (num_nodes, 1, features))
        cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = quarter_turn(x) if turned is None else turned
    return (x * cos + turned * sin).astype(x.dtype)


def quarter_turn(x: jax.Array) -> jax.Array:
    """Feature i of d pairs with feature i + d // 2. With d odd, the last stays as it is."""
    half = x.shape[-1] // 2
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([-second, first, rest], axis=-1)


def _angles(num_nodes: int, features: int) -> jax.Array:
    """[N, ceil(features / 2)]: index times a geometric series of frequencies."""
    frequencies = _WAVELENGTH_BASE ** (-jnp.arange(0, features, 2) / max(features, 1))
    return jnp.outer(jnp.arange(num_nodes), frequencies)
