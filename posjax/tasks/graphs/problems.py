"""Identifies which path problem an update rule solves, and refuses graphs that have no solution.

The update rule, or "step", is that of Floyd-Warshall: it computes a new d[i, j] from d[i, j],
d[i, k] and d[k, j]. For shortest paths, it is min(d[i, j], d[i, k] + d[k, j]).

The task, the predictor and the algorithm that is extracted from a trained model all validate graphs
here, so they accept the same graphs.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.layers.looped.pairs import Start
from posjax.tasks.graphs.matrices import first_place
from posjax.tasks.numbers import is_traced
from posjax.types import Array


class PathProblem(NamedTuple):
    """The path problem that Floyd-Warshall solves with given initial values and a given step.

    Attributes:
        applies: whether the step solves a path problem at all. If not, any weight is accepted.
        sums: whether a path's value is the sum of its edges.
        sign: -1 if a larger value is better, and otherwise 1. A path's cost is sign * value.
    """

    start: Start
    applies: Array
    sums: Array
    sign: Array

    @classmethod
    def of(cls, start: Start, step: Callable[..., Array], relaxes: Array) -> Self:
        """Identifies the problem by calling `step` on sample values.

        `start` gives the initial value of each pair of vertices. `relaxes` says whether the step
        for the pair (i, j) reads the pairs (i, k) and (k, j), as Floyd-Warshall does.
        """
        # Try the step on a path of two edges, with weights 1 and 2. The path's value is 1, 2 or 3,
        # according to whether edges are combined by min, max or sum. A step that minimises prefers
        # this path to a current d[i, j] of 9, and a step that maximises prefers it to one of 0.
        low, high = (step(known, 1.0, 2.0) for known in (0.0, 9.0))
        xp = jnp if is_traced((start, low, relaxes)) else np
        minimises = (low == 0) & ((high == 2) | (high == 3))
        maximises = (high == 9) & ((low == 1) | (low == 3))
        sign = xp.where(maximises, -1, 1)
        is_ordered = xp.logical_not(sign * start.missing <= sign * start.diagonal)
        applies = relaxes & (minimises | maximises) & is_ordered
        return cls(start, applies, xp.asarray((low == 3) | (high == 3)), sign)

    @property
    def prefers_heavy_edges(self) -> bool:
        return bool(self.applies and self.sign * self.start.slope < 0)

    def vetted(self, graphs: Array, answers: Array) -> Array:
        """Checks that the graphs [..., n, n] are valid for this problem, and returns `answers`.

        An invalid graph, such as one with a negative cycle, raises InputError. Traced code cannot
        raise, so there the answers for that graph become NaN.
        """
        xp = jnp if is_traced((self, graphs, answers)) else np
        graphs = xp.asarray(graphs)
        loops = np.broadcast_to(np.eye(graphs.shape[-1], dtype=bool), graphs.shape)
        edges, costs = xp.isfinite(graphs), self.sign * self.start.of_edges(graphs)
        worst, best = self.sign * self.start.missing, self.sign * self.start.diagonal
        unknown = xp.isnan(self.start.missing) & ~edges & ~loops
        outside = self.applies & ~self.sums & edges & ((costs < best) | (costs > worst))

        costs = xp.where(self.applies & self.sums & edges, costs, np.inf).astype(graphs.dtype)
        careful = _least_costs_despite_rounding(xp.where(loops, 0, costs))
        cycles = loops & (careful < 0)
        if xp is np:
            _refuse(graphs, unknown, outside, cycles)
        # Rounding can turn a cycle of weight 0 into a negative cycle, and each round of
        # Floyd-Warshall may double that error. For a graph where that happened, replace the given
        # answers with the costs in `careful`, which were computed with a margin for rounding.
        drifted = self.applies & self.sums & loops & (self.sign * answers != best)
        drifted = _per_graph(drifted) & _per_graph(costs < 0)
        answers = xp.where(drifted, (self.sign * careful + 0).astype(answers.dtype), answers)
        is_bad = _per_graph(unknown | outside | cycles | xp.isnan(graphs))
        return xp.where(is_bad, np.nan, answers)


def _least_costs_despite_rounding(costs: Array) -> Array:
    """Runs Floyd-Warshall so that only a truly negative cycle makes the diagonal negative.

    Rounding could make a cycle of cost 0 look negative. To prevent that, each edge's cost is first
    increased by a bound on its rounding error, which covers both storing the cost and adding it to
    a path. If no cost is negative, the work is skipped.
    """
    xp, n = costs.__array_namespace__(), costs.shape[-1]

    def raised() -> Array:
        sizes, precision = xp.where(xp.isfinite(costs), abs(costs), 0), np.finfo(costs.dtype).eps
        is_float32 = ~_per_graph(sizes.astype(np.float32) != sizes)
        margin = xp.where(is_float32, np.finfo(np.float32).eps, precision) / 2 + n * precision
        can_round = _per_graph((sizes % 1 != 0) | (sizes > 1 / (n * precision)))
        return (costs + can_round * margin * sizes).astype(costs.dtype)

    def relax(k: Array, least: Array) -> Array:
        return xp.fmin(least, least[..., k, None] + least[..., k, :][..., None, :])

    if is_traced(costs):
        return jax.lax.cond(
            (costs < 0).any(), lambda: jax.lax.fori_loop(0, n, relax, raised()), lambda: costs
        )
    if not (costs < 0).any():
        return costs
    with np.errstate(all="ignore"):
        least = raised()
        for k in range(n):
            least = relax(k, least)
    return least


def _per_graph(marked: Array) -> Array:
    return marked.any(axis=(-2, -1), keepdims=True)


def _refuse(graphs: np.ndarray, unknown: Array, outside: Array, cycles: Array) -> None:
    if unknown.any():
        raise InputError(
            f"there is no edge at {first_place(unknown)}, where 0, inf and NaN all mean none, "
            "but the graphs that this was learned from had every edge"
        )
    if outside.any():
        raise InputError(
            f"the weight {graphs[outside][0]:g} at {first_place(outside)} is outside this "
            "problem's domain: it must lie between the value of no path and that of the empty path"
        )
    if cycles.any():
        raise InputError(
            f"vertex {np.argwhere(cycles)[0, -1]} has a round trip that is better than "
            "staying, such as a negative cycle, so there is no best path"
        )
