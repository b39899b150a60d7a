"""Benchmarks the learned algorithm for shortest paths.

Its time and memory are compared with SciPy's. The paths that it finds are compared with the labels
that CLRS, a benchmark of algorithmic reasoning, would give.
"""

import functools
import tracemalloc
from collections.abc import Callable

import jax
import numpy as np
from scipy.sparse.csgraph import floyd_warshall

from posjax.algorithms.paths.algorithm import PairAlgorithm
from posjax.benchmarks.timing import compiled_peak_bytes, median_seconds
from posjax.predictor import Predictor

_VERTICES = (100, 1000)
_CLRS_GRAPHS, _CLRS_VERTICES = 32, 64


def time_sizes(predictor: Predictor, algorithm: PairAlgorithm, rounds: int) -> list[list[str]]:
    """Times all-pairs shortest paths on one complete graph of each size.

    Each row holds the implementation, the number of vertices, the time in ms and the peak memory in
    MB.
    """
    rows, rng = [], np.random.default_rng(0)
    solvers = {"predictor": predictor, "algorithm": algorithm, "SciPy": floyd_warshall}
    for n in _VERTICES:
        weights = rng.uniform(0.01, 2, (n, n))
        calls = {name: functools.partial(solve, weights) for name, solve in solvers.items()}
        seconds = median_seconds(calls, rounds)
        peaks = {name: _peak_bytes(call) for name, call in calls.items()}
        network = jax.jit(predictor.model.apply).lower(predictor.variables, np.float32(weights))
        peaks["predictor"] += compiled_peak_bytes(network.compile())
        rows += [
            [name, f"{n:,}", f"{1e3 * seconds[name]:,.1f}", f"{peaks[name] / 1e6:.2f}"]
            for name in calls
        ]
    return rows


def right_predecessors(algorithm: PairAlgorithm, seed: int = 0) -> list[str]:
    """Returns the percentage of the algorithm's predecessors that match CLRS's labels.

    Entry (i, j) of the predecessor matrix is the vertex before j on a shortest path from i. The
    first percentage leaves out the matrix's diagonal, and the second includes it.

    The diagonal is a special case. CLRS initialises the distance from i to itself to the weight of
    i's self-loop. If a cycle through i is shorter than that self-loop, CLRS's label is the vertex
    before i on that cycle.
    """
    rng, n, right = np.random.default_rng(seed), _CLRS_VERTICES, []
    vertices = np.arange(n)
    for _ in range(_CLRS_GRAPHS):
        coins, draws = rng.random((n, n)) < 0.5, rng.random((n, n))
        weights = (coins & coins.T) * np.sqrt(draws * draws.T + 1e-3)
        distances, labels = floyd_warshall(weights, return_predecessors=True)
        cycles = np.where((weights > 0) & ~np.eye(n, dtype=bool), distances + weights.T, np.inf)
        is_shorter = cycles.min(axis=1) < weights.diagonal()
        labels[vertices, vertices] = np.where(is_shorter, cycles.argmin(axis=1), vertices)
        found = algorithm.predecessors(weights)
        found, labels = (np.where(each < 0, vertices[:, None], each) for each in (found, labels))
        right.append(found == labels)
    shares = np.mean(right, axis=0)
    return [f"{share:.2%}" for share in (shares[~np.eye(n, dtype=bool)].mean(), shares.mean())]


def _peak_bytes(call: Callable[[], object]) -> int:
    """Measures a call's peak memory with tracemalloc, which sees NumPy's arrays but not JAX's."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
