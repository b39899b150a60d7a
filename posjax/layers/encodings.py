"""Positional encodings P, with one row for each node, and rotary embeddings (RoPE)."""

from collections.abc import Callable
from types import ModuleType

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer

from posjax.layers.dense import placed, stream_dtype
from posjax.layers.looped.wiring import count_levels
from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Array

_WAVELENGTH_BASE = 10_000.0


def one_hot_positions(num_nodes: int) -> jax.Array:
    """Returns the paper's P, which is the identity matrix.

    Args:
        num_nodes: the number of nodes, N.

    Returns:
        [N, N].

    Example:
        >>> one_hot_positions(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return jnp.eye(num_nodes)


def binary_positions(num_nodes: int) -> jax.Array:
    """Returns each node's index in binary, as -1 and 1, with the most significant bit first.

    Args:
        num_nodes: the number of nodes, N.

    Returns:
        [N, ceil(log2 N)], with at least one column.

    Example:
        >>> binary_positions(3).tolist()
        [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0]]
    """
    shifts = jnp.arange(max(1, count_levels(num_nodes)))[::-1]
    return 2.0 * ((jnp.arange(num_nodes)[:, None] >> shifts[None, :]) & 1) - 1.0


def sinusoidal_positions(num_nodes: int, features: int | None = None) -> jax.Array:
    """Returns sines and cosines of the index, in alternate columns.

    Args:
        num_nodes: the number of nodes, N.
        features: the number of columns, which is N by default, as in the paper. Choose a smaller
            number for long sequences, because the attention layer's parameter count grows with the
            square of this number.

    Returns:
        [N, features].

    Example:
        >>> sinusoidal_positions(4096, features=4)[0].tolist()
        [0.0, 1.0, 0.0, 1.0]
    """
    features = num_nodes if features is None else features
    angles = _angles(num_nodes, features)
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return jax.lax.collapse(waves, -2)[:, :features]


class LearnedPositions(nn.Module):
    """Learned positional encodings P, stored as a table with one row for each node.

    Call the module once to get P, and pass that same P to every attention layer.

    Args:
        num_nodes: the number of rows in the table, one for each node.
        features: the number of columns in the table.
        param_dtype: the dtype of the table.
        embedding_init: the initialiser of the table. By default each row has about unit length.

    Example:
        >>> p, variables = LearnedPositions(9, features=4).init_with_output(jax.random.key(0))
        >>> p.shape
        (9, 4)
    """

    num_nodes: int
    features: int
    param_dtype: Dtype = float
    embedding_init: Initializer | None = None

    @nn.compact
    def __call__(self) -> jax.Array:
        """Returns the table, [num_nodes, features]."""
        init = placed(self.embedding_init or unit_rows(self.features))
        return self.param("table", init, (self.num_nodes, self.features), self.param_dtype)


def unit_rows(features: int) -> Initializer:
    """Returns an initialiser whose rows have about unit length, as one-hot encodings do."""
    return nn.initializers.normal(features**-0.5)


FIXED_ENCODINGS: dict[str, Callable[[int], jax.Array]] = {
    "one_hot": one_hot_positions,
    "binary": binary_positions,
    "sinusoidal": sinusoidal_positions,
}


def append_positions(x: jax.Array, p: jax.Array) -> jax.Array:
    """Concatenates x [..., N, d] and p [..., N, d_p] into [..., N, d + d_p]."""

    def append(x: jax.Array, p: jax.Array) -> jax.Array:
        p = jnp.broadcast_to(p, (*x.shape[:-1], p.shape[-1]))
        return jnp.concatenate([x, p.astype(stream_dtype(x, jnp.float32))], axis=-1)

    return auto_sharded(append, spec_of(x)[:-1], x, p)


def rotate_by_position(x: jax.Array, turned: jax.Array | None = None) -> jax.Array:
    """Applies RoPE to x [..., N, H, d], and returns an array of the same shape.

    RoPE rotates each pair of features by an angle that is proportional to the node's index.

    A caller that can compute `quarter_turn(x)` more cheaply may pass it as `turned`.
    """
    num_nodes, _, features = x.shape[-3:]
    # The sines and cosines are computed in NumPy, so that they become constants of the compiled
    # program. XLA would otherwise compute them again for every example.
    angles = _angles(num_nodes, features - features % 2, np)
    angles = np.pad(np.tile(angles, 2), ((0, 0), (0, features % 2)))
    angles = angles.reshape((1,) * (x.ndim - 3) + (num_nodes, 1, features))
    cos, sin = (wave(angles).astype(jnp.promote_types(x.dtype, "f4")) for wave in (np.cos, np.sin))
    turned = quarter_turn(x) if turned is None else turned
    return (x * cos + turned * sin).astype(x.dtype)


def quarter_turn(x: jax.Array) -> jax.Array:
    """Rotates each pair of features (i, i + d // 2) by 90 degrees.

    If the number of features d is odd, the last feature has no pair and is left unchanged.
    """
    half = x.shape[-1] // 2
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([-second, first, rest], axis=-1)


def _angles(num_nodes: int, features: int, xp: ModuleType = jnp) -> Array:
    """Returns the angles [N, ceil(features / 2)]: each node's index times each frequency.

    The frequencies decrease geometrically. `xp` is the array library to use, `jnp` or `np`.
    """
    frequencies = _WAVELENGTH_BASE ** (-xp.arange(0, features, 2) / max(features, 1))
    return xp.outer(xp.arange(num_nodes), frequencies)
