"""The attention layer in Linen, and the function that it shares with its NNX twin."""

import functools
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.cache import Cache, keys_on_the_query_side
from posjax.layers.dense import AttentionSettings, DenseByName, attention_specs, linen_dense
from posjax.layers.encodings import append_positions, rotate_by_position
from posjax.layers.fast.tiled import tiled_attention
from posjax.layers.formula import attention_layer
from posjax.layers.functional import whole_weights
from posjax.layers.inputs import Inputs, read_inputs
from posjax.layers.masks import clear_padding
from posjax.layers.sharding import spec_of, with_spec
from posjax.types import Array


def apply_attention(
    layer: AttentionSettings,
    kind: str,
    dense: DenseByName,
    inputs: Inputs,
    dropout_rng: jax.Array | None,
    cache: Cache | None,
    sow: Callable[[jax.Array], object] | None,
) -> tuple[jax.Array, Cache | None]:
    """Runs `attention_layer` with all of a call's options, and adds x to the cache."""
    x, p, p_query, rules = inputs
    heads = (*x.shape[:-2], layer.num_heads)
    rules = rules.with_dropout(layer.dropout_rate, dropout_rng, heads, layer.broadcast_dropout)
    if kind != "positional":
        p = append_positions(x, p) if kind == "hybrid" else x
    if cache is not None:
        rules = rules.replace(rows=cache.position + rules.rows, is_causal=True)
        p_query = cache.next_rows(p, x.shape[-2])
    dtype = layer.dtype or x.dtype
    p_query, p = (p if p_query is None else p_query).astype(dtype), p.astype(dtype)

    def attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        nonlocal cache
        if kind == "rope":
            query, key = rotate_by_position(query), rotate_by_position(key)
        if cache is None:
            value = clear_padding(value, rules.real_keys(), 2)  # Large padding may have overflowed.
        else:
            cache = cache.append(value, rules)
            value = cache.values.astype(value.dtype)
        if sow is not None:
            sow(whole_weights(query, key, rules, layer.precision))
        elif cache is not None and x.shape[-2] == 1:
            query, key = keys_on_the_query_side(dense["key"], query, p)
        return tiled_attention(query, key, value, rules, layer.precision)

    output = attention_layer(dense, x, p_query, p, layer.num_heads, attention)
    return output, cache


class _Attention(nn.Module):
    """Attention over `x`, with queries and keys read from what a subclass's `kind` says."""

    kind: ClassVar[str]

    num_heads: int
    qkv_features: int | None = None
    out_features: int | None = None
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
        dropout_rng: jax.Array | None = None,
    ) -> jax.Array:
        """Mixes the nodes of x.

        Args:
            x: [..., N, d]. In decoding, only the next nodes: a prompt, or one node.
            p: [N, d_p], or [..., N, d_p] for each example. Always all N rows.
            mask: True or 1 where a query may attend; broadcasts to [..., H, M, N].
            p_query: the positions that ask, [M, d_p] or [..., M, d_p]; `p` by default.
            bias: added to the logits; broadcasts like `mask`.
            is_causal: whether query i attends to nodes 0 to i only. Decoding always does.
            deterministic: True turns dropout off. With dropout, give it here or to the module.
            dropout_rng: a key to use in place of the "dropout" stream.

        Returns:
            [..., M, out_features], where M is the number of rows of `p_query`, or of x.
        """
        inputs = read_inputs(self, self.kind, x, p, mask, p_query, bias, is_causal)
        x, p = inputs.x, inputs.p
        specs = attention_specs(self, self.kind, x.shape[-1], p.shape[-1], self.out_features)
        if not drops_weights(self, deterministic):
            dropout_rng = None
        elif dropout_rng is None:
            dropout_rng = self.make_rng("dropout")
        sow = functools.partial(self.sow, "intermediates", "attention_weights")

        output, cache = apply_attention(
            self,
            self.kind,
            linen_dense(self, specs),
            inputs,
            dropout_rng,
            self._cache(x, p.shape[-2], specs["value"].out_features) if self.decode else None,
            sow if self.is_mutable_collection("intermediates") else None,
        )
        if cache is not None:
            self.put_variable("cache", "cached_value", cache.values)
            self.put_variable("cache", "cache_index", cache.position)
        return output

    @nn.nowrap
    def _cache(self, x: jax.Array, num_nodes: int, value_features: int) -> Cache | None:
        """Returns the stored cache. As in Flax, the call that makes one does not decode."""
        names = "cached_value", "cache_index"
        if self.has_variable("cache", "cached_value"):
            return Cache(*(self.get_variable("cache", name) for name in names))
        if x.shape[-2] != num_nodes:
            raise ValueError(f"there is no cache yet: `init` on all {num_nodes} nodes makes one")
        dtype = self.dtype or x.dtype
        empty = Cache.empty(x.shape[:-1], self.num_heads, value_features, dtype)
        values = with_spec(empty.values, (*spec_of(x)[:-2], None, None, None), like=x)
        for name, array in zip(names, (values, empty.position), strict=True):
            self.put_variable("cache", name, array)
        return None


class PositionalAttention(_Attention):
    """Attention whose weights come from the positional encodings P alone.

        A_h = softmax((P Wq_h)(P Wk_h)^T / sqrt(d_k))
        out = concat_h(A_h X Wv_h) Wo

    A is computed once for the whole batch. It is sown as `intermediates/attention_weights`
    whenever that collection is mutable.

    Args:
        num_heads: H.
        qkv_features: width of Q, K and V over all heads, as in Flax. The default is the
            paper's: V as wide as x, and each head's Q and K as wide as P.
        out_features: width of the output; that of x by default.
        key_features: d_k, the width of one head's Q and K, where it should differ from V's.
        use_bias: without biases the layer is linear in x.
        dtype: of the products and the output; that of x by default. Softmax stays in float32.
        param_dtype: of the parameters.
        precision: of every product.
        kernel_init: for all four matrices; the paper's Xavier scheme by default.
        dropout_rate: the chance that an attention weight is dropped.
        decode: whether a call takes the next nodes, and keep the values in the "cache" collection.
        deterministic: True turns dropout off. With dropout, give it here or to the call.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: for Wo, in place of `kernel_init`.
        bias_init: for all four biases; zeros by default.
        out_bias_init: for Wo's bias, in place of `bias_init`.

    Example:
        >>> x, p = jnp.ones((5, 9, 16)), jnp.eye(9)
        >>> layer = PositionalAttention(num_heads=2)
        >>> variables = layer.init(jax.random.key(0), x, p)
        >>> layer.apply(variables, x, p, is_causal=True).shape
        (5, 9, 16)
    """

    kind = "positional"


class StandardAttention(_Attention):
    """Self-attention: Q and K read the stream."""

    kind = "standard"


class RotaryAttention(_Attention):
    """Self-attention with Q and K rotated by the node's index (RoPE)."""

    kind = "rope"


class HybridAttention(_Attention):
    """Q and K read the stream and P side by side."""

    kind = "hybrid"


ATTENTION_TYPES: dict[str, type[_Attention]] = {
    module.kind: module
    for module in (PositionalAttention, StandardAttention, RotaryAttention, HybridAttention)
}


def drops_weights(module: AttentionSettings, deterministic: bool | None) -> bool:
    """Says whether dropout is on in this call."""
    return module.dropout_rate > 0 and not nn.merge_param(
        "deterministic", module.deterministic, deterministic
    )
