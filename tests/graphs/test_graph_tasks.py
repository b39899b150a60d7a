import itertools

import jax
import networkx as nx
import numpy as np
import pytest
from graphs_by_hand import WEIGHTS, params_of, predictor_of, random_graph
from scipy import sparse
from scipy.sparse import csgraph

import posjax
from posjax.algorithms.paths.snapping import snapped
from posjax.layers.looped import pairs
from posjax.tasks.graphs.matrices import read_graphs
from posjax.tasks.registry import TASKS
from support import run_of

INF = np.inf


def by_trying_every_path(weights, along, best, no_path, empty_path):
    n = len(weights)
    answers = np.where(np.eye(n), empty_path, no_path).astype(float)
    for size in range(2, n + 1):
        for path in itertools.permutations(range(n), size):
            if (edges := weights[path[:-1], path[1:]]).all():
                answers[path[0], path[-1]] = best(answers[path[0], path[-1]], along(edges))
    return answers


@pytest.mark.parametrize(
    ("task", "meaning"),
    [
        (TASKS["shortest_paths"], (sum, min, INF, 0)),
        (TASKS["widest_paths"], (min, max, 0, INF)),
        (TASKS["reachability"], (all, max, 0, 1)),
        (posjax.Task.from_paths("sum", "min", weighted=False), (len, min, INF, 0)),
        (posjax.Task.from_paths("max", "min"), (max, min, INF, -INF)),
    ],
)
def test_a_target_is_the_best_of_all_paths(task, meaning):
    for density in (0.2, 0.5, 1):
        weights = random_graph(5, density)
        np.testing.assert_allclose(task.function(weights), by_trying_every_path(weights, *meaning))


DENSE = np.array([[0, 2, 0], [0, 5, 1.5], [3, 0, 0]])
FREE = np.array([[INF, 0, INF], [INF, INF, 2], [1, INF, INF]])
PARALLEL = [2.0, 1, 3, 4], [1, 1, 1, 2], [0, 3, 4, 4]  # Three entries for the edge from 0 to 1.


def solvers_of(task):
    predictor = predictor_of(task)
    return TASKS[task].function, predictor, posjax.theory.extract(predictor)


@pytest.mark.parametrize(
    "given",
    [
        DENSE,
        DENSE.astype(int),
        DENSE > 0,
        *(np.where(DENSE, DENSE, mark) for mark in (INF, -INF, np.nan)),
        *(kind(DENSE) for kind in (sparse.csr_array, sparse.csc_matrix, sparse.lil_array)),
        np.ma.masked_invalid(FREE),
        csgraph.csgraph_from_dense(FREE, null_value=INF),
        sparse.coo_array(([1.0, 2, 4], ([0, 0, 1], [1, 1, 2])), (3, 3)),  # Duplicates add up.
        *(kind(PARALLEL, (3, 3)) for kind in (sparse.csr_array, sparse.csc_array)),
    ],
)
def test_a_graph_is_read_as_scipy_reads_it(given):
    expected = csgraph.dijkstra(given)
    np.testing.assert_array_equal(TASKS["shortest_paths"].function(given), expected)
    np.testing.assert_array_equal(predictor_of("shortest_paths")(given), expected)


@pytest.mark.parametrize(
    ("task", "given", "cause"),
    [
        ("shortest_paths", FREE, r"0 at \[0, 1\] could be a missing edge or a free one"),
        ("shortest_paths", [DENSE, FREE], r"\[0, 1\] of graph 1"),
        ("shortest_paths", [[0, 1, 0], [0, 0, 1], [0, -2, 0]], "vertex 1 .* negative cycle"),
        ("shortest_paths", [[0, 1], [-1.00000001, 0]], "negative cycle"),
        ("shortest_paths", [[0, 2**24 - 1], [-(2**24), 0]], "negative cycle"),
        ("shortest_paths", [[0, 1, 1e12], [-1.00000001, 0, 0], [0, 0, 0]], "negative cycle"),
        ("shortest_paths", [sparse.eye_array(2), sparse.eye_array(3)], "graphs of one size"),
        # Its distances overflow during the check.
        ("shortest_paths", -np.ones((200, 200)), "negative cycle"),
        ("widest_paths", [[0, 1, 0], [0, 0, -1], [0, 0, 0]], r"weight -1 at \[1, 2\] is outside"),
        ("shortest_paths", [[0, 1e308], [0, 0]], "overflow"),
        ("shortest_paths", [1, 2, 3], "square matrix"),
        ("shortest_paths", np.zeros((0, 0)), "0 vertices"),
        ("shortest_paths", sparse.eye_array(10**5), "100,000 vertices"),
    ],
)
def test_a_graph_with_no_answer_is_refused(task, given, cause):
    for solve in solvers_of(task):
        with pytest.raises(ValueError, match=cause):
            solve(given)


def test_the_widest_of_parallel_edges_counts():
    for solve in solvers_of("widest_paths"):
        assert solve(sparse.csr_array(PARALLEL, (3, 3)))[0].tolist() == [INF, 3, 3]


@pytest.mark.parametrize("task", WEIGHTS)
def test_self_loops_change_no_answer(task):
    for solve, loop in itertools.product(solvers_of(task), (-1, 1e308)):
        np.testing.assert_array_equal(solve(np.where(np.eye(3), loop, DENSE)), solve(DENSE))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cycle_of_weight_zero_is_not_negative_however_it_rounds(dtype):
    solvers = solvers_of("shortest_paths")
    for a, b, c in itertools.permutations([0.1, 0.2, -0.3]):
        for solve in (*solvers, jax.jit(solvers[1])) if a == 0.1 else solvers:
            answers = solve(np.array([[0, a, 0], [0, 0, b], [c, 0, 0]], dtype))
            np.testing.assert_allclose(answers[0], [0, a, a + b], atol=1e-6)
    # Every cycle has weight 0 here, and each round could double the rounding error.
    heights = np.random.default_rng(0).permutation(80)
    weights = ((heights[:, None] - heights) / 10).astype(dtype)
    for solve in solvers:
        np.testing.assert_allclose(solve(weights), weights, atol=1e-4)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_a_graph_of_networkx_gets_its_answers(kind):
    graph = kind([((0, 1), (2, 3))])  # NumPy would mistake these vertex names for a matrix.
    graph.add_weighted_edges_from([((2, 3), "a", 2), ((2, 3), "a", 5), ("a", "b", 0)])
    graph.add_node("alone")
    for solve in solvers_of("shortest_paths"):
        np.testing.assert_array_equal(solve(graph), nx.floyd_warshall_numpy(graph))


def test_each_graph_of_a_list_is_read_in_its_own_way():
    masked = np.ma.masked_invalid(FREE)
    graphs = [sparse.csr_array(DENSE), masked, DENSE, nx.path_graph(3), list(masked)]
    for solve in solvers_of("shortest_paths"):
        np.testing.assert_array_equal(solve(graphs), [solve(graph) for graph in graphs])
        np.testing.assert_array_equal(solve(graphs)[-1], solve(masked))


def test_an_exported_predictor_takes_any_size_and_marks_bad_graphs():
    cycle = [[0, 1, 0], [-2, 0, 0], [0, 0, 0]]
    program = predictor_of("shortest_paths").export(length=3, platforms=["cpu"])
    right, *bad = program.call(np.float32([DENSE, FREE, cycle]))
    np.testing.assert_array_equal(right, csgraph.dijkstra(DENSE))
    assert np.isnan(bad).all()


def test_each_head_reads_the_pair_that_it_names():
    states = np.random.default_rng(0).random((4, 4))
    for pair, k in itertools.product(pairs.PAIRS, range(4)):
        at = dict(zip("ijk", [*np.indices((4, 4)), np.full((4, 4), k)], strict=True))
        expected = states[at[pair[0]], at[pair[1]]].ravel()
        np.testing.assert_array_equal(states.ravel()[pairs.senders(pair, 4, k)], expected)


def test_training_with_no_softness_runs_the_same_network():
    network, graphs = posjax.PairNetwork(), np.float32(read_graphs([random_graph(3, 0.6)]))
    hard = jax.jit(network.apply)
    soft = jax.jit(lambda variables: network.apply(variables, graphs, 100, 0, method="soft"))
    for index, pair in enumerate(pairs.PAIRS):
        forms = np.random.default_rng(index).normal(size=(2, 2, 3))
        variables = {"params": params_of(forms, (1, 0.5, 3, -1), (pair, pairs.PAIRS[index - 4]))}
        np.testing.assert_allclose(soft(variables), hard(variables, graphs), 1e-4, 1e-5)


def test_snapping_reaches_infinity_and_drops_forms_that_never_won():
    task = TASKS["shortest_paths"]
    examples = task.examples(task.draw(np.random.default_rng(0), 100, 5))
    forms = [[[1.01, 0, 0.02], [0, 0.98, 1.01]], [[0.84, -0.04, -0.7], [0, -0.1, -0.12]]]
    exact = snapped(params_of(forms, (0.98, 0.01, 6.6, 0.02)), examples)
    found, wanted = (predictor_of("shortest_paths", params) for params in (exact, None))
    assert str(posjax.theory.extract(found)) == str(posjax.theory.extract(wanted))
    assert snapped(params_of(*WEIGHTS["shortest_paths"], ("ii", "jj")), examples) is None


def test_the_graphs_are_sparse_and_dense_and_do_not_depend_on_the_model():
    sizes = {"train_samples": 200, "eval_samples": 10}
    (ours,) = run_of("shortest_paths", model="looped", lengths=(40,), **sizes).data
    (theirs,) = run_of("shortest_paths", model="standard", **sizes).data
    np.testing.assert_array_equal(ours.train.inputs, theirs.train.inputs)
    assert 0.2 < np.isinf(ours.train.targets).any(axis=(1, 2)).mean() < 0.8
    few, many = (ours.others[f"length/40/{family}"] for family in ("sparse", "dense"))
    assert np.isfinite(few.inputs).mean() < 0.1 < 0.5 < np.isfinite(many.inputs).mean()
    larger = ours.others["length_times_1000/40/dense"]
    np.testing.assert_allclose(larger.targets, 1000 * many.targets, 1e-6)


def test_a_wrong_infinity_counts_in_the_metrics():
    task = TASKS["shortest_paths"]
    examples = task.examples(np.array([[[0, 2], [INF, 0]]]))
    for outputs, mse in [([[0, INF], [INF, 0]], 1), ([[0, 2], [4, 0]], 4)]:
        metrics = task.metrics(np.float32([outputs]), examples)
        assert (metrics["mse"], metrics["wrong_infinities"]) == (mse, 0.25)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"along": "product", "best": "max"}, "must be sum or min"),
        ({"along": "min", "best": "min"}, "must be sum or max"),
        ({"along": "sum", "best": "sum"}, "must be min or max"),
        ({"along": "sum", "best": "min", "no_path": 99}, "a sum needs no_path=inf"),
        ({"along": "min", "best": "max", "no_path": 0, "empty_path": 0}, "a better number"),
    ],
)
def test_a_path_problem_that_is_no_semiring_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        posjax.Task.from_paths(**arguments)


@pytest.mark.parametrize(
    ("task", "choices", "cause"),
    [
        (posjax.Task.from_graph_function(np.sum), {}, "matrix of numbers of that size"),
        (posjax.Task.from_graph_function(lambda w: w - w), {}, "not NaN"),
        (
            posjax.Task.from_graph_function(abs, lambda rng, count, n: np.ones(n)),
            {},
            "must give shape",
        ),
        ("reachability", {"lengths": (8,)}, "only model='looped' takes any size"),
        ("reachability", {"model": posjax.PairNetwork()}, "a module of your own"),
        ("reachability", {"model": "looped", "trials": 2}, "restarts of its own"),
        ("reachability", {"model": "looped", "width": 2}, "does not apply"),
    ],
)
def test_what_cannot_be_trained_is_refused(task, choices, cause):
    with pytest.raises(ValueError, match=cause):
        run_of(task, train_samples=10, **choices)
