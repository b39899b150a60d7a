"""Tests weighted automata: what is learned from queries and from logs, and what is not."""

import jax
import numpy as np
import pytest
from one_stage import (
    assert_computes,
    first_algorithm,
    real,
    rewards_and_flags,
    task_of,
    whole,
)

import posjax
from posjax import theory
from posjax.algorithms.probing.thresholds import find_thresholds
from posjax.algorithms.weighted.autoregression import regressed_weights
from posjax.tasks.lists.prefixes import Prefixes

RETURNS = theory.Fold(
    lambda later, x: x[0] + 0.99 * (1 - x[1]) * later, start=0, over="suffix", in_features=2
)
GATED = theory.Fold(lambda h, x: (1 - x[1]) * h + x[1] * x[0], start=0, in_features=2)
RETURNS_WITH_IF = theory.Fold(
    lambda later, x: x[0] if x[1] else x[0] + 0.9 * later, start=0, over="suffix", in_features=2
)


def counts(x):
    return np.arange(1, len(x) + 1)


def advantage(state, x):
    """Generalised advantage estimation, on a reward, a value and a done flag."""
    (later, next_value), (reward, value, done) = state, x
    return reward - value + 0.99 * (1 - done) * (next_value + 0.95 * later), value


ADVANTAGE = theory.Fold(advantage, start=(0, 0), output=lambda state: state[0], in_features=3)

# For each task: its function, its items, and the registers that it needs besides the constant.
TASKS = {
    "returns": (RETURNS, {"sampler": rewards_and_flags}, 1),
    "advantage": (ADVANTAGE, {}, 2),
    "gate in float32": (lambda x: np.float32(GATED(x)), real((-1, 0), (1, 1)), 1),
    "between": (lambda x: np.cumsum((x >= 2.5) & (x < 7)), real(0, 10), 1),
    "excess": (lambda x: np.cumsum(np.maximum(x - 300, 0)), whole(0, 1000), 1),
    "value of a key": (lambda x: np.cumsum(x[:, 1] * (x[:, 0] == 2)), whole((0, -5), (4, 5)), 1),
    "distance": (lambda x: np.cumsum(abs(x[:, 0] - x[:, 1])), real((0, 0), (1, 1)), 1),
    "log likelihood": (lambda x: np.cumsum(np.log(x)), real(0.1, 1), 1),
    "lagged product": (lambda x: np.cumsum(x * np.r_[0, x[:-1]]), {}, 2),
    "over the count": (lambda x: np.cumsum(x * counts(x)) / counts(x) ** 2, {}, 2),
    "two outputs": (lambda x: np.cumsum(np.c_[x, x**3], axis=0), {}, 2),
    "one answer": (lambda x: np.polyval(x, 0.5), real(1, 2), 1),
    "rare pattern": (
        lambda x: np.cumsum([x[:end][-3:].tolist() == [1, 2, 3] for end in counts(x)]),
        {"num_symbols": 8},
        3,
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_it_learns_a_smallest_automaton(name):
    function, items, registers = TASKS[name]
    algorithm = first_algorithm("weighted", task := task_of(function, **items))
    assert algorithm.weights.first.shape[1] == 1 + registers
    assert_computes(algorithm, task)


@pytest.mark.parametrize(
    ("function", "items"),
    [
        (np.maximum.accumulate, {}),
        (np.minimum.accumulate, whole(-5, 5)),  # Its rank is low only on these eleven values.
        (lambda x: np.cumsum(x * (x % 2)), whole(-2, 2)),  # A polynomial fits these five.
        (lambda x: np.cumsum(np.sin(x)), real(0, 0.5)),
        (lambda x: np.cumsum(x) / counts(x), {"num_symbols": 2}),
    ],
)
def test_it_offers_no_form_that_only_fits_the_sample(function, items):
    assert first_algorithm("weighted", task_of(function, **items)) is None


def test_a_counterexample_shows_a_threshold_far_from_the_sample():
    task = task_of(lambda x: np.cumsum(np.minimum(x, 50)))
    assert first_algorithm("weighted", task)([60]) == [60]
    assert first_algorithm("weighted", task, [np.array([1.0, 90.0])])([60, 50, 1])[-1] == 101


@pytest.mark.parametrize("seed", range(4))
def test_a_jump_is_found_though_most_contexts_hide_it(seed):
    task = task_of(lambda x: np.cumsum(x * np.cumprod(x >= 0)), **whole(-5, 5))
    assert first_algorithm("weighted", task, seed=seed)([1, 0, 7.5, -0.5, 2])[-1] == 8.5


def test_a_function_need_not_take_fractions():
    task = task_of(lambda x: np.cumsum((x << 1) * x), **whole(0, 9))
    assert_computes(first_algorithm("weighted", task), task)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * (x > 2.54), [("above", 2.54)]),
        (lambda x: np.exp(x) + (x >= 1 / 3), [("at_least", 1 / 3)]),
        (lambda x: abs(x) + (x == 2), [("above", 0), ("equal_to", 2)]),
        (np.tanh, []),
        (np.floor, None),
    ],
)
def test_thresholds(function, expected):
    found = find_thresholds(lambda x: function(x)[:, None], [-4.1, 4.3], np.arange(3.0), 1e-9)
    assert found == expected


@pytest.mark.parametrize("fold", [GATED, ADVANTAGE])
def test_logs_are_enough_if_the_state_shows_in_them(fold):
    lists = np.random.default_rng(0).random((100, 8, fold.in_features), np.float32)
    logs = Prefixes(np.float64(lists), np.float32(fold(lists))[..., None], np.ones((100, 8), bool))
    weights, fresh = regressed_weights(logs, None), np.random.default_rng(1).random((2, 50, 3))
    fresh = fresh[..., : fold.in_features]
    np.testing.assert_allclose(weights.states(fresh) @ weights.readout[0], fold(fresh), atol=1e-9)
    assert regressed_weights(logs._replace(targets=np.tanh(logs.targets)), None) is None


def test_a_flag_that_is_tested_is_learned_as_a_test_and_proved():
    algorithm = first_algorithm("weighted", task_of(RETURNS_WITH_IF, sampler=rewards_and_flags))
    assert theory.prove(algorithm, RETURNS_WITH_IF).every_length
    assert theory.prove(algorithm, RETURNS).counterexample is not None


@pytest.mark.slow
def test_returns_are_learned_stored_printed_run_and_proved(tmp_path):
    task = posjax.Task.from_function(RETURNS, sampler=rewards_and_flags)
    sizes = {"train_samples": 300, "eval_samples": 16, "lengths": (), "progress": False}
    trained = posjax.fit(task, model="looped", **sizes)
    assert trained.results["exact"]
    assert trained.results["families"] == {"0": "weighted"}
    trained.save(tmp_path)
    algorithm = theory.extract(posjax.load(tmp_path))
    assert "a = (-99/100 * x[1] + 99/100) * a + x[0]" in str(algorithm)
    assert theory.prove(algorithm, RETURNS).every_length
    x = np.float32(rewards_and_flags(np.random.default_rng(0), 2, 300))
    np.testing.assert_allclose(jax.jit(algorithm)(x), RETURNS(x), atol=1e-5)
    np.testing.assert_allclose(algorithm.scan(x, parallel=True)[0], RETURNS(x), atol=1e-5)


@pytest.mark.slow
def test_returns_are_learned_from_logs():
    x = rewards_and_flags(np.random.default_rng(0), 500, 20)
    predictor = posjax.fit((x, RETURNS(x)), model="looped", progress=False)
    assert predictor.results["exact"]
    assert theory.prove(theory.extract(predictor), RETURNS).every_length
