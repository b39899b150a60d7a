"""The public layers beside their baselines: PyTorch, Flax's attention and the plain formula."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.benchmarks.timing import HAS_TORCH, compiled_peak_bytes, median_seconds
from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import one_hot_positions, sinusoidal_positions
from posjax.layers.transformer import PositionalTransformer
from posjax.types import Array, Tree, Values, Variables

BATCH, WIDTH, HEADS, P_FEATURES = 16, 64, 4, 16
_SHAPES = (64, 128), (16, 1024), (8, 4096), (1, 8192)
_SETTINGS: Values = {"num_heads": HEADS, "qkv_features": WIDTH, "precision": "highest"}
_RUNS, _DECODED_NODES = 3, 32
_WEIGHTS_PER_TURN = 2**25  # A short call is repeated, so that it need not wait for its threads.


class _Program(NamedTuple):
    call: Callable[[], Tree]
    variables: Variables
    megabytes: float


def time_against_torch(max_nodes: int, rounds: int) -> list[list[str]]:
    """Returns a table of the gradient's time and memory, each the median of three runs."""
    shapes = [(batch, min(nodes, max_nodes)) for batch, nodes in _SHAPES]
    runs = [[_time_shape(*shape, rounds) for shape in shapes] for _ in range(_RUNS)]
    medians = jax.tree.map(lambda *figures: statistics.median(figures), *runs)
    rows = [
        [f"{batch}, {nodes:,}, {kind}", *(f"{figure:.2f}" for figure in cases[kind])]
        for (batch, nodes), cases in zip(shapes, medians, strict=True)
        for kind in ("full", "causal")
    ]
    header = ["batch, N", "ms", "over full", "peak MB"]
    if not HAS_TORCH:
        return [header, *rows]
    mean = statistics.geometric_mean(row[-1] for cases in medians for row in cases.values())
    header += ["fused ms", "shared ms", "speed over the faster"]
    return [header, *rows, ["geometric mean", *[""] * 5, f"{mean:.2f}"]]


def time_against_flax(num_nodes: int, rounds: int) -> list[str]:
    """Returns a row: N, then the gradient's ms and then its peak MB, ours before Flax's."""
    x, p = _inputs(BATCH, num_nodes)
    ours = _gradient(PositionalAttention(**_SETTINGS), x, p)
    programs = {"ours": ours, "Flax": _gradient(nn.MultiHeadDotProductAttention(**_SETTINGS), x)}
    times, sizes = zip(*(row[1:] for row in _rows(programs, rounds)), strict=True)
    return [f"{num_nodes:,}", *times, *sizes]


def time_masks(num_nodes: int, rounds: int) -> list[list[str]]:
    """Returns rows of: the way that padding and causality are given, ms, peak MB."""
    real = jnp.arange(num_nodes)[None] < jnp.linspace(num_nodes / 2, num_nodes, BATCH)[:, None]
    padding, flax_padding = real[:, None, None], nn.make_attention_mask(real, real)
    flax_both = nn.combine_masks(flax_padding, nn.make_causal_mask(real))
    gradient = functools.partial(
        _gradient, PositionalAttention(**_SETTINGS), *_inputs(BATCH, num_nodes)
    )
    programs = {
        "no mask": gradient(),
        "padding as [batch, 1, 1, N]": gradient(padding),
        "padding by make_attention_mask": gradient(flax_padding),
        "[batch, 1, 1, N] and is_causal": gradient(padding, is_causal=True),
        "make_attention_mask and make_causal_mask": gradient(flax_both),
    }
    return _rows(programs, rounds)


def time_decoding(num_nodes: int, rounds: int) -> list[str]:
    """Returns a row: N, then the microseconds of a step with a cache of N, ours before Flax's."""
    x, p = _inputs(BATCH, num_nodes)
    ours = _decoder(PositionalAttention(**_SETTINGS, decode=True), x, p)
    flax = _decoder(nn.MultiHeadDotProductAttention(**_SETTINGS, decode=True), x)
    seconds = median_seconds({"ours": ours, "Flax": flax}, rounds).values()
    return [f"{num_nodes:,}", *(f"{1e6 * time / _DECODED_NODES:.0f}" for time in seconds)]


def time_network(batch_size: int, rounds: int) -> list[list[str]]:
    """Returns rows of: unfolded or folded, ms, peak MB. It is the paper's network, for n = 8."""
    x, p = _inputs(batch_size, 9)[0][..., :1], one_hot_positions(9)
    networks = {"unfolded": PositionalTransformer(folded=False), "folded": PositionalTransformer()}
    return _rows({name: _gradient(network, x, p) for name, network in networks.items()}, rounds)


def _time_shape(batch: int, num_nodes: int, rounds: int) -> dict[str, list[float]]:
    """Returns the figures of the full and of the causal row, from one run."""
    x, p = _inputs(batch, num_nodes)
    layer, calls, programs = PositionalAttention(**_SETTINGS), {}, {}
    for kind, is_causal in ("full", False), ("causal", True):
        programs[kind] = program = _gradient(layer, x, p, is_causal=is_causal)
        calls[kind, "ours"] = program.call
        if HAS_TORCH:
            from posjax.benchmarks.torch_baselines import layer_gradients

            forms = layer_gradients(program.variables["params"], HEADS, x, p, is_causal)
            calls |= {(kind, name): call for name, call in forms.items()}
    repeats = min(32, max(1, _WEIGHTS_PER_TURN // (batch * num_nodes**2)))
    seconds = median_seconds(calls, max(1, rounds // _RUNS), repeats)
    figures = {}
    for kind, program in programs.items():
        ours, *theirs = (1e3 * time for (case, _), time in seconds.items() if case == kind)
        over_full = seconds[kind, "ours"] / seconds["full", "ours"]
        speed = [min(theirs) / ours] if theirs else []
        figures[kind] = [ours, over_full, program.megabytes, *theirs, *speed]
    return figures


def _inputs(batch: int, num_nodes: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (batch, num_nodes, WIDTH))
    return x, sinusoidal_positions(num_nodes, P_FEATURES)


def _gradient(module: nn.Module, *inputs: Array, **options: Tree) -> _Program:
    """Compiles the gradient of the mean squared output, by the parameters and the first input."""

    def loss(variables: Variables, *inputs: Array) -> jax.Array:
        outputs: Array = module.apply(variables, *inputs, **options)
        return (outputs**2).mean()

    variables = jax.jit(module.init)(jax.random.key(1), *inputs)
    compiled = jax.jit(jax.grad(loss, argnums=(0, 1))).lower(variables, *inputs).compile()
    call = functools.partial(compiled, variables, *inputs)
    return _Program(call, variables, compiled_peak_bytes(compiled) / 1e6)


def _rows(programs: Mapping[str, _Program], rounds: int) -> list[list[str]]:
    seconds = median_seconds({name: program.call for name, program in programs.items()}, rounds)
    return [
        [name, f"{1e3 * seconds[name]:.1f}", f"{program.megabytes:.1f}"]
        for name, program in programs.items()
    ]


def _decoder(layer: nn.Module, x: jax.Array, *positions: jax.Array) -> Callable[[], Tree]:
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
