"""Tasks whose training lists hide a rule, on which a search once stopped too soon."""

import numpy as np
import pytest

import posjax
from posjax import Task
from posjax.theory import Fold

pytestmark = pytest.mark.slow

# None of these needs gradient descent, so its budget is the least that still searches.
FEW = {"model": "looped", "train_samples": 2000, "eval_samples": 100, "steps": 1}
ONES = np.ones(6000, int)


def clipped_sum(cap):
    return Fold(lambda total, x: min(max(total + x, 0), cap), start=0)


def capped_sum(x):
    return np.minimum(np.cumsum(x), 500)


def counter(bits):
    return np.cumsum(bits) % 100


@pytest.mark.parametrize(
    ("function", "options", "hard_list"),
    [
        (Fold(lambda s, b: min(s + b, 5000), start=0, num_symbols=2), {}, ONES),
        (clipped_sum(5), {}, np.array([7, -1, -9, 2])),
        (clipped_sum(100), {}, np.array([70, 70, -1, -900, 2])),
        (capped_sum, {}, np.array([400, 400, -350, -100, 50])),
        (capped_sum, {"num_symbols": 2}, ONES),
        (counter, {"num_symbols": 2}, ONES),
        (counter, {"sampler": lambda rng, count, n: rng.integers(2, size=(count, n))}, ONES),
        (Fold(lambda s, x: 2 * s + x, start=0, num_symbols=2), {}, np.r_[0 * ONES, 1, 0, 1]),
    ],
)
def test_it_is_learned_rightly(function, options, hard_list):
    predictor = posjax.fit(Task.from_function(function, **options), **FEW)
    assert predictor.results["exact"]
    np.testing.assert_array_equal(predictor(hard_list), function(hard_list))


def test_a_rule_that_no_family_can_express_is_reported_with_its_counterexample(caplog):
    odd_one_out = Fold(lambda s, x: s + (0 if 12_345 < x < 12_345.5 else x), start=0)
    assert not posjax.fit(odd_one_out, **FEW).results["exact"]
    assert "passes validation, but is refuted by the prover on [" in caplog.text
    assert "With steps=20000, it also trains a large network" in caplog.text
