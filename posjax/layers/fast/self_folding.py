"""When the public network takes the folded path by itself, and how."""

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

# Folding multiplies matrices by each other, which costs as much as about two nodes a feature.
_NODES_PER_FEATURE = 8
# Where Q and K read the stream, each folded head mixes all of it.
_MOST_CONTENT_HEADS = 2
_MOST_WEIGHTS = 2**22  # More attention weights than these are not held at once.


def gains_by_folding(network: NetworkSettings, params: Params, inputs: Inputs) -> bool:
    """Says whether folding is allowed, gives the blocks' function, and saves work."""
    x, p = inputs.x, inputs.p
    is_built_in = isinstance(network.attention, str)
    if not (network.folded and is_built_in) or has_symbolic_size(x, p):
        return False
    specs = block_specs(network, network.features)
    has_relus = network.num_layers > 0 and "hidden_0" in specs
    many_nodes = math.prod(x.shape[:-1]) >= _NODES_PER_FEATURE * network.features
    suits_heads = network.attention == "positional" or (
        network.num_heads <= _MOST_CONTENT_HEADS and _is_simple(network, inputs)
    )
    if not (has_relus and many_nodes and suits_heads):
        return False
    # Parameters that do not fit the settings are left to the blocks, which say what is wrong.
    shapes = jax.tree.map(jnp.shape, unboxed(params))
    return shapes == _parameter_shapes(network, x.shape[-1], p.shape[-1])


def apply_by_folding(network: NetworkSettings, params: Params, inputs: Inputs) -> jax.Array:
    dtype = network.dtype or inputs.x.dtype
    is_simple = _is_simple(network, inputs)

    def run(params: Params, inputs: Inputs) -> jax.Array:
        x, p, p_query, rules = inputs
        # In bfloat16 the products of matrices would round once more than the blocks do.
        params = jax.tree.map(lambda a: a.astype(jnp.promote_types(dtype, "float32")), params)
        if not is_simple:
            folded = fold(network, params, p, p_query, rules)
            return apply_folded(folded, x.astype(dtype), precision=network.precision)
        lists = x.astype(dtype).reshape(-1, *x.shape[-2:])
        outputs = apply_folded(fold(network, params, p), lists, precision=network.precision)
        return outputs.reshape(*x.shape[:-1], -1)

    return auto_sharded(run, spec_of(inputs.x), unboxed(params), inputs)


def _is_simple(network: NetworkSettings, inputs: Inputs) -> bool:
    """Says whether all nodes attend to all by one P, with weights few enough to hold at once."""
    x, p, p_query, rules = inputs
    copies = 1 if network.attention == "positional" else math.prod(x.shape[:-2])
    few = copies * network.num_heads * p.shape[-2] ** 2 <= _MOST_WEIGHTS
    unruled = rules.mask is None and rules.bias is None and not rules.is_causal
    return few and unruled and p.ndim == 2 and p_query is None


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
