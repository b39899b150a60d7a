"""Positional attention that is a product over the bits of the two nodes' indices.

The *level* l selects one bit of the index, where bit 0 is the least significant. At level l, the
weight that node i gives node j is the product of

    for each bit above l:  1 if i and j agree on it, else 0
    for bit l:             at_level[bit of i, bit of j]
    for each bit below l:  below[bit of i, bit of j]

`at_level` and `below` are learned tables, and each of their rows is a softmax. `at_level` has a
third column, for the weight given to the *scratch node*: an extra node that holds zero, so that
attending to it reads nothing. The number of nodes N is a power of two. Neither table depends on N
or on the level.
"""

import functools
import math
from typing import NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.dense import (
    DenseByName,
    DenseSettings,
    DenseSpec,
    DenseSpecs,
    linen_dense,
    value_features,
)
from posjax.layers.formula import merge_heads, split_heads
from posjax.layers.inputs import as_array, as_floats, read_lengths, read_nodes, refuse_or_poison
from posjax.layers.looped.wiring import count_levels
from posjax.layers.sharding import auto_sharded, gather, replicate, spec_of
from posjax.types import Array, Params

# The attention matrix is a Kronecker product with one 2 x 2 table for each bit. The tables of this
# many bits are combined and applied in one matrix product, which is faster than a tiny product for
# each bit.
_BITS_PER_FACTOR = 4
# The tables' logits are multiplied by this gain, so that their softmaxes saturate. Nearly one-hot
# rows matter because any attention weight on a wrong node causes an error that grows with the
# list's length.
_LOGIT_GAIN = 4.0
_COLUMNS = {"at_level": 3, "below": 2}
TABLE_INIT = nn.initializers.normal(1 / _LOGIT_GAIN)


class Tables(NamedTuple):
    at_level: jax.Array  # [H, 2, 3]
    below: jax.Array  # [H, 2, 2]

    @classmethod
    def of(cls, params: Params, num_heads: int) -> "Tables":
        """Makes the tables from their stored logits.

        Each table gets a leading axis, with an entry for the outer loop and for any inner loop (see
        `wiring.py`). `of_loop` selects one entry.
        """

        def table(name: str) -> jax.Array:
            logits = replicate(params[name]).reshape(-1, num_heads, 2, _COLUMNS[name])
            logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
            return jax.nn.softmax(_LOGIT_GAIN * logits)

        return cls(*map(table, cls._fields))

    def of_loop(self, loop: jax.typing.ArrayLike) -> "Tables":
        return Tables(self.at_level[loop], self.below[loop])


def table_shapes(num_heads: int, loops: int = 1) -> dict[str, tuple[int]]:
    """Returns the shapes in which the tables' logits are stored.

    The logits are stored as flat vectors to exempt them from weight decay and from the SOAP
    optimiser's rotations, which posjax applies only to matrices.
    """
    if num_heads < 1:
        raise ValueError(f"num_heads={num_heads} must be at least 1")
    return {name: (loops * num_heads * 2 * columns,) for name, columns in _COLUMNS.items()}


def linen_tables(module: nn.Module, num_heads: int, loops: int, dtype: Dtype) -> Params:
    """Makes the tables' logits as parameters of `module`. Call it inside a compact method."""
    shapes = table_shapes(num_heads, loops)
    return {name: module.param(name, TABLE_INIT, shape, dtype) for name, shape in shapes.items()}


def attend_by_bits(
    tables: Tables, level: jax.typing.ArrayLike, x: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """Applies each head's attention weights A_h to x, in O(N log N) time.

    x is [N, ...], and the result is [H, N, ...]. `level` may be traced.
    """
    num_bits, features = count_levels(len(x)), math.prod(x.shape[1:])
    mixed = x
    for low in reversed(range(0, num_bits, _BITS_PER_FACTOR)):
        high = min(low + _BITS_PER_FACTOR, num_bits)
        factor = _factor(tables, level, range(low, high)).astype(x.dtype)
        group = 2 ** (high - low), 2**low * features
        if high == num_bits:
            grouped, formula = x.reshape(group), "hij,jr->hir"
        else:
            grouped = mixed.reshape(len(factor), len(x) >> high, *group)
            formula = "hij,hbjr->hbir"
        mixed = jnp.einsum(formula, factor, grouped, precision=precision)
    return mixed.reshape(len(tables.below), *x.shape)


def dense_weights(tables: Tables, level: jax.typing.ArrayLike, num_nodes: int) -> jax.Array:
    """Returns the attention as matrices [H, N + 1, N + 1], with the scratch node last."""
    weights = _factor(tables, level, range(count_levels(num_nodes)))
    weights = jnp.pad(weights, ((0, 0), (0, 1), (0, 0)))
    return jnp.concatenate([weights, 1 - weights.sum(axis=-1, keepdims=True)], axis=-1)


def _factor(tables: Tables, level: jax.typing.ArrayLike, bits: range) -> jax.Array:
    """Returns the Kronecker product of these bits' tables: [H, 2^bits, 2^bits]."""

    def table(bit: int) -> jax.Array:
        same = jnp.eye(2, dtype=tables.at_level.dtype)[None]
        at_or_above = jnp.where(bit == level, tables.at_level[..., :2], same)
        return jnp.where(jnp.less(bit, level), tables.below, at_or_above)

    return functools.reduce(jax.vmap(jnp.kron), map(table, reversed(bits)))


def bitwise_attention(
    at_level: Array,
    below: Array,
    value: Array,
    level: Array | None = None,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Attention whose weights are a product over the bits of two indices, in O(N log N).

    Node i gives node j no weight unless their indices agree on every bit above `level`. Otherwise
    the weight is a product of one entry of `at_level`, and one of `below` for each lower bit. Both
    tables are indexed by the head, the bit of i and the bit of j. If N is not a power of two,
    `value` is padded with zeros up to the next one.

    Args:
        at_level: the table for bit `level`, [H, 2, 2]. If a row sums to less than one, the
            remaining weight goes to a node that holds zero.
        below: the table for every lower bit, [H, 2, 2].
        value: [..., N, H, d_v].
        level: which bit of the index `at_level` applies to, where 0 is the least significant. By
            default it is the highest bit. It may be traced.
        precision: the precision of every matrix product.

    Returns:
        [..., N, H, d_v].

    Example:
        >>> other, same = jnp.array([[[0.0, 1.0], [1.0, 0.0]]]), jnp.eye(2)[None]
        >>> value = jnp.arange(4.0).reshape(4, 1, 1)
        >>> bitwise_attention(other, same, value, level=1).ravel().tolist()
        [2.0, 3.0, 0.0, 1.0]
    """
    at_level, below = as_floats("at_level", at_level), as_floats("below", below)
    value = as_floats("value", value)
    if value.ndim < 3 or not at_level.shape == below.shape == (value.shape[-2], 2, 2):
        raise ValueError(
            "expected two tables [H, 2, 2] and value [..., N, H, d_v], "
            f"got {at_level.shape}, {below.shape} and {value.shape}"
        )
    num_nodes = value.shape[-3]
    num_levels = max(1, count_levels(num_nodes))
    level = num_levels - 1 if level is None else as_array("level", level)
    poison = refuse_or_poison(
        (level < 0) | (level >= num_levels) | (level % 1 != 0),
        f"level must be a whole number from 0 to {num_levels - 1} for {num_nodes} nodes",
    )

    def attend(tables: Tables, level: jax.Array, value: jax.Array) -> jax.Array:
        def head(tables: Tables, nodes: jax.Array) -> jax.Array:
            one_head = jax.tree.map(lambda table: table[None], tables)
            return attend_by_bits(one_head, level, nodes, precision)[0]

        nodes = jnp.moveaxis(value, (-2, -3), (0, 1))
        padding = [(0, 0), (0, 2**num_levels - num_nodes)] + [(0, 0)] * (value.ndim - 2)
        mixed = jax.vmap(head)(tables, jnp.pad(nodes, padding))
        return jnp.moveaxis(mixed[:, :num_nodes], (0, 1), (-2, -3))

    mixed = auto_sharded(attend, spec_of(value), Tables(at_level, below), level, value)
    return mixed if poison is None else mixed + poison


class BitwiseAttention(nn.Module):
    """Attention whose weights are a learned product over the bits of the nodes' indices.

    It computes concat_h(A_h X Wv_h) Wo, where `bitwise_attention` defines head h's weights A_h from
    two small tables. Here each row of those tables is a softmax of learned logits.

    This is the attention of `LoopedTransformer`. It needs no positional encodings, none of its
    parameters depends on the number of nodes N, and it takes O(N log N) time.

    Args:
        num_heads: the number of heads, H.
        qkv_features: the total width of the values over all heads. By default it is that of x.
        out_features: the width of the output. By default it is that of x.
        use_bias: whether the projections have biases. Without them the layer is linear in x.
        dtype: the dtype of the computation and the output. By default, that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of Wv and Wo. By default it is Xavier uniform.

    Example:
        >>> layer = BitwiseAttention(num_heads=2)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((5, 2, 16)))
        >>> jax.eval_shape(layer.apply, variables, jnp.ones((5, 100_000, 16))).shape
        (5, 100000, 16)
    """

    num_heads: int
    qkv_features: int | None = None
    out_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(
        self, x: Array, level: Array | None = None, *, lengths: Array | None = None
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features].

        Args:
            x: the nodes' features.
            level: the nodes are split into consecutive groups of 2^(level + 1), and each node
                attends within its group. By default one group holds all N nodes, padding included.
            lengths: each example's length, as integers with the batch's shape. The values of the
                nodes past that length count as zero.
        """
        x = read_nodes(self, x)
        dense = linen_dense(self, bitwise_specs(self, x.shape[-1]))
        logits = linen_tables(self, self.num_heads, 1, self.param_dtype)
        return apply_bitwise(self, dense, logits, x, level, lengths)


class BitwiseSettings(DenseSettings, Protocol):
    num_heads: int
    qkv_features: int | None
    out_features: int | None


def apply_bitwise(
    layer: BitwiseSettings,
    dense: DenseByName,
    logits: Params,
    x: Array,
    level: Array | None,
    lengths: Array | None,
) -> jax.Array:
    """Computes `BitwiseAttention` for the Linen and the NNX module."""
    if lengths is None:
        value = dense["value"](x)
    else:
        x = gather(x, 1)
        real, poison = read_lengths(lengths, x)
        value = jnp.where(real, dense["value"](jnp.where(real, x, 0)), 0)
        value = value if poison is None else value + poison
    at_level, below = Tables.of(logits, layer.num_heads).of_loop(0)
    mixed = bitwise_attention(
        at_level[..., :2],
        below,
        split_heads(value, layer.num_heads),
        level,
        precision=layer.precision,
    )
    return dense["out"](merge_heads(mixed))


def bitwise_specs(layer: BitwiseSettings, d: int) -> DenseSpecs:
    values = value_features(layer.num_heads, layer.qkv_features, d)
    init = layer.kernel_init or nn.initializers.xavier_uniform()
    return {
        "value": DenseSpec(d, values, init),
        "out": DenseSpec(values, layer.out_features or d, init),
    }
