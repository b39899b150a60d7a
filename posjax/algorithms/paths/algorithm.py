"""The path algorithm that is extracted from a trained `PairNetwork`."""

import dataclasses
import functools
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from posjax.algorithms.algorithm import Algorithm, is_on_device
from posjax.algorithms.paths.model import PairModel
from posjax.algorithms.paths.source import paths_source
from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.symbolic.expressions import Expression, linear, value_of
from posjax.errors import InputError
from posjax.layers.looped import pairs
from posjax.layers.looped.pairs import FROM_PIVOT, INTO_PIVOT, OWN, PAIRS, Start
from posjax.limits import check_count
from posjax.protocols.domains import FLOATS, Domain
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import maximum, minimum
from posjax.tasks.graphs.matrices import check_square, read_graphs
from posjax.tasks.graphs.problems import PathProblem
from posjax.types import Array, Params

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NAMES = {pair: f"d[{', '.join(pair)}]" for pair in PAIRS}
_LARGEST_DENOMINATOR, _DRAWN_VERTICES, _LARGEST_PROTOCOL = 100, 4, 128
# Two path values count as tied if they differ by at most this fraction of the largest answer. The
# margin allows for edge weights that were rounded to float32.
_NEAR_TIE = 1e-6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PairAlgorithm(Algorithm):
    """An algorithm that keeps a number d[i, j] for each pair of vertices, like Floyd-Warshall.

    It runs one round for each vertex k, and each round updates all of d at once.

    Attributes:
        step: the new value of d[i, j], as an expression in entries of d such as d[i, k]. `NAMES`
            gives the variable name of each entry.
    """

    start: Start
    step: Expression

    def __call__(self, weights: Array) -> Array:
        """Computes the answers for one graph of any size, or for a batch [..., n, n]."""
        if not is_on_device(weights):
            return self._run(self._read(weights))
        weights = jnp.asarray(weights)
        check_square(weights.shape)
        return self.module.run(weights)

    def source(self) -> str:
        names = {pair: NAMES[pair] for pair in (OWN, *self.reads)}
        return paths_source(self._problem, self.step, names)

    def predecessors(self, weights: ArrayLike) -> np.ndarray:
        """Returns a matrix whose entry [i, j] is the vertex before j on a best path from i to j.

        As in SciPy, the entry is -9999 if there is no such vertex.
        """
        graph = self._read(weights)
        if graph.ndim > 2 or not self.relaxes:
            raise InputError("predecessors need one graph, and Floyd and Warshall's wiring")
        answers, edges, missing = self._run(graph), self.start(graph), self.start.missing
        # An edge from u to v is needed only if it is itself a best path from u to v. Keep the edges
        # that are nearly as good too, because sums have rounding errors.
        with np.errstate(invalid="ignore"):
            tie = _NEAR_TIE * np.abs(answers[np.isfinite(answers)]).max(initial=0)
            is_needed = np.isfinite(graph) & (np.abs(edges - answers) <= tie) & (edges != missing)
        tails, heads = np.nonzero(is_needed)
        edges, trees = edges[tails, heads], np.empty(graph.shape, np.int32)
        for source, best in enumerate(answers):
            with np.errstate(invalid="ignore"):
                through = np.where(tails == source, edges, self.relax(missing, best[tails], edges))
                slack = np.where(through == missing, np.inf, np.abs(through - best[heads]))
            # The slack of an edge from u to v is how much worse it is to reach v through that edge
            # than by a best path. Simply picking the edge with the least slack into each vertex
            # could form a cycle when paths tie. So run Dijkstra's algorithm with the slacks as edge
            # costs, which always gives a tree.
            costs = csr_array((slack, (tails, heads)), graph.shape)
            _, trees[source] = dijkstra(costs, indices=source, return_predecessors=True)
        return trees

    def protocol(self, n: int) -> Protocol:
        """Returns the algorithm as a protocol for n vertices, with a machine for each pair (i, j).

        The input is the initial matrix d and the output is the final one, both flattened row by
        row. A protocol holds only finite numbers, so the input needs a large number in place of
        infinity.
        """
        protocol = Protocol(check_count("n", n, _LARGEST_PROTOCOL) ** 2)
        states, nodes = protocol.input("d"), range(n * n)
        for k in range(n):
            routes = (pairs.senders(pair, n, k) for pair in self.reads)
            arrived = protocol.round(*((states, zip(r, nodes, strict=True)) for r in routes))
            known = dict(zip([OWN, *self.reads], [states, *arrived], strict=True))
            states = self._next(known.__getitem__, Domain(float, minimum, maximum))
        protocol.output(states)
        return protocol

    def diagram(self, task_name: str) -> "Figure":
        from posjax.reporting.diagram import network_figure  # Matplotlib is slow to import.

        n, senders = _DRAWN_VERTICES, {}
        for pair in self.reads:
            by_round = [pairs.senders(pair, n, k) for k in range(n)]
            senders[f"{NAMES[OWN]} reads {NAMES[pair]}"] = np.array(by_round)
        rounds, nodes = [f"k = {k}" for k in range(n)], [f"({i}, {j})" for i, j in np.ndindex(n, n)]
        title = f"{task_name}: the extracted algorithm on {n} vertices"
        return network_figure(senders, rounds, title, nodes)

    @property
    def reads(self) -> list[tuple[str, str]]:
        """The entries of d, besides d[i, j], that the step reads, such as `("i", "k")`."""
        return [pair for pair in PAIRS if pair != OWN and NAMES[pair] in str(self.step)]

    @property
    def relaxes(self) -> bool:
        """Whether the step reads d[i, k] and d[k, j], as Floyd-Warshall does."""
        return self.reads == [INTO_PIVOT, FROM_PIVOT]

    def relax(self, known: Array, first: Array, second: Array, domain: Domain = FLOATS) -> Array:
        """Applies the step to `known` = d[i, j], `first` = d[i, k] and `second` = d[k, j].

        The step must read no other entry of d, as is the case if `relaxes` is true.
        """
        operands = {OWN: known, INTO_PIVOT: first, FROM_PIVOT: second}
        return self._next(operands.__getitem__, domain)

    def __str__(self) -> str:
        slope, intercept, missing, diagonal = self.start
        edge = linear((_simple(slope), "weight"), constant=_simple(intercept))
        otherwise = "" if np.isnan(missing) else f", or {missing:g} if there is none"
        return (
            f"d[i, j] = {edge} for the edge from i to j{otherwise}\n"
            f"d[i, i] = {diagonal:g}\n"
            "for each vertex k:\n"
            f"    for all pairs (i, j) at once: d[i, j] = {self.step}\n"
            "return d"
        )

    def _run(self, graphs: np.ndarray) -> np.ndarray:
        states = self.start(graphs)
        with np.errstate(all="ignore"):
            for k in range(graphs.shape[-1]):
                following = self._next(lambda pair, d=states, k=k: pairs.read(pair, d, k), FLOATS)
                states = np.broadcast_to(following, graphs.shape)
            return self._problem.vetted(graphs, states)

    def _read(self, weights: ArrayLike) -> np.ndarray:
        return read_graphs(weights, prefers_heavy_edges=self._problem.prefers_heavy_edges)

    @functools.cached_property
    def _problem(self) -> PathProblem:
        step = self.relax if self.relaxes else lambda known, *_: known
        return PathProblem.of(self.start, step, self.relaxes)

    def _next(self, read: Callable[..., Array], domain: Domain) -> Array:
        return value_of(self.step, {NAMES[pair]: read(pair) for pair in (OWN, *self.reads)}, domain)


def read_pairs(model: PairModel, params: Params, inputs: ArrayLike | None) -> PairAlgorithm:
    """Extracts the algorithm from the weights of a `PairNetwork`.

    The sample `inputs`, on which a family may check its rounding, are unused here, because the
    weights of an exact network were already rounded at the end of training. A weight that is not a
    simple fraction raises InputError.
    """
    heads = [OWN, *(PAIRS[at] for at in pairs.wiring(params["tables"]))]

    def form(factors: np.ndarray) -> Form:
        totals = dict.fromkeys(PAIRS, Fraction(0))
        for pair, factor in zip(heads, factors.tolist(), strict=True):
            totals[pair] += _simple(factor)
        return Form(tuple(totals.values()))

    step = MaxMin.of(map(form, group) for group in params["forms"]).expression([*NAMES.values()])
    start = (float(_simple(x)) if np.isfinite(x) else float(x) for x in Start.of(params))
    return PairAlgorithm(Start(*start), step)


def _simple(number: float) -> Fraction:
    if np.isfinite(number):
        fraction = Fraction(float(number)).limit_denominator(_LARGEST_DENOMINATOR)
        if np.float32(fraction) == np.float32(number):
            return fraction
    raise InputError(f"it is not exact, and its weight {number:.4g} is no simple fraction")
