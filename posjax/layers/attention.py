"""The Linen attention modules, and the function that they share with their NNX versions."""

import functools
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.cache import Cache, absorb_key_projection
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
    """Runs `attention_layer` with masking, dropout and cached decoding.

    This is the forward pass of both the Linen and the NNX attention modules.

    Args:
        layer: the attention module. Only its settings, such as `num_heads`, are used.
        kind: "positional", "standard", "rope" or "hybrid".
        dense: the query, key, value and output projections.
        inputs: the call's arguments, already checked.
        dropout_rng: None turns dropout off.
        cache: when decoding, the value vectors of the earlier nodes. Otherwise it is None.
        sow: if given, it is called with the full matrix of attention weights.

    Returns:
        The output, and the cache with the values of x appended.
    """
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
            # A padded node may hold a finite number so large that the value projection overflowed
            # to infinity. So the padding is cleared again after that projection.
            value = clear_padding(value, rules.real_keys(), 2)
        else:
            cache = cache.append(value, rules)
            value = cache.values.astype(value.dtype)
        if sow is not None:
            sow(whole_weights(query, key, rules, layer.precision))
        elif cache is not None and x.shape[-2] == 1:
            query, key = absorb_key_projection(dense["key"], query, p)
        return tiled_attention(query, key, value, rules, layer.precision)

    output = attention_layer(dense, x, p_query, p, layer.num_heads, attention)
    return output, cache


class _Attention(nn.Module):
    """The base class of the attention modules.

    The values are always computed from x. Each subclass sets `kind`, which selects what the queries
    and keys are computed from: the positional encodings P, x, or both.
    """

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
        """Gives each query a weighted average of the nodes' values, projected to the output.

        Args:
            x: the nodes' features, [..., N, d]. When decoding, pass only the new nodes: a whole
                prompt, or a single node.
            p: the positional encodings, [N, d_p], or [..., N, d_p] if each example has its own.
                Pass all N rows even when decoding.
            mask: True or 1 where a query may attend; broadcasts to [..., H, M, N].
            p_query: the encodings from which the queries are computed, [M, d_p] or [..., M, d_p].
                By default they are `p`.
            bias: added to the logits; broadcasts like `mask`.
            is_causal: whether query i attends only to nodes 0 to i. Decoding is always causal.
            deterministic: True turns dropout off. If `dropout_rate` is above 0, it must be given
                either here or to the constructor.
            dropout_rng: a random key for dropout. By default, a key is drawn from Flax's "dropout"
                RNG stream.

        Returns:
            [..., M, out_features], where M is the number of queries. There is one for each row of
            `p_query` if that is given, and otherwise one for each node of x.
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
        """Returns the stored cache.

        If there is none yet, this creates an empty cache and returns None, so that the call runs
        without decoding. Flax's attention does the same.
        """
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

    The weights A do not depend on x, so they are computed once for the whole batch. They are sown
    as `intermediates/attention_weights` whenever that collection is mutable.

    Args:
        num_heads: the number of heads, H.
        qkv_features: the total width of the queries, keys and values over all heads, as in Flax.
            The default follows the paper: the values of all heads together are as wide as x, and
            each head's queries and keys are as wide as the array that they are computed from, which
            is P in positional attention.
        out_features: the width of the output. By default it is that of x.
        key_features: the width d_k of one head's queries and keys. If it is given, `qkv_features`
            sets only the width of the values.
        use_bias: whether the projections have biases. Without them the layer is linear in x.
        dtype: the dtype of the computation and the output. By default it is that of x. The
            softmax is always computed in at least float32.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of all four projections. By default it is the paper's Xavier
            uniform.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively. Each call then takes only the new nodes, and the
            values of earlier ones are kept in the "cache" collection.
        deterministic: True turns dropout off. If `dropout_rate` is above 0, it must be given either
            here or in the call.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of all four biases, which start at zero by default.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.

    Example:
        >>> x, p = jnp.ones((5, 9, 16)), jnp.eye(9)
        >>> layer = PositionalAttention(num_heads=2)
        >>> variables = layer.init(jax.random.key(0), x, p)
        >>> layer.apply(variables, x, p, is_causal=True).shape
        (5, 9, 16)
    """

    kind = "positional"


class StandardAttention(_Attention):
    """Ordinary self-attention, whose queries and keys are computed from x."""

    kind = "standard"


class RotaryAttention(_Attention):
    """Self-attention with rotary position embeddings (RoPE) on the queries and keys."""

    kind = "rope"


class HybridAttention(_Attention):
    """Attention whose queries and keys are computed from x concatenated with P."""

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
