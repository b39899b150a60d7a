"""An algorithm on JAX arrays is the function that is printed and proved."""

import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from built_by_hand import (
    ITEM,
    KADANE,
    KEPT,
    RIGHT,
    SUM,
    arithmetic,
    holding,
    max_plus,
    on_numbers,
    plus_times,
    with_scan,
)
from test_recurrences import CASES, inputs

from posjax import Task
from posjax.algorithms.algorithm import PARTNER
from posjax.algorithms.automata.algorithm import Automaton
from posjax.algorithms.family import Candidate
from posjax.algorithms.paths.algorithm import NAMES, PairAlgorithm
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.loop import Loop, Maps
from posjax.algorithms.symbolic.expressions import Extreme, linear
from posjax.errors import RunError
from posjax.layers.looped.pairs import OWN, PAIRS, Start
from posjax.layers.looped.wiring import FIRST, LAST, MIRROR, SAME
from posjax.protocols.terms import choose, largest, smallest
from posjax.theory import Fold


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Described(ScanAlgorithm):
    loop: Loop

    def describe(self):
        return self.loop


def described(start, step, output=lambda state: state[:1], per_example=False, **more):
    over = "all" if per_example else "prefix"
    return Described(per_example, over, False, Loop(start, step, output, **more))


def random_automaton(states, over):
    rng = np.random.default_rng(states)
    transitions = np.stack([rng.permutation(states) for _ in range(3)], axis=1)
    return Automaton(False, over, False, transitions, rng.integers(99, size=(states, 2)) / 4)


def clipped(value, low, high):
    return smallest(largest(value, low), high)


CLAMPS = Maps(
    element=lambda x: (x, 0, 5),
    merge=lambda a, b: (a[0] + b[0], *(clipped(end + b[0], *b[1:]) for end in a[1:])),
    apply=lambda entries, state: [clipped(state[0] + entries[0], *entries[1:])],
)
TANK = described([0], lambda s, x: [clipped(s[0] + x, 0, 5)], maps=CLAMPS)
DOUBLING = plus_times([[2]], [1], [1, 0])
ALGORITHMS = {name: algorithm for name, (algorithm, _) in CASES.items()} | {
    "tank": TANK,
    "7 states": random_automaton(7, "suffix"),
    "8 states": random_automaton(8, "all"),
    "backwards": dataclasses.replace(CASES["longest match"][0], over="suffix"),
    "first item": described(None, lambda s, x: [(s[0] + x) / 2], first=lambda x: [x]),
    "gated mean": described(
        [0, 0],
        lambda s, x: [choose(x[1] == 0, 0, s[0]) + x[0], s[1] + (x[0] > 0)],
        lambda s: [s[0] / s[1], 1],
        per_example=True,
        in_features=2,
    ),
    "delay": described(
        None,
        lambda s, x: [*s[1:-1], s[-1] / 2, x + s[0]],
        first=lambda x: [x] * 18,
        output=lambda s: s[:1],
    ),
    "gap": described(None, lambda s, x: [abs(x - s[2]), x, s[1]], first=lambda x: [0, x, 2 * x]),
    "capped count": described(
        [0], lambda s, x: [[0, smallest(s[0] + 1, 3) * s[0] + 1][x]], num_symbols=2
    ),
}
QUICK = ["kadane", "range", "longest match", "even pairs", "tank", "gated mean"]
EACH = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ALGORITHMS
]


def lists_for(algorithm, n):
    x = inputs(algorithm, n)[:4]
    return np.stack([x, np.round(x[::-1] / 3)], -1) if algorithm.in_features else x


@pytest.mark.parametrize("name", EACH)
def test_both_forms_give_the_folds_answers_on_a_padded_batch_in_pieces(name):
    algorithm, lengths = ALGORITHMS[name], np.array([6, 1, 3, 4])
    x = lists_for(algorithm, 6)
    wanted = algorithm(x, lengths)
    for row, n in enumerate(lengths):
        ours = wanted[row] if algorithm.per_example else wanted[row, :n]
        np.testing.assert_array_equal(ours, algorithm(x[row, :n]))
    order = slice(None, None, -1 if algorithm.over == "suffix" else 1)
    for parallel in [False, True][: 1 + algorithm.has_parallel_form]:
        answers, _ = algorithm.scan(x, parallel=parallel, lengths=lengths)
        np.testing.assert_allclose(answers, wanted, atol=1e-5)
    state, pieces = None, []
    for at in (0, 3)[order]:
        answers, state = algorithm.scan(x[:, at : at + 3], state, parallel)
        pieces.append(answers)
    if algorithm.over != "all":
        np.testing.assert_allclose(np.hstack(pieces[order]), algorithm(x), atol=1e-5)
    else:
        np.testing.assert_allclose(answers[:, -1], algorithm(x)[:, -1], atol=1e-5)


def test_it_runs_under_jit_vmap_and_grad_in_the_inputs_type():
    x = jnp.array([[1, -3, 2, 2, -1, jnp.nan]], jnp.bfloat16)
    best = jax.jit(jax.vmap(jax.grad(lambda row: KADANE(row, 5)[4])))(x)
    assert (best.dtype, best.tolist()) == (jnp.bfloat16, [[0, 0, 1, 1, 0, 0]])
    ragged = KADANE([jnp.array([1, 2]), jnp.array([-1])])
    assert [row.tolist() for row in ragged] == [[1, 3], [-1]]
    assert pickle.loads(pickle.dumps(KADANE))([1, 2]).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("majority", False),
        ("even pairs", False),
        *(
            pytest.param(name, True, marks=pytest.mark.slow)
            for name in ("longest match", "backwards", "7 states", "8 states")
        ),
    ],
)
def test_an_unknown_symbol_spoils_every_later_answer(name, parallel):
    algorithm = ALGORITHMS[name]
    first, state = algorithm.scan(jnp.array([[1, -1, 1], [1, 0.5, 1], [1, 3, 1]]), None, parallel)
    first = first[:, ::-1] if algorithm.over == "suffix" else first
    answers = np.hstack([first, algorithm.scan(jnp.ones((3, 3)), state, parallel)[0]])
    is_marked = answers == -1 if algorithm.gives_classes else np.isnan(answers)
    assert is_marked[:, 1:].all()
    assert (is_marked[:, 0] == (algorithm.over == "all")).all()


def test_absent_terms_dead_registers_and_constant_entries_cost_nothing():
    with_a_dead_register = max_plus(
        [{"u": ITEM}] * 2, [{0: KEPT, "u": ITEM}, {0: ITEM, 1: ITEM, "u": ITEM}], [1, 0, 0]
    )
    assert len(with_a_dead_register.module.start((), float)) == 1
    for algorithm, entries, operations in [(with_a_dead_register, 1, 1), (KADANE, 4, 7)]:
        maps = algorithm.module.element(1.0, 1.0)
        assert len(maps) == entries
        assert len(jax.make_jaxpr(algorithm.module.merge)(maps, maps).eqns) <= operations + 1


@pytest.mark.parametrize(
    ("algorithm", "grows"),
    [
        (DOUBLING, True),
        (ALGORITHMS["free body"], True),
        (ALGORITHMS["greatest product"], True),
        (ALGORITHMS["smoothing"], False),
        (plus_times([[0.8, -0.6], [0.6, 0.8]], [1, 0], [1, 0, 0]), False),
        (KADANE, False),
    ],
)
def test_an_accelerator_takes_the_parallel_form_unless_the_recurrence_grows(algorithm, grows):
    traced = jax.jit(algorithm).trace(jnp.zeros(4))
    assert ("while" in traced.lower(lowering_platforms=("tpu",)).as_text()) == grows
    assert "while" in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_a_gated_recurrence_takes_the_parallel_form_only_where_no_gate_exceeds_one():
    module = described([0], lambda s, x: [x[0] * s[0] + x[1]], in_features=2).module

    def taken(gate):
        items = jnp.array([[gate, 1]] + [[gate, 1 - gate]] * 40)
        arguments = module.start((), float), items, None
        chosen = jax.jit(module.in_parallel_unless_growing)(*arguments)[1]
        return chosen.tolist(), jax.jit(module.in_parallel)(*arguments)[1].tolist()

    chosen, parallel = taken(3.0)
    assert chosen == [1] * 41 != parallel
    chosen, parallel = taken(-0.9)
    assert chosen == parallel


def test_a_predictor_that_doubles_is_as_accurate_as_its_loop():
    task = Task.from_function(Fold(lambda h, x: 2 * h + x, start=0))
    predictor = with_scan(task, DOUBLING)
    assert predictor([1] + [-1] * 299).tolist() == [1] * 300
    assert [row.tolist() for row in predictor([[0] * 256, [1, 1]])] == [[0] * 256, [1, 3]]


def test_maps_that_are_not_the_loops_are_refused():
    wrong = CLAMPS._replace(merge=lambda a, b: (a[0] + b[0], *b[1:]))
    with pytest.raises(RunError, match="does not agree"):
        dataclasses.replace(TANK, loop=TANK.loop._replace(maps=wrong)).source()


def test_a_register_may_stay_infinite_for_a_while():
    window = described(
        [math.inf] * 3, lambda s, x: [smallest(s[1], s[2], x), s[2], x], lambda s: s[:1]
    )
    assert window([5, 7, 9, 8, 1]).tolist() == [5, 5, 5, 7, 1]
    assert window.scan([5, 7, 9, 8, 1], parallel=True)[0].tolist() == [5, 5, 5, 7, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: KADANE(jnp.zeros((2, 0))), "at least one value"),
        (lambda: KADANE(jnp.zeros((2, 3)), [1, 2, 3]), r"lengths \(3,\) for a batch \(2,\)"),
        (lambda: KADANE(jnp.zeros((2, 3)), [1, 4]), "from 1 to 3, got 4"),
        (lambda: KADANE.scan([1, np.nan]), "must be finite"),
        (lambda: ALGORITHMS["gated mean"](jnp.zeros((4, 3))), r"\[..., n, 2\]"),
        (lambda: ALGORITHMS["capped count"].scan([1], parallel=True), "no parallel form"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(
    "algorithm",
    [
        RIGHT["sort"],
        arithmetic([LAST, FIRST], SUM, linear((2, PARTNER), constant=1), linear(constant=3), True),
    ],
    ids=["sort", "inner loop that is not idempotent"],
)
def test_a_partner_algorithm_gives_each_list_of_a_padded_batch_its_own_answer(algorithm):
    x, lengths = np.float32(inputs(KADANE, 11)[:5]), np.array([11, 1, 2, 5, 8])
    np.testing.assert_array_equal(jax.jit(algorithm)(x, lengths), algorithm(x, lengths))


def test_sorting_has_a_gradient_and_no_state():
    weighted = jax.grad(lambda x: RIGHT["sort"](x) @ jnp.arange(3.0))
    assert weighted(jnp.array([5.0, 1, 3])).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="carries no state"):
        RIGHT["sort"].scan([1, 2])


def test_shortest_paths_have_the_path_as_their_gradient_and_nan_for_no_answer():
    through = linear((1, "d[i, k]"), (1, "d[k, j]"))
    algorithm = PairAlgorithm(Start(1.0, 0.0, np.inf, 0.0), Extreme("min", "d[i, j]", through))
    graph = np.float32([[0, 1, 5], [0, 0, 2], [0, 0, 0]])
    np.testing.assert_array_equal(jax.jit(algorithm)(graph), algorithm(graph))
    path = jax.grad(lambda weights: algorithm(weights)[0, 2])(graph)
    assert path.tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    cyclic, ambiguous = graph - 4 * np.eye(3, k=-2), np.where(graph == 5, np.inf, graph)
    assert np.isnan(jax.vmap(algorithm)(np.stack([cyclic, ambiguous]))).all()


@pytest.mark.slow
@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair != OWN], ids="".join)
def test_a_step_may_read_any_pair(pair):
    algorithm = PairAlgorithm(Start(1.0, 1.0, 9.0, 2.0), linear((1, NAMES[OWN]), (2, NAMES[pair])))
    graph = np.arange(9.0).reshape(3, 3)
    np.testing.assert_array_equal(algorithm(jnp.asarray(graph)), algorithm(graph))


def snapped_sort():
    predictor = on_numbers([MIRROR, SAME], (0, 0, 0), (0, 0, 0), scale=1, task="sort")
    params = jax.device_get(predictor.variables["params"])
    for half, (own, partner, relu) in {"lower": (0, 0, -1), "upper": (-1, 1, 1)}.items():
        params[f"{half}_0"]["kernel"] = np.float32([[1, 0, 0, 0], [-1, 0, 0, 0]])
        params[f"{half}_out"]["kernel"] = np.float32([[own, partner, relu, 0, 0, 0]]).T
    sizes = predictor._model.architecture["sizes"] | {"snapped": True}
    return holding("sort", Candidate("networks", sizes, params), use_bias=False)


def stored(name, **choices):
    algorithm, fold = CASES[name]
    task = Task.from_function(fold, num_classes=2 if algorithm.gives_classes else None)
    return with_scan(task, algorithm, **choices)


@pytest.mark.parametrize(
    "predictor",
    [
        lambda: stored("range", variable_length=True),
        pytest.param(lambda: stored("majority"), marks=pytest.mark.slow),
        pytest.param(snapped_sort, marks=pytest.mark.slow),
    ],
)
def test_an_exact_predictor_is_exported_for_any_length(predictor):
    predictor = predictor()
    program = jax.export.deserialize(predictor.export().serialize(vjp_order=1))
    for n in (1, 37):
        x = np.float32(np.random.default_rng(0).integers(2, size=(3, n)))
        lengths = [np.int32([n, 1, -(-n // 2)])] * predictor.variable_length
        np.testing.assert_array_equal(program.call(x, *lengths), predictor(x, *lengths))
    with jax.enable_x64(True):
        assert "xf64" not in jax.jit(predictor).lower(x).as_text()


@pytest.mark.slow
def test_an_exact_sorting_network_moves_values_and_does_not_round_them():
    assert [row.tolist() for row in snapped_sort()([[2**40, 3, 1], [2]])] == [[1, 3, 2**40], [2]]


def test_a_predictors_weights_can_be_traced_and_give_the_same_answers():
    predictor, x = stored("range"), np.float32(inputs(KADANE, 5))
    traced = jax.jit(predictor.model.apply)(predictor.variables, x)
    assert traced.tolist() == predictor.model.apply(predictor.variables, x).tolist()
    assert traced.tolist() == predictor(x).tolist()
