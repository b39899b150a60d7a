"""All that shapes the attention weights besides Q and K: mask, bias, causality and dropout.

Shapes: M queries, N keys, H heads. The parts stay apart until a block of rows needs them, since
their combination is [..., H, M, N] even where none of them is.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
from flax import struct

from posjax.layers.faults import refuse_or_poison
from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Array

_NOT_A_MASK = (
    "mask holds a negative or non-finite number, but must be True or 1 where a node may attend "
    "and False or 0 elsewhere; give an additive mask as `bias`"
)


class Dropout(struct.PyTreeNode):
    rng: jax.Array
    rate: float = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # The axes before M that differ.


class Rules(struct.PyTreeNode):
    rows: jax.Array  # [M, 1]: the index of each query.
    mask: jax.Array | None = None  # Boolean. Both have three axes or more.
    bias: jax.Array | None = None
    dropout: Dropout | None = None
    is_causal: bool = struct.field(pytree_node=False, default=False)

    def visible(self, num_keys: int) -> jax.Array | None:
        """Where a query may attend, broadcasting to [..., H, M, N]. None is everywhere."""
        parts = self._masks()
        if self.is_causal:
            parts.append(jnp.arange(num_keys)[None, None] <= self.rows[None])
        return _all_of(parts)

    def drop(self, weights: jax.Array) -> jax.Array:
        """Dropout. Each row draws by its own index, so working in blocks changes nothing."""
        if (dropout := self.dropout) is None:
            return weights

        def kept_in(row: jax.Array) -> jax.Array:
            rng = jax.random.fold_in(dropout.rng, row)
            return jax.random.bernoulli(rng, 1 - dropout.rate, (*dropout.shape, weights.shape[-1]))

        kept = jax.vmap(kept_in, out_axes=-2)(self.rows[:, 0])
        return jnp.where(kept, weights / (1 - dropout.rate), 0)

    def with_dropout(
        self, rate: float, rng: jax.Array | None, shape: tuple[int, ...], broadcast: bool
    ) -> "Rules":
        """For weights of `shape` [..., H]. Without `rng` nothing is dropped."""
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate={rate} must lie in [0, 1)")
        if rate == 0 or rng is None:
            return self
        return self.replace(dropout=Dropout(rng, rate, () if broadcast else shape))

    def real_keys(self) -> jax.Array | None:
        """[..., N]: the nodes that some query may attend to. The others are padding."""
        return _all_of([part.any(axis=(-3, -2)) for part in self._masks()])

    def real_queries(self) -> jax.Array | None:
        """[..., M]: the queries that may attend to some node, and are not padded nodes."""
        parts = [part.any(axis=(-3, -1)) for part in self._masks()]
        if (keys := self.real_keys()) is not None and keys.shape[-1] == self.rows.shape[0]:
            parts.append(keys)
        return _all_of(parts)

    def _masks(self) -> list[jax.Array]:
        masks = [] if self.mask is None else [self.mask]
        return masks if self.bias is None else [*masks, self.bias != -jnp.inf]


def read_rules(shape: tuple[int, ...], mask: Array, bias: Array, is_causal: bool) -> Rules:
    """Checks a caller's arguments against the `shape` of the weights, [..., H, M, N]."""
    poison = None
    if mask is not None and jnp.result_type(mask) != jnp.bool_:
        poison = refuse_or_poison((mask < 0) | (mask != mask) | (mask == jnp.inf), _NOT_A_MASK)
        mask = mask != 0
    mask, bias = _broadcastable("mask", mask, shape), _broadcastable("bias", bias, shape)
    if bias is not None and bias.dtype == bool:
        raise ValueError("bias is added to the logits; give booleans as `mask`")
    if poison is not None:
        mask |= jnp.isnan(poison)  # An empty row would escape the NaN.
        bias = poison.reshape(1, 1, 1) if bias is None else bias + poison
    return Rules(jnp.arange(shape[-2])[:, None], mask, bias, is_causal=bool(is_causal))


def clear_padding(nodes: Array, real: jax.Array | None, feature_axes: int = 1) -> jax.Array:
    """Zeros in place of NaN and infinity in those `nodes` [..., N, d] that are not `real`.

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


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _broadcastable(name: str, array: Array, shape: tuple[int, ...]) -> jax.Array | None:
    if array is None:
        return None
    array = jnp.asarray(array)
    if not broadcasts_to(array.shape, shape):
        raise ValueError(
            f"{name} {array.shape} does not broadcast to [..., heads, queries, N] = {shape}; "
            "one for each example is [batch, 1, queries, N], or [batch, 1, 1, N] for padding"
        )
    if 3 <= array.ndim < len(shape) and array.shape[-3] == shape[-4] > 1:
        warnings.warn(
            f"{name} {array.shape} is read as one for each head, but its shape would also fit one "
            f"for each example of the batch. Pass {name}[..., None, :, :] for each example, or "
            f"give it all {len(shape)} axes, as in {name}[None], for each head.",
            stacklevel=2,
        )
    return jnp.expand_dims(array, range(3 - array.ndim))


def _all_of(masks: list[jax.Array]) -> jax.Array | None:
    return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None
