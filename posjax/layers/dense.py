"""The Dense layers inside every module. Linen and NNX build theirs from the same layouts."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer, PrecisionLike, Shape

from posjax.layers.sharding import gather, replicate
from posjax.types import Array, Tree

Dense: TypeAlias = Callable[[jax.Array], jax.Array]
DenseByName: TypeAlias = Callable[[str], Dense]


class DenseLayout(NamedTuple):
    in_features: int
    out_features: int
    kernel_init: Initializer
    bias_init: Initializer = nn.initializers.zeros


Layout: TypeAlias = Mapping[str, DenseLayout]


class DenseSettings(Protocol):
    use_bias: bool
    dtype: Dtype | None
    param_dtype: Dtype
    precision: PrecisionLike
    kernel_init: Initializer | None


def linen_dense(owner: DenseSettings, layout: Layout) -> DenseByName:
    """Makes the layers of `layout`, with their owner's settings, inside a compact method."""
    return lambda name: nn.Dense(
        layout[name].out_features,
        use_bias=owner.use_bias,
        dtype=owner.dtype,
        param_dtype=owner.param_dtype,
        precision=owner.precision,
        kernel_init=placed(layout[name].kernel_init),
        bias_init=placed(layout[name].bias_init),
        promote_dtype=operands,
        name=name,
    )


def operands(*arrays: Array, dtype: Dtype | None = None, inexact: bool = True) -> list[Array]:
    """A Dense's x, kernel and bias, in `dtype` or that of x, and whole along the features."""
    x, kernel, bias = arrays
    cast = operator.methodcaller("astype", dtype or stream_dtype(x, kernel.dtype))
    return [gather(cast(jnp.asarray(x)), 1), *replicate(jax.tree.map(cast, (kernel, bias)))]


def placed(init: Initializer) -> Initializer:
    """Linen only asserts a parameter's partitioning on an Explicit mesh, so this applies it."""

    def placed_init(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> Tree:
        param: Tree = init(key, shape, dtype)
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        if not explicit or type(param) is not nn.Partitioned:
            return param
        spec = jax.P(*(name if name in explicit else None for name in param.names))
        return param.replace_boxed(jax.sharding.reshard(param.value, spec))

    return placed_init


def stream_dtype(x: Array, fallback: Dtype) -> Dtype:
    """The dtype of x where it is a float, so that bfloat16 in gives bfloat16 out."""
    return jax.dtypes.result_type(x) if jnp.issubdtype(x.dtype, jnp.floating) else fallback


def widths(mlp_features: int | Sequence[int]) -> list[int]:
    """One width or several, as Python's or NumPy's integers."""
    values = np.atleast_1d(mlp_features)
    if values.size and (values.ndim > 1 or values.dtype.kind not in "iu" or values.min() < 1):
        raise ValueError(f"mlp_features={mlp_features} must be one positive integer, or several")
    return values.tolist()
