"""Helpers that measure time, memory, operation counts and the machine's peak matmul rate."""

import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp

HAS_TORCH = importlib.util.find_spec("torch") is not None
_Name = TypeVar("_Name")
_WARM_UP_TURNS = 2
_SHORT_CALL_SECONDS = 0.25


def median_seconds(
    calls: Mapping[_Name, Callable[[], Any]], rounds: int, repeats: int = 1
) -> dict[_Name, float]:
    """Returns each function's median time over `rounds` timings, in seconds.

    The functions take turns, so that any drift in the machine's speed affects them all alike.

    Each timing is the mean of `repeats` consecutive calls. Repeating helps because the first call
    is slowed by the threads of the previously timed function, which keep spinning for a while after
    they finish.
    """
    samples: dict[_Name, list[float]] = {name: [] for name in calls}
    for _ in range(_WARM_UP_TURNS + rounds):
        for name, call in calls.items():
            samples[name].append(_seconds(call, repeats))
    return {name: statistics.median(times[_WARM_UP_TURNS:]) for name, times in samples.items()}


def outpaced(calls: Mapping[_Name, Callable[[], Any]]) -> dict[_Name, float]:
    """Finds the calls that are too slow to be worth timing repeatedly, and returns their seconds.

    Each call is timed once in each of two rounds. A call is too slow if it takes over four times as
    long as the fastest call in the first round, which has no warm-up, or over 1.5 times as long in
    the second round. A call that takes at most `_SHORT_CALL_SECONDS` never counts as too slow,
    because a single timing of so short a call is unreliable.
    """
    far_slower: dict[_Name, float] = {}
    for margin in (4, 1.5):
        seconds = {name: _seconds(call) for name, call in calls.items() if name not in far_slower}
        limit = max(margin * min(seconds.values()), _SHORT_CALL_SECONDS)
        far_slower |= {name: taken for name, taken in seconds.items() if taken > limit}
    return far_slower


def _seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def compiled_peak_bytes(compiled: Any) -> int:
    """Adds up a compiled program's arguments, outputs and temporaries, on one device."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def matmul_flops(function: Callable[..., Any], *args: Any) -> int:
    """Counts the floating-point operations in a function's matrix products.

    The count is right only if every loop in the function is a `scan`, whose length is known.
    """

    def count(jaxpr: Any) -> int:
        total = 0
        for equation in jaxpr.eqns:
            inner = sum(map(count, jax.extend.core.jaxprs_in_params(equation.params)))
            total += inner * equation.params.get("length", 1)
            if equation.primitive.name == "dot_general":
                (contracted, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
                total += 2 * depth * equation.outvars[0].aval.size
        return total

    return count(jax.make_jaxpr(function)(*args).jaxpr)


def matmul_probe() -> tuple[Callable[[], Any], int]:
    """Returns a function with which to measure the machine's peak FLOP rate, and its FLOP count.

    The function runs one large matrix product on every local device.
    """
    size = 1536 if jax.default_backend() == "cpu" else 8192
    multiply = jax.pmap(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    matrices = multiply(jnp.full((jax.local_device_count(), size, size), 1 / size))
    return lambda: multiply(matrices), 2 * size**3 * len(matrices)
