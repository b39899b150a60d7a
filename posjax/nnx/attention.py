"""Attention and learned positions, in NNX."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from posjax.layers.attention import apply_attention
from posjax.layers.cache import Cache
from posjax.layers.dense import attention_specs, value_features
from posjax.layers.encodings import unit_rows
from posjax.layers.inputs import read_inputs
from posjax.nnx.base import AttentionOwner, check_features
from posjax.types import Array


@dataclasses.dataclass(eq=False, repr=False)
class Attention(AttentionOwner):
    """Attention over `x`, with queries and keys read from what a subclass's `kind` says."""

    kind: ClassVar[str]

    in_features: int
    position_features: int
    num_heads: int
    _: dataclasses.KW_ONLY
    out_features: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        sizes = self.in_features, self.position_features, self.out_features
        self._build(attention_specs(self, self.kind, *sizes), rngs)
        self.dropout_rngs = rngs.dropout.fork() if self.dropout_rate > 0 else None
        self.cached_value: nnx.Cache | None = nnx.data(None)
        self.cache_index: nnx.Cache | None = nnx.data(None)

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
        """Mixes the nodes of x.

        Args:
            x: [..., N, d]. In decoding, only the next nodes: a prompt, or one node.
            p: [N, d_p], or [..., N, d_p] for each example. Always all N rows.
            mask: True or 1 where a query may attend; broadcasts to [..., H, M, N].
            p_query: the positions that ask, [M, d_p] or [..., M, d_p]; `p` by default.
            bias: added to the logits; broadcasts like `mask`.
            is_causal: whether query i attends to nodes 0 to i only. Decoding always does.
            deterministic: True turns dropout off; the module's attribute by default.
            rngs: for dropout, in place of the module's own stream.
            sow_weights: whether to sow `attention_weights`, for `nnx.capture` to collect.

        Returns:
            [..., M, out_features], where M is the number of rows of `p_query`, or of x.
        """
        inputs = read_inputs(self, self.kind, x, p, mask, p_query, bias, is_causal)
        check_features("x", inputs.x, self.in_features)
        check_features("p", inputs.p, self.position_features)
        dropout_rng = None
        if self.drops_weights(deterministic):
            stream = self.dropout_rngs if rngs is None else rngs.dropout
            if stream is None:
                raise ValueError("this module was built without dropout, so the call needs `rngs`")
            dropout_rng = stream()
        sow = functools.partial(self.sow, nnx.Intermediate, "attention_weights")

        output, cache = apply_attention(
            self,
            self.kind,
            self._dense(),
            inputs,
            dropout_rng,
            Cache(*(part[...] for part in self._cache())) if self.decode else None,
            sow if sow_weights else None,
        )
        if cache is not None:
            for variable, array in zip(self._cache(), cache, strict=True):
                variable.set_value(array)
        return output

    def init_cache(self, input_shape: tuple[int, ...], dtype: Dtype = jnp.float32) -> None:
        """Makes an empty cache, for an x that will grow to `input_shape`, [..., N, d]."""
        features = value_features(self.num_heads, self.qkv_features, self.in_features)
        empty = Cache.empty(input_shape[:-1], self.num_heads, features, dtype)
        self.cached_value, self.cache_index = map(nnx.Cache, empty)

    def drops_weights(self, deterministic: bool | None) -> bool:
        """Says whether dropout is on in a call with this argument."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if self.dropout_rate > 0 and deterministic is None:
            raise ValueError(
                f"dropout_rate={self.dropout_rate} needs `deterministic`: give it to the module "
                "or the call, or call train() or eval()"
            )
        return self.dropout_rate > 0 and not deterministic

    def _cache(self) -> tuple[nnx.Cache, nnx.Cache]:
        if self.cached_value is None or self.cache_index is None:
            raise ValueError("there is no cache yet: `init_cache` makes one")
        return self.cached_value, self.cache_index


class PositionalAttention(Attention):
    """`posjax.PositionalAttention` in NNX: attention whose weights come from P alone.

    Args:
        in_features: width of x.
        position_features: width of P.
        num_heads: attention heads.
        rngs: for the parameters, and for dropout.
        out_features: width of the output; that of x by default.
        qkv_features: width of Q, K and V over all heads; the paper's by default.
        key_features: width of one head's Q and K, where it should differ from V's.
        use_bias: False drops every bias.
        dtype: of the products and the output; that of x by default.
        param_dtype: of the parameters.
        precision: of every product.
        kernel_init: for every matrix; as in Linen by default.
        dropout_rate: the chance that an attention weight is dropped.
        decode: whether a call takes the next nodes, after `init_cache`.
        deterministic: True turns dropout off. `train()` and `eval()` set it.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: for the attention's Wo, in place of `kernel_init`.
        bias_init: for every bias.
        out_bias_init: for the bias of the attention's Wo, in place of `bias_init`.

    Example:
        >>> layer = PositionalAttention(16, 9, num_heads=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 9, 16)), jnp.eye(9), is_causal=True).shape
        (5, 9, 16)
    """

    kind = "positional"


class StandardAttention(Attention):
    kind = "standard"


class RotaryAttention(Attention):
    kind = "rope"


class HybridAttention(Attention):
    kind = "hybrid"


ATTENTION_TYPES: dict[str, type[Attention]] = {
    module.kind: module
    for module in (PositionalAttention, StandardAttention, RotaryAttention, HybridAttention)
}


class LearnedPositions(nnx.Module):
    """`posjax.LearnedPositions` in NNX: a trained P.

    Args:
        num_nodes: rows of the table.
        features: its columns.
        rngs: for the table.
        param_dtype: of the table.
        embedding_init: for the table; rows of about unit length by default.

    Example:
        >>> LearnedPositions(9, features=4, rngs=nnx.Rngs(0))().shape
        (9, 4)
    """

    def __init__(
        self,
        num_nodes: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        param_dtype: Dtype = float,
        embedding_init: Initializer | None = None,
    ) -> None:
        init = embedding_init or unit_rows(features)
        self.table = nnx.Param(init(rngs.params(), (num_nodes, features), param_dtype))

    def __call__(self) -> jax.Array:
        """Returns the table, [num_nodes, features]."""
        return self.table[...]
