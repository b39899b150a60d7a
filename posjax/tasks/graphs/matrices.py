"""Reads a user's graphs: dense, masked or sparse matrices, or networkx graphs.

Within posjax, a graph is a matrix of edge weights, with infinity for each missing edge and on the
diagonal.
"""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from posjax.errors import InputError
from posjax.tasks.numbers import is_traced, real_numbers
from posjax.tasks.specs import InputSpec, Query, as_rows
from posjax.types import Array

MOST_VERTICES = 4096


def read_graphs(
    given: Array,
    dtype: type[np.floating] = np.float64,
    prefers_heavy_edges: bool = False,
    rounded: bool = True,
) -> Array:
    """Reads one graph or a batch of graphs, with the conventions of `scipy.sparse.csgraph`.

    An invalid weight raises InputError, or becomes NaN under `jit`.

    Among parallel edges, the lightest is kept, or the heaviest with `prefers_heavy_edges`. The
    weights must fit in `dtype`. They are cast to `dtype` if `rounded`, and otherwise stay in
    float64.
    """
    values, stated = _entries(given, np.fmax if prefers_heavy_edges else np.fmin)
    xp, n = values.__array_namespace__(), values.shape[-1]
    absent = ~xp.isfinite(values)
    apart = np.broadcast_to(~np.eye(n, dtype=bool), values.shape)
    zeros = (values == 0) & np.broadcast_to(np.logical_not(stated), values.shape)
    ambiguous = zeros & apart & (absent & apart).any(axis=(-2, -1), keepdims=True)
    # With larger weights, a path's length could overflow to infinity, which means no path.
    too_large = apart & ~absent & (abs(values) > float(np.finfo(dtype).max) / (2 * n))
    graphs = xp.where(absent | zeros | ~apart, np.inf, values)
    if is_traced(values):
        return jnp.where(ambiguous | too_large, np.nan, graphs).astype(dtype)
    if ambiguous.any():
        raise InputError(
            f"the 0 at {first_place(ambiguous)} could be a missing edge or a free one, as this "
            "matrix marks other missing edges with inf or NaN. If it is missing, write inf. If it "
            "is free, pass np.ma.masked_invalid(weights), or a sparse matrix that stores the 0"
        )
    if too_large.any():
        raise InputError(f"weights as large as {values[too_large][0]:g} overflow {dtype.__name__}")
    return graphs.astype(dtype) if rounded else graphs


def _entries(given: Array, better: np.ufunc) -> tuple[Array, Array]:
    """Returns the weights [..., n, n], and whether the format marks missing edges explicitly.

    Sparse matrices, masked arrays and networkx graphs do, so in those a 0 is an edge of weight
    zero. In a plain array, a 0 means no edge. The ufunc `better` chooses among parallel edges.
    """
    if scipy.sparse.issparse(given):
        check_square(given.shape)
        # As in csgraph, duplicate COO entries are summed, and duplicate CSR entries are parallel
        # edges.
        stored = given.tocoo(copy=True)
        if given.format == "coo":
            stored.sum_duplicates()
        return _of_edges(given.shape, stored.coords, stored.data, better), True
    if _is_of_networkx(given):
        check_vertices(n := len(given))
        places = {vertex: place for place, vertex in enumerate(given)}
        edges = list(given.to_directed(as_view=True).edges(data="weight", default=1))
        ends = tuple(np.array([places[edge[end]] for edge in edges], int) for end in (0, 1))
        return _of_edges((n, n), ends, [weight for *_, weight in edges], better), True
    if isinstance(given, list | tuple) and _states_missing_edges(given):
        return _stacked(given, better)
    masked = np.ma.isMaskedArray(given)
    values = real_numbers(given.data if masked else given, "weights")
    check_square(values.shape)
    values = values.astype(np.float32 if is_traced(values) else np.float64)
    return np.where(given.mask, np.inf, values) if masked else values, masked


def _of_edges(shape: tuple[int, ...], ends: Array, weights: Array, better: np.ufunc) -> np.ndarray:
    weights = real_numbers(weights, "weights").astype(np.float64)
    values = np.full(shape, np.nan)
    better.at(values, ends, np.where(np.isfinite(weights), weights, np.nan))
    return values


def _stacked(parts: Sequence[Array], better: np.ufunc) -> tuple[Array, Array]:
    """Reads a list of graphs, which may each have a different format."""
    # A list of one-dimensional masked arrays is the rows of a single graph.
    if all(np.ma.isMaskedArray(part) and part.ndim == 1 for part in parts):
        return _entries(np.ma.stack(parts), better)
    read = [_entries(part, better) for part in parts]
    if len(shapes := sorted({values.shape for values, _ in read})) > 1:
        raise InputError(f"a batch must be of graphs of one size, got {shapes[0]} and {shapes[1]}")
    stated = [np.broadcast_to(is_stated, shapes[0]) for _, is_stated in read]
    return np.stack([values for values, _ in read]), np.stack(stated)


def _states_missing_edges(given: object) -> bool:
    if isinstance(given, list | tuple):
        is_a_row = bool(given) and np.isscalar(given[0])
        return not is_a_row and any(map(_states_missing_edges, given))
    return scipy.sparse.issparse(given) or np.ma.isMaskedArray(given) or _is_of_networkx(given)


def _is_of_networkx(given: object) -> bool:
    # If networkx has not been imported, `given` cannot be a networkx graph.
    networkx = sys.modules.get("networkx")
    return networkx is not None and isinstance(given, networkx.Graph)


def check_square(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise InputError(f"a graph must be a square matrix of weights, got shape {shape}")
    check_vertices(shape[-1])


def check_vertices(n: int, fewest: int = 1, most: int = MOST_VERTICES, hint: str = "") -> None:
    if not fewest <= n <= most:
        allowed = f"{fewest} to {most:,}" if fewest < most else f"exactly {most}"
        raise InputError(f"got a graph of {n:,} vertices, but there must be {allowed}{hint}")


@dataclasses.dataclass(frozen=True)
class GraphSpec(InputSpec):
    """An input is a graph of n vertices. Its target has a number for each pair of vertices."""

    n: int
    size_label = "vertices"
    may_be_infinite = True

    def nodes_shape(self, size: int) -> tuple[int, ...]:
        return size, size

    def parse(self, *given: Any) -> np.ndarray:
        (weights,) = given
        if (n := math.isqrt(len(weights))) ** 2 != len(weights):
            raise InputError("must be a square matrix of weights, row after row")
        return np.reshape(weights, (n, n))

    def example(self) -> np.ndarray:
        return np.random.default_rng(0).uniform(0, 2, (1, self.n, self.n)).astype(np.float32)

    def read(self, given: Array, lengths: Array = None) -> Query:
        graphs = read_graphs(given, np.float32)
        return as_rows(graphs, graphs.ndim - 2)


def first_place(marked: np.ndarray) -> str:
    *batch, row, column = np.argwhere(marked)[0].tolist()
    several = marked.size > marked.shape[-1] ** 2
    return f"[{row}, {column}]" + (f" of graph {', '.join(map(str, batch))}" if several else "")
