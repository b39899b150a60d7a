"""Everything besides Q and K that affects attention weights: mask, bias, causality, dropout.

Shapes: there are M queries, N keys and H heads. The options are often small arrays, but combining
them would broadcast them to the full shape [..., H, M, N]. So they are kept separate, and combined
only for the tile of the weights that is being computed (see `fast/tiled.py`).
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Array

# Dropout draws its mask for this many neighbouring columns of a row from one random key. A tile's
# width is always a multiple of this number, so no such group is split between tiles.
DROPOUT_GROUP = 16


class Dropout(struct.PyTreeNode):
    rng: jax.Array
    rate: float = struct.field(pytree_node=False)
    # The shape [..., H] of the batch and head axes, if each example and head gets its own dropout
    # mask. It is () if they all share one mask.
    shape: tuple[int, ...] = struct.field(pytree_node=False)


class Rules(struct.PyTreeNode):
    """The mask, bias, causality and dropout for a matrix of weights, or for one tile of it."""

    rows: jax.Array  # [M, 1]: the index of each query.
    columns: jax.Array  # [1, N]: the index of each key.
    mask: jax.Array | None = None  # Boolean. The mask and the bias have three or more axes.
    bias: jax.Array | None = None
    dropout: Dropout | None = None
    # [1, 1, N]: True for the columns of actual keys, and False for the columns that were added to
    # pad the last tile to its full width.
    exists: jax.Array | None = None
    is_causal: bool = struct.field(pytree_node=False, default=False)

    def visible(self) -> jax.Array | None:
        """Returns a mask that broadcasts to [..., H, M, N], or None if nothing is hidden."""
        parts = self._masks() + ([] if self.exists is None else [self.exists])
        if self.is_causal:
            parts.append((self.columns <= self.rows)[None])
        return _all_of(parts)

    def tile_visibility(self) -> jax.Array | None:
        """Classifies a tile as fully hidden (0), partly hidden (1) or fully visible (2).

        It returns None if there is no mask and no causality, as every tile is then fully visible.
        """
        parts = [(part.any(), part.all()) for part in (self.mask, self.exists) if part is not None]
        if self.is_causal:
            rows, columns = self.rows[:, 0], self.columns[0]
            parts.append((columns[0] <= rows[-1], columns.max() <= rows[0]))
        return jnp.array(parts).all(axis=0).sum() if parts else None

    def without_masking(self) -> "Rules":
        """Returns the rules for a fully visible tile, which needs no masking.

        The mask keeps its batch and head axes, so that the tile's weights keep their shape.
        """
        mask = None if self.mask is None else jnp.ones((*self.mask.shape[:-2], 1, 1), bool)
        return self.replace(mask=mask, exists=None, is_causal=False)

    def split_off_padding(self) -> tuple["Rules", jax.Array, jax.Array, jax.Array]:
        """Splits the mask into a part that all examples share, and each example's padding.

        Returns:
            Four values. The first is the rules with only the shared mask. The second marks each
            example's real keys, [..., 1, N], and the third marks its queries that attend to any
            key, [..., M, 1]. The fourth says whether the original mask is the logical AND of those
            three masks, as Flax's padding and causal masks are. If it is not, the split is of no
            use, and the shared mask hides everything so that its tiles are skipped.
        """
        assert self.mask is not None
        mask, shared, is_padding = self.mask, None, jnp.array(True)
        queries, keys = (mask.any(axis=axis, keepdims=True) for axis in (-1, -2))
        if 1 not in mask.shape[-2:]:
            shared = mask.any(axis=range(mask.ndim - 3), keepdims=True)
            is_padding = (mask == shared & queries & keys).all()
            shared &= is_padding
        if self.is_causal:
            first_keys = keys.argmax(axis=-1, keepdims=True)
            queries &= jnp.less_equal(*jnp.broadcast_arrays(first_keys, self.rows))
        return self.replace(mask=shared), keys, queries, is_padding

    def drop(self, weights: jax.Array) -> jax.Array:
        """Applies dropout to the weights.

        The random key of each weight depends only on its row and column, so the result is the same
        however the matrix is cut into tiles.
        """
        if (dropout := self.dropout) is None:
            return weights

        def kept_from(row: jax.Array, column: jax.Array) -> jax.Array:
            rng = jax.random.fold_in(jax.random.fold_in(dropout.rng, row), column)
            return jax.random.bernoulli(rng, 1 - dropout.rate, (*dropout.shape, DROPOUT_GROUP))

        in_all_rows = jax.vmap(jax.vmap(kept_from, (None, 0), -2), (0, None), -3)
        kept = in_all_rows(self.rows[:, 0], self.columns[0, ::DROPOUT_GROUP])
        kept = jax.lax.collapse(kept, -2)[..., : self.columns.size]
        return jnp.where(kept, weights / (1 - dropout.rate), 0)

    def with_dropout(
        self, rate: float, rng: jax.Array | None, shape: tuple[int, ...], broadcast: bool
    ) -> "Rules":
        """Returns these rules with dropout added, or unchanged if `rng` is None or `rate` is 0.

        `shape` is the shape [..., H] of the weights' batch and head axes. With `broadcast`, all
        examples and heads drop the same weights.
        """
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate={rate} must lie in [0, 1)")
        if rate == 0 or rng is None:
            return self
        return self.replace(dropout=Dropout(rng, rate, () if broadcast else shape))

    def real_keys(self) -> jax.Array | None:
        """Returns a mask [..., N] of the *real* nodes: those that some query may attend to.

        The other nodes count as padding. The result is None if there is no mask and no bias.
        """
        return _all_of([part.any(axis=(-3, -2)) for part in self._masks()])

    def real_queries(self) -> jax.Array | None:
        """Returns a mask [..., M] of the queries that are not padding and may attend to a node."""
        parts = [part.any(axis=(-3, -1)) for part in self._masks()]
        if (keys := self.real_keys()) is not None and keys.shape[-1] == self.rows.shape[0]:
            parts.append(keys)
        return _all_of(parts)

    def _masks(self) -> list[jax.Array]:
        masks = [] if self.mask is None else [self.mask]
        return masks if self.bias is None else [*masks, self.bias != -jnp.inf]


def clear_padding(nodes: Array, real: jax.Array | None, feature_axes: int = 1) -> jax.Array:
    """Replaces NaN and infinity by zero in the rows of `nodes` [..., N, d] that are not `real`.

    Masking alone is not enough, because a zero weight or gradient times NaN is still NaN. Finite
    values are kept, because a node that no query attends to may still have an output that matters.
    """

    def clear(nodes: jax.Array, real: jax.Array) -> jax.Array:
        # `nodes` may be one array for the whole batch, as P often is, and the result must then have
        # no batch axis either. So a node of such an array counts as real if it is real in any
        # example.
        sizes = (1,) * real.ndim + nodes.shape[:-feature_axes]
        shared = [axis for axis in range(-real.ndim, -1) if sizes[axis] == 1]
        real = real.any(axis=shared, keepdims=True)
        real = real.reshape(real.shape[feature_axes - nodes.ndim :] + (1,) * feature_axes)
        return jnp.where(real, nodes, jnp.where(jnp.isfinite(nodes), nodes, 0))

    return nodes if real is None else auto_sharded(clear, spec_of(nodes), nodes, real)


def _all_of(masks: list[jax.Array]) -> jax.Array | None:
    return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None
