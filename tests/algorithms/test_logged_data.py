"""The looped model on arrays, where there is no function to ask."""

import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.theory import Fold

RNG = np.random.default_rng(0)
LOGS, LONGER = RNG.normal(size=(200, 24)), RNG.normal(size=700)


def learned(x, y, **settings):
    predictor = posjax.fit((x, y), model="looped", progress=False, **settings)
    assert predictor.results["exact"]
    return predictor


@pytest.mark.parametrize("over", ["prefix", "suffix"])
def test_the_direction_is_read_from_the_logs(over):
    average = Fold(lambda mean, x: 0.75 * mean + 0.25 * x, start=0, over=over)
    predictor = learned(LOGS, average(LOGS))
    np.testing.assert_allclose(predictor(LONGER), average(LONGER), atol=1e-5)
    assert theory.prove(theory.extract(predictor), average).every_length


def test_logs_may_differ_in_length_and_the_model_is_stored(tmp_path):
    logs = [row[: 3 + at % 20] for at, row in enumerate(LOGS)]
    learned(logs, [np.cumsum(log) for log in logs], workdir=tmp_path)
    np.testing.assert_allclose(posjax.load(tmp_path)(LONGER), np.cumsum(LONGER), atol=1e-4)


@pytest.mark.slow
def test_a_hidden_register_is_found_by_gradient_descent():
    def best_segments(x):
        totals = np.cumsum(x, axis=-1)
        lowest = np.minimum.accumulate(np.minimum(totals, 0), axis=-1)
        return np.maximum.accumulate(totals - lowest, axis=-1)

    predictor = learned(LOGS, best_segments(LOGS))
    np.testing.assert_allclose(predictor(LONGER), best_segments(LONGER), atol=1e-4)


@pytest.mark.slow
def test_noisy_logs_are_reported_as_not_exact(caplog):
    noisy = np.cumsum(LOGS, axis=1) + RNG.normal(size=LOGS.shape)
    assert not posjax.fit((LOGS, noisy), model="looped", steps=30).results["exact"]
    assert "no network was exact" in caplog.text
