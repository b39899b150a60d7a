"""Running quantiles."""

import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from learned_tables import quantile_of

import posjax
from posjax import theory
from posjax.algorithms.symbolic.expressions import Extreme, linear
from posjax.tasks.lists.targets import cummedian


@pytest.fixture(scope="module")
def median():
    return quantile_of("cummedian")


def expanding(quantile, interpolation="linear"):
    return lambda x: pd.Series(x).expanding().quantile(quantile, interpolation).to_numpy()


def test_the_median_prints_as_an_insertion_and_is_proved(median):
    assert "row[k] = max(row[k - 1], min(x, row[k]))" in str(median)
    assert "p = 0.5 * (n - 1)" in str(median)
    assert theory.prove(median, "cummedian").every_length


def test_a_changed_number_is_refuted(median):
    shifted = linear((Fraction(1), "x"), constant=Fraction(1, 100))
    changes = [
        {"position": median.position._replace(quantile=Fraction(51, 100))},
        {"position": median.position._replace(rounding="lower")},
        {"step": Extreme("min", "own", Extreme("max", shifted, "previous"))},
        {"ends": (np.inf, np.inf)},
    ]
    for change in changes:
        wrong = dataclasses.replace(median, **change)
        x = theory.prove(wrong, "cummedian").counterexample
        assert not np.array_equal(wrong.exactly(x).astype(float), cummedian(np.float64(x)))


def test_ties_ragged_lists_and_padding(median):
    assert median([2, 2, 1, 2, 1, 1]).tolist() == [2, 2, 2, 2, 2, 1.5]
    assert [row.tolist() for row in median([[3, 1, 8], [5]])] == [[3, 2, 3], [5]]
    assert median([[3, 1], [5, np.nan]], lengths=[2, 1]).tolist() == [[3, 2], [5, 0]]
    for bad, message in [([], "at least one"), ([np.nan], "finite"), (np.zeros(65_537), "65,536")]:
        with pytest.raises(ValueError, match=message):
            median(bad)


def test_it_runs_under_jit_vmap_and_grad(median):
    last = jax.jit(jax.vmap(jax.value_and_grad(lambda x: median(x)[-1])))
    values, gradients = last(jnp.array([[4.0, 1, 9, 2], [1, jnp.inf, 2, 3]]))
    np.testing.assert_array_equal(values, [3, np.nan])
    assert gradients[0].tolist() == [0.5, 0, 0, 0.5]


def test_its_protocol_compiles_to_positional_attention(median):
    x = np.random.default_rng(0).integers(9, size=(10, 7))
    assert theory.interpret(median.protocol(7), x).tolist() == cummedian(x).tolist()
    network = theory.compile_protocol(median.protocol(3))
    np.testing.assert_allclose(network([3, 1, 8]), [3, 2, 3], atol=1e-5)


@pytest.mark.parametrize(
    ("function", "position"),
    [
        (expanding(0.9), (Fraction(9, 10), 0, "linear")),
        (expanding(0.1234), (Fraction(617, 5000), 0, "linear")),
        (expanding(0.75, "lower"), (Fraction(3, 4), 0, "lower")),
        (lambda x: np.quantile(x, 0.25, method="weibull"), (0.25, -0.5, "linear")),
        (lambda x: sorted(x)[len(x) // 2], (0.5, 0, "higher")),
    ],
)
def test_it_finds_the_position_of_a_users_quantile(function, position):
    assert quantile_of(function).position == position


@pytest.mark.parametrize(
    "function",
    ["cummin", "cumsum", "sort", np.mean, lambda x: x[len(x) // 2], lambda x: sorted(x)[:2][-1]],
)
def test_it_proposes_nothing_for_other_tasks(function):
    assert quantile_of(function) is None


@pytest.mark.slow
@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_a_run_is_exact_and_agrees_with_pandas(quantile, tmp_path):
    task = "cummedian" if quantile == 0.5 else expanding(quantile)
    sizes = {"train_samples": 200, "eval_samples": 16, "scales": (1,), "lengths": (100,)}
    trained = posjax.fit(task, model="looped", workdir=tmp_path, progress=False, **sizes)
    assert trained.results["exact"]
    assert trained.results["families"] == {"0": "quantiles"}
    predictor, rng = posjax.load(tmp_path), np.random.default_rng(0)
    lists = [rng.normal(size=rng.integers(1, 501)).round(1 + at % 9) for at in range(1000)]
    algorithm = theory.extract(predictor)
    for x, answers in zip(lists, algorithm(lists), strict=True):
        np.testing.assert_allclose(answers, expanding(quantile)(x), rtol=0, atol=1e-12)
    np.testing.assert_allclose(predictor(lists[0]), expanding(quantile)(lists[0]), atol=1e-6)
    said = " ".join(str(theory.prove(algorithm, task)).split())
    assert ("Proved for every length" if quantile == 0.5 else "the 0.9 quantile of each") in said
    assert algorithm.diagram("quantile").axes


@pytest.mark.slow
def test_it_refuses_items_on_which_the_function_is_no_quantile():
    def digits(rng, count, n):
        return rng.integers(10, size=(count, n))

    task = posjax.Task.from_function(lambda x: np.median(np.clip(x, 0, 9)), sampler=digits)
    sizes = {"train_samples": 200, "eval_samples": 16, "lengths": ()}
    algorithm = theory.extract(posjax.fit(task, model="looped", progress=False, **sizes))
    assert algorithm([9, 3, 1]) == 3
    with pytest.raises(ValueError, match="from 0 to 9"):
        algorithm([20, 30, 1])
    assert np.isnan(algorithm(jnp.array([20.0, 30, 1])))
