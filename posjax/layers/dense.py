"""The names, sizes and initialisers of the Dense layers inside posjax's modules.

The Linen and NNX modules build their layers from the same specs, so their parameters have the same
names and shapes.
"""

import functools
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer, PrecisionLike, Shape

from posjax.config.attention import BUILT_IN_ATTENTION
from posjax.layers.sharding import gather, replicate
from posjax.types import Array, Tree, Values

_MANY_PARAMETERS = 1_000_000
# The `dot_general` dimension numbers of a plain matrix product, without batch axes.
_MATMUL_DIMENSIONS = (((1,), (0,)), ((), ()))


class DenseSpec(NamedTuple):
    """The sizes and initialisers of one Dense layer, from which Linen or NNX can build it."""

    in_features: int
    out_features: int
    kernel_init: Initializer
    bias_init: Initializer = nn.initializers.zeros


DenseSpecs: TypeAlias = Mapping[str, DenseSpec]
Dense: TypeAlias = Callable[[jax.Array], jax.Array]
DenseByName: TypeAlias = Mapping[str, Dense]
# The name of a built-in attention layer, or a class or function that builds the user's own.
AttentionLike: TypeAlias = str | Callable[..., Any]


class DenseSettings(Protocol):
    use_bias: bool
    dtype: Dtype | None
    param_dtype: Dtype
    precision: PrecisionLike
    kernel_init: Initializer | None


class AttentionSettings(DenseSettings, Protocol):
    """The settings that a network passes to its blocks, and a block to its attention layer."""

    num_heads: int
    qkv_features: int | None
    key_features: int | None
    dropout_rate: float
    decode: bool
    deterministic: bool | None
    broadcast_dropout: bool
    out_kernel_init: Initializer | None
    bias_init: Initializer | None
    out_bias_init: Initializer | None


class BlockSettings(AttentionSettings, Protocol):
    mlp_features: int | Sequence[int] | None
    residual: bool


class NetworkSettings(BlockSettings, Protocol):
    num_layers: int
    features: int
    out_features: int
    attention: AttentionLike
    folded: bool


def check_attention(attention: object) -> None:
    """Raises ValueError unless `attention` is a built-in layer's name, a class or a function."""
    if isinstance(attention, type | functools.partial) or inspect.isroutine(attention):
        return
    if not (isinstance(attention, str) and attention in BUILT_IN_ATTENTION):
        given = f"{type(attention).__name__}(...)" if callable(attention) else repr(attention)
        raise ValueError(
            f"attention={given} must be one of {', '.join(BUILT_IN_ATTENTION)}, or the class of "
            "your own layer and not an instance. To set a field of it, use functools.partial"
        )


def attention_settings(owner: AttentionSettings, attention: AttentionLike | None = None) -> Values:
    """Returns the keyword arguments with which a block builds its attention layer.

    If `attention` is a `functools.partial`, the keywords that it already sets are left out.
    Otherwise the block's values would silently override the user's.
    """
    fixed = attention.keywords if isinstance(attention, functools.partial) else {}
    names = (*DenseSettings.__annotations__, *AttentionSettings.__annotations__)
    return {name: getattr(owner, name) for name in names if name not in fixed}


def block_settings(network: NetworkSettings) -> Values:
    """Returns the keyword arguments with which a network builds its blocks."""
    mlp = {name: getattr(network, name) for name in BlockSettings.__annotations__}
    return attention_settings(network) | mlp


def attention_specs(
    layer: AttentionSettings, kind: str, d: int, d_p: int, out_features: int | None = None
) -> DenseSpecs:
    """Returns the specs of the query, key, value and output projections.

    `d` is the number of features of x, and `d_p` that of the positional encodings P.
    """
    source = {"positional": d_p, "hybrid": d + d_p}.get(kind, d)
    values = value_features(layer.num_heads, layer.qkv_features, d)
    default = source if layer.qkv_features is None else values // layer.num_heads
    keys = layer.num_heads * (layer.key_features or default)
    sized_by_p = layer.qkv_features is None and layer.key_features is None and source > 4 * d
    if sized_by_p and 2 * source * keys > _MANY_PARAMETERS:
        warnings.warn(
            f"P has {d_p} features and x only {d}, so the queries and keys take "
            f"{2 * source * keys:,} parameters. Make P narrower, as with "
            "sinusoidal_positions(N, features=...), or set key_features.",
            stacklevel=2,
        )

    key_init = layer.kernel_init or _paper_query_key_init
    value_init = layer.kernel_init or nn.initializers.xavier_uniform()
    bias_init = layer.bias_init or nn.initializers.zeros
    out_inits = layer.out_kernel_init or value_init, layer.out_bias_init or bias_init
    return {
        "query": DenseSpec(source, keys, key_init, bias_init),
        "key": DenseSpec(source, keys, key_init, bias_init),
        "value": DenseSpec(d, values, value_init, bias_init),
        "out": DenseSpec(values, out_features or d, *out_inits),
    }


def value_features(num_heads: int, qkv_features: int | None, d: int) -> int:
    """Returns the total width of the values over all heads, which `num_heads` must divide."""
    total = d if qkv_features is None else qkv_features
    if num_heads < 1:
        raise ValueError(f"num_heads={num_heads} must be at least 1")
    if total < 1 or total % num_heads:
        raise ValueError(f"num_heads={num_heads} must divide the width of the values, {total}")
    return total


def block_specs(block: BlockSettings, d: int) -> DenseSpecs:
    """Returns the specs of a block's MLP, for x with d features."""
    hidden = widths(d if block.mlp_features is None else block.mlp_features)
    names = [*(f"hidden_{index}" for index in range(len(hidden))), "out"]
    sizes = zip(names, [2 * d, *hidden], [*hidden, d], strict=True)
    return {name: _paper_dense(block, fan_in, fan_out) for name, fan_in, fan_out in sizes}


def network_specs(network: NetworkSettings, d: int) -> DenseSpecs:
    """Returns the specs of the Dense layers before and after the blocks."""
    return {
        "encoder": _paper_dense(network, d, network.features),
        "decoder": _paper_dense(network, network.features, network.out_features),
    }


def widths(mlp_features: int | Sequence[int]) -> list[int]:
    """Returns an MLP's hidden widths as a list, given one integer or a sequence of them."""
    values = np.atleast_1d(mlp_features)
    if values.size and (values.ndim > 1 or values.dtype.kind not in "iu" or values.min() < 1):
        raise ValueError(f"mlp_features={mlp_features} must be one positive integer, or several")
    return values.tolist()


def linen_dense(owner: DenseSettings, specs: DenseSpecs) -> DenseByName:
    """Builds a Linen Dense for each spec. Call it inside a compact method of `owner`."""
    return {
        name: nn.Dense(
            spec.out_features,
            use_bias=owner.use_bias,
            dtype=owner.dtype,
            param_dtype=owner.param_dtype,
            precision=owner.precision,
            kernel_init=placed(spec.kernel_init),
            bias_init=placed(spec.bias_init),
            promote_dtype=operands,
            dot_general=product_by_rows,
            name=name,
        )
        for name, spec in specs.items()
    }


def operands(*arrays: Array, dtype: Dtype | None = None, inexact: bool = True) -> list[Array]:
    """Casts a Dense layer's input, kernel and bias to one dtype.

    This function is passed to the layer as `promote_dtype`. It casts to `dtype`, or by default to
    the input's dtype. On a mesh with Explicit axes (see `sharding.py`), it also replicates the
    parameters and the input's feature axis, so that JAX can infer the sharding of their product.
    """
    x, kernel, bias = arrays
    cast = operator.methodcaller("astype", dtype or stream_dtype(x, kernel.dtype))
    return [gather(cast(jnp.asarray(x)), 1), *replicate(jax.tree.map(cast, (kernel, bias)))]


def product_by_rows(x: jax.Array, kernel: jax.Array, axes: Tree, **options: Tree) -> jax.Array:
    """A `dot_general` that flattens the leading axes of x into one before it multiplies.

    XLA's CPU backend computes the gradient of this two-dimensional product three times as fast as
    that of the same product with several leading axes.
    """
    mesh = jax.typeof(x).sharding.mesh
    if x.ndim < 3 or mesh.auto_axes or mesh.explicit_axes:  # Flattening would merge sharded axes.
        return jax.lax.dot_general(x, kernel, axes, **options)
    rows = jax.lax.dot_general(jax.lax.collapse(x, 0, -1), kernel, _MATMUL_DIMENSIONS, **options)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


def placed(init: Initializer) -> Initializer:
    """Wraps an initialiser so that, on an Explicit mesh, it shards the parameter as annotated.

    On such a mesh Linen checks the annotation of `nn.with_partitioning`, but does not apply it.
    """

    def placed_init(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> Tree:
        param: Tree = init(key, shape, dtype)
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        if not explicit or type(param) is not nn.Partitioned:
            return param
        spec = jax.P(*(name if name in explicit else None for name in param.names))
        return param.replace_boxed(jax.sharding.reshard(param.value, spec))

    return placed_init


def stream_dtype(x: Array, fallback: Dtype) -> Dtype:
    """Returns the dtype of x if that is a float type, such as bfloat16, or else `fallback`."""
    return jax.dtypes.result_type(x) if jnp.issubdtype(x.dtype, jnp.floating) else fallback


def _paper_dense(owner: AttentionSettings, fan_in: int, fan_out: int) -> DenseSpec:
    paper_init = _uniform_within(1 / math.sqrt(fan_in))
    bias_init = owner.bias_init or (nn.initializers.zeros if owner.kernel_init else paper_init)
    return DenseSpec(fan_in, fan_out, owner.kernel_init or paper_init, bias_init)


def _paper_query_key_init(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> jax.Array:
    """The paper's initialiser for Wq and Wk: Xavier uniform, with the fan-out doubled.

    The fan-out is doubled because the paper initialises Wq and Wk together, as one fused matrix.
    """
    fan_in, fan_out = shape
    return _uniform_within(math.sqrt(6 / (fan_in + 2 * fan_out)))(key, shape, dtype)


def _uniform_within(bound: float) -> Initializer:
    def init(key: jax.Array, shape: Shape, dtype: Dtype = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init
