"""`plain_attention`'s result for long sequences, computed one tile of the weights at a time.

Along a row of tiles, each query keeps its largest logit so far and its sums relative to that, as
in FlashAttention. Once the largest is known the sums are plain ones, so JAX derives them in either
mode, and the backward pass computes each tile again instead of keeping it.

Shapes: M queries, N keys, H heads. The queries' side is [..., H, M, d] and the keys' side is
[..., H, d, N], for which XLA transposes no tile in either pass.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Dtype, PrecisionLike

from posjax.layers.formula import plain_attention
from posjax.layers.masks import DROPOUT_GROUP, Rules
from posjax.layers.sharding import auto_sharded, spec_of
from posjax.types import Tree


class TileSize(NamedTuple):
    weights: int  # The number in a tile, over all heads and examples.
    shortest_side: int


# A CPU's tile stays in cache, but is still worth sharing among threads. An accelerator's must keep
# the whole chip busy for longer than a step of the loop takes to start.
_TILE_SIZES = {"cpu": TileSize(2**19, 64), "accelerator": TileSize(2**25, 128)}


def tiled_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, precision: PrecisionLike
) -> jax.Array:
    """Takes and gives what `plain_attention` does, which it is for an input of one tile."""
    size = _TILE_SIZES.get(jax.default_backend(), _TILE_SIZES["accelerator"])
    spec = spec_of(value)[: -2 if query.shape[-3] == value.shape[-3] else -3]
    attend = functools.partial(_share_weights, precision=precision, size=size)
    return auto_sharded(attend, spec, query, key, value, rules)


def has_symbolic_size(*arrays: jax.Array) -> bool:
    """Says whether `jax.export` has left a size open, so that no path can be chosen by it."""
    return any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape)


@functools.partial(jax.jit, static_argnames=("precision", "size"))
def _share_weights(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    size: TileSize,
) -> jax.Array:
    """Attends with one matrix for the batch wherever the examples' masks differ by padding alone.

    With A the weights under the mask that all share, and r the real keys, that is A (r V) / A r.
    """
    if has_symbolic_size(query, key, value) or 0 in (query.size, value.size):
        return plain_attention(query, key, value, rules, precision)
    attend = functools.partial(_attend, query, key, precision=precision, size=size)
    masked, unmasked = (_matrices(query, key, r)[:-1] for r in (rules, rules.replace(mask=None)))
    # With few queries, each example's own weights cost less than more passes over its values.
    few_queries = query.shape[-3] <= 3 * value.shape[-1]
    if few_queries or not math.prod(unmasked) == 1 < math.prod(masked):
        return attend(value, rules)

    shared, real_keys, attends, is_padding = rules.split_off_padding()
    with_ones = jnp.concatenate([value, jnp.ones_like(value[..., :1])], axis=-1)
    real_values = jnp.where(jnp.moveaxis(real_keys, -1, -3), with_ones, 0)
    sums, totals = jnp.split(attend(real_values, shared), [value.shape[-1]], axis=-1)
    if rules.dropout is not None:
        totals = attend(real_values[..., -1:], shared.replace(dropout=None))
    # Where padding takes nearly all of a row's weight, the rest may have underflowed. The fourth
    # root leaves room for the powers of the total that derivatives divide by.
    faint = totals < float(jnp.finfo(value.dtype).tiny) ** 0.25
    attends = jnp.broadcast_to(attends.swapaxes(-2, -3), faint.shape)
    mixed = jnp.where(attends, sums / jnp.where(faint, 1, totals), 0)
    # Without the checkpoint, the branch not taken would still fill its residuals with zeros.
    each_alone = jax.checkpoint(lambda: attend(value, rules))
    return jax.lax.cond(is_padding & ~(attends & faint).any(), lambda: mixed, each_alone)


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rules: Rules,
    precision: PrecisionLike,
    size: TileSize,
) -> jax.Array:
    """Lays the arrays out for the tiles, unless the whole matrix is no larger than one."""
    *examples, _ = matrices = _matrices(query, key, rules)
    side = max(math.isqrt(size.weights // math.prod(matrices)), size.shortest_side)
    lengths = query.shape[-3], key.shape[-3]
    if math.prod(lengths) <= side**2 or min(lengths) <= size.shortest_side:
        return plain_attention(query, key, value, rules, precision)

    height, width = (_even_side(length, side) for length in lengths)
    tiling = _Tiling(height, width, value.dtype, precision)
    # Gradients add up over the tiles, which half precision would spoil.
    dtype = jnp.promote_types(jnp.result_type(query, value), jnp.float32)
    query = query.astype(dtype).swapaxes(-2, -3) / math.sqrt(query.shape[-1])
    key, values = (jnp.moveaxis(array.astype(dtype), -3, -1) for array in (key, value))
    if math.prod(examples) > 1:
        query = jnp.expand_dims(query, range(value.ndim - query.ndim))
        mixed = _softmax_times_values(tiling, query, key, values, rules)[0].swapaxes(-2, -3)
    else:
        # Examples that share their weights stand side by side as features, so a product is wide.
        *batch, _, heads, features = value.shape
        values = jax.lax.collapse(jnp.moveaxis(values, -3, 0), 1, -1)
        mixed = _softmax_times_values(tiling, query, key, values, rules)[0]
        mixed = jnp.moveaxis(mixed.reshape(heads, -1, *batch, features), (0, 1), (-2, -3))
    return mixed.astype(value.dtype)


class _Tiling(NamedTuple):
    height: int
    width: int
    dtype: Dtype  # In which the weights and the values are multiplied.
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
    """Returns the result, each row's largest logit, and its total of exp(logit - largest)."""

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
    """Holds each row's largest logit fixed, as the result does not depend on that shift."""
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
    """Runs `add_tile` along each row of tiles, leaving out those that are wholly hidden.

    It adds a tile's part of `rows` [..., M, d] and of `columns` [..., d, N] to the results so far,
    which are filled with the numbers in `start` at first.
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

        @recomputed  # Or the scan would keep what the switch hands to its branches.
        def step(so_far: Tree, tile: Tree) -> tuple[Tree, None]:
            add = recomputed(functools.partial(add_tile, so_far, rows, tile[0]))
            ruled = strip_rules.replace(**tile[1])
            if (shown := ruled.shown()) is None:
                return add(ruled), None
            ways = [lambda: so_far, lambda: add(ruled), lambda: add(ruled.hiding_nothing())]
            return jax.lax.switch(shown, ways), None

        tiles = column_tiles, cut(None, strip_rules, -1, tiling.width)[1]
        first = jax.tree.map(lambda array: array[0], tiles)
        shapes = jax.eval_shape(add_tile, start, rows, first[0], strip_rules.replace(**first[1]))
        return jax.lax.scan(step, jax.tree.map(jnp.full_like, shapes, start), tiles)[0]

    column_tiles = jax.tree.map(lambda array: _cut(array, -1, tiling.width), columns)
    strips = jax.lax.map(along_row, cut(rows, rules, -2, tiling.height))
    joined = jax.tree.map(lambda a: jax.lax.collapse(jnp.moveaxis(a, 0, -3), -3, -1), strips)
    return jax.tree.map(lambda array: array[..., :num_rows, :], joined)


def _cut(array: jax.Array, axis: int, side: int) -> jax.Array:
    """Cuts the queries' or the keys' `axis` into pieces, which it stacks along a new first axis."""
    if missing := -array.shape[axis] % side:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, missing)
        # A query of zeros could have logits above its largest, so the last one is repeated.
        array = jnp.pad(array, padding, "edge" if axis == -2 else "constant")
    shape = (*array.shape[:axis], -1, side, *array.shape[axis:][1:])
    return jnp.moveaxis(array.reshape(shape), axis - 1, 0)


def _even_side(length: int, longest: int) -> int:
    """Returns the side that cuts `length` into the fewest tiles with the least padding."""
    return math.ceil(length / math.ceil(length / longest) / DROPOUT_GROUP) * DROPOUT_GROUP


def _matrices(query: jax.Array, key: jax.Array, rules: Rules) -> tuple[int, ...]:
    """Returns the shape [..., H] over which the matrices of weights differ."""
    shapes = [(*array.shape[:-3], array.shape[-2]) for array in (query, key)]
    shapes += [array.shape[:-2] for array in (rules.mask, rules.bias) if array is not None]
    shapes += [rules.dropout.shape] if rules.dropout else []
    return jnp.broadcast_shapes(*shapes)
