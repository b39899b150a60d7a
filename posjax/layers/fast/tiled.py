"""Attention for long sequences, computed one tile of the weight matrix at a time.

The result equals that of `plain_attention`. It is computed with the online softmax of
FlashAttention. Along a row of tiles, each query keeps its largest logit so far, and running sums of
exp(logit - largest) and of the values weighted by it. The sums are rescaled when the largest logit
grows.

The derivative is a `custom_jvp` that holds those largest logits fixed. What remains are plain sums
over tiles, which JAX can differentiate in forward and reverse mode. The backward pass recomputes
each tile instead of storing it.

Shapes: M queries, N keys and H heads. Queries are laid out as [..., H, M, d], and keys and values
as [..., H, d, N], so that XLA need not transpose a tile in either pass.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Dtype, PrecisionLike

from posjax.layers.fast.splash import can_use_splash, splash_attention
from posjax.layers.formula import plain_attention
from posjax.layers.masks import DROPOUT_GROUP, Rules
from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Tree


class TileSize(NamedTuple):
    weights: int  # Attention weights in one tile, counted over all heads and examples.
    shortest_side: int


# On a CPU, a tile should be small enough that a few fit in the last-level cache, but large enough
# that processing it takes longer than waking the threads that do the work. On an accelerator, a
# tile should be large enough to hide the overhead of one loop iteration.
_TILE_SIZES = {"cpu": TileSize(2**20, 64), "accelerator": TileSize(2**25, 128)}


def tiled_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """Computes the same result as `plain_attention`, one tile of the weight matrix at a time.

    If the whole matrix fits in one tile, this just calls `plain_attention`. On a TPU, the fused
    kernel in `splash.py` is used instead of the tiles, if it supports the arguments.
    """
    size = _TILE_SIZES.get(jax.default_backend(), _TILE_SIZES["accelerator"])
    arrays = query, key, value
    is_tiled = _has_entries(*arrays) and _tile_side(query, key, rules, size) is not None
    if is_tiled and can_use_splash(*arrays, rules, precision):
        return _attend_on_tpu(*arrays, rules, size)
    spec = spec_of(value)[: -2 if query.shape[-3] == value.shape[-3] else -3]
    attend = functools.partial(_attend_sharing_weights, precision=precision, size=size)
    return auto_sharded(attend, spec, *arrays, rules)


def has_symbolic_size(*arrays: jax.Array) -> bool:
    """Says whether any of the arrays has a symbolic dimension, as it may under `jax.export`.

    The value of such a dimension is unknown during tracing, so it cannot be used to choose an
    implementation.
    """
    return any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape)


def _has_entries(*arrays: jax.Array) -> bool:
    """Says whether all sizes are known, and none is zero."""
    return not has_symbolic_size(*arrays) and all(array.size for array in arrays)


@functools.partial(jax.jit, static_argnames="size")
def _attend_on_tpu(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, size: TileSize
) -> jax.Array:
    in_tiles = functools.partial(_attend_sharing_weights, precision=None, size=size)
    return splash_attention(in_tiles, query, key, value, rules)


@functools.partial(jax.jit, static_argnames=("precision", "size"))
def _attend_sharing_weights(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    size: TileSize,
) -> jax.Array:
    """Uses one weight matrix for the whole batch if the examples' masks differ only by padding.

    Let A be the weights under the mask that all examples share, and V an example's values. Let r be
    1 for that example's real keys and 0 for its padding. The example's output is then
    A (r V) / (A r), which renormalises each row of A over the real keys.
    """
    if not _has_entries(query, key, value):
        return plain_attention(query, key, value, rules, precision)
    attend = functools.partial(_attend, query, key, precision=precision, size=size)
    masked, unmasked = (
        _weights_batch_shape(query, key, r)[:-1] for r in (rules, rules.replace(mask=None))
    )
    # With few queries, separate weights for each example are cheaper than the extra passes over the
    # values that sharing needs.
    few_queries = query.shape[-3] <= 3 * value.shape[-1]
    if few_queries or not math.prod(unmasked) == 1 < math.prod(masked):
        return attend(value, rules)

    shared, real_keys, attends, is_padding = rules.split_off_padding()
    with_ones = jnp.concatenate([value, jnp.ones_like(value[..., :1])], axis=-1)
    real_values = jnp.where(jnp.moveaxis(real_keys, -1, -3), with_ones, 0)
    sums, totals = jnp.split(attend(real_values, shared), [value.shape[-1]], axis=-1)
    if rules.dropout is not None:
        totals = attend(real_values[..., -1:], shared.replace(dropout=None))
    # If padding takes nearly all of a row's weight, the weights of the row's real keys may have
    # underflowed, and each example is then computed separately. A row counts as underflowed if its
    # total weight on real keys is below the fourth root of the smallest normal float. The margin is
    # that wide because derivatives divide by powers of the total.
    underflowed = totals < float(jnp.finfo(value.dtype).tiny) ** 0.25
    attends = jnp.broadcast_to(attends.swapaxes(-2, -3), underflowed.shape)
    mixed = jnp.where(attends, sums / jnp.where(underflowed, 1, totals), 0)
    # `jax.checkpoint` stops this branch from saving activations for the backward pass. Otherwise
    # `cond` would allocate them and fill them with zeros even when it takes the other branch.
    each_alone = jax.checkpoint(lambda: attend(value, rules))
    return jax.lax.cond(is_padding & ~(attends & underflowed).any(), lambda: mixed, each_alone)


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    size: TileSize,
) -> jax.Array:
    """Rearranges the arrays and attends in tiles, unless the whole matrix fits in one tile."""
    if (side := _tile_side(query, key, rules, size)) is None:
        return plain_attention(query, key, value, rules, precision)

    *examples, _ = _weights_batch_shape(query, key, rules)
    height, width = (_balanced_side(array.shape[-3], side) for array in (query, key))
    tiling = _Tiling(height, width, value.dtype, precision)
    # Gradients are summed over the tiles, which needs at least float32.
    dtype = jnp.promote_types(jnp.result_type(query, value), jnp.float32)
    query = query.astype(dtype).swapaxes(-2, -3) / math.sqrt(query.shape[-1])
    key, values = (jnp.moveaxis(array.astype(dtype), -3, -1) for array in (key, value))
    if math.prod(examples) > 1:
        query = jnp.expand_dims(query, range(value.ndim - query.ndim))
        mixed = _softmax_times_values(tiling, query, key, values, rules)[0].swapaxes(-2, -3)
    else:
        # All examples share the weights, so merge the batch into the values' feature axis, which
        # gives one wide matrix product.
        *batch, _, heads, features = value.shape
        values = jax.lax.collapse(jnp.moveaxis(values, -3, 0), 1, -1)
        mixed = _softmax_times_values(tiling, query, key, values, rules)[0]
        mixed = jnp.moveaxis(mixed.reshape(heads, -1, *batch, features), (0, 1), (-2, -3))
    return mixed.astype(value.dtype)


class _Tiling(NamedTuple):
    height: int
    width: int
    dtype: Dtype  # The dtype in which the weights and the values are multiplied.
    precision: PrecisionLike

    def logits(self, query: jax.Array, key: jax.Array, rules: Rules) -> jax.Array:
        logits = jnp.einsum("...id,...dj->...ij", query, key, precision=self.precision)
        if rules.bias is not None:
            logits = jnp.add(*jnp.broadcast_arrays(logits, rules.bias.astype(logits.dtype)))
        visible = rules.visible()
        return logits if visible is None else jnp.where(visible, logits, -jnp.inf)

    def sums(self, weights: jax.Array, value: jax.Array, rules: Rules) -> tuple[jax.Array, ...]:
        """Returns each row's sum of weighted values, and its total weight."""
        formula = "...ij,...dj->...id"
        pair = rules.drop(weights).astype(self.dtype), value.astype(self.dtype)
        mixed = jnp.einsum(
            formula, *pair, precision=self.precision, preferred_element_type=value.dtype
        )
        return mixed, weights.sum(axis=-1, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax_times_values(
    tiling: _Tiling, query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes softmax(logits) V in tiles.

    Also returns each row's largest logit, and each row's sum of exp(logit - largest).
    """

    def add_tile(so_far: Tree, query: jax.Array, columns: Tree, rules: Rules) -> Tree:
        (earlier, sums), (key, value) = so_far, columns
        logits = tiling.logits(query, key, rules)
        largest = jnp.maximum(earlier, logits.max(axis=-1, keepdims=True))
        added = tiling.sums(jnp.exp(logits - largest), value, rules)
        shrink = jnp.exp(earlier - largest)
        return largest, jax.tree.map(lambda old, new: old * shrink + new, sums, added)

    start = jnp.finfo(query.dtype).min, (0, 0)
    largest, (sums, totals) = _over_tiles(tiling, add_tile, start, query, (key, value), rules)
    totals = jnp.where(totals == 0, 1, totals)
    return sums / totals, largest, totals


@_softmax_times_values.defjvp
def _derivative(tiling: _Tiling, primals: Tree, tangents: Tree) -> Tree:
    """The JVP. It holds each row's largest logit fixed, as softmax is invariant to that shift."""
    mixed, largest, totals = outputs = _softmax_times_values(tiling, *primals)

    def add_tile(so_far: Tree, rows: Tree, columns: Tree, rules: Rules) -> Tree:
        (query, largest), (key, value) = rows, columns
        sums = tiling.sums(jnp.exp(tiling.logits(query, key, rules) - largest), value, rules)
        return jax.tree.map(jnp.add, so_far, sums)

    def sums(query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules) -> Tree:
        return _over_tiles(tiling, add_tile, (0, 0), (query, largest), (key, value), rules)

    _, (d_sums, d_totals) = jax.jvp(sums, primals, tangents)
    return outputs, ((d_sums - mixed * d_totals) / totals, jnp.zeros_like(largest), d_totals)


def _over_tiles(
    tiling: _Tiling,
    add_tile: Callable[[Tree, Tree, Tree, Rules], Tree],
    start: Tree,
    rows: Tree,
    columns: Tree,
    rules: Rules,
) -> Tree:
    """Reduces each row of tiles with `add_tile`, and skips the tiles that are fully masked.

    `add_tile(so_far, row_slice, column_slice, rules)` returns the updated accumulators. It gets the
    tile's slices of `rows` [..., M, d] and of `columns` [..., d, N]. `start` holds each
    accumulator's initial value, as a scalar.
    """
    recomputed = functools.partial(jax.checkpoint, prevent_cse=False)
    num_rows, num_keys = rules.rows.size, rules.columns.size
    if padding := -num_keys % tiling.width:
        rules = rules.replace(exists=jnp.arange(num_keys + padding)[None, None] < num_keys)

    def cut(tree: Tree, rules: Rules, axis: int, side: int) -> Tree:
        names = "rows", "columns", "mask", "bias", "exists"
        parts = {name: getattr(rules, name) for name in names}
        parts = {name: a for name, a in parts.items() if a is not None and a.shape[axis] > 1}
        return jax.tree.map(lambda array: _cut(array, axis, side), (tree, parts))

    @recomputed
    def along_row(strip: Tree) -> Tree:
        rows, strip_rules = strip[0], rules.replace(**strip[1])

        @recomputed  # Otherwise the scan would store the operands of the switch for every tile.
        def step(so_far: Tree, tile: Tree) -> tuple[Tree, None]:
            add = recomputed(functools.partial(add_tile, so_far, rows, tile[0]))
            tile_rules = strip_rules.replace(**tile[1])
            if (visibility := tile_rules.tile_visibility()) is None:
                return add(tile_rules), None
            branches = [
                lambda: so_far,
                lambda: add(tile_rules),
                lambda: add(tile_rules.without_masking()),
            ]
            return jax.lax.switch(visibility, branches), None

        tiles = column_tiles, cut(None, strip_rules, -1, tiling.width)[1]
        first = jax.tree.map(lambda array: array[0], tiles)
        shapes = jax.eval_shape(add_tile, start, rows, first[0], strip_rules.replace(**first[1]))
        return jax.lax.scan(step, jax.tree.map(jnp.full_like, shapes, start), tiles)[0]

    column_tiles = jax.tree.map(lambda array: _cut(array, -1, tiling.width), columns)
    strips = jax.lax.map(along_row, cut(rows, rules, -2, tiling.height))
    joined = jax.tree.map(lambda a: jax.lax.collapse(jnp.moveaxis(a, 0, -3), -3, -1), strips)
    return jax.tree.map(lambda array: array[..., :num_rows, :], joined)


def _cut(array: jax.Array, axis: int, side: int) -> jax.Array:
    """Pads `axis` to a multiple of `side`, and cuts it into pieces of that length.

    `axis` is -2 for queries and -1 for keys. The pieces are stacked along a new first axis.
    """
    if missing := -array.shape[axis] % side:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, missing)
        # Pad the query axis by repeating its last row. In the backward pass, both the queries and
        # their largest logits are padded here, and repeating keeps the two consistent. If they were
        # padded with zeros, a padded row could have logits far above its `largest`, and
        # `exp(logit - largest)` would overflow.
        array = jnp.pad(array, padding, "edge" if axis == -2 else "constant")
    shape = (*array.shape[:axis], -1, side, *array.shape[axis:][1:])
    return jnp.moveaxis(array.reshape(shape), axis - 1, 0)


def _tile_side(query: jax.Array, key: jax.Array, rules: Rules, size: TileSize) -> int | None:
    """Returns the longest side of a tile, or None if the weights are not worth cutting up."""
    matrices = math.prod(_weights_batch_shape(query, key, rules))
    side = max(math.isqrt(size.weights // matrices), size.shortest_side)
    lengths = query.shape[-3], key.shape[-3]
    return None if math.prod(lengths) <= side**2 or min(lengths) <= size.shortest_side else side


def _balanced_side(length: int, longest: int) -> int:
    """Returns the tile side that covers `length` with the fewest tiles and the least padding."""
    return math.ceil(length / math.ceil(length / longest) / DROPOUT_GROUP) * DROPOUT_GROUP


def _weights_batch_shape(query: jax.Array, key: jax.Array, rules: Rules) -> tuple[int, ...]:
    """Returns the attention weights' shape without its last two axes: [..., H]."""
    shapes = [(*array.shape[:-3], array.shape[-2]) for array in (query, key)]
    shapes += [array.shape[:-2] for array in (rules.mask, rules.bias) if array is not None]
    shapes += [rules.dropout.shape] if rules.dropout else []
    return jnp.broadcast_shapes(*shapes)
