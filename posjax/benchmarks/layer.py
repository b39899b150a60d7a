"""The public layers, each beside its rivals: Flax's attention, and the plain formula."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.benchmarks.timing import compiled_peak_bytes, median_seconds
from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import one_hot_positions, sinusoidal_positions
from posjax.layers.transformer import PositionalTransformer
from posjax.types import Array, Tree, Values, Variables

BATCH, WIDTH, HEADS = 16, 64, 2
RIVALS = ("posjax", "Flax", "jax.nn")
_DECODED_NODES = 32


class Program(NamedTuple):
    call: Callable[[], Tree]
    peak_bytes: int


def time_layer(num_nodes: int, rounds: int) -> list[str]:
    """One row: N, then ms and compiled peak MB of the gradient, for each of `RIVALS`."""
    x = random_nodes(BATCH, num_nodes)
    programs = {
        name: compile_gradient(layer, x, *positions)
        for name, (layer, positions) in _rivals(num_nodes).items()
    }
    return [
        str(num_nodes),
        *(f"{1e3 * time:.1f}" for time in time_programs(programs, rounds).values()),
        *(f"{program.peak_bytes / 1e6:.1f}" for program in programs.values()),
    ]


def time_decoding(num_nodes: int, rounds: int) -> list[str]:
    """One row: N, then the microseconds of a step with a cache of N, for each of `RIVALS`."""
    x = random_nodes(BATCH, num_nodes)
    decoders = {
        name: _decoder(layer, x, positions)
        for name, (layer, positions) in _rivals(num_nodes, decode=True).items()
    }
    seconds = median_seconds(decoders, rounds).values()
    return [str(num_nodes), *(f"{1e6 * time / _DECODED_NODES:.0f}" for time in seconds)]


def time_network(batch_size: int, rounds: int) -> list[list[str]]:
    """Rows of: contender, ms, speed over the plain formula. The paper's network, for n = 8."""
    x, p = random_nodes(batch_size, 9, features=1), one_hot_positions(9)
    networks = {"plain": PositionalTransformer(folded=False), "folded": PositionalTransformer()}
    programs = {name: compile_gradient(network, x, p) for name, network in networks.items()}
    seconds = time_programs(programs, rounds)
    return [
        [name, f"{1e3 * time:.1f}", f"{seconds['plain'] / time:.2f}"]
        for name, time in seconds.items()
    ]


def random_nodes(batch_size: int, num_nodes: int, features: int = WIDTH) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (batch_size, num_nodes, features))


def compile_gradient(module: nn.Module, *inputs: Array) -> Program:
    """The gradient of the mean squared output, for the parameters and the first input."""

    def loss(variables: Variables, *inputs: Array) -> jax.Array:
        outputs: Array = module.apply(variables, *inputs)
        return (outputs**2).mean()

    variables = jax.jit(module.init)(jax.random.key(1), *inputs)
    compiled = jax.jit(jax.grad(loss, argnums=(0, 1))).lower(variables, *inputs).compile()
    return Program(functools.partial(compiled, variables, *inputs), compiled_peak_bytes(compiled))


def time_programs(programs: Mapping[str, Program], rounds: int) -> dict[str, float]:
    return median_seconds({name: program.call for name, program in programs.items()}, rounds)


def _rivals(num_nodes: int, decode: bool = False) -> dict[str, tuple[nn.Module, list[jax.Array]]]:
    """Layers of equal widths, each with the arguments that follow x."""

    def by_jax(query: Array, key: Array, value: Array, mask: Array | None) -> jax.Array:
        mask = None if mask is None else mask.astype(bool)
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(query, key, value, mask=mask)

    settings: Values = {"qkv_features": WIDTH, "precision": "highest", "decode": decode}
    contenders = [
        (PositionalAttention(HEADS, **settings), [sinusoidal_positions(num_nodes, WIDTH)]),
        (nn.MultiHeadDotProductAttention(HEADS, **settings), []),
        (nn.MultiHeadDotProductAttention(HEADS, **settings, attention_fn=by_jax), []),
    ]
    return dict(zip(RIVALS, contenders, strict=True))


def _decoder(layer: nn.Module, x: jax.Array, positions: list[jax.Array]) -> Callable[[], Tree]:
    """Decodes a few nodes, one compiled call each, updating the cache in place."""
    variables: Variables = dict(jax.jit(layer.init)(jax.random.key(1), x, *positions))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache: Tree, params: Tree, node: jax.Array, *positions: jax.Array) -> Tree:
        variables = {"params": params, "cache": cache}
        output, updated = layer.apply(variables, node, *positions, mutable="cache")
        return output, updated["cache"]

    nodes = [x[:, index, None] for index in range(_DECODED_NODES)]

    def decode() -> Tree:
        cache = variables["cache"] | {"cache_index": jnp.zeros((), jnp.int32)}
        for node in nodes:
            output, cache = step(cache, variables["params"], node, *positions)
        variables["cache"] = cache
        return output, cache

    return decode
