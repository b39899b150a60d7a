"""The folded path: `PositionalTransformer`'s function, from the same parameters, in less work.

Between two ReLUs the network is linear once the attention weights are known. So `fold`
multiplies each layer's last Dense into every matrix that would have read the stream, and Wo
into the MLP's first matrix. Those products are small and do not depend on the batch.
`apply_folded` then carries each ReLU's output to the next, and never builds the stream.
A residual model has to build it, and saves only the product with Wo. So does one whose MLP is
so wide that the stream is the cheaper thing to carry.

All layers but the first have one shape, so they are folded and applied as a stack. A deep network
then compiles as fast as a shallow one.

Shapes: B lists, N nodes, and d features of whatever is being carried.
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

_MOST_UNROLLED = 5  # A loop copies what the backward pass keeps, which so few layers need not pay.
_MOST_RECOMPUTED_WEIGHTS = 1024  # So narrow a layer is run again in less time than that copy.


class _Layer(NamedTuple):
    own: Affine  # From what is carried to the first hidden layer, with all the biases.
    heads: Heads
    deeper: list[Affine]  # Further hidden layers.
    out: Affine  # From the last hidden layer to what is carried next.
    residual: Affine | None  # From what is carried to the stream, if that is added.


class Folded(NamedTuple):
    first: _Layer
    later: _Layer | None  # With a leading axis of layers.
    decoder: Affine
    rules: Rules | None


def fold(
    model: NetworkSettings,
    params: Params,
    p: jax.Array,
    p_query: jax.Array | None = None,
    rules: Rules | None = None,
) -> Folded:
    """Does all of the computation that does not depend on x.

    With `rules`, positional attention takes all that the layer takes, at a little more cost.
    """
    encoder, blocks, decoder = read_weights(params)
    p = p.astype(decoder.kernel.dtype)
    builds_stream = model.residual or _stream_is_cheaper(blocks[0])

    def fold_layer(to_stream: Affine, block: BlockWeights) -> _Layer:
        own, value, out = _fold_first_hidden(block, to_stream)
        if rules is not None:
            asking = p if p_query is None else p_query.astype(p.dtype)
            query, key = (
                split_heads(a, model.num_heads) for a in (block.query(asking), block.key(p))
            )
            heads: Heads = RuledHeads(query, key, value, out)
        else:
            heads = fold_attention(
                str(model.attention), block, model.num_heads, p, to_stream, value, out
            )
            if own.bias is not None:
                # Each row of weights sums to one, so the values' bias passes through unchanged.
                own = Affine(own.kernel, own.bias + out(value.bias))
        to_carried = block.out if builds_stream else Affine()
        return _Layer(
            own, heads, block.hidden[1:], to_carried, to_stream if model.residual else None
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

    `visible` [B, N] marks the nodes that may be attended to: at least one in each list. A fold
    with rules has its own mask, and takes none here.
    """
    limits: Any = folded.rules if visible is None else visible[:, None, :]
    axis = 0 if isinstance(folded.first.heads, PositionalHeads) else -1
    dense = functools.partial(Affine.__call__, precision=precision, axis=axis)

    def apply_layer(carried: jax.Array, layer: _Layer) -> tuple[jax.Array, None]:
        hidden = _relu(dense(layer.own, carried) + layer.heads(carried, limits, precision))
        for deeper in layer.deeper:
            hidden = _relu(dense(deeper, hidden))
        update = dense(layer.out, hidden)
        return update if layer.residual is None else dense(layer.residual, carried) + update, None

    x = x.astype(stream_dtype(x, folded.decoder.kernel.dtype))
    carried, _ = apply_layer(x.T if axis == 0 else x, folded.first)
    if folded.later is not None:
        count, *sizes = folded.later.own.kernel.shape
        unroll = count <= _MOST_UNROLLED
        recompute = not unroll and axis == 0 and math.prod(sizes) <= _MOST_RECOMPUTED_WEIGHTS
        step = jax.checkpoint(apply_layer, prevent_cse=False) if recompute else apply_layer
        carried, _ = jax.lax.scan(step, carried, folded.later, unroll=unroll)
    outputs = dense(folded.decoder, carried)
    return outputs.T if axis == 0 else outputs


def _fold_first_hidden(block: BlockWeights, to_stream: Affine) -> tuple[Affine, Affine, Affine]:
    """Returns the maps to the first hidden layer, to the values, and from them to that layer."""
    hidden = block.hidden[0]
    reads_stream, reads_attention = jnp.split(hidden.kernel, 2)
    own = to_stream.then(Affine(reads_stream, hidden.bias))
    return own, to_stream.then(block.value), block.attention_out.then(Affine(reads_attention))


def _stream_is_cheaper(block: BlockWeights) -> bool:
    """Says whether the next block costs less on the stream than on the last hidden layer."""
    hidden, stream = block.out.kernel.shape
    read = block.hidden[0].kernel.shape[1] + block.value.kernel.shape[1]
    return stream * (hidden + read) < hidden * read


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose derivative reads its output, which the backward pass holds anyway."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
