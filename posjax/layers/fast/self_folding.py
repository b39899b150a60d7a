"""Decides when `PositionalTransformer` takes the folded path (see `folded.py`), and runs it."""

import math

import jax
import jax.numpy as jnp

from posjax.layers.dense import (
    DenseSpecs,
    NetworkSettings,
    attention_specs,
    block_specs,
    network_specs,
)
from posjax.layers.fast.folded import apply_folded, fold
from posjax.layers.fast.tiled import has_symbolic_size
from posjax.layers.inputs import Inputs
from posjax.layers.sharding import auto_sharded, spec_of
from posjax.layers.weights import unboxed
from posjax.types import Params, Tree

# Multiplying the weight matrices together costs about as much as running the network on
# `2 * features` nodes. So folding saves time only on a batch with several times that many nodes. It
# is used if the batch's total number of nodes is at least this constant times `features`.
_MIN_NODES_PER_FEATURE = 8
# If the attention weights depend on x, each folded head averages all the features, whereas an
# unfolded head averages only 1 / num_heads of them. With more heads than this, that extra work
# makes folding slower.
_MAX_CONTENT_HEADS = 2
_MAX_PRECOMPUTED_WEIGHTS = 2**22  # Past this many attention weights, they are computed in tiles.


def gains_by_folding(network: NetworkSettings, params: Params, inputs: Inputs) -> bool:
    """Says whether folding is enabled, would give the same result, and would be faster."""
    x, p = inputs.x, inputs.p
    is_built_in = isinstance(network.attention, str)
    if not (network.folded and is_built_in) or has_symbolic_size(x, p):
        return False
    specs = block_specs(network, network.features)
    has_relus = network.num_layers > 0 and "hidden_0" in specs
    many_nodes = math.prod(x.shape[:-1]) >= _MIN_NODES_PER_FEATURE * network.features
    suits_heads = network.attention == "positional" or (
        network.num_heads <= _MAX_CONTENT_HEADS and _can_precompute_weights(network, inputs)
    )
    if not (has_relus and many_nodes and suits_heads):
        return False
    # If the parameters have the wrong shapes, the unfolded blocks run, and raise a clear error.
    shapes = jax.tree.map(jnp.shape, unboxed(params))
    return shapes == _parameter_shapes(network, x.shape[-1], p.shape[-1])


def apply_by_folding(network: NetworkSettings, params: Params, inputs: Inputs) -> jax.Array:
    dtype = network.dtype or inputs.x.dtype
    precomputes_weights = _can_precompute_weights(network, inputs)

    def run(params: Params, inputs: Inputs) -> jax.Array:
        x, p, p_query, rules = inputs
        # Multiply the weight matrices in at least float32. Rounding their products to bfloat16
        # would add an error that the unfolded network does not have.
        params = jax.tree.map(lambda a: a.astype(jnp.promote_types(dtype, "float32")), params)
        if not precomputes_weights:
            folded = fold(network, params, p, p_query, rules)
            return apply_folded(folded, x.astype(dtype), precision=network.precision)
        lists = x.astype(dtype).reshape(-1, *x.shape[-2:])
        outputs = apply_folded(fold(network, params, p), lists, precision=network.precision)
        return outputs.reshape(*x.shape[:-1], -1)

    return auto_sharded(run, spec_of(inputs.x), unboxed(params), inputs)


def _can_precompute_weights(network: NetworkSettings, inputs: Inputs) -> bool:
    """Says whether the attention weights can be precomputed in full.

    They can if all examples share one P, if there is no mask, bias, causality or `p_query`, and if
    there are at most `_MAX_PRECOMPUTED_WEIGHTS` weights.
    """
    x, p, p_query, rules = inputs
    copies = 1 if network.attention == "positional" else math.prod(x.shape[:-2])
    few = copies * network.num_heads * p.shape[-2] ** 2 <= _MAX_PRECOMPUTED_WEIGHTS
    unmasked = rules.mask is None and rules.bias is None and not rules.is_causal
    return few and unmasked and p.ndim == 2 and p_query is None


def _parameter_shapes(network: NetworkSettings, d: int, d_p: int) -> Tree:
    def shapes(specs: DenseSpecs) -> Tree:
        return {
            name: {"kernel": dense[:2]} | ({"bias": dense[1:2]} if network.use_bias else {})
            for name, dense in specs.items()
        }

    attention = shapes(attention_specs(network, str(network.attention), network.features, d_p))
    block = {"attention": attention, **shapes(block_specs(network, network.features))}
    blocks = {f"layer_{index}": block for index in range(network.num_layers)}
    return shapes(network_specs(network, d)) | blocks
