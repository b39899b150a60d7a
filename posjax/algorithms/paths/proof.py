"""Proofs about algorithms on graphs, for every number of vertices.

Suppose that the path values form a semiring, and that no cycle is better than the empty path. Then,
by induction on k, after round k of Floyd-Warshall, d[i, j] is the value of the best path from i to
j whose intermediate vertices are all at most k. So it is enough to show that the algorithm's step
is Floyd-Warshall's, and that the semiring axioms hold.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from posjax.algorithms.paths import semirings
from posjax.algorithms.paths.algorithm import PairAlgorithm
from posjax.algorithms.proving.verdicts import Budget, Finding, Verdict
from posjax.errors import InputError
from posjax.tasks.graphs.task import GraphTask, Paths

# How many graphs to sample, by their number of vertices.
_SAMPLED = {1: 1, 2: 16, 3: 64, 5: 32, 8: 8, 24: 2}
_ROUNDING, _FLOAT32_ROUNDING = 1e-12, 1e-4


def prove_on_graphs(algorithm: PairAlgorithm, task: object, budget: Budget) -> Verdict:
    if budget.limits:
        raise InputError("between: is for lists, as a graph task states its own weights; drop it")
    if not isinstance(task, GraphTask):
        if not callable(task):
            raise InputError("this algorithm is on graphs, so the task must be too")
        task = GraphTask(function=task)
    name, paths, found = task.name or "the task", task.function, Finding("")
    if isinstance(paths, Paths) and algorithm.relaxes:
        found = semirings.check(algorithm, paths, budget)
    # Test on samples even after a proof, in case the proof method has a bug.
    for graph in itertools.chain(_samples(task), _triangles(found.failing)):
        if (refutation := _refutation(algorithm, task, name, graph)) is not None:
            return refutation
    if not isinstance(paths, Paths):
        return Verdict(
            f"Undecided: the extracted algorithm agrees with {name} on random graphs, but a prover "
            "cannot read a function. Give its meaning with Task.from_paths."
        )
    if found.longest < math.inf:
        cause = "the time ran out" if budget.seconds_left <= 0 else "no proof method applies"
        return Verdict(f"Undecided: no graph was found on which the algorithm fails, but {cause}.")
    text = (
        f"Proved for every number of vertices: the extracted algorithm computes {name} on all "
        f"graphs{_domain(paths)}.\n"
        f"The proof is {found.method}. It is of the algorithm, over the reals."
    )
    return Verdict(text, True, math.inf)


def _domain(paths: Paths) -> str:
    weighted, _, *ends = paths.start
    if paths.along == "sum":
        sign = "negative" if paths.best == "min" else "positive"
        return f" with no {sign} cycle" if weighted or paths.best == "max" else ""
    return f" with weights from {min(ends):g} to {max(ends):g}" if weighted else ""


def _samples(task: GraphTask) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for n, count in _SAMPLED.items():
        yield from task.draw(rng, count, n)


def _triangles(values: np.ndarray | None) -> Iterator[np.ndarray]:
    """Turns the solver's counterexample into test graphs of three vertices.

    `values` holds the values of d[i, j], d[i, k] and d[k, j] for which the proof failed. Each graph
    uses them as the weights of the edges (i, j), (i, k) and (k, j). There is one graph for each way
    of assigning the vertices 0, 1 and 2 to i, j and k.
    """
    for i, j, k in () if values is None else itertools.permutations(range(3)):
        graph = np.where(np.eye(3), 0, np.inf)
        graph[[i, i, k], [j, k, j]] = values
        yield graph if np.all(values) else np.ma.masked_invalid(graph)


def _refutation(
    algorithm: PairAlgorithm, task: GraphTask, name: str, graph: np.ndarray
) -> Verdict | None:
    try:
        (wanted,) = task.evaluate(graph[None])
    except InputError:  # A graph that the task refuses is not a counterexample.
        return None
    try:
        given = algorithm(graph)
    except InputError as error:
        outcome = f"cannot run ({error})"
    else:
        tolerance = _ROUNDING if isinstance(task.function, Paths) else _FLOAT32_ROUNDING
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if not (wrong := np.argwhere(~np.isclose(given, wanted, 0, tolerance * size))).size:
            return None
        i, j = wrong[0]
        outcome = f"gives {given[i, j]:.15g} from {i} to {j}, and {name} gives {wanted[i, j]:.15g}"
    rows = ", ".join(f"[{', '.join(f'{w:.9g}' for w in row)}]" for row in np.asarray(graph))
    shown = f"the weights [{rows}]" if len(graph) <= 5 else f"a graph of {len(graph)} vertices"
    return Verdict(f"Refuted: on {shown} the extracted algorithm {outcome}.", counterexample=graph)
