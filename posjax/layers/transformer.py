"""The paper's block, and the network that stacks it."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers import initializers
from posjax.layers.attention import ATTENTION_TYPES, check_shapes, stream_dtype


class TransformerBlock(nn.Module):
    """One layer of the paper: MLP(concat(X, attention(X, P))), as wide as its input.

    There is no normalisation or dropout.

    Attributes:
        num_heads: attention heads.
        mlp_features: hidden width of the ReLU MLP, or one width per hidden layer;
            that of x by default.
        attention: what Q and K read: "positional" (P), "standard" (the stream), "rope"
            (the stream, rotated by position) or "hybrid" (both).
        residual: whether to add X to the result, which the paper does not.
        kernel_init: for every matrix, with biases then starting at zero; the paper's
            scheme by default.

    The other attributes are those of `PositionalAttention`.
    """

    num_heads: int = 2
    mlp_features: int | Sequence[int] | None = None
    attention: str = "positional"
    residual: bool = False
    qkv_features: int | None = None
    key_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: jax.Array, p: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Maps x [..., N, d] and p [N, d_p] to [..., N, d]."""
        if self.attention not in ATTENTION_TYPES:
            raise ValueError(
                f"attention={self.attention!r} must be one of {', '.join(ATTENTION_TYPES)}"
            )
        attention = ATTENTION_TYPES[self.attention](
            num_heads=self.num_heads,
            qkv_features=self.qkv_features,
            key_features=self.key_features,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            kernel_init=self.kernel_init,
            name="attention",
        )
        hidden = jnp.concatenate([x, attention(x, p, mask)], axis=-1)
        widths = x.shape[-1] if self.mlp_features is None else self.mlp_features
        for index, features in enumerate([widths] if isinstance(widths, int) else widths):
            hidden = nn.relu(_dense(self, f"hidden_{index}", features, hidden))
        update = _dense(self, "out", x.shape[-1], hidden)
        return x.astype(update.dtype) + update if self.residual else update


class PositionalTransformer(nn.Module):
    """The paper's network: Dense, `num_layers` blocks that all read one P, Dense.

    The defaults are the paper's for lists of 8 values. With positional attention and no
    biases, f(c x) = c f(x) for every c > 0.

    >>> x, p = jnp.ones((5, 9, 1)), jnp.eye(9)
    >>> model = PositionalTransformer()
    >>> model.apply(model.init(jax.random.key(0), x, p), x, p).shape
    (5, 9, 1)

    Attributes:
        num_layers: blocks.
        features: width of the stream.
        out_features: outputs per node.

    The other attributes are those of `TransformerBlock`. P never enters the stream:
    append it to x where a baseline needs it there, as the paper's standard model does.
    """

    num_layers: int = 4
    features: int = 64
    out_features: int = 1
    num_heads: int = 2
    mlp_features: int | Sequence[int] | None = None
    attention: str = "positional"
    residual: bool = False
    qkv_features: int | None = None
    key_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: jax.Array, p: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Maps x [..., N, d] and p [N, d_p] to [..., N, out_features]."""
        check_shapes(x, p, mask, self.num_heads)
        x = _dense(self, "encoder", self.features, x)
        for index in range(self.num_layers):
            x = TransformerBlock(
                num_heads=self.num_heads,
                mlp_features=self.mlp_features,
                attention=self.attention,
                residual=self.residual,
                qkv_features=self.qkv_features,
                key_features=self.key_features,
                use_bias=self.use_bias,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                kernel_init=self.kernel_init,
                name=f"layer_{index}",
            )(x, p, mask)
        return _dense(self, "decoder", self.out_features, x)


def _dense(
    owner: TransformerBlock | PositionalTransformer, name: str, features: int, x: jax.Array
) -> jax.Array:
    """Applies a Dense with its owner's settings."""
    paper_init = initializers.paper_dense(x.shape[-1])
    return nn.Dense(
        features,
        use_bias=owner.use_bias,
        dtype=owner.dtype or stream_dtype(x, owner.param_dtype),
        param_dtype=owner.param_dtype,
        precision=owner.precision,
        kernel_init=owner.kernel_init or paper_init,
        bias_init=nn.initializers.zeros if owner.kernel_init else paper_init,
        name=name,
    )(x)
