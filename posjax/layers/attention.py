"""Multi-head attention: the paper's formula, and the modules built on it.

Shapes: N nodes, H heads, d stream features, d_p features of P, and d_k and d_v
features per head. `...` is any number of batch dimensions, none included.
"""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers import initializers
from posjax.layers.encodings import rotate_by_position


def attention_logits(
    query: jax.Array, key: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    """Q K^T / sqrt(d_k), in float32 or wider: two [..., N, H, d_k] give [..., H, N, N]."""
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    products = jnp.einsum(
        "...ihd,...jhd->...hij", query, key, precision=precision, preferred_element_type=dtype
    )
    return products / math.sqrt(query.shape[-1])


def masked_softmax(logits: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Softmax over the entries where `mask` is True. A row with none is all zeros."""
    if mask is None:
        return jax.nn.softmax(logits)
    # A finite floor, where -inf would make a fully masked row NaN.
    weights = jax.nn.softmax(jnp.where(mask, logits, jnp.finfo(logits.dtype).min))
    return jnp.where(mask, weights, 0)


def attend(weights: jax.Array, value: jax.Array, precision: PrecisionLike = None) -> jax.Array:
    """concat_h(A_h V_h): [..., H, N, N] and [..., N, H, d_v] give [..., N, H d_v]."""
    weights = weights.astype(value.dtype)
    heads = jnp.einsum("...hij,...jhd->...ihd", weights, value, precision=precision)
    return jax.lax.collapse(heads, -2)


class _Attention(nn.Module):
    """Attention over `x`, with queries and keys read from a source that a subclass picks."""

    num_heads: int
    qkv_features: int | None = None
    out_features: int | None = None
    key_features: int | None = None
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    def _source(self, x: jax.Array, p: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _prepare(self, query_or_key: jax.Array) -> jax.Array:
        return query_or_key

    @nn.compact
    def __call__(self, x: jax.Array, p: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Maps x [..., N, d] and p [N, d_p] to [..., N, out_features].

        `mask` is True where a node may attend, and broadcasts to [..., H, N, N].
        """
        check_shapes(x, p, mask, self.num_heads)
        source = self._source(x, p)
        key_features, value_features = self._head_features(source.shape[-1], x.shape[-1])
        dtype = self.dtype or stream_dtype(x, self.param_dtype)
        dense = functools.partial(
            nn.Dense,
            use_bias=self.use_bias,
            dtype=dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
        )

        def heads(name: str, inputs: jax.Array, features: int, init: Initializer) -> jax.Array:
            flat = dense(self.num_heads * features, kernel_init=init, name=name)(inputs)
            return flat.reshape(*flat.shape[:-1], self.num_heads, features)

        key_init = self.kernel_init or initializers.paper_query_key
        value_init = self.kernel_init or initializers.paper_value
        query = self._prepare(heads("query", source, key_features, key_init))
        key = self._prepare(heads("key", source, key_features, key_init))
        value = heads("value", x, value_features, value_init)

        weights = masked_softmax(attention_logits(query, key, self.precision), mask)
        self.sow("intermediates", "attention_weights", weights)
        out = dense(self.out_features or x.shape[-1], kernel_init=value_init, name="out")
        return out(attend(weights, value, self.precision))

    def _head_features(self, source_features: int, stream_features: int) -> tuple[int, int]:
        """d_k and d_v."""
        total = stream_features if self.qkv_features is None else self.qkv_features
        if total < 1 or total % self.num_heads:
            raise ValueError(
                f"num_heads={self.num_heads} must divide the width of the values, {total}"
            )
        per_head = total // self.num_heads
        default = source_features if self.qkv_features is None else per_head
        return self.key_features or default, per_head


class PositionalAttention(_Attention):
    """Attention whose weights come from the positional encodings P alone.

        A_h = softmax((P Wq_h)(P Wk_h)^T / sqrt(d_k))
        out = concat_h(A_h X Wv_h) Wo

    A is computed once for the whole batch, and sown as `intermediates/attention_weights`.

    >>> x, p = jnp.ones((5, 9, 16)), jnp.eye(9)
    >>> layer = PositionalAttention(num_heads=2)
    >>> layer.apply(layer.init(jax.random.key(0), x, p), x, p).shape
    (5, 9, 16)

    Attributes:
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
    """

    def _source(self, x: jax.Array, p: jax.Array) -> jax.Array:
        return p


class StandardAttention(_Attention):
    """Self-attention: Q and K read the stream."""

    def _source(self, x: jax.Array, p: jax.Array) -> jax.Array:
        return x


class RotaryAttention(StandardAttention):
    """Self-attention with Q and K rotated by the node's index (RoPE)."""

    def _prepare(self, query_or_key: jax.Array) -> jax.Array:
        return rotate_by_position(query_or_key)


class HybridAttention(_Attention):
    """Q and K read the stream and P side by side."""

    def _source(self, x: jax.Array, p: jax.Array) -> jax.Array:
        return append_positions(x, p)


ATTENTION_TYPES: dict[str, type[_Attention]] = {
    "positional": PositionalAttention,
    "standard": StandardAttention,
    "rope": RotaryAttention,
    "hybrid": HybridAttention,
}


def append_positions(x: jax.Array, p: jax.Array) -> jax.Array:
    """concat(X, P): [..., N, d] and [N, d_p] give [..., N, d + d_p]."""
    p = jnp.broadcast_to(p, (*x.shape[:-1], p.shape[-1]))
    return jnp.concatenate([x, p.astype(stream_dtype(x, jnp.float32))], axis=-1)


def stream_dtype(x: jax.Array, fallback: Dtype) -> Dtype:
    """The dtype of x where it is a float, so that bfloat16 in gives bfloat16 out."""
    return jax.dtypes.result_type(x) if jnp.issubdtype(x.dtype, jnp.floating) else fallback


def check_shapes(x: jax.Array, p: jax.Array, mask: jax.Array | None, num_heads: int) -> None:
    """Raises ValueError unless x, p and mask agree on the batch and the nodes."""
    if num_heads < 1:
        raise ValueError(f"num_heads={num_heads} must be at least 1")
    if x.ndim < 2 or p.ndim != 2 or p.shape[0] != x.shape[-2]:
        raise ValueError(
            f"expected x [..., N, d] and p [N, d_p] with the same N, got {x.shape} and {p.shape}"
        )
    if mask is None:
        return
    full = (*x.shape[:-2], num_heads, len(p), len(p))
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"mask {mask.shape} does not broadcast to [..., heads, N, N] = {full}")
