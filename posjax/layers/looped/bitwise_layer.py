"""The looped model's attention as a function and a layer of its own. See `bitwise.py`."""

from typing import Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers import initializers
from posjax.layers.dense import (
    DenseByName,
    DenseLayout,
    DenseSettings,
    Layout,
    linen_dense,
    stream_dtype,
)
from posjax.layers.faults import refuse_or_poison
from posjax.layers.formula import split_heads
from posjax.layers.heads import value_features
from posjax.layers.looped.bitwise import (
    TABLE_INIT,
    Tables,
    attend_by_bits,
    check_nodes,
    count_levels,
    table_shapes,
)
from posjax.layers.looped.looping import read_lengths
from posjax.layers.sharding import auto_sharded, gather, spec_of
from posjax.types import Array, Params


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
    the weight is a product of one entry of `at_level`, and one of `below` for each lower bit.
    Both tables are indexed by the head, the bit of i and the bit of j. Nodes past the end, up to
    the next power of two, hold zero.

    Args:
        at_level: [H, 2, 2]. Whatever a row lacks of one goes to a node that holds zero.
        below: [H, 2, 2].
        value: [..., N, H, d_v].
        level: a bit of the index, which may be traced; the highest by default.
        precision: of every product.

    Returns:
        [..., N, H, d_v].

    Example:
        >>> other, same = jnp.array([[[0.0, 1.0], [1.0, 0.0]]]), jnp.eye(2)[None]
        >>> value = jnp.arange(4.0).reshape(4, 1, 1)
        >>> bitwise_attention(other, same, value, level=1).ravel().tolist()
        [2.0, 3.0, 0.0, 1.0]
    """
    if value.ndim < 3 or not at_level.shape == below.shape == (value.shape[-2], 2, 2):
        raise ValueError(
            "expected two tables [H, 2, 2] and value [..., N, H, d_v], "
            f"got {at_level.shape}, {below.shape} and {value.shape}"
        )
    num_nodes = value.shape[-3]
    num_levels = max(1, count_levels(num_nodes))
    level = num_levels - 1 if level is None else level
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

    value = value.astype(stream_dtype(value, jnp.float32))
    mixed = auto_sharded(attend, spec_of(value), Tables(at_level, below), level, value)
    return mixed if poison is None else mixed + poison


class BitwiseAttention(nn.Module):
    """concat_h(A_h X Wv_h) Wo, where A_h is a learned product over the bits of the indices.

    This is the attention of `LoopedTransformer`. It needs no P, none of its parameters depends on
    N, and it takes O(N log N) time. `bitwise_attention` defines A; here each row of its tables is
    a softmax.

    Args:
        num_heads: H.
        qkv_features: width of the values over all heads; that of x by default.
        out_features: width of the output; that of x by default.
        use_bias: without biases the layer is linear in x.
        dtype: of the products and the output; that of x by default.
        param_dtype: of the parameters.
        precision: of every product.
        kernel_init: for Wv and Wo; Xavier uniform by default.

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
            x: the nodes.
            level: a node attends within its aligned group of 2^(level + 1) nodes. By default
                that is all N of them, padding included.
            lengths: integers [...]. The values of the nodes past them count as zero.
        """
        check_nodes(x)
        dense = linen_dense(self, bitwise_layout(self, x.shape[-1]))
        shapes = table_shapes(self.num_heads)
        logits = {n: self.param(n, TABLE_INIT, shapes[n], self.param_dtype) for n in shapes}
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
    if lengths is None:
        value = dense("value")(x)
    else:
        x = gather(x, 1)
        real, poison = read_lengths(lengths, x)
        value = jnp.where(real, dense("value")(jnp.where(real, x, 0)), 0)
        value = value if poison is None else value + poison
    at_level, below = Tables.of(logits, layer.num_heads).of_loop(0)
    mixed = bitwise_attention(
        at_level[..., :2],
        below,
        split_heads(value, layer.num_heads),
        level,
        precision=layer.precision,
    )
    return dense("out")(jax.lax.collapse(mixed, -2))


def bitwise_layout(layer: BitwiseSettings, d: int) -> Layout:
    values = value_features(layer.num_heads, layer.qkv_features, d)
    init = layer.kernel_init or initializers.paper_value
    return {
        "value": DenseLayout(d, values, init),
        "out": DenseLayout(values, layer.out_features or d, init),
    }
