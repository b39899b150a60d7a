"""A `PairNetwork` as the model of a graph task."""

import functools

import jax
import numpy as np

from posjax.layers.looped import pairs
from posjax.layers.looped.pairs import FROM_PIVOT, INTO_PIVOT, PAIRS, PairNetwork, Start
from posjax.models.base import Model
from posjax.tasks.graphs.matrices import check_vertices, read_graphs
from posjax.tasks.graphs.problems import PathProblem
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import Query, as_rows
from posjax.types import Array, Params

_LARGEST_PICTURE = 16  # The most vertices for which attention maps are returned.


class PairModel(Model):
    module: PairNetwork

    def init(self, key: jax.Array) -> Params:
        return jax.jit(self.module.init)(key, np.zeros((1, 1), np.float32))["params"]

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_vertices(length)

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        """Converts the caller's graphs to a batch of matrices, without rounding them to float32.

        `vetted` checks these matrices for negative cycles, and rounding could create or hide one.
        """
        problem = _problem(params)
        # If two edges join the same vertices, only the better edge is kept: the lighter for
        # shortest paths, and the heavier for widest paths. The weights `params` determine which
        # problem was learned. If they are traced, that is unknown, and the lighter edge is kept.
        prefers_heavy = not is_traced(problem) and problem.prefers_heavy_edges
        graphs = read_graphs(given, np.float32, prefers_heavy, rounded=False)
        return as_rows(graphs, graphs.ndim - 2)

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        return super().predict(params, inputs.astype(np.float32), lengths)

    def vetted(self, params: Params, inputs: Array, outputs: Array) -> Array:
        return _problem(params).vetted(inputs, outputs)

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns the attention weights [rounds, heads, n^2, n^2].

        The pair of vertices (i, j) is the node with index `n * i + j`.
        """
        check_vertices(n := inputs.shape[1], most=_LARGEST_PICTURE, hint=" for a picture")
        heads = np.asarray(pairs.wiring(params["tables"]))
        senders = [[pairs.senders(PAIRS[at], n, k) for at in heads] for k in range(n)]
        return np.eye(n * n, dtype=np.float32)[np.array(senders)]

    def layer_names(self, params: Params) -> list[str]:
        return [f"k = {k}" for k in range(self.spec.n)]


def _problem(params: Params) -> PathProblem:
    with jax.ensure_compile_time_eval():  # Keep constant weights concrete inside a user's `jit`.
        problem = _traced_problem(params)
    return problem if is_traced(problem) else jax.device_get(problem)


@jax.jit
def _traced_problem(params: Params) -> PathProblem:
    wanted = np.array([PAIRS.index(INTO_PIVOT), PAIRS.index(FROM_PIVOT)])
    relaxes = (pairs.wiring(params["tables"]).sort() == wanted).all()
    step = functools.partial(pairs.step, params["forms"])
    problem = PathProblem.of(Start.of(params), step, relaxes)
    # In NumPy, an integer sign would turn the float32 weights into float64.
    return problem._replace(sign=problem.sign.astype(np.float32))
