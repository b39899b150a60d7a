"""All that shapes the attention weights besides Q and K: mask, bias, causality and dropout.

Shapes: M queries, N keys, H heads. The parts stay apart until a tile needs them, since
their combination is [..., H, M, N] even where none of them is.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Array

DROPOUT_GROUP = 16  # So many columns draw from one key. A tile's width is a multiple of it.


class Dropout(struct.PyTreeNode):
    rng: jax.Array
    rate: float = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # The axes before M that differ.


class Rules(struct.PyTreeNode):
    rows: jax.Array  # [M, 1]: the index of each query.
    columns: jax.Array  # [1, N]: the index of each key.
    mask: jax.Array | None = None  # Boolean. Both have three axes or more.
    bias: jax.Array | None = None
    dropout: Dropout | None = None
    exists: jax.Array | None = None  # [1, 1, N]: False where a tile reaches past the last key.
    is_causal: bool = struct.field(pytree_node=False, default=False)

    def visible(self) -> jax.Array | None:
        """Says where a query may attend, broadcasting to [..., H, M, N]. None is everywhere."""
        parts = self._masks() + ([] if self.exists is None else [self.exists])
        if self.is_causal:
            parts.append((self.columns <= self.rows)[None])
        return _all_of(parts)

    def shown(self) -> jax.Array | None:
        """Returns 0 if a mask or causality hides all of a tile, 2 if they hide none, and else 1."""
        parts = [(part.any(), part.all()) for part in (self.mask, self.exists) if part is not None]
        if self.is_causal:
            rows, columns = self.rows[:, 0], self.columns[0]
            parts.append((columns[0] <= rows[-1], columns.max() <= rows[0]))
        return jnp.array(parts).all(axis=0).sum() if parts else None

    def hiding_nothing(self) -> "Rules":
        """Returns rules that need no masking, and give weights of the same shape."""
        mask = None if self.mask is None else jnp.ones((*self.mask.shape[:-2], 1, 1), bool)
        return self.replace(mask=mask, exists=None, is_causal=False)

    def split_off_padding(self) -> tuple["Rules", jax.Array, jax.Array, jax.Array]:
        """Factors the mask into one for all examples, and each one's real keys and queries.

        Returns:
            The rules with that shared mask, the real keys [..., 1, N], the queries [..., M, 1] that
            attend to any, and whether the three give the mask, as they do for Flax's masks of
            padding and causality. If they do not, the shared mask hides all, and so costs little.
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
        """Applies dropout. Weights draw by their row and column, so tiles change nothing."""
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
        """Adds dropout for weights of `shape` [..., H]. Without `rng` nothing is dropped."""
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate={rate} must lie in [0, 1)")
        if rate == 0 or rng is None:
            return self
        return self.replace(dropout=Dropout(rng, rate, () if broadcast else shape))

    def real_keys(self) -> jax.Array | None:
        """Marks the nodes [..., N] that some query may attend to. The others are padding."""
        return _all_of([part.any(axis=(-3, -2)) for part in self._masks()])

    def real_queries(self) -> jax.Array | None:
        """Marks the queries [..., M] that may attend to some node, and are not padded nodes."""
        parts = [part.any(axis=(-3, -1)) for part in self._masks()]
        if (keys := self.real_keys()) is not None and keys.shape[-1] == self.rows.shape[0]:
            parts.append(keys)
        return _all_of(parts)

    def _masks(self) -> list[jax.Array]:
        masks = [] if self.mask is None else [self.mask]
        return masks if self.bias is None else [*masks, self.bias != -jnp.inf]


def clear_padding(nodes: Array, real: jax.Array | None, feature_axes: int = 1) -> jax.Array:
    """Puts zeros in place of NaN and infinity in those `nodes` [..., N, d] that are not `real`.

    A zero weight or a zero gradient times NaN would be NaN. Finite numbers stay, since a node
    that nobody reads may still have an output that matters.
    """

    def clear(nodes: jax.Array, real: jax.Array) -> jax.Array:
        # Nodes that examples share must stay shared, so they are real if they are in any.
        sizes = (1,) * real.ndim + nodes.shape[:-feature_axes]
        shared = [axis for axis in range(-real.ndim, -1) if sizes[axis] == 1]
        real = real.any(axis=shared, keepdims=True)
        real = real.reshape(real.shape[feature_axes - nodes.ndim :] + (1,) * feature_axes)
        return jnp.where(real, nodes, jnp.where(jnp.isfinite(nodes), nodes, 0))

    return nodes if real is None else auto_sharded(clear, spec_of(nodes), nodes, real)


def _all_of(masks: list[jax.Array]) -> jax.Array | None:
    return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None
