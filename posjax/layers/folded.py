"""The tuned path: `PositionalTransformer`'s function, from the same parameters, in less work.

Between two ReLUs the network is linear once the attention weights are known. So `fold`
multiplies each layer's last Dense into every matrix that would have read the stream, and Wo
into the MLP's first matrix. Those products are small and do not depend on the batch.
`apply_folded` then carries each ReLU's output to the next, and never builds the stream.
A residual model has to build it, and saves only the product with Wo.

Shapes: B lists, N nodes, and d features of whatever is being carried.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from posjax.layers.attention import attention_logits, masked_softmax
from posjax.layers.transformer import PositionalTransformer

FOLDED_ATTENTION = ("positional", "standard")

_Params = Mapping[str, Any]
_matmul = functools.partial(jnp.matmul, precision="highest")
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Affine(NamedTuple):
    """x -> x @ kernel + bias. No kernel is the identity, and the bias is [1, out] or None."""

    kernel: Any = None
    bias: Any = None

    @classmethod
    def of(cls, dense: _Params) -> "_Affine":
        return cls(dense["kernel"], dense["bias"][None] if "bias" in dense else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.kernel is None:
            return x
        y = _tall_matmul(x.reshape(-1, x.shape[-1]), self.kernel)
        return (y if self.bias is None else y + self.bias).reshape(*x.shape[:-1], -1)

    def then(self, other: "_Affine") -> "_Affine":
        if self.kernel is None:
            return other
        bias = other.bias if self.bias is None else other(self.bias)
        return _Affine(_matmul(self.kernel, other.kernel), bias)


class _Head(NamedTuple):
    logits: Any  # Positional: [N, N]. Standard: the affine map g in g(x_i) . x_j.
    value: jax.Array | None  # [d, d_v], or None where it is folded into `out`.
    out: jax.Array  # From the mixed values to the first hidden layer.


class _Layer(NamedTuple):
    own: _Affine  # From what is carried to the first hidden layer, with all the biases.
    heads: list[_Head]
    deeper: list[_Affine]  # Further hidden layers.
    residual: tuple[_Affine, _Affine] | None  # To the stream: from the carried, and the hidden.


class Folded(NamedTuple):
    layers: list[_Layer]
    decoder: _Affine


def fold(model: PositionalTransformer, params: _Params, p: jax.Array) -> Folded:
    """All of the computation that does not depend on x."""
    if model.attention not in FOLDED_ATTENTION:
        raise ValueError(f"attention={model.attention!r} has no folded form")
    layers = []
    to_stream = _Affine.of(params["encoder"])
    for index in range(model.num_layers):
        layer = params[f"layer_{index}"]
        if model.attention == "positional":
            logits = _positional_logits(layer["attention"], p, model.num_heads)
        else:
            logits = _bilinear_logits(layer["attention"], to_stream, model.num_heads)
        own, heads = _fold_first_hidden(layer, to_stream, logits)
        depth = sum(name.startswith("hidden_") for name in layer)
        deeper = [_Affine.of(layer[f"hidden_{level}"]) for level in range(1, depth)]
        out = _Affine.of(layer["out"])
        layers.append(_Layer(own, heads, deeper, (to_stream, out) if model.residual else None))
        to_stream = _Affine() if model.residual else out
    return Folded(layers, to_stream.then(_Affine.of(params["decoder"])))


def apply_folded(folded: Folded, x: jax.Array, visible: jax.Array | None = None) -> jax.Array:
    """The model's output for x [B, N, d], at full precision.

    `visible` [B, N] marks the nodes that may be attended to: at least one in each list.
    """
    mask = None if visible is None else visible[:, None, :]
    # With nodes first, positional attention is one plain matrix product per head.
    node_major = not isinstance(folded.layers[0].heads[0].logits, _Affine)
    mix = _mix_node_major if node_major else _mix_by_content
    carried = x.swapaxes(0, 1) if node_major else x
    for layer in folded.layers:
        hidden = layer.own(carried)
        for head in layer.heads:
            hidden += _Affine(head.out)(mix(head, carried, mask))
        hidden = _relu(hidden)
        for dense in layer.deeper:
            hidden = _relu(dense(hidden))
        if layer.residual is None:
            carried = hidden
        else:
            to_stream, out = layer.residual
            carried = to_stream(carried) + out(hidden)
    outputs = folded.decoder(carried)
    return outputs.swapaxes(0, 1) if node_major else outputs


def _fold_first_hidden(
    layer: _Params, to_stream: _Affine, logits: list[Any]
) -> tuple[_Affine, list[_Head]]:
    hidden = _Affine.of(layer["hidden_0"])
    reads_stream, reads_attention = jnp.split(hidden.kernel, 2)
    own = to_stream.then(_Affine(reads_stream, hidden.bias))
    value = to_stream.then(_Affine.of(layer["attention"]["value"]))
    out = _Affine.of(layer["attention"]["out"]).then(_Affine(reads_attention))
    if own.bias is not None:
        # Each row of weights sums to one, so the values' bias passes through unchanged.
        own = _Affine(own.kernel, own.bias + out(value.bias))

    def head(logits: Any, value: jax.Array, out: jax.Array) -> _Head:
        # The raw input is narrower than a head's values, so it is the cheaper thing to mix.
        narrow = value.shape[0] < value.shape[1]
        return _Head(logits, None, _matmul(value, out)) if narrow else _Head(logits, value, out)

    values = jnp.split(value.kernel, len(logits), axis=1)
    return own, list(map(head, logits, values, jnp.split(out.kernel, len(logits))))


def _positional_logits(attention: _Params, p: jax.Array, num_heads: int) -> list[Any]:
    query, key = (
        _Affine.of(attention[name])(p).reshape(len(p), num_heads, -1) for name in ("query", "key")
    )
    return list(attention_logits(query, key, "highest"))


def _bilinear_logits(attention: _Params, to_stream: _Affine, num_heads: int) -> list[Any]:
    """Wk moves to the query's side. Its bias goes: softmax ignores a constant in each row."""
    query, key = (to_stream.then(_Affine.of(attention[name])) for name in ("query", "key"))
    size = key.kernel.shape[1] // num_heads

    def head(columns: slice) -> _Affine:
        head_query = jax.tree.map(lambda array: array[:, columns], query)
        return head_query.then(_Affine(key.kernel[:, columns].T / math.sqrt(size)))

    return [head(slice(start, start + size)) for start in range(0, num_heads * size, size)]


def _mix_node_major(head: _Head, carried: jax.Array, mask: jax.Array | None) -> jax.Array:
    """[N, B, d] to [N, B, d_v]."""
    values = _Affine(head.value)(carried)
    if mask is not None:
        return _einsum("bij,jbd->ibd", masked_softmax(head.logits, mask), values)
    weights = masked_softmax(head.logits)
    return _matmul(weights, values.reshape(len(values), -1)).reshape(values.shape)


def _mix_by_content(head: _Head, carried: jax.Array, mask: jax.Array | None) -> jax.Array:
    """[B, N, d] to [B, N, d_v]."""
    logits = _einsum("bid,bjd->bij", head.logits(carried), carried)
    return _matmul(masked_softmax(logits, mask), _Affine(head.value)(carried))


@jax.custom_vjp
def _tall_matmul(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """rows @ kernel, with the kernel's gradient computed whichever way round is wider."""
    return _matmul(rows, kernel)


def _tall_matmul_backward(inputs: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, kernel = inputs
    to_rows = _einsum("ro,io->ri", gradient, kernel)
    if kernel.shape[0] <= kernel.shape[1]:
        return to_rows, _einsum("ri,ro->io", rows, gradient)
    # XLA's CPU kernel is much slower for a narrow result. The barrier keeps the swap in place.
    return to_rows, jax.lax.optimization_barrier(_einsum("ro,ri->oi", gradient, rows)).T


_tall_matmul.defvjp(lambda *inputs: (_matmul(*inputs), inputs), _tall_matmul_backward)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose derivative reads its output, which the backward pass holds anyway."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
