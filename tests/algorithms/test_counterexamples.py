"""`exact` is true only if nothing that posjax can check refutes it."""

import jax
import numpy as np
import pytest

import posjax
from posjax.algorithms.family import Evidence
from posjax.algorithms.judging.refuting import Refuter
from posjax.algorithms.recurrences.model import recurrence_candidate
from posjax.layers.looped.scans import PLUS_TIMES
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.theory import Fold
from support import objective_of

FEW = {"model": "looped", "train_samples": 300, "eval_samples": 32, "lengths": (), "scales": (1,)}


def digits(rng, count, n):
    return rng.integers(10, size=(count, n))


def scrutiny_of_a_running_sum(task, symbols=None):
    """Tries to refute the plain running sum, which these tasks equal on their training lists."""
    item = np.arange(symbols) if symbols else np.array([1, 0])
    one = np.ones(symbols) if symbols else np.array([0, 1])
    params = {
        "first": np.array([[item, 0 * item]]),
        "step": np.array([[one, item, 0 * item]]),
        "readout": np.eye(2, 1),
    }
    return scrutiny_of(params, task)


def scrutiny_of(params, task):
    task = objective_of(task, **FEW).task
    splits = task.splits(0)
    refuter = Refuter(Evidence(0, splits.train, splits.validation, task))
    return refuter(recurrence_candidate(params, PLUS_TIMES, "prefix", snapped=True))


def test_a_right_network_is_not_refuted():
    assert scrutiny_of_a_running_sum("cumsum") == (None, (), None)


def test_large_values_refute_a_sum_that_ignores_its_cap():
    scrutiny = scrutiny_of_a_running_sum(lambda x: np.minimum(np.cumsum(x), 600))
    assert "is wrong on an input of size 256" in scrutiny.refutation
    assert all(example.targets.max() == 600 for example in scrutiny.counterexamples)


def test_a_long_run_refutes_it_on_symbols():
    task = posjax.Task.from_function(lambda x: np.minimum(np.cumsum(x), 5000), num_symbols=2)
    scrutiny = scrutiny_of_a_running_sum(task, symbols=2)
    assert "size 16,384" in scrutiny.refutation
    assert all(example.targets.max() == 5000 for example in scrutiny.counterexamples)


def test_the_prover_refutes_what_no_test_would_draw():
    fold = Fold(lambda s, x: s + (0 if 12_345 < x < 12_345.5 else x), start=0)
    scrutiny = scrutiny_of_a_running_sum(fold)
    assert "refuted by the prover" in scrutiny.refutation
    ((inputs, *_),) = scrutiny.counterexamples
    assert ((inputs > 12_345) & (inputs < 12_345.5)).any()


@pytest.mark.parametrize(
    ("function", "limits"),
    [
        (lambda x: np.cumsum(np.abs(x)), "real numbers from 0"),
        (lambda x: np.cumsum(np.floor(x)), "whole numbers"),
        (Fold(lambda s, x: s + min(x, 10**6), start=0), "real numbers up to 9"),
    ],
)
def test_failures_outside_a_samplers_range_give_just_the_limits_that_they_break(function, limits):
    scrutiny = scrutiny_of_a_running_sum(posjax.Task.from_function(function, sampler=digits))
    assert (scrutiny.refutation, str(scrutiny.limits)) == (None, limits)


def test_a_function_that_wraps_around_in_int64_refutes_nothing():
    params = {
        "first": np.array([[[1, 0], [0, 0]]]),
        "step": np.array([[[1, 0], [0, 0], [0, 0]]]),
        "readout": np.eye(2, 1),
    }
    task = posjax.Task.from_function(np.cumprod, sampler=digits)
    assert scrutiny_of(params, task).refutation is None


def test_a_function_that_never_returns_on_a_negative_item_does_not_hang(monkeypatch):
    def digit_sum(number):
        total = 0
        while number:
            total, number = total + number % 10, number // 10
        return total

    monkeypatch.setattr("posjax.tasks.lists.time_limit._MOST_SECONDS", 0.3)
    task = posjax.Task.from_function(lambda x: np.cumsum(list(map(digit_sum, x))), sampler=digits)
    scrutiny = scrutiny_of_a_running_sum(task)
    assert (scrutiny.refutation, scrutiny.limits.high) == (None, (9,))


def test_a_model_refuses_the_items_on_which_it_is_known_to_be_wrong(tmp_path):
    task = posjax.Task.from_function(lambda x: np.cumsum(np.floor(x)), sampler=digits)
    predictor = posjax.fit(task, **FEW, workdir=tmp_path / "run")
    predictor.save(tmp_path / "saved")
    assert predictor.results["exact"]
    for model in (predictor, posjax.load(tmp_path / "run"), posjax.load(tmp_path / "saved")):
        assert model([3, -400]).tolist() == [3, -397]
        with pytest.raises(ValueError, match=r"item 2\.5, but .* only on whole numbers"):
            model([3, 2.5])
    assert np.isnan(jax.jit(predictor)(np.float32([3, 2.5]))[1])

    algorithm = posjax.theory.extract(predictor)
    assert "It takes only" in str(algorithm)
    with pytest.raises(ValueError, match="only on"):
        algorithm([3, 2.5])
    for run in (jax.jit(algorithm), algorithm.module.run):
        np.testing.assert_array_equal(run(np.float32([3, 2.5, 1])), [3, np.nan, np.nan])
    padded = algorithm.module.run(np.float32([[3, 1, 2.5]]), np.array([2]))
    np.testing.assert_array_equal(padded, [[3, 4, 0]])
    floors = Fold(lambda total, x: total + x // 1, start=0)
    assert posjax.theory.prove(algorithm, floors).counterexample is None
    assert posjax.theory.prove(algorithm, floors, between=(0, 9)).counterexample is not None


def test_the_limits_of_a_sample_are_rounded_outwards():
    rng = np.random.default_rng(0)
    limits = ItemLimits.around(np.c_[rng.uniform(0, 1, 999), rng.integers(-3, 4, 999)])
    assert limits == ItemLimits((0, -3), (1, 3), (False, True))
    assert ItemLimits.from_json(limits.as_json()) == limits
