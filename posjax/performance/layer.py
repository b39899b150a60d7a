"""`PositionalAttention` alone against Flax's self-attention: forward and backward."""

import functools
from typing import Any

import flax.linen as nn
import jax

from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import sinusoidal_positions
from posjax.performance.timing import compiled_peak_bytes, median_seconds

BATCH, WIDTH, HEADS = 16, 64, 2


def time_layer(num_nodes: int, rounds: int) -> list[str]:
    """One row: N, then ms and compiled peak MB for ours and for Flax's, at equal widths."""
    x = jax.random.normal(jax.random.key(0), (BATCH, num_nodes, WIDTH))
    settings: dict[str, Any] = {"num_heads": HEADS, "qkv_features": WIDTH, "precision": "highest"}
    programs = {
        "ours": _compile(
            PositionalAttention(**settings), x, sinusoidal_positions(num_nodes, WIDTH)
        ),
        "flax": _compile(nn.MultiHeadDotProductAttention(**settings), x),
    }
    seconds = median_seconds({name: call for name, (call, _) in programs.items()}, rounds)
    return [
        str(num_nodes),
        *(f"{1e3 * time:.1f}" for time in seconds.values()),
        *(f"{peak / 1e6:.1f}" for _, peak in programs.values()),
    ]


def _compile(layer: nn.Module, *inputs: jax.Array) -> tuple[Any, int]:
    def loss(variables: Any, *inputs: jax.Array) -> jax.Array:
        outputs: Any = layer.apply(variables, *inputs)
        return (outputs**2).mean()

    variables = layer.lazy_init(jax.random.key(1), *map(_shape_of, inputs))
    compiled = jax.jit(jax.grad(loss, argnums=(0, 1))).lower(variables, *inputs).compile()
    return functools.partial(compiled, variables, *inputs), compiled_peak_bytes(compiled)


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
