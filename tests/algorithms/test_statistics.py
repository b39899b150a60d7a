"""Tests running statistics: their formulas, their accuracy and their proofs."""

import jax
import numpy as np
import pytest
import scipy.stats
from one_stage import assert_computes, first_algorithm, of_each_prefix, real, task_of, whole

import posjax
from posjax import theory
from posjax.algorithms.statistics.learn import learn_from_logs
from posjax.algorithms.statistics.summaries import Moments, Sums
from posjax.benchmarks.suites import loops
from posjax.tasks.lists.prefixes import Prefixes

PAIRS = real((-1, 0.1), (1, 1))


def power_sums(state, x):
    return state[0] + 1, state[1] + x, state[2] + x * x


def mean_and_variance(state):
    count, total, squares = state
    return total / count, squares / count - total * total / (count * count)


MEAN_AND_VARIANCE = theory.Fold(power_sums, start=(0, 0, 0), output=mean_and_variance)


def skewness(x):
    deviations = x - x.mean()
    return np.mean(deviations**3) / x.var() ** 1.5 if np.ptp(x) else 0


def kurtosis_from_four_items(x):
    return np.mean((x - x.mean()) ** 4) / x.var() ** 2 if len(x) > 3 and np.ptp(x) else -1


def geometric_means(x):
    return np.exp(np.cumsum(np.log(x)) / np.arange(1, len(x) + 1))


# Each function gives one number for a whole list.
TASKS = {
    "standard error": (lambda x: x.std(ddof=1) / len(x) ** 0.5 if len(x) > 1 else 0, {}, Moments),
    "skewness": (skewness, real(-5, 5), Moments),
    "kurtosis": (kurtosis_from_four_items, {}, Moments),
    "variance far from 0": (np.var, real(999, 1001), Moments),
    "covariance": (lambda x: x.prod(axis=1).mean() - x.mean(axis=0).prod(), PAIRS, Moments),
    "weighted mean": (lambda x: x.prod(axis=1).sum() / x[:, 1].sum(), PAIRS, Sums),
    "geometric mean": (lambda x: x.prod() ** (1 / len(x)), real(1, 10), Sums),
    "harmonic mean": (lambda x: len(x) / np.sum(1 / x), real(1, 10), Sums),
    "log-sum-exp": (np.logaddexp.reduce, {}, Sums),
    "mean of the positives": (lambda x: x[x > 0].mean() if x.max() > 0 else -1, whole(-9, 9), Sums),
    "share of a symbol": (lambda x: np.mean(x == 1), {"num_symbols": 3}, Sums),
}


@pytest.mark.parametrize("name", TASKS)
def test_it_learns_the_formula(name):
    function, items, summary = TASKS[name]
    algorithm = first_algorithm("statistics", task_of(function, **items))
    assert isinstance(algorithm.summary, summary)
    for n in 1, 2, 3, 4, 200:
        assert_computes(algorithm, task_of(function, **items), n)


@pytest.mark.parametrize(
    "function", [np.ptp, lambda x: x[-1] / len(x), lambda x: np.tanh(x).mean()]
)
def test_it_offers_nothing_for_other_functions(function):
    assert first_algorithm("statistics", task_of(function, **real(0, 10))) is None


@pytest.fixture(scope="module")
def variance():
    return first_algorithm("statistics", task_of(MEAN_AND_VARIANCE))


@pytest.mark.slow
def test_welfords_step_is_proved_against_sums_of_powers(variance):
    assert theory.prove(variance, MEAN_AND_VARIANCE, seconds=20).every_length

    def wrong_late(state, x):
        return power_sums(state, x if state[0] < 12 else 2 * x)

    other = theory.Fold(wrong_late, start=(0, 0, 0), output=mean_and_variance)
    assert theory.prove(variance, other, seconds=20).counterexample is not None


@pytest.mark.parametrize("parallel", [False, True])
def test_the_variance_of_values_near_a_million_survives_float32(variance, parallel):
    x = np.float32(1e6 + 100 * np.random.default_rng(0).normal(size=500))
    answers = variance.scan(x, parallel=parallel)[0]
    np.testing.assert_allclose(answers[-1], [np.float64(x).mean(), np.float64(x).var()], rtol=1e-3)


@pytest.mark.slow
def test_values_near_a_million_are_shifted_by_the_first():
    task = posjax.Task.from_function(loops.variance, **real(1e6 - 2, 1e6 + 2))
    sizes = {"train_samples": 100, "eval_samples": 8, "lengths": (), "progress": False}
    predictor = posjax.fit(task, model="looped", **sizes)
    assert predictor.results["exact"]
    algorithm, x = theory.extract(predictor), task.draw(np.random.default_rng(0), 1, 500)[0]
    for parallel in False, True:
        answer = algorithm.scan(x, parallel=parallel)[0][-1]
        np.testing.assert_allclose(answer, np.float64(x).var(), rtol=1e-5)
    meaning = theory.Fold(power_sums, start=(0, 0, 0), output=lambda s: mean_and_variance(s)[1])
    assert theory.prove(algorithm, meaning).every_length


@pytest.mark.slow
def test_a_standard_deviation_has_a_gradient():
    algorithm = first_algorithm("statistics", task_of(of_each_prefix(np.std)))
    gradient = jax.grad(lambda x: algorithm(x).sum())(jax.numpy.array([1.0, 3.0]))
    np.testing.assert_allclose(gradient, [-0.5, 0.5])


def test_merged_moments_are_those_of_the_joined_lists():
    moments, x = Moments(2, 4), np.random.default_rng(0).normal(size=(1, 9, 2))
    parts = (x[:, :4], x[:, 4:], x)
    earlier, later, joined = (moments.of_lists(p, np.ones(p.shape[:2], bool))[0] for p in parts)
    np.testing.assert_allclose(moments.merged(earlier, later), joined)
    assert joined[moments.powers.index((3, 0))] == pytest.approx(
        9 * scipy.stats.moment(x[0, :, 0], 3)
    )


def test_logs_are_enough_for_a_variance():
    lists = np.random.default_rng(0).normal(size=(60, 12)).astype(np.float32).astype(float)
    targets = np.float32(list(map(of_each_prefix(np.var), lists)))
    logs = Prefixes(lists[..., None], np.float64(targets[..., None]), np.ones(lists.shape, bool))
    summary, (formula,) = next(learn_from_logs(logs, np.random.default_rng(0)))
    assert summary == Moments(1, 2)
    assert formula.parts(np.array([[4.0, 7.0, 10.0]])).ravel().tolist() == [10, 4]


@pytest.mark.slow
def test_fit_finds_it_exact_and_stores_it(tmp_path):
    task = posjax.Task.from_function(geometric_means, **real(1, 10))
    sizes = {"n": 8, "train_samples": 100, "eval_samples": 8, "lengths": (), "progress": False}
    posjax.fit(task, model="looped", workdir=tmp_path, **sizes)
    predictor = posjax.load(tmp_path)
    assert predictor.results["exact"]
    np.testing.assert_allclose(predictor([2, 8, 4]), [2, 4, 4], rtol=1e-5)
