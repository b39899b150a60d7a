"""The tuned path: `PositionalTransformer`'s function, from the same parameters, in less work.

Between two ReLUs the network is linear once the attention weights are known. So `fold`
multiplies each layer's last Dense into every matrix that would have read the stream, and Wo
into the MLP's first matrix. Those products are small and do not depend on the batch.
`apply_folded` then carries each ReLU's output to the next, and never builds the stream.
A residual model has to build it, and saves only the product with Wo.

Shapes: B lists, N nodes, and d features of whatever is being carried.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from posjax.layers.affine import Affine
from posjax.layers.folded_attention import ContentHeads, PositionalHead, fold_attention
from posjax.layers.transformer import PositionalTransformer
from posjax.layers.weights import BlockWeights, read_weights
from posjax.types import Params


class _Layer(NamedTuple):
    own: Affine  # From what is carried to the first hidden layer, with all the biases.
    heads: list[PositionalHead] | list[ContentHeads]
    deeper: list[Affine]  # Further hidden layers.
    residual: tuple[Affine, Affine] | None  # To the stream: from the carried, and the hidden.


class Folded(NamedTuple):
    layers: list[_Layer]
    decoder: Affine


def fold(model: PositionalTransformer, params: Params, p: jax.Array) -> Folded:
    """All of the computation that does not depend on x."""
    layers = []
    to_stream, blocks, decoder = read_weights(params)
    for block in blocks:
        own, paths = _fold_first_hidden(block, to_stream, model.num_heads)
        heads = fold_attention(model.attention, block, p, to_stream, paths)
        residual = (to_stream, block.out) if model.residual else None
        layers.append(_Layer(own, heads, block.hidden[1:], residual))
        to_stream = Affine() if model.residual else block.out
    return Folded(layers, to_stream.then(decoder))


def apply_folded(folded: Folded, x: jax.Array, visible: jax.Array | None = None) -> jax.Array:
    """The model's output for x [B, N, d], at full precision.

    `visible` [B, N] marks the nodes that may be attended to: at least one in each list.
    """
    mask = None if visible is None else visible[:, None, :]
    node_major = isinstance(folded.layers[0].heads[0], PositionalHead)
    carried = x.swapaxes(0, 1) if node_major else x
    for layer in folded.layers:
        hidden = layer.own(carried)
        for head in layer.heads:
            hidden += head(carried, mask)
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
    block: BlockWeights, to_stream: Affine, num_heads: int
) -> tuple[Affine, list[tuple[jax.Array, jax.Array]]]:
    """The node's own path to the first hidden layer, and each head's in two matrices."""
    hidden = block.hidden[0]
    reads_stream, reads_attention = jnp.split(hidden.kernel, 2)
    own = to_stream.then(Affine(reads_stream, hidden.bias))
    value = to_stream.then(block.value)
    out = block.attention_out.then(Affine(reads_attention))
    if own.bias is not None:
        # Each row of weights sums to one, so the values' bias passes through unchanged.
        own = Affine(own.kernel, own.bias + out(value.bias))
    values = jnp.split(value.kernel, num_heads, axis=1)
    return own, list(zip(values, jnp.split(out.kernel, num_heads), strict=True))


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose derivative reads its output, which the backward pass holds anyway."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
