"""The built-in tables: how they print, run, align, compile and are proved."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dtaidistance import dtw
from learned_tables import random_pairs, table_of
from rapidfuzz.distance import LCSseq, Levenshtein

from posjax import theory
from posjax.algorithms.tables.pairs.algorithm import TableAlgorithm
from posjax.algorithms.tables.pairs.table import PairTable
from posjax.tasks.registry import TASKS
from support import run_python

STEPS = {
    "edit_distance": "min(d[i, j - 1] + 1, d[i - 1, j] + 1, d[i - 1, j - 1] + (a[i] != b[j]))",
    "lcs": "max(d[i, j - 1], d[i - 1, j], d[i - 1, j - 1] + (a[i] == b[j]))",
    "dtw": "min(d[i, j - 1], d[i - 1, j], d[i - 1, j - 1]) + abs(a[i] - b[j])",
}


def warping_cost(a, b):
    return dtw.distance_fast(a, b, inner_dist="euclidean", use_pruning=False)


OUTSIDE = {
    "edit_distance": lambda a, b: Levenshtein.distance(a.tolist(), b.tolist()),
    "lcs": lambda a, b: LCSseq.similarity(a.tolist(), b.tolist()),
    "dtw": warping_cost,
}


def with_weight_changed(name, index, change):
    table = table_of(name).table
    sizes, params = table.stored()
    params["weights"][index] += change
    return TableAlgorithm(PairTable.from_stored(sizes, params, table.num_symbols))


@pytest.mark.parametrize("name", STEPS)
def test_it_prints_as_the_textbook_has_it_and_is_proved(name):
    assert f"    d[i, j] = {STEPS[name]}\nreturn d[m, n]" in str(table_of(name))
    assert theory.prove(table_of(name), name).every_length


def assert_really_fails(algorithm, name):
    a, b = theory.prove(algorithm, name).counterexample
    assert algorithm(a, b) != pytest.approx(TASKS[name].function(a, b), rel=1e-9, abs=0)


def test_a_changed_coefficient_or_another_task_is_refuted():
    assert_really_fails(with_weight_changed("edit_distance", 1, 0.01), "edit_distance")
    assert_really_fails(table_of("lcs"), "edit_distance")


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_every_changed_coefficient_is_refuted(name):
    _, params = table_of(name).table.stored()
    changed = [with_weight_changed(name, at, 0.25) for at in range(len(params["weights"]))]
    # The factor and the constant of an infinite border change nothing.
    for algorithm in (each for each in changed if name != "dtw" or borders(each) == " inf\n" * 2):
        assert_really_fails(algorithm, name)


def borders(algorithm):
    return "".join(line.partition("=")[2] + "\n" for line in str(algorithm).splitlines()[1:3])


@pytest.mark.slow
def test_a_table_that_is_wrong_only_far_out_is_not_proved():
    table = table_of("edit_distance").table
    sizes, params = table.stored()
    sizes["registers"][0][-1] = ["min", sizes["registers"][0][-1], ["sum"]]
    capped = PairTable.from_stored(sizes, {"weights": np.r_[params["weights"], 5000]}, 4)
    assert "5000)" in str(TableAlgorithm(capped))
    assert not theory.prove(TableAlgorithm(capped), "edit_distance").proved


@pytest.mark.parametrize(
    ("count", "longest"), [(40, 30), pytest.param(1000, 500, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", STEPS)
def test_it_agrees_with_an_outside_implementation(name, count, longest):
    a, b = random_pairs(count, longest, None if name == "dtw" else 26, shortest=name == "dtw")
    expected = list(map(OUTSIDE[name], a, b))
    np.testing.assert_allclose(table_of(name)(a, b), expected, rtol=1e-12)
    np.testing.assert_allclose(TASKS[name].function(a[1], b[1]), expected[1], rtol=1e-12)


def test_it_takes_text_and_symbols_that_it_never_saw():
    distance = table_of("edit_distance")
    assert distance("kitten", "sitting") == 3
    assert distance(b"flaw", b"lawn") == 2
    assert distance("na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve\0", "naive") == 2
    assert distance([2**40, 2**40 + 1], [2**40 + 2**32, 2**40 + 1]) == 1
    assert distance(np.array(["", "sit", "sitting"]), "sitting").tolist() == [7, 4, 0]
    assert distance([["a"], ["bc"]], ["a", "b"]).tolist() == [[0, 1], [2, 1]]


def test_empty_sequences_and_padding():
    distance, warping = table_of("edit_distance"), table_of("dtw")
    assert [distance("", ""), distance("abc", ""), distance([], [5, 5])] == [0, 3, 2]
    assert [warping([], []), warping([1.5], [])] == [0, math.inf]
    assert distance(np.zeros((0, 3), int), [1]).shape == (0,)
    a, b = np.array([[1, 2, np.nan], [4, np.inf, 9]]), np.array([[1.0, 4], [0, 0]])
    assert warping(a, b, lengths=([2, 1], None)).tolist() == [2, 8]
    assert warping(np.float32([3e38]), np.float32([-3e38])) == pytest.approx(6e38)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dtw", ("abc", "abd"), "got text"),
        ("dtw", ([1, math.nan], [1]), "must be finite"),
        ("lcs", ("abc", [1, 2]), "one of a and b is text"),
        ("lcs", (["a", "b"], ["a", "b", "c"]), r"batch of shape \(2,\)"),
        ("lcs", (3, [1]), "single number"),
        ("lcs", ([1, 2],), "two sequences"),
        ("lcs", ([1, 2], [1], (3, 1)), "lengths of a must be"),
        ("lcs", ("a" * 100_001, "b"), "the limit is 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        table_of(name)(*arguments)


def test_it_runs_under_jit_vmap_and_grad():
    warping = table_of("dtw")
    a, b = jnp.array([[0.0, 3, 5], [1, jnp.nan, 2]]), jnp.array([[1.0, 4.5], [1, 1]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(warping)))(a, b)
    np.testing.assert_array_equal(values, [3, np.nan])
    assert gradients[0].tolist() == [-1, -1, 1]


@pytest.mark.parametrize("parallel", [False, True])
def test_both_forms_take_a_padded_batch(parallel):
    a, b = np.random.default_rng(0).integers(3, size=(2, 30, 7))
    a_length, b_length = np.arange(30) % 8, np.arange(30) % 5
    rows = zip(a, b, a_length, b_length, strict=True)
    expected = [OUTSIDE["edit_distance"](x[:m], y[:n]) for x, y, m, n in rows]
    run = table_of("edit_distance").module.run
    assert run(a, b[:, :4], a_length, b_length, parallel=parallel).tolist() == expected


def test_a_distance_keeps_rows_and_not_the_table():
    side = jax.ShapeDtypeStruct((10_000,), np.float32)
    memory = jax.jit(table_of("dtw")).lower(side, side).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * 4 * 10_000


RUN_WITHOUT_POSJAX = """
import sys
sys.modules["posjax"] = None
namespace = {}
exec(sys.argv[1], namespace)
assert namespace["run"]([0, 1, 2, 3], [1, 2, 0]) == 2
"""


@pytest.mark.slow
def test_its_source_needs_only_jax():
    run_python(RUN_WITHOUT_POSJAX, table_of("edit_distance").source())


def test_an_alignment_is_whole_and_costs_the_answer():
    assert table_of("edit_distance").alignment("cat", "at") == [(0, None), (1, 0), (2, 1)]
    for a, b in zip(*random_pairs(20, 9, num_symbols=2), strict=True):
        for name in ("edit_distance", "lcs"):
            columns = table_of(name).alignment(a, b)
            assert [i for i, _ in columns if i is not None] == list(range(len(a)))
            assert [j for _, j in columns if j is not None] == list(range(len(b)))
            matches = sum(None not in (i, j) and a[i] == b[j] for i, j in columns)
            assert (matches if name == "lcs" else len(columns) - matches) == OUTSIDE[name](a, b)


def test_a_warping_path_is_connected_and_costs_the_answer():
    for a, b in zip(*random_pairs(20, 9, num_symbols=3, shortest=1), strict=True):
        path = np.array(table_of("dtw").alignment(a, b))
        assert path[[0, -1]].tolist() == [[0, 0], [len(a) - 1, len(b) - 1]]
        assert {*map(tuple, np.diff(path, axis=0))} <= {(0, 1), (1, 0), (1, 1)}
        assert abs(a[path[:, 0]] - b[path[:, 1]]).sum() == warping_cost(1.0 * a, 1.0 * b)
    with pytest.raises(ValueError, match="no alignment"):
        table_of("dtw").alignment([], [1])
    with pytest.raises(ValueError, match="limit is 25,000,000"):
        table_of("dtw").alignment(np.zeros(6000), np.zeros(6000))


@pytest.mark.parametrize("name", STEPS)
def test_its_protocol_gives_the_last_column(name):
    a, b = np.random.default_rng(0).integers(3, size=(2, 10, 5))
    expected = [
        [TASKS[name].function(x[:i], y) for i in range(1, 6)] for x, y in zip(a, b, strict=True)
    ]
    assert theory.interpret(table_of(name).protocol(5), a, b).tolist() == expected


@pytest.mark.parametrize("name", ["dtw", pytest.param("edit_distance", marks=pytest.mark.slow)])
def test_its_protocol_compiles_to_positional_attention(name):
    network = theory.compile_protocol(table_of(name).protocol(3))
    a, b = [2, 0, 1], [0, 1, 4]
    assert network(a, b)[-1] == pytest.approx(TASKS[name].function(a, b), abs=1e-4)


def test_a_stored_name_never_becomes_code():
    sizes, params = table_of("lcs").table.stored()
    for damaged in ({"answer": "print('hello')"}, {"scores": [["x = 1; y", "equality", 2]]}):
        with pytest.raises(ValueError, match="damaged"):
            PairTable.from_stored(sizes | damaged, params, 4)
