"""The folded path, a faster way to compute `PositionalTransformer` from the same parameters.

Once the attention weights are known, the network is linear between one ReLU and the next. So
consecutive weight matrices can be multiplied together in advance, which we call *folding*. These
products are small and do not depend on the batch. `fold` computes two kinds:

    1. A block's last Dense times each matrix of the next block that reads its output.
    2. The attention's output projection Wo times the first matrix of the MLP.

`apply_folded` then passes each block's last ReLU activations straight to the next block, and never
computes the block's output, which we call the *stream*. There are two exceptions, in which the
first kind of product is left out and the stream is computed after all. A residual network needs the
stream for its skip connections. And if the MLP is very wide, the stream is cheaper to pass on than
the activations.

The *carried* array is the one that goes from block to block: either the activations or the stream.

All blocks but the first have the same shapes, so they are stacked and run under one `scan`. A deep
network then compiles as fast as a shallow one.

Shapes: B examples, N nodes, and d features in the carried array.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.layers.dense import NetworkSettings, stream_dtype
from posjax.layers.fast.affine import Affine
from posjax.layers.fast.folded_attention import Heads, PositionalHeads, RuledHeads, fold_attention
from posjax.layers.formula import split_heads
from posjax.layers.masks import Rules
from posjax.layers.weights import BlockWeights, read_weights
from posjax.types import Params

# A scan over at most this many blocks is unrolled. That is faster, because a compiled loop has to
# copy the activations that the backward pass needs.
_MAX_UNROLLED_BLOCKS = 5
# If the scan is not unrolled, a block whose first matrix has at most this many entries is
# recomputed in the backward pass. For so small a block, that is faster than copying its
# activations.
_MAX_REMATERIALISED_SIZE = 1024


class _Layer(NamedTuple):
    """One folded block."""

    # Maps the carried array to the first hidden layer, bypassing the attention. The attention's
    # biases are folded into this map's bias.
    direct: Affine
    heads: Heads
    deeper: list[Affine]  # Further hidden layers.
    out: Affine  # From the last hidden layer to the next block's carried array.
    # Maps the carried array to the block's input, which a residual connection adds to the output.
    # It is None if the network has no residual connections.
    residual: Affine | None


class Folded(NamedTuple):
    """A folded network, as `fold` returns it."""

    first: _Layer
    later: _Layer | None  # All later blocks, stacked along a leading axis.
    decoder: Affine
    rules: Rules | None


def fold(
    model: NetworkSettings,
    params: Params,
    p: jax.Array,
    p_query: jax.Array | None = None,
    rules: Rules | None = None,
) -> Folded:
    """Does all of the computation that does not depend on x, for `apply_folded` to use.

    `rules` holds a call's mask, bias and causality. Without it, positional attention's full weight
    matrices are precomputed here. With it, the weights are computed in each call of `apply_folded`.
    Pass `rules` if there is a mask, a bias, causality or `p_query`, or if the input is long.
    `rules` is supported only for positional attention, and makes each call a little slower.
    """
    encoder, blocks, decoder = read_weights(params)
    p = p.astype(decoder.kernel.dtype)
    builds_stream = model.residual or _stream_is_cheaper(blocks[0])

    def fold_layer(to_stream: Affine, block: BlockWeights) -> _Layer:
        direct, value, out = _fold_first_hidden(block, to_stream)
        if rules is not None:
            query_positions = p if p_query is None else p_query.astype(p.dtype)
            query, key = (
                split_heads(a, model.num_heads)
                for a in (block.query(query_positions), block.key(p))
            )
            heads: Heads = RuledHeads(query, key, value, out)
        else:
            heads = fold_attention(
                str(model.attention), block, model.num_heads, p, to_stream, value, out
            )
            if direct.bias is not None:
                # Each row of attention weights sums to one, so averaging the values leaves their
                # bias unchanged. That bias can therefore be moved into the hidden layer's bias.
                direct = Affine(direct.kernel, direct.bias + out(value.bias))
        to_carried = block.out if builds_stream else Affine()
        return _Layer(
            direct, heads, block.hidden[1:], to_carried, to_stream if model.residual else None
        )

    to_streams = [encoder, *(Affine() if builds_stream else block.out for block in blocks)]
    first, *others = zip(to_streams, blocks, strict=False)
    later = None
    if others:
        later = jax.vmap(fold_layer)(*jax.tree.map(lambda *each: jnp.stack(each), *others))
    return Folded(fold_layer(*first), later, to_streams[-1].then(decoder), rules)


def apply_folded(
    folded: Folded,
    x: jax.Array,
    visible: jax.Array | None = None,
    precision: PrecisionLike = "highest",
) -> jax.Array:
    """Returns the model's output for x [B, N, d], in the dtype of x.

    `visible` [B, N] marks the nodes that may be attended to, and each example must have at least
    one. Leave it out if `fold` was given rules, which already hold the mask.
    """
    masking: Any = folded.rules if visible is None else visible[:, None, :]
    axis = 0 if isinstance(folded.first.heads, PositionalHeads) else -1
    dense = functools.partial(Affine.__call__, precision=precision, axis=axis)

    def apply_layer(carried: jax.Array, layer: _Layer) -> tuple[jax.Array, None]:
        hidden = _relu(dense(layer.direct, carried) + layer.heads(carried, masking, precision))
        for deeper in layer.deeper:
            hidden = _relu(dense(deeper, hidden))
        update = dense(layer.out, hidden)
        return update if layer.residual is None else dense(layer.residual, carried) + update, None

    x = x.astype(stream_dtype(x, folded.decoder.kernel.dtype))
    carried, _ = apply_layer(x.T if axis == 0 else x, folded.first)
    if folded.later is not None:
        count, *sizes = folded.later.direct.kernel.shape
        unroll = count <= _MAX_UNROLLED_BLOCKS
        recompute = not unroll and axis == 0 and math.prod(sizes) <= _MAX_REMATERIALISED_SIZE
        step = jax.checkpoint(apply_layer, prevent_cse=False) if recompute else apply_layer
        carried, _ = jax.lax.scan(step, carried, folded.later, unroll=unroll)
    outputs = dense(folded.decoder, carried)
    return outputs.T if axis == 0 else outputs


def _fold_first_hidden(block: BlockWeights, to_stream: Affine) -> tuple[Affine, Affine, Affine]:
    """Folds the matrices that lead to a block's first hidden layer.

    Returns three maps: from the carried array to that layer, from the carried array to the
    attention's values, and from the attention's weighted values to that layer.
    """
    hidden = block.hidden[0]
    reads_stream, reads_attention = jnp.split(hidden.kernel, 2)
    direct = to_stream.then(Affine(reads_stream, hidden.bias))
    return direct, to_stream.then(block.value), block.attention_out.then(Affine(reads_attention))


def _stream_is_cheaper(block: BlockWeights) -> bool:
    """Says whether blocks should pass on the stream, instead of their last hidden layer.

    It compares the number of multiplications that each choice takes for one node.
    """
    hidden, stream = block.out.kernel.shape
    read = block.hidden[0].kernel.shape[1] + block.value.kernel.shape[1]
    return stream * (hidden + read) < hidden * read


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose derivative uses its output, so the backward pass need not keep its input."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
