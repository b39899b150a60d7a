"""Benchmarks the public layers against PyTorch and against Flax's attention.

It also measures the gain from *folding*, which multiplies adjacent weight matrices together before
they are applied to the batch.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.benchmarks.timing import (
    HAS_TORCH,
    compiled_peak_bytes,
    matmul_probe,
    median_seconds,
    outpaced,
)
from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import one_hot_positions, sinusoidal_positions
from posjax.layers.transformer import PositionalTransformer
from posjax.types import Array, Tree, Values, Variables

BATCH, WIDTH, HEADS, P_FEATURES = 16, 64, 4, 16
_SHAPES = (64, 128), (16, 1024), (8, 4096), (1, 8192)
_SETTINGS: Values = {"num_heads": HEADS, "qkv_features": WIDTH, "precision": "highest"}
_DECODED_NODES = 32
# Each timing repeats a short call, to amortise the cost of waking the thread pool. The repeats
# together cover at most about this many attention weights (batch x nodes x nodes per call).
_WEIGHTS_PER_TURN = 2**25


class _Program(NamedTuple):
    call: Callable[[], Tree]
    variables: Variables
    megabytes: float


def time_against_torch(max_nodes: int, rounds: int) -> Iterator[list[str]]:
    """Times the layer's gradient against two PyTorch implementations of it.

    It yields a header, then each row as soon as it is measured, and finally a row of geometric
    means over all the rows.

    The column "share of peak" is the layer's FLOP rate, counted by `gradient_flops`, divided by the
    rate of a large matrix product. A time marked "~" comes from a single call, because that PyTorch
    implementation was far slower than the other.
    """
    header = ["batch, nodes, mask", "posjax ms", "peak MB", "share of peak"]
    yield header + ["fused ms", "shared ms", "speed over the faster"] * HAS_TORCH
    probe, probe_flops = matmul_probe()
    shares, speeds = [], []
    for batch, nodes in ((batch, min(nodes, max_nodes)) for batch, nodes in _SHAPES):
        for mask, is_causal in ("none", False), ("causal", True):
            seconds, megabytes, far_slower = _time_gradients(batch, nodes, is_causal, rounds)
            # The machine's speed drifts, so its peak is measured again for each row.
            peak = probe_flops / median_seconds({"probe": probe}, rounds)["probe"]
            ours = seconds.pop("ours")
            shares.append(gradient_flops(batch, nodes, is_causal) / ours / peak)
            row = [f"{batch}, {nodes:,}, {mask}", f"{1e3 * ours:.1f}", f"{megabytes:.1f}"]
            row.append(f"{shares[-1]:.0%}")
            if HAS_TORCH:
                speeds.append(min(seconds.values()) / ours)
                times = {form: f"{1e3 * time:.1f}" for form, time in seconds.items()}
                times |= {form: f"~{1e3 * time:.0f}" for form, time in far_slower.items()}
                row += [times["fused"], times["shared"], f"{speeds[-1]:.2f}"]
            yield row
    means = ["geometric mean", "", "", f"{statistics.geometric_mean(shares):.0%}"]
    yield [*means, "", "", f"{statistics.geometric_mean(speeds):.2f}"] if HAS_TORCH else means


def gradient_flops(batch: int, num_nodes: int, is_causal: bool) -> int:
    """Counts the operations in the matrix products that the layer's gradient needs.

    The attention weights are counted once for the whole batch, since all examples share them. Work
    that is masked, padded or recomputed is not counted. Each matrix product of the forward pass
    needs two products in the backward pass, one for each operand. A projection of the positional
    encodings P needs only one, because no gradient is taken with respect to P.
    """
    pairs = num_nodes * (num_nodes + 1) // 2 if is_causal else num_nodes**2
    logits, mixing = pairs * WIDTH, pairs * batch * WIDTH
    values_and_output = 2 * batch * num_nodes * WIDTH**2
    queries_and_keys = 2 * num_nodes * P_FEATURES * WIDTH
    return 2 * (3 * (logits + mixing + values_and_output) + 2 * queries_and_keys)


def time_against_flax(num_nodes: int, rounds: int) -> list[str]:
    """Times the gradient of our layer and of Flax's attention.

    The row holds the number of nodes, our time and Flax's in ms, and our peak memory and Flax's in
    MB.
    """
    x, p = _inputs(BATCH, num_nodes)
    ours = _gradient(PositionalAttention(**_SETTINGS), x, p)
    programs = {"ours": ours, "Flax": _gradient(nn.MultiHeadDotProductAttention(**_SETTINGS), x)}
    times, sizes = zip(*(row[1:] for row in _rows(programs, rounds)), strict=True)
    return [f"{num_nodes:,}", *times, *sizes]


def time_masks(num_nodes: int, rounds: int) -> list[list[str]]:
    """Times the layer's gradient under each way of specifying padding and causal masks.

    Each row holds a description of the mask, the time in ms and the peak memory in MB.
    """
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
    """Times one step of cached decoding, with a cache of `num_nodes` positions.

    The row holds the number of nodes, and then our time and Flax's in microseconds.
    """
    x, p = _inputs(BATCH, num_nodes)
    ours = _decoder(PositionalAttention(**_SETTINGS, decode=True), x, p)
    flax = _decoder(nn.MultiHeadDotProductAttention(**_SETTINGS, decode=True), x)
    seconds = median_seconds({"ours": ours, "Flax": flax}, rounds).values()
    return [f"{num_nodes:,}", *(f"{1e6 * time / _DECODED_NODES:.0f}" for time in seconds)]


def time_network(batch_size: int, rounds: int) -> list[list[str]]:
    """Times the gradient of the paper's network for n = 8, with and without folding.

    Folding multiplies adjacent weight matrices together before they are applied to the batch. Each
    row holds "unfolded" or "folded", the time in ms and the peak memory in MB.
    """
    x, p = _inputs(batch_size, 9)[0][..., :1], one_hot_positions(9)
    networks = {"unfolded": PositionalTransformer(folded=False), "folded": PositionalTransformer()}
    return _rows({name: _gradient(network, x, p) for name, network in networks.items()}, rounds)


def _time_gradients(
    batch: int, num_nodes: int, is_causal: bool, rounds: int
) -> tuple[dict[str, float], float, dict[str, float]]:
    """Times our gradient and the PyTorch implementations of it, with their calls interleaved.

    It returns the median seconds of each implementation, our peak memory in MB, and the seconds of
    any PyTorch implementation that `outpaced` found too slow to time repeatedly.
    """
    x, p = _inputs(batch, num_nodes)
    ours = _gradient(PositionalAttention(**_SETTINGS), x, p, is_causal=is_causal)
    calls, far_slower = {"ours": ours.call}, {}
    if HAS_TORCH:
        from posjax.benchmarks.torch_baselines import layer_gradients

        forms = layer_gradients(ours.variables["params"], HEADS, x, p, is_causal)
        far_slower = outpaced(forms)
        calls |= {form: call for form, call in forms.items() if form not in far_slower}
    repeats = min(16, max(1, _WEIGHTS_PER_TURN // (batch * num_nodes**2)))
    return median_seconds(calls, rounds, repeats), ours.megabytes, far_slower


def _inputs(batch: int, num_nodes: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (batch, num_nodes, WIDTH))
    return x, sinusoidal_positions(num_nodes, P_FEATURES)


def _gradient(module: nn.Module, *inputs: Array, **options: Tree) -> _Program:
    """Compiles the gradient of the mean squared output with respect to the parameters and x."""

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
    """Returns a function that decodes `_DECODED_NODES` positions, one after another.

    Each position takes one compiled call, which updates the layer's cache in place.
    """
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
