"""The layer's gradient on long sequences, beside the memory that the plain formula would take."""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.benchmarks.layer import WIDTH, compile_gradient, random_nodes, time_programs
from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import sinusoidal_positions
from posjax.layers.formula import attend, attention_logits, masked_softmax, split_heads
from posjax.types import Array

BATCH, HEADS = 8, 4
_OURS = PositionalAttention(HEADS, qkv_features=WIDTH, precision="highest")


class _WholeMatrices(nn.Module):
    """The same layer by the plain formula. It is only compiled, since it may not fit in memory."""

    @nn.compact
    def __call__(self, x: Array, p: Array, mask: Array | None = None) -> jax.Array:
        query, key, value = (split_heads(nn.Dense(WIDTH)(nodes), HEADS) for nodes in (p, p, x))
        return nn.Dense(WIDTH)(attend(masked_softmax(attention_logits(query, key), mask), value))


def time_long(num_nodes: int, rounds: int) -> list[list[str]]:
    """Rows of: case, seconds, compiled peak GiB, and that of the plain formula.

    The last case is one sequence as long as the whole batch. It is slow, so it runs only once.
    """
    batch = random_nodes(BATCH, num_nodes), sinusoidal_positions(num_nodes, WIDTH)
    lengths = jnp.linspace(num_nodes / 2, num_nodes, BATCH).reshape(BATCH, 1, 1, 1)
    padding = jnp.arange(num_nodes).reshape(1, 1, 1, -1) < lengths
    total = BATCH * num_nodes
    longest = f"N = {total:,}, batch 1"
    cases = {
        f"N = {num_nodes:,}, batch {BATCH}": batch,
        f"N = {num_nodes:,}, batch {BATCH}, padded": (*batch, padding),
        longest: (random_nodes(1, total), sinusoidal_positions(total, WIDTH)),
    }
    programs = {name: compile_gradient(_OURS, *inputs) for name, inputs in cases.items()}
    seconds = time_programs({name: programs[name] for name in cases if name != longest}, rounds)
    start = time.perf_counter()
    jax.block_until_ready(programs[longest].call())
    seconds[longest] = time.perf_counter() - start
    return [
        [
            name,
            f"{seconds[name]:.2f}",
            f"{programs[name].peak_bytes / 2**30:.3f}",
            f"{compile_gradient(_WholeMatrices(), *inputs).peak_bytes / 2**30:.3f}",
        ]
        for name, inputs in cases.items()
    ]
