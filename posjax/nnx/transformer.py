"""The paper's Transformer block, and the network of such blocks, in NNX."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

from posjax.layers.dense import (
    AttentionLike,
    attention_settings,
    block_settings,
    block_specs,
    check_attention,
    network_specs,
)
from posjax.layers.fast.self_folding import apply_by_folding, gains_by_folding
from posjax.layers.formula import block_mlp
from posjax.layers.inputs import check_attended, read_inputs
from posjax.nnx.attention import ATTENTION_TYPES, Attention
from posjax.nnx.base import AttentionOwner, check_features
from posjax.nnx.weights import linen_variables
from posjax.types import Array


@dataclasses.dataclass(eq=False, repr=False)
class TransformerBlock(AttentionOwner):
    """`posjax.TransformerBlock` in NNX: MLP(concat(X, attention(X, P))).

    Args:
        in_features: width of x, and of the output.
        position_features: width of P.
        num_heads: the number of attention heads.
        rngs: the random streams for the initial parameters and for dropout.
        mlp_features: the hidden width of the MLP, or one width per hidden layer. By default there
            is one hidden layer, as wide as x.
        attention: "positional", "standard", "rope" or "hybrid", as in Linen. For a layer of your
            own, give its class or a `functools.partial` of it. The block builds and calls your
            layer with the same arguments as `posjax.nnx.PositionalAttention`.
        residual: whether to add X to the result.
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
        kernel_init: the initialiser of every matrix. The default is that of the Linen module.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively. Call `init_cache` first, and then pass only the
            new nodes to each call.
        deterministic: True turns dropout off. `train()` and `eval()` set it.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of every bias.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.

    Example:
        >>> block = TransformerBlock(16, 9, residual=True, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((5, 9, 16)), jnp.eye(9)).shape
        (5, 9, 16)
    """

    in_features: int
    position_features: int
    num_heads: int = 2
    _: dataclasses.KW_ONLY
    mlp_features: int | Sequence[int] | None = None
    attention: dataclasses.InitVar[AttentionLike] = "positional"
    residual: bool = False

    def __post_init__(self, rngs: nnx.Rngs, attention: AttentionLike) -> None:
        check_attention(attention)
        build = ATTENTION_TYPES[attention] if isinstance(attention, str) else attention
        sizes = self.in_features, self.position_features
        layer = build(*sizes, **attention_settings(self, attention), rngs=rngs)
        self.attention = layer  # type: ignore[attr-defined]  # The same name as in Linen.
        self._build(block_specs(self, self.in_features), rngs)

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
        rngs: nnx.Rngs | None = None,
        sow_weights: bool = False,
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, d].

        The arguments are those of `PositionalAttention`, except that `p_query` needs N rows.
        """
        layer = self._layer()
        # The inputs are checked against a built-in layer's own settings. A user's layer may not
        # have those attributes, so in that case the block's settings are used.
        settings, kind = (
            (layer, layer.kind) if isinstance(layer, Attention) else (self, type(layer))
        )
        inputs = read_inputs(settings, kind, x, p, mask, p_query, bias, is_causal, in_block=True)
        attended = inputs.pass_to(
            layer, deterministic=deterministic, rngs=rngs, sow_weights=sow_weights
        )
        return block_mlp(self._dense(), inputs.x, check_attended(attended, inputs.x), self.residual)

    def init_cache(self, input_shape: tuple[int, ...], dtype: Dtype = jnp.float32) -> None:
        """Makes an empty cache for decoding.

        `input_shape` is the shape [..., N, d] of the whole input, with all N nodes that will be
        decoded.
        """
        self._layer().init_cache(input_shape, dtype)

    def _layer(self) -> Attention:
        return self.attention  # type: ignore[attr-defined]


@dataclasses.dataclass(eq=False, repr=False)
class PositionalTransformer(AttentionOwner):
    """`posjax.PositionalTransformer` in NNX: a Dense layer, the blocks, and another Dense.

    Args:
        in_features: width of x.
        position_features: width of P.
        num_heads: the number of attention heads.
        rngs: the random streams for the initial parameters and for dropout.
        num_layers: the number of blocks.
        features: the number of features that each node has between the blocks.
        out_features: the number of outputs for each node.
        mlp_features: hidden width of each block's MLP, or one width per hidden layer.
        attention: "positional", "standard", "rope" or "hybrid", as in Linen. For a layer of your
            own, give its class or a `functools.partial` of it. The block builds and calls your
            layer with the same arguments as `posjax.nnx.PositionalAttention`.
        residual: whether each block adds its input to its result.
        folded: whether to multiply consecutive weight matrices together before applying them to x,
            whenever that is faster. The result is the same up to rounding. With False, each block
            and each Dense layer is called as an ordinary submodule.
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
        kernel_init: the initialiser of every matrix. The default is that of the Linen module.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively. Call `init_cache` first, and then pass only the
            new nodes to each call.
        deterministic: True turns dropout off. `train()` and `eval()` set it.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of every bias.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.

    Example:
        >>> model = PositionalTransformer(1, 9, num_layers=1, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((5, 9, 1)), jnp.eye(9)).shape
        (5, 9, 1)
    """

    in_features: int
    position_features: int
    num_heads: int = 2
    _: dataclasses.KW_ONLY
    num_layers: int = 4
    features: int = 64
    out_features: int = 1
    mlp_features: int | Sequence[int] | None = None
    attention: AttentionLike = "positional"
    residual: bool = False
    folded: bool = True

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        sizes, settings = (self.features, self.position_features), block_settings(self)
        for index in range(self.num_layers):
            block = TransformerBlock(*sizes, attention=self.attention, **settings, rngs=rngs)
            setattr(self, f"layer_{index}", block)
        self._build(network_specs(self, self.in_features), rngs)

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
        rngs: nnx.Rngs | None = None,
        sow_weights: bool = False,
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features]. See `TransformerBlock` for the options."""
        inputs = read_inputs(
            self, self.attention, x, p, mask, p_query, bias, is_causal, in_block=True
        )
        check_features("x", inputs.x, self.in_features)
        if not (sow_weights or self._cannot_fold(deterministic)):
            params = linen_variables(self)["params"]
            if gains_by_folding(self, params, inputs):
                return apply_by_folding(self, params, inputs)

        x = self._dense()["encoder"](inputs.x)
        options = {"deterministic": deterministic, "rngs": rngs, "sow_weights": sow_weights}
        for block in self._blocks():
            x = inputs._replace(x=x).pass_to(block, **options)
        return self._dense()["decoder"](x)

    def init_cache(self, input_shape: tuple[int, ...], dtype: Dtype = jnp.float32) -> None:
        """Makes empty caches for decoding.

        `input_shape` is the shape [..., N, d] of the whole input, with all N nodes that will be
        decoded.
        """
        for block in self._blocks():
            block.init_cache(input_shape, dtype)

    def _blocks(self) -> list[TransformerBlock]:
        return [getattr(self, f"layer_{index}") for index in range(self.num_layers)]

    def _cannot_fold(self, deterministic: bool | None) -> bool:
        """Says whether the blocks must be called one by one, because folding would be wrong.

        That is the case if an attention layer decodes or applies dropout, if the user supplied
        their own attention layer, or if the user replaced a submodule with one of another type.
        """
        if not isinstance(self.attention, str):
            return True
        own_types = {type(self), TransformerBlock, ATTENTION_TYPES[self.attention], nnx.Linear}
        modules = [module for _, module in nnx.iter_modules(self)]
        layers = [module for module in modules if isinstance(module, Attention)]
        return not own_types.issuperset(map(type, modules)) or any(
            layer.decode or layer.drops_weights(deterministic) for layer in layers
        )
