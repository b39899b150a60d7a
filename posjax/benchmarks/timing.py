"""Measuring: interleaved timings, memory, operation counts and the machine's matmul rate."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp

_Name = TypeVar("_Name")
_WARM_UP_CALLS = 2


def median_seconds(
    contenders: Mapping[_Name, Callable[[], Any]], rounds: int
) -> dict[_Name, float]:
    """Times each in turn, round after round, so that a machine's drift hits all alike."""
    samples: dict[_Name, list[float]] = {name: [] for name in contenders}
    for _ in range(_WARM_UP_CALLS + rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[_WARM_UP_CALLS:]) for name, times in samples.items()}


def compiled_peak_bytes(compiled: Any) -> int:
    """Arguments, outputs and temporaries of a compiled program, on one device."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def matmul_flops(function: Callable[..., Any], *args: Any) -> int:
    """Floating-point operations in the matrix products of a function whose only loops are scans."""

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
    """A large float32 product on every local device, and its operation count."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    multiply = jax.pmap(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    matrices = multiply(jnp.full((jax.local_device_count(), size, size), 1 / size))
    return lambda: multiply(matrices), 2 * size**3 * len(matrices)
