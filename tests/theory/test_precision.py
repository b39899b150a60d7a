"""On numbers of very different sizes, a model gives the right answer, an error or NaN."""

import copy
import pathlib

import jax
import numpy as np
import pytest
from random_protocols import random_protocol

import posjax
from posjax.protocols.domains import as_fractions
from posjax.protocols.interpreter import results_of
from posjax.tasks.lists.task import LIST_TASKS
from posjax.theory import Protocol, compile_protocol, exact_model, minimum

FIRST_FORMAT = pathlib.Path(__file__).parent / "compiled_v1"


def wide_lists(rng, shape, largest=12):
    return np.float32(rng.choice([-1, 1], shape) * 10 ** rng.uniform(-6, largest, shape))


def in_fractions(task, lists):
    return LIST_TASKS[task].function(as_fractions(lists)).astype(float)


@pytest.fixture(scope="module")
def cummin():
    return exact_model("cummin", 2)


@pytest.mark.parametrize("task", LIST_TASKS)
def test_an_exact_model_is_right_on_every_element_over_36_orders_of_magnitude(task):
    lists = wide_lists(np.random.default_rng(0), (100, 4), largest=30)
    np.testing.assert_allclose(exact_model(task, 4)(lists), in_fractions(task, lists), rtol=1e-5)


@pytest.mark.parametrize("task", LIST_TASKS)
def test_traced_it_is_right_over_36_orders_of_magnitude_up_to_the_rounding_of_sums(task):
    lists = wide_lists(np.random.default_rng(0), (200, 3), largest=30)
    outputs, expected = np.array(jax.jit(exact_model(task, 3))(lists)), in_fractions(task, lists)
    rounding = 2**-22 * np.abs(lists).cumsum(axis=1) * (task not in ("cummin", "sort"))
    assert (np.abs(outputs - expected) <= rounding).all()


def test_a_huge_value_leaves_a_small_one_whole_under_every_transformation(cummin):
    lists, expected = np.float32([[1, 1e9], [1, 1e30]]), [[1, 1], [1, 1]]
    assert cummin(lists).tolist() == expected
    assert jax.jit(lambda: cummin(lists))().tolist() == expected
    assert jax.vmap(jax.jit(cummin))(lists).tolist() == expected
    program = jax.export.deserialize(cummin.export().serialize(vjp_order=1))
    assert program.call(lists).tolist() == expected
    assert jax.grad(lambda x: program.call(x).sum())(lists).tolist() == [[2, 0], [2, 0]]


def test_traced_weights_that_were_changed_give_nan(cummin):
    changed = copy.copy(cummin)
    changed.variables = jax.tree.map(lambda kernel: 1.01 * kernel, cummin.variables)
    assert np.isnan(jax.jit(changed)(np.float32([2, 1]))).all()


@pytest.mark.parametrize("x64", [False, True])
def test_a_program_for_a_tpu_has_float64_only_if_its_input_has(cummin, x64):
    protocol = Protocol(2)
    protocol.output(protocol.input("x") / 3 + protocol.index)

    def has_float64(model, dtype):
        """With x64 enabled, a Python scalar is written as one, and XLA converts it."""
        traced = jax.jit(jax.value_and_grad(lambda x: model(x).sum())).trace(np.ones(2, dtype))
        return "xf64" in traced.lower(lowering_platforms=("tpu",)).as_text()

    with jax.enable_x64(x64):
        for model in (cummin, compile_protocol(protocol)):
            assert not has_float64(model, np.float32)
            assert has_float64(model, np.float64) == x64
        assert "f64" not in cummin.export().mlir_module()


def test_a_sum_that_cancels_is_not_refused_for_the_rounding_of_its_check():
    assert exact_model("cumsum", 3)([1, 2.0**100, -(2.0**100)]).tolist() == [1, 2.0**100, 1]


def test_attention_saturates_so_that_nothing_leaks():
    assert set(np.unique(exact_model("sort", 4).attention([1, 2, 3, 1e9]))) == {0, 1}


def test_a_shortest_path_may_start_from_a_stand_in_for_infinity():
    protocol = Protocol(2)
    d = protocol.input("d")
    (m,) = protocol.round((d, [(0, 0), (0, 1)]))
    protocol.output(minimum(m + 1, d), minimum(d, m + 1))
    compiled = compile_protocol(protocol)
    assert np.array(compiled([0, 1e30])).tolist() == [[0, 1], [0, 1]]
    assert compiled.error == 0
    _, outputs = jax.jit(compiled)(np.float32([[0, 1e9], [0, 1e30]]))
    np.testing.assert_array_equal(outputs, [[0, 1], [0, 1]])


def test_weights_that_cannot_give_the_answer_are_an_error():
    protocol = Protocol(1)
    protocol.output(0.3 * minimum(0.1 * protocol.input("x"), 1))
    compiled = compile_protocol(protocol)
    assert compiled([1e9]) == np.float32(0.3)
    with pytest.raises(ValueError, match=r"would give \S+ for 0.3, as its weights are too coarse"):
        compiled([1e30])


def test_float64_gives_what_float32_cannot_hold(cummin):
    with pytest.raises(ValueError, match=r"float32 cannot hold it; .*jax.enable_x64"):
        cummin([2e-50, 1e-50])
    with jax.enable_x64(True):
        assert cummin([2e-50, 1e-50]).tolist() == [2e-50, 1e-50]
        assert cummin([1e9 + 2, 1e9 + 1]).tolist() == [1e9 + 2, 1e9 + 1]
        assert jax.jit(cummin)(np.array([1e9 + 2, 1e9 + 1])).tolist() == [1e9 + 2, 1e9 + 1]


def test_a_plain_call_puts_nothing_on_a_device(cummin):
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        assert cummin([1, 1e9]).tolist() == [1, 1]


def test_a_saved_exact_model_is_as_precise(cummin, tmp_path):
    cummin.save(tmp_path)
    assert posjax.load(tmp_path)([1, 1e30]).tolist() == [1, 1]


def test_a_released_model_whose_attention_was_not_saturated_leaks_nothing():
    lists = wide_lists(np.random.default_rng(0), (100, 3))
    expected = in_fractions("maxsubarray", lists)
    np.testing.assert_allclose(posjax.load(FIRST_FORMAT)(lists), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(50))
def test_a_random_protocol_is_right_on_every_element_over_18_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    protocol = random_protocol(rng, bound=1e12)
    shape = (20, protocol.machines)
    inputs = wide_lists(rng, shape), rng.integers(-5, 6, shape)
    outputs, x = np.stack(compile_protocol(protocol)(*inputs), -1), np.stack(inputs, -1)
    # Where terms cancel, float64 and exact fractions differ, and either answer is right.
    answers = [results_of(protocol.trace, each) for each in (x, as_fractions(x))]
    assert np.isclose([outputs], np.float64(answers), rtol=2e-5, atol=1e-12).any(axis=0).all()
