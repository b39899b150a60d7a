"""The paper's Transformer block, the network of such blocks, and a GPT-style block, in Linen."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.attention import ATTENTION_TYPES, PositionalAttention, drops_weights
from posjax.layers.dense import (
    AttentionLike,
    attention_settings,
    block_settings,
    block_specs,
    linen_dense,
    network_specs,
    operands,
)
from posjax.layers.fast.self_folding import apply_by_folding, gains_by_folding
from posjax.layers.formula import block_mlp
from posjax.layers.inputs import check_attended, read_inputs
from posjax.types import Array

SMALL_NORMAL = nn.initializers.normal(0.02)


class TransformerBlock(nn.Module):
    """One layer of the paper's model: MLP(concat(X, attention(X, P))).

    The output is as wide as the input. The block has no normalisation layer.

    Args:
        num_heads: the number of attention heads.
        mlp_features: the hidden width of the ReLU MLP, or one width per hidden layer. By default
            there is one hidden layer, as wide as x.
        attention: the attention layer. The name of a built-in layer says what the queries and keys
            are computed from: "positional" (P), "standard" (x), "rope" (x, rotated by position) or
            "hybrid" (both x and P). For a layer of your own, give its class or a
            `functools.partial` of the class. The block builds and calls your layer in the same way
            as `PositionalAttention`.
        residual: whether to add the block's input to its output. The paper does not.
        qkv_features: the total width of the queries, keys and values over all heads, as in Flax.
            The default follows the paper: the values of all heads together are as wide as x, and
            each head's queries and keys are as wide as the array that they are computed from, which
            is P in positional attention.
        key_features: the width d_k of one head's queries and keys. If it is given, `qkv_features`
            sets only the width of the values.
        use_bias: whether the Dense layers have biases.
        dtype: the dtype of the computation and the output. By default it is that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of every matrix. If it is given, biases start at zero. By
            default, both matrices and biases are initialised as in the paper.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively from a cache, as in `PositionalAttention`.
        deterministic: True turns dropout off. If `dropout_rate` is above 0, it must be given either
            here or in the call.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of every bias.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.

    Example:
        >>> x, p = jnp.ones((5, 9, 16)), jnp.eye(9)
        >>> block = TransformerBlock(mlp_features=(32, 32), residual=True)
        >>> block.apply(block.init(jax.random.key(0), x, p), x, p).shape
        (5, 9, 16)
    """

    num_heads: int = 2
    mlp_features: int | Sequence[int] | None = None
    attention: AttentionLike = "positional"
    residual: bool = False
    qkv_features: int | None = None
    key_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None
    dropout_rate: float = 0.0
    decode: bool = False
    deterministic: bool | None = None
    broadcast_dropout: bool = True
    out_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    out_bias_init: Initializer | None = None

    @nn.compact
    def __call__(
        self,
        x: Array,
        p: Array,
        mask: Array | None = None,
        *,
        p_query: Array | None = None,
        bias: Array | None = None,
        is_causal: bool = False,
        deterministic: bool | None = None,
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, d].

        The arguments are those of `PositionalAttention`, except that `p_query` needs N rows.
        """
        inputs = read_inputs(
            self, self.attention, x, p, mask, p_query, bias, is_causal, in_block=True
        )
        attention = _build_attention(self.attention, **attention_settings(self, self.attention))
        attended = check_attended(inputs.pass_to(attention, deterministic=deterministic), inputs.x)
        dense = linen_dense(self, block_specs(self, inputs.x.shape[-1]))
        return block_mlp(dense, inputs.x, attended, self.residual)


class PositionalTransformer(nn.Module):
    """The paper's network: a Dense layer, `num_layers` blocks, and another Dense layer.

    Every block is given the same positional encodings P. The default sizes are those that the paper
    uses for lists of 8 values. With positional attention and no biases, the network f is
    scale-equivariant: f(c x) = c f(x) for every c > 0.

    P is used only by the attention, and is never added to x. For a baseline that needs positions in
    its input, such as the paper's standard model, concatenate P to x yourself.

    Args:
        num_layers: the number of blocks.
        features: the number of features that each node has between the blocks.
        out_features: the number of outputs for each node.
        num_heads: the number of attention heads.
        mlp_features: hidden width of each block's MLP, or one width per hidden layer.
        attention: "positional", "standard", "rope", "hybrid", or the class of your own layer, as
            in `TransformerBlock`.
        residual: whether each block adds its input to its result.
        qkv_features: the total width of the queries, keys and values over all heads, as in Flax.
            The default follows the paper: the values of all heads together are as wide as x, and
            each head's queries and keys are as wide as the array that they are computed from, which
            is P in positional attention.
        key_features: the width d_k of one head's queries and keys. If it is given, `qkv_features`
            sets only the width of the values.
        use_bias: whether the Dense layers have biases.
        dtype: the dtype of the computation and the output. By default it is that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product with the nodes' features.
        kernel_init: the initialiser of every matrix. If it is given, biases start at zero. By
            default, both matrices and biases are initialised as in the paper.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively from a cache, as in `PositionalAttention`.
        deterministic: True turns dropout off. If `dropout_rate` is above 0, it must be given either
            here or in the call.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of every bias.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.
        folded: whether to multiply consecutive weight matrices together before applying them to x,
            whenever that is faster. The result is the same up to rounding. With False, each block
            and each Dense layer is called as an ordinary submodule.

    Example:
        >>> x, p = jnp.ones((5, 9, 1)), jnp.eye(9)
        >>> model = PositionalTransformer()
        >>> model.apply(model.init(jax.random.key(0), x, p), x, p).shape
        (5, 9, 1)
    """

    num_layers: int = 4
    features: int = 64
    out_features: int = 1
    num_heads: int = 2
    mlp_features: int | Sequence[int] | None = None
    attention: AttentionLike = "positional"
    residual: bool = False
    qkv_features: int | None = None
    key_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None
    dropout_rate: float = 0.0
    decode: bool = False
    deterministic: bool | None = None
    broadcast_dropout: bool = True
    out_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    out_bias_init: Initializer | None = None
    folded: bool = True

    @nn.compact
    def __call__(
        self,
        x: Array,
        p: Array,
        mask: Array | None = None,
        *,
        p_query: Array | None = None,
        bias: Array | None = None,
        is_causal: bool = False,
        deterministic: bool | None = None,
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features]. See `TransformerBlock` for the options."""
        inputs = read_inputs(
            self, self.attention, x, p, mask, p_query, bias, is_causal, in_block=True
        )
        cannot_fold = (
            self.is_initializing()
            or self.is_mutable_collection("intermediates")
            or self.decode
            or drops_weights(self, deterministic)
        )
        params = self.variables.get("params", {})
        if not cannot_fold and gains_by_folding(self, params, inputs):
            return apply_by_folding(self, params, inputs)

        dense = linen_dense(self, network_specs(self, inputs.x.shape[-1]))
        x = dense["encoder"](inputs.x)
        for index in range(self.num_layers):
            block = TransformerBlock(
                attention=self.attention, **block_settings(self), name=f"layer_{index}"
            )
            x = inputs._replace(x=x).pass_to(block, deterministic=deterministic)
        return dense["decoder"](x)


class CausalBlock(nn.Module):
    """The GPT-style block of the paper's k-hop experiment.

    It has causal attention and then a GELU MLP, each with a residual connection, and no LayerNorm.

    Attributes:
        attention: the attention layer, as in `TransformerBlock`.
    """

    num_heads: int
    mlp_features: int
    attention: AttentionLike = "positional"
    use_bias: bool = True
    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array, p: jax.Array) -> jax.Array:
        """Maps x [..., N, d] and p [N, d_p] to [..., N, d]. No node attends to a later one."""
        settings = PositionalAttention(
            num_heads=self.num_heads,
            qkv_features=x.shape[-1],
            use_bias=self.use_bias,
            precision=self.precision,
            kernel_init=SMALL_NORMAL,
            # This module is never called. It only supplies the settings, with their defaults, for
            # the attention layer that is built below.
            parent=None,
        )
        attention = _build_attention(self.attention, **attention_settings(settings, self.attention))
        dense = functools.partial(
            nn.Dense,
            use_bias=self.use_bias,
            precision=self.precision,
            kernel_init=SMALL_NORMAL,
            promote_dtype=operands,
        )
        deterministic = not self.has_rng("dropout")
        x += check_attended(attention(x, p, None, is_causal=True, deterministic=deterministic), x)
        hidden = nn.gelu(dense(self.mlp_features, name="hidden")(x))
        return x + dense(x.shape[-1], name="out")(hidden)


def _build_attention(attention: AttentionLike, **settings: Any) -> nn.Module:
    """Builds a block's attention layer. Call it inside the block's compact method."""
    build = ATTENTION_TYPES[attention] if isinstance(attention, str) else attention
    return build(**settings, name="attention")
