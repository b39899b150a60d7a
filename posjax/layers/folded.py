"""The tuned path: `PositionalTransformer`'s function, from the same parameters, in less work.

Between two ReLUs the network is linear once the attention weights are known. So the stream
is never built. It is carried as the last ReLU's output and a pending affine map, and that
map is multiplied into each matrix that would have read the stream. Wo is likewise multiplied
into the MLP's first matrix. Those products are between small matrices, once for the batch.
A residual model has to build its stream, and saves only the product with Wo.

Shapes: B lists, N nodes, H heads, and d features of whatever is being carried.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from posjax.layers.attention import attention_weights
from posjax.layers.transformer import PositionalTransformer

FOLDED_ATTENTION = ("positional", "standard")

_Params = Mapping[str, Any]
_Mixer = Callable[[int, jax.Array], jax.Array]  # A head and its values, to their weighted sums.
_matmul = functools.partial(jnp.matmul, precision="highest")
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Affine(NamedTuple):
    """x -> x @ kernel + bias, where the bias is [1, out] or None."""

    kernel: jax.Array
    bias: jax.Array | None = None

    @classmethod
    def of(cls, dense: _Params) -> "_Affine":
        return cls(dense["kernel"], dense["bias"][None] if "bias" in dense else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _matmul(x.reshape(-1, x.shape[-1]), self.kernel)
        return (y if self.bias is None else y + self.bias).reshape(*x.shape[:-1], -1)

    def then(self, other: "_Affine") -> "_Affine":
        bias = other.bias if self.bias is None else other(self.bias)
        return _Affine(_matmul(self.kernel, other.kernel), bias)


class _Identity:
    """The pending map of a stream that has been built."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x

    def then(self, other: _Affine) -> _Affine:
        return other


_Pending = _Affine | _Identity


def apply_folded(
    model: PositionalTransformer,
    params: _Params,
    x: jax.Array,
    p: jax.Array,
    visible: jax.Array | None = None,
) -> jax.Array:
    """`model.apply({"params": params}, x, p)` for x [B, N, d], at full precision.

    `visible` [B, N] marks the nodes that may be attended to: at least one in each list.
    """
    if model.attention not in FOLDED_ATTENTION:
        raise ValueError(f"attention={model.attention!r} has no folded form")
    mask = None if visible is None else visible[:, None, None, :]
    # With nodes first, mixing them is one plain matrix product per head.
    node_major = model.attention == "positional"
    carried = x.swapaxes(0, 1) if node_major else x
    to_stream: _Pending = _Affine.of(params["encoder"])
    for index in range(model.num_layers):
        layer = params[f"layer_{index}"]
        if node_major:
            mix = _positional_mixer(layer["attention"], p, model.num_heads, mask)
        else:
            mix = _standard_mixer(layer["attention"], carried, to_stream, model.num_heads, mask)
        hidden = _relu(_first_hidden(layer, carried, to_stream, mix, model.num_heads))
        for depth in range(1, sum(name.startswith("hidden_") for name in layer)):
            hidden = _relu(_Affine.of(layer[f"hidden_{depth}"])(hidden))
        out = _Affine.of(layer["out"])
        if model.residual:
            carried, to_stream = to_stream(carried) + out(hidden), _Identity()
        else:
            carried, to_stream = hidden, out
    outputs = to_stream.then(_Affine.of(params["decoder"]))(carried)
    return outputs.swapaxes(0, 1) if node_major else outputs


def _first_hidden(
    layer: _Params, carried: jax.Array, to_stream: _Pending, mix: _Mixer, num_heads: int
) -> jax.Array:
    """The input of the MLP's first ReLU."""
    hidden = _Affine.of(layer["hidden_0"])
    reads_stream, reads_attention = jnp.split(hidden.kernel, 2)
    own = to_stream.then(_Affine(reads_stream, hidden.bias))
    value = to_stream.then(_Affine.of(layer["attention"]["value"]))
    out = _Affine.of(layer["attention"]["out"]).then(_Affine(reads_attention))
    if own.bias is not None:
        # Each row of weights sums to one, so the values' bias passes through unchanged.
        own = _Affine(own.kernel, own.bias + value.then(out).bias)
    values = jnp.split(value.kernel, num_heads, axis=1)
    outs = jnp.split(out.kernel, num_heads)

    if carried.shape[-1] < values[0].shape[1]:
        # The raw input is narrower than a head, so it is the cheaper thing to mix.
        mixed = [mix(head, carried) for head in range(num_heads)]
        kernel = jnp.concatenate([own.kernel, *map(_matmul, values, outs)])
        return _Affine(kernel, own.bias)(jnp.concatenate([carried, *mixed], axis=-1))
    total = own(carried)
    for head in range(num_heads):
        total += _Affine(outs[head])(mix(head, _Affine(values[head])(carried)))
    return total


def _positional_mixer(
    attention: _Params, p: jax.Array, num_heads: int, mask: jax.Array | None
) -> _Mixer:
    """Mixes [N, B, d]."""
    query, key = (
        _Affine.of(attention[name])(p).reshape(len(p), num_heads, -1) for name in ("query", "key")
    )
    weights = attention_weights(query, key, mask, "highest")
    if mask is not None:
        return lambda head, v: _einsum("bij,jbd->ibd", weights[:, head], v)
    return lambda head, v: _matmul(weights[head], v.reshape(len(v), -1)).reshape(v.shape)


def _standard_mixer(
    attention: _Params,
    carried: jax.Array,
    to_stream: _Pending,
    num_heads: int,
    mask: jax.Array | None,
) -> _Mixer:
    """Mixes [B, N, d]."""
    query, key = (to_stream.then(_Affine.of(attention[name])) for name in ("query", "key"))
    key_features = key.kernel.shape[1] // num_heads

    def weights(head: int) -> jax.Array:
        columns = slice(head * key_features, (head + 1) * key_features)
        # Wk moves to the query's side. Its bias is dropped: softmax ignores a constant per row.
        head_query = jax.tree.map(lambda array: array[:, columns], query)
        bilinear = head_query.then(_Affine(key.kernel[:, columns].T / math.sqrt(key_features)))
        logits = _einsum("bid,bjd->bij", bilinear(carried), carried)
        return jax.nn.softmax(logits, where=None if mask is None else mask[:, 0])

    return lambda head, v: _matmul(weights(head), v)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose derivative reads its output, which the backward pass holds anyway."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
