"""Measures a learned algorithm's time, error and memory against those of hand-written JAX."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.extract import extract
from posjax.benchmarks.algorithms.cases import CASES, Case
from posjax.benchmarks.timing import compiled_peak_bytes, median_seconds
from posjax.errors import RunError
from posjax.training.fit import fit
from posjax.types import Array

SHAPES = (1, 10**6), (1024, 1024)
_LONGER = 10
_HEADER = [
    *("algorithm".rjust(18), "lists x items", "loop ms", "/ lax.scan", "parallel ms"),
    *("/ parallel by hand", "compiling", "loop error", "parallel error"),
    *(f"{_LONGER}x: time", f"{_LONGER}x: memory"),
]


def compare_all(rounds: int) -> Iterator[list[str]]:
    """Yields a header, and then a row for each case and shape.

    A learned algorithm is measured in both its implementations: a sequential loop and a parallel
    scan.

    An implementation's error is its largest absolute difference from the hand-written loop run in
    float64. The table divides this error by the error of the same hand-written loop run in float32.

    The last two columns show how time and memory grow for a list `_LONGER` times as long. Each
    gives the worse of the two implementations.
    """
    yield _HEADER
    for name, make_case in CASES.items():
        case = make_case()
        algorithm = learned(case)
        for shape in SHAPES:
            cells = compare(case, algorithm, shape, rounds, with_growth=shape[0] == 1)
            yield [name, "{:,} x {:,}".format(*shape), *cells]


def learned(case: Case) -> Algorithm:
    predictor = fit(case.task, model="looped", lengths=(), progress=False)
    if not (predictor.results or {}).get("exact"):
        raise RunError("a task of this benchmark was not learned exactly")
    return extract(predictor)


def compare(
    case: Case, algorithm: Algorithm, shape: tuple[int, int], rounds: int, with_growth: bool
) -> list[str]:
    x = _lists(case, shape)
    functions = {"loop by hand": case.sequential, "parallel by hand": case.parallel}
    compiled, compiling = {}, {}
    for name, function in (functions | _forms(algorithm)).items():
        started = time.perf_counter()
        compiled[name] = jax.jit(function).lower(x).compile()
        compiling[name] = time.perf_counter() - started
    seconds = median_seconds(
        {name: functools.partial(f, x) for name, f in compiled.items()}, rounds
    )

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = np.asarray(x, np.float64 if x.dtype == np.float32 else x.dtype)
        truth = np.asarray(jax.jit(case.sequential)(wide))
    errors = {name: np.abs(np.asarray(f(x)) - truth).max() for name, f in compiled.items()}
    return [
        f"{1e3 * seconds['loop']:.1f}",
        _ratio(seconds["loop"], seconds["loop by hand"]),
        f"{1e3 * seconds['parallel']:.1f}",
        _ratio(seconds["parallel"], seconds["parallel by hand"]),
        _ratio(compiling["parallel"], compiling["parallel by hand"]),
        *(_ratio(errors[form], errors["loop by hand"]) for form in ("loop", "parallel")),
        *(_growth(case, algorithm, compiled, shape[1], rounds) if with_growth else ["", ""]),
    ]


def _growth(
    case: Case, algorithm: Algorithm, compiled: Mapping[str, Any], n: int, rounds: int
) -> list[str]:
    """Returns the factors by which time and memory grow from length n to `_LONGER` times n."""
    whole, times, sizes = _lists(case, (1, _LONGER * n)), [], []
    # Time the program for length n on each part of the long list in turn. Both programs then read
    # the same amount of data, so the short one gains nothing from the CPU's cache.
    parts = jax.numpy.split(whole, _LONGER, axis=1)
    for name, function in _forms(algorithm).items():
        short, long = compiled[name], jax.jit(function).lower(whole).compile()
        calls = {
            "parts": functools.partial(_on_each, short, parts),
            "whole": functools.partial(long, whole),
        }
        seconds = median_seconds(calls, rounds)
        times.append(_LONGER * seconds["whole"] / seconds["parts"])
        sizes.append(compiled_peak_bytes(long) / compiled_peak_bytes(short))
    return [f"{max(times):.1f}", f"{max(sizes):.1f}"]


def _forms(algorithm: Algorithm) -> dict[str, Callable[[Array], Array]]:
    return {
        "loop": lambda x: algorithm.scan(x, parallel=False)[0],
        "parallel": lambda x: algorithm.scan(x, parallel=True)[0],
    }


def _lists(case: Case, shape: tuple[int, int]) -> jax.Array:
    x = case.draw(np.random.default_rng(0), *shape)
    return jax.device_put(x.astype(np.int32 if x.dtype.kind == "i" else np.float32))


def _on_each(function: Callable[[Array], Any], parts: list[Array]) -> list[Any]:
    return [function(part) for part in parts]


def _ratio(ours: float, theirs: float) -> str:
    if not theirs:
        return "inexact" if ours else "exact"
    return f"{ours / theirs:.2f}"
