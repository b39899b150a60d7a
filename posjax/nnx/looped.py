"""The NNX versions of `BitwiseAttention` and `LoopedTransformer`."""

import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx

from posjax.layers.inputs import read_nodes
from posjax.layers.looped.bitwise import (
    TABLE_INIT,
    Tables,
    apply_bitwise,
    bitwise_specs,
    table_shapes,
)
from posjax.layers.looped.transformer import apply_looped, looped_specs
from posjax.nnx.base import DenseOwner, check_features
from posjax.types import Array, Params


class _TableOwner(DenseOwner):
    """The base of the modules whose attention logits are looked up in learned tables."""

    def _build_tables(self, num_heads: int, loops: int, rngs: nnx.Rngs) -> None:
        for name, shape in table_shapes(num_heads, loops).items():
            setattr(self, name, nnx.Param(TABLE_INIT(rngs.params(), shape, self.param_dtype)))

    def _logits(self) -> Params:
        return {name: getattr(self, name)[...] for name in Tables._fields}


@dataclasses.dataclass(eq=False, repr=False)
class BitwiseAttention(_TableOwner):
    """The NNX version of `posjax.BitwiseAttention`.

    It attends over any number of nodes N in O(N log N) time, and needs no positional encodings.

    Args:
        in_features: width of x.
        num_heads: the number of attention heads.
        rngs: the random stream for the initial parameters.
        qkv_features: the total width of the values over all heads. By default it is that of x.
        out_features: the width of the output. By default it is that of x.
        use_bias: whether the Dense layers have biases.
        dtype: the dtype of the computation and the output. By default it is that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of every matrix. The default is that of the Linen module.

    Example:
        >>> import jax.numpy as jnp
        >>> BitwiseAttention(16, num_heads=2, rngs=nnx.Rngs(0))(jnp.ones((5, 2, 16))).shape
        (5, 2, 16)
    """

    in_features: int
    num_heads: int
    _: dataclasses.KW_ONLY
    qkv_features: int | None = None
    out_features: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._build_tables(self.num_heads, 1, rngs)
        self._build(bitwise_specs(self, self.in_features), rngs)

    def __call__(
        self, x: Array, level: Array | None = None, *, lengths: Array | None = None
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features], as the Linen module does."""
        x = read_nodes(self, x)
        check_features("x", x, self.in_features)
        return apply_bitwise(self, self._dense(), self._logits(), x, level, lengths)


@dataclasses.dataclass(eq=False, repr=False)
class LoopedTransformer(_TableOwner):
    """The NNX version of `posjax.LoopedTransformer`.

    It applies the same block once for each bit of a node's index, so it takes any number of nodes.

    Args:
        in_features: width of x.
        rngs: the random stream for the initial parameters.
        features: the number of features that each node has between the blocks.
        out_features: the number of outputs for each node.
        num_heads: the number of attention heads.
        mlp_features: the hidden width of the block's MLP, or one width per hidden layer.
        inner_loop: whether the block, after running for bit l of the index, runs again for bits
            l - 1 down to 0.
        use_bias: whether the Dense layers have biases.
        dtype: the dtype of the computation and the output. By default it is that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of every matrix. The default is that of the Linen module.

    Example:
        >>> import jax.numpy as jnp
        >>> LoopedTransformer(1, rngs=nnx.Rngs(0))(jnp.ones((5, 2, 1))).shape
        (5, 2, 1)
    """

    in_features: int
    _: dataclasses.KW_ONLY
    features: int = 6
    out_features: int = 1
    num_heads: int = 4
    mlp_features: int | Sequence[int] = (24, 24)
    inner_loop: bool = False

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._build_tables(self.num_heads, 1 + self.inner_loop, rngs)
        self._build(looped_specs(self, self.in_features), rngs)

    def __call__(
        self, x: Array, every_level: bool = False, *, lengths: Array | None = None
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features], as the Linen module does."""
        x = read_nodes(self, x)
        check_features("x", x, self.in_features)
        return apply_looped(
            self, self._dense(), self._logits(), jax.lax.scan, x, every_level, lengths
        )
