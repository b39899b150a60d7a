import dataclasses
import itertools
from fractions import Fraction

import networkx as nx
import numpy as np
import pytest
from graphs_by_hand import BOTH, FIRST, OWN, SECOND, WEIGHTS, params_of, predictor_of, random_graph
from scipy.sparse import csgraph

import posjax
from posjax import theory
from posjax.algorithms.symbolic.expressions import Extreme, linear
from posjax.layers.looped.pairs import Start
from posjax.tasks.graphs.task import GraphTask, Paths
from posjax.tasks.registry import TASKS

INF = np.inf


def algorithm_of(task, *weights):
    return theory.extract(predictor_of(task, params_of(*weights) if weights else None))


def assert_refuted(algorithm, task):
    verdict, function = theory.prove(algorithm, task), TASKS.get(task, task).function
    assert not verdict.proved
    assert not np.array_equal(algorithm(verdict.counterexample), function(verdict.counterexample))


def test_it_prints_as_floyd_and_warshall_would_write_it():
    assert str(algorithm_of("shortest_paths")).splitlines() == [
        "d[i, j] = weight for the edge from i to j, or inf if there is none",
        "d[i, i] = 0",
        "for each vertex k:",
        "    for all pairs (i, j) at once: d[i, j] = min(d[i, j], d[i, k] + d[k, j])",
        "return d",
    ]
    minimax = algorithm_of("shortest_paths", [[OWN, FIRST], [SECOND, OWN]], (1, 0, INF, 0))
    assert str(minimax.step) == "min(d[i, j], max(d[i, k], d[k, j]))"


def test_any_network_of_simple_numbers_is_read_as_what_it_computes():
    rng, weights = np.random.default_rng(0), random_graph(3, 0.6)
    for heads in itertools.combinations_with_replacement(["ij", "ji", "ik", "kk", "jj"], 2):
        params = params_of(rng.integers(-1, 2, (2, 2, 3)), (0.5, 1, 3, -2), heads)
        predictor = predictor_of("shortest_paths", params)
        np.testing.assert_allclose(
            theory.extract(predictor)(weights), predictor(weights), 1e-5, 1e-5
        )


def test_a_network_that_is_not_exact_is_not_read():
    with pytest.raises(ValueError, match=r"no algorithm can be read.*0\.9871"):
        algorithm_of("shortest_paths", [[OWN, BOTH], [OWN, BOTH]], (0.98713, 0, INF, 0))


def test_a_model_that_saw_no_missing_edge_refuses_one():
    predictor = predictor_of(
        "shortest_paths", params_of(WEIGHTS["shortest_paths"][0], (1, 0, np.nan, 0))
    )
    for solve in (predictor, theory.extract(predictor)):
        assert solve([[0, 1], [2, 0]]).tolist() == [[0, 1], [2, 0]]
        with pytest.raises(ValueError, match=r"no edge at \[1, 0\]"):
            solve([[0, 1], [0, 0]])
        with pytest.raises(ValueError, match="negative cycle"):
            solve([[0, 1], [-2, 0]])


def test_negative_edges_with_no_negative_cycle_give_scipys_distances_and_predecessors():
    heights = np.random.default_rng(0).normal(size=30)
    weights = random_graph(30, 0.08)
    weights = np.where(weights, weights + heights[:, None] - heights, 0)
    algorithm = algorithm_of("shortest_paths")
    distances, predecessors = csgraph.johnson(weights, return_predecessors=True)
    assert (weights < 0).any() & np.isinf(distances).any()
    np.testing.assert_allclose(algorithm(weights), distances, atol=1e-12)
    np.testing.assert_array_equal(algorithm.predecessors(weights), predecessors)


@pytest.mark.parametrize("task", WEIGHTS)
def test_predecessors_lead_back_along_best_paths_despite_ties_and_free_cycles(task):
    rng, algorithm = np.random.default_rng(0), algorithm_of(task)
    weights = np.ma.array(
        rng.choice([0, 0.1, 0.2, 0.3], (20, 20)), mask=rng.random((20, 20)) > 0.15
    )
    answers, predecessors = algorithm(weights), algorithm.predecessors(weights)
    along = {"shortest_paths": sum, "widest_paths": min, "reachability": lambda edges: 1}[task]
    has_path = (answers != algorithm.start.missing) & ~np.eye(20, dtype=bool)
    np.testing.assert_array_equal(predecessors >= 0, has_path)
    for source, target in np.argwhere(has_path):
        path = [target]
        while path[0] != source and len(path) <= 20:
            path.insert(0, predecessors[source, path[0]])
        edges = weights[path[:-1], path[1:]]
        assert path[0] == source
        assert not edges.mask.any()
        assert along(edges) == pytest.approx(answers[source, target])


def test_predecessors_are_found_though_sums_of_tenths_round():
    algorithm = algorithm_of("shortest_paths")
    for seed in range(150):
        rng = np.random.default_rng(seed)
        heights = rng.integers(0, 20, 7)
        tenths = rng.integers(0, 3, (7, 7)) + heights[:, None] - heights
        weights = np.ma.array(tenths / 10, mask=rng.random((7, 7)) > 0.4)
        answers, before = algorithm(weights), algorithm.predecessors(weights)
        np.testing.assert_array_equal(before >= 0, np.isfinite(answers) & ~np.eye(7, dtype=bool))
        i, j = np.nonzero(before >= 0)
        through = answers[i, before[i, j]] + weights[before[i, j], j].filled(INF)
        np.testing.assert_allclose(through, answers[i, j], atol=1e-6)


def test_its_proof_uses_a_context_of_z3_of_its_own(monkeypatch):
    monkeypatch.setattr("z3.z3.main_ctx", lambda: pytest.fail("the default context was used"))
    assert theory.prove(algorithm_of("reachability"), "reachability").every_length


@pytest.mark.parametrize("graph", [nx.karate_club_graph(), nx.les_miserables_graph()])
def test_real_graphs_get_networkxs_answers(graph):
    weights, tree = nx.to_scipy_sparse_array(graph), nx.maximum_spanning_tree(graph)
    np.testing.assert_array_equal(
        algorithm_of("shortest_paths")(weights), nx.floyd_warshall_numpy(graph)
    )
    paths = nx.shortest_path(tree, next(iter(graph)))
    edges = (
        [tree.edges[edge]["weight"] for edge in nx.utils.pairwise(paths[end])] for end in graph
    )
    assert algorithm_of("widest_paths")(weights)[0].tolist() == [min(e, default=INF) for e in edges]


@pytest.mark.parametrize("task", ["shortest_paths", "widest_paths"])
def test_its_protocol_compiles(task):
    algorithm, weights = (
        algorithm_of(task),
        random_graph(3, 0.5, draw=lambda rng, s: rng.integers(1, 9, s)),
    )
    first = algorithm.start(np.where(weights, weights, INF))
    compiled = theory.compile_protocol(algorithm.protocol(3))
    assert isinstance(compiled.model, posjax.PositionalTransformer)
    expected = np.minimum(algorithm(weights), 1000).ravel()
    np.testing.assert_array_equal(compiled(np.minimum(first, 1000).ravel()), expected)


@pytest.mark.parametrize(("learned", "task"), list(itertools.product(WEIGHTS, repeat=2)))
def test_each_is_proved_for_its_own_task_and_refuted_for_the_others(learned, task):
    if learned == task:
        assert theory.prove(algorithm_of(learned), task).every_length
    else:
        assert_refuted(algorithm_of(learned), task)


THROUGH_K = linear((Fraction(1), "d[i, k]"), (Fraction(1), "d[k, j]"))


@pytest.mark.parametrize(
    "change",
    [
        {"step": Extreme("max", "d[i, j]", THROUGH_K)},
        {
            "step": Extreme(
                "min", "d[i, j]", linear((Fraction(1), "d[i, k]"), (Fraction(1), "d[j, k]"))
            )
        },
        {
            "step": Extreme(
                "min",
                "d[i, j]",
                linear((Fraction(1), "d[i, k]"), (Fraction(1001, 1000), "d[k, j]")),
            )
        },
        # Random graphs expose neither of these wrong steps. One needs a negative weight, and the
        # other a huge one.
        {"step": Extreme("min", "d[i, j]", Extreme("max", THROUGH_K, "d[i, k]"))},
        {
            "step": Extreme(
                "min",
                "d[i, j]",
                Extreme(
                    "max", THROUGH_K, linear((Fraction(2), THROUGH_K), constant=Fraction(-(10**6)))
                ),
            )
        },
        {"start": Start(1, 0, 1e9, 0)},
    ],
)
def test_a_changed_algorithm_is_refuted(change):
    assert_refuted(dataclasses.replace(algorithm_of("shortest_paths"), **change), "shortest_paths")


def test_the_same_step_proves_nothing_where_the_laws_fail():
    """In a (min, min) problem, "no path" is infinity but does not absorb an edge's weight."""
    task = GraphTask(function=Paths("min", "min", Start(1, 0, INF, INF)))
    step = Extreme("min", "d[i, j]", Extreme("min", "d[i, k]", "d[k, j]"))
    algorithm = dataclasses.replace(
        algorithm_of("shortest_paths"), start=task.function.start, step=step
    )
    verdict = theory.prove(algorithm, task)
    assert (verdict.proved, verdict.counterexample) == (False, None)


def test_a_function_can_be_refuted_but_not_proved():
    algorithm = algorithm_of("shortest_paths")
    assert "Task.from_paths" in theory.prove(algorithm, csgraph.dijkstra).text
    assert_refuted(algorithm, posjax.Task.from_graph_function(lambda w: csgraph.dijkstra(w).T))
    with pytest.raises(ValueError, match="is on graphs"):
        theory.prove(algorithm, "cummin")
