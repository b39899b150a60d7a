"""`plain_attention`'s result for long sequences: in blocks of rows, and with shared weights."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.formula import attention_weights, mix_values, plain_attention
from posjax.layers.masks import Rules
from posjax.layers.sharding import auto_sharded, spec_of

# The most weights that exist at once, unless a block of the fewest rows has more.
MOST_WEIGHTS = 2**22
_FEWEST_ROWS = 32


@functools.partial(jax.jit, static_argnames=("precision", "most_weights"))
def fast_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    most_weights: int = MOST_WEIGHTS,
) -> jax.Array:
    """Takes and gives what `plain_attention` does."""
    spec = spec_of(value)[: -2 if query.shape[-3] == value.shape[-3] else -3]
    if has_symbolic_size(query, key, value):
        run = functools.partial(plain_attention, precision=precision)
    else:
        way = _with_shared_weights if _gains_by_sharing(query, key, value, rules) else _plainly
        run = functools.partial(way, precision=precision, most_weights=most_weights)
    return auto_sharded(run, spec, query, key, value, rules)


def has_symbolic_size(*arrays: jax.Array) -> bool:
    """Whether `jax.export` has left a size open, so that no path can be chosen by it."""
    return any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape)


def _plainly(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    most_weights: int,
) -> jax.Array:
    def block(query: jax.Array, rules: Rules) -> jax.Array:
        return plain_attention(query, key, value, rules, precision)

    return _in_blocks(block, query, rules, most_weights // _row_size(query, key, rules))


def _gains_by_sharing(query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules) -> bool:
    """Whether a padding mask alone would make the weights differ from one example to the next."""
    if rules.mask is None or rules.mask.shape[-2:] != (1, key.shape[-3]):
        return False
    # With few queries, each example's own weights cost less than more passes over its values.
    many_queries = query.shape[-3] > 3 * value.shape[-1]
    unpadded = rules.replace(mask=None)
    return many_queries and _row_size(query, key, unpadded) < _row_size(query, key, rules)


def _with_shared_weights(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    most_weights: int,
) -> jax.Array:
    """A (m V) / A m, where m is the padding mask and A the weights without it."""
    assert rules.mask is not None
    real = jnp.moveaxis(rules.mask, -1, -3)  # [..., N, H, 1]
    # The last feature is m itself, so that one product mixes both.
    masked = jnp.where(real, jnp.concatenate([value, jnp.ones_like(value[..., :1])], axis=-1), 0)

    def block(query: jax.Array, rules: Rules) -> jax.Array:
        weights = attention_weights(query, key, rules, precision)
        mixed = mix_values(rules.drop(weights), masked, precision)
        total = mixed[..., -1:]
        if rules.dropout is not None:
            total = mix_values(weights, masked[..., -1:], precision)
        total = jnp.where(_sees_any(rules.visible(), real), total, 1)
        return jnp.concatenate([mixed[..., :-1], total], axis=-1)

    unpadded = rules.replace(mask=None)
    mixed = _in_blocks(block, query, unpadded, most_weights // _row_size(query, key, unpadded))
    # Where padding takes nearly all of a row's weight, the rest may have underflowed. The fourth
    # root leaves room for the powers of the total that derivatives divide by.
    faint = mixed[..., -1:] < float(jnp.finfo(value.dtype).tiny) ** 0.25
    shared = mixed[..., :-1] / jnp.where(faint, 1, mixed[..., -1:])
    # Without the checkpoint, the branch not taken would still fill its residuals with zeros.
    exact = jax.checkpoint(lambda: _plainly(query, key, value, rules, precision, most_weights))
    return jax.lax.cond(faint.any(), exact, lambda: shared)


def _sees_any(visible: jax.Array | None, real: jax.Array) -> jax.Array:
    """[..., M, H, 1]: whether a query may attend to any real node."""
    if visible is None:
        return real.any(axis=-3, keepdims=True)
    visible = jnp.broadcast_to(visible, (*visible.shape[:-1], real.shape[-3]))
    return mix_values(visible, real.astype(jnp.float32), None) > 0


def _row_size(query: jax.Array, key: jax.Array, rules: Rules) -> int:
    """The number of weights for one query, over all examples and heads."""
    shapes = [(*array.shape[:-3], array.shape[-2]) for array in (query, key)]
    shapes += [array.shape[:-2] for array in (rules.mask, rules.bias) if array is not None]
    shapes += [rules.dropout.shape] if rules.dropout else []
    return max(1, math.prod(jnp.broadcast_shapes(*shapes)) * key.shape[-3])


def _in_blocks(
    function: Callable[[jax.Array, Rules], jax.Array], query: jax.Array, rules: Rules, size: int
) -> jax.Array:
    """`function(query, rules)`, on about `size` queries at a time. It gives [..., M, H, d]."""
    num_rows = query.shape[-3]
    count = math.ceil(num_rows / max(size, _FEWEST_ROWS))
    if count <= 1:
        return function(query, rules)
    size = math.ceil(num_rows / count)

    def cut(array: jax.Array, axis: int) -> jax.Array:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, count * size - num_rows)
        shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis - 1, 0)

    parts = {"rows": rules.rows, "mask": rules.mask, "bias": rules.bias}
    by_row = {name: a for name, a in parts.items() if a is not None and a.shape[-2] > 1}
    # The checkpoint makes the backward pass compute each block's weights again, not keep them.
    blocks = jax.lax.map(
        jax.checkpoint(lambda block: function(block[0], rules.replace(**block[1]))),
        (cut(query, -3), {name: cut(array, -2) for name, array in by_row.items()}),
    )
    return jax.lax.collapse(jnp.moveaxis(blocks, 0, -4), -4, -2)[..., :num_rows, :, :]
