"""Training on raw data: in any unit, with labels and column names, short or long."""

import logging

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import posjax
from posjax import Task
from support import config_of, objective_of, random_normal, tiny_fit

Z = np.float64(random_normal(0, 400, 3))
TABLE = pd.DataFrame(Z * [1e-4, 1, 3e3] + [0, -5, 2e4], columns=["dose", "age", "income"])
PRICES = 1e6 + 1e5 * (Z[:, 0] + Z[:, 1] * Z[:, 2])
BRIEF = {"steps": 2, "num_layers": 1, "optimizer": "sgd", "progress": False}


def rmse(answers, targets):
    return np.sqrt(np.mean((answers - targets) ** 2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prices") / "run"


@pytest.fixture(scope="module")
def prices(folder):
    task = Task.from_arrays(TABLE[:300], PRICES[:300], tests={"new": (TABLE[300:], PRICES[300:])})
    return posjax.fit(task, workdir=folder, progress=False)


@pytest.mark.slow
def test_the_default_call_beats_a_linear_model_and_scores_in_the_users_units(prices):
    error, baselines = rmse(prices(TABLE[300:]), PRICES[300:]), prices.results["baselines"]
    assert prices.results["metrics"]["tests"]["new"]["mse"] == pytest.approx(error**2, rel=1e-3)
    constant, linear = (baselines[k]["tests"]["new"]["mse"] ** 0.5 for k in ("constant", "linear"))
    assert constant == pytest.approx(rmse(PRICES[:300].mean(), PRICES[300:]), rel=0.02)
    line = LinearRegression().fit(Z[:300], PRICES[:300]).predict(Z[300:])
    assert linear == pytest.approx(rmse(line, PRICES[300:]), rel=0.05)
    assert error < 0.3 * linear


def test_the_scaling_travels_through_load_save_export_jit_and_apply(prices, folder, tmp_path):
    x, expected = np.float32(TABLE[:5]), prices(TABLE[:5])
    prices.save(tmp_path)
    for answers in (
        posjax.load(folder)(TABLE[:5]),
        posjax.load(tmp_path)(TABLE[:5][["income", "dose", "age"]]),
        prices.export().call(x),
        jax.jit(prices)(x),
        prices.model.apply(prices.variables, x),
    ):
        np.testing.assert_allclose(answers, expected, rtol=1e-5)
    (tmp_path / "scaling.npz").unlink()
    with pytest.raises(ValueError, match=r"scaling\.npz cannot be read"):
        posjax.load(tmp_path)


def test_columns_are_matched_by_name(prices):
    shuffled = TABLE[:5].assign(note="other")[["note", "age", "income", "dose"]]
    np.testing.assert_array_equal(prices(shuffled), prices(TABLE[:5].to_numpy()))
    assert prices(shuffled.iloc[2]) == pytest.approx(prices(shuffled)[2])
    with pytest.raises(ValueError, match="has no column 'age'"):
        prices(shuffled.rename(columns={"age": "years"}))


def test_fine_tuning_starts_from_the_same_function(prices):
    further = posjax.fit((TABLE[350:], PRICES[350:]), init_from=prices, steps=0, progress=False)
    np.testing.assert_allclose(further(TABLE), prices(TABLE), rtol=1e-6)


def test_timestamps_keep_their_seconds():
    x = 1_700_000_000 + np.random.default_rng(0).integers(60, size=(200, 2))
    y = x[:, 0] + 30
    predictor = posjax.fit((x, y), **BRIEF)
    np.testing.assert_allclose(predictor(x), y, rtol=0, atol=0.01)
    assert predictor.results["metrics"]["validation"]["mse"] < 1e-4
    with pytest.raises(ValueError, match="must be float64"):
        jax.jit(predictor)(np.float32(x))
    program = predictor.export()
    with jax.enable_x64(True):
        np.testing.assert_allclose(program.call(np.float64(x)), y, rtol=0, atol=0.01)


@pytest.mark.slow
def test_a_trend_is_followed_past_the_training_range():
    months = np.arange(400)
    series = 300 + 0.2 * months + 3 * np.sin(months * np.pi / 6) + 0.1 * Z[:, 0]
    windows = np.lib.stride_tricks.sliding_window_view(series, 7)
    x, y = windows[:, :-1], windows[:, -1]
    predictor = posjax.fit((x[:200], y[:200]), steps=100, num_layers=1, progress=False)
    assert rmse(predictor(x[200:]), y[200:]) < 0.25


def test_labels_and_probabilities_survive_a_save(tmp_path):
    y = pd.Categorical(np.where(Z[:, 0] > 0, "high", "low"), ["low", "high"])
    posjax.fit((TABLE, y), **BRIEF).save(tmp_path)
    predictor = posjax.load(tmp_path)
    assert predictor.classes.tolist() == ["low", "high"]
    assert np.mean(predictor.predict(TABLE) == np.asarray(y)) > 0.95
    chances = predictor.predict_proba(TABLE)
    np.testing.assert_allclose(chances, jax.nn.softmax(predictor(TABLE)), rtol=1e-6)
    assert predictor.predict(TABLE.iloc[0]) == predictor.classes[chances[0].argmax()]


def test_a_model_of_numbers_has_no_classes(prices):
    assert prices.classes is None
    np.testing.assert_array_equal(prices.predict(TABLE), prices(TABLE))
    with pytest.raises(ValueError, match="has no classes"):
        prices.predict_proba(TABLE)


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(32)(x)))


def test_a_module_stops_early_on_noise_and_a_loss_to_the_constant_is_a_warning(caplog):
    noise = 1e3 * random_normal(1, 100)
    task = Task.from_arrays(TABLE[:100], noise, tests={"far": (1e3 * TABLE[:9], noise[:9])})
    with caplog.at_level(logging.WARNING, "posjax"):
        predictor = posjax.fit(task, model=Perceptron(), log_every=50, progress=False)
    assert predictor.results["steps"] < predictor.results["config"]["steps"]
    best = predictor.results["metrics"]["validation"]["mse"]
    assert best < predictor.history[-1]["validation_mse"]
    assert best < 1.5 * predictor.results["baselines"]["constant"]["validation"]["mse"]
    assert "worse than a constant answer; tests/far mse" in caplog.text


def test_a_module_gets_its_inputs_as_they_are_if_they_are_small_or_may_be_ids():
    ids = np.random.default_rng(0).integers(5000, size=(400, 3))
    for x, scaled in ((Z, False), (ids, False), (TABLE, True), (1_700_000_000 + ids, True)):
        assert config_of((x, Z[:, 0]), model=Perceptron()).task.standardize_inputs == scaled


def test_n_leaves_room_for_longer_lists_and_the_refusal_says_so():
    x = [row[: 1 + index % 3] for index, row in enumerate(Z)]
    predictor = posjax.fit((x, [row[0] for row in x]), n=5, **BRIEF)
    assert predictor([[2, 0, 0, 0, 0], [-1]]) == pytest.approx([2, -1], abs=0.01)
    with pytest.raises(ValueError, match="train it with n=6 or more, to leave room"):
        predictor(np.ones(6))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_series_of_4096_values_is_learned_in_patches():
    loud = np.arange(90) % 2 == 0
    # The random phase defeats any linear model.
    waves = np.sin(0.3 * np.arange(4096) + 9 * Z[:90, :1])
    x = waves * np.where(loud, 2, 1)[:, None]
    predictor = posjax.fit((x[:60], loud[:60]), steps=120, num_layers=1, progress=False)
    assert np.mean(predictor.predict(x[60:]) == loud[60:]) > 0.9
    assert predictor.attention(x[0]).shape == (1, 4, 65, 65)


@pytest.mark.slow
def test_patches_answer_for_each_value_and_never_read_the_padding():
    x = random_normal(0, 300, 5)
    lengths = 1 + np.arange(300) % 5
    task = Task.from_arrays(x, -x, lengths=lengths)
    predictor = tiny_fit(task, patch_size=2, steps=150, learning_rate=0.03)
    assert predictor.results["metrics"]["validation"]["relative_error"] < 0.1
    np.testing.assert_allclose(predictor(x[:1], [3])[0, :3], predictor(x[0, :3]), rtol=1e-5)


def test_a_string_that_the_automaton_forbids_has_no_answer(tmp_path):
    no_two_ones = Task.from_automaton([[0, 1], [0, -1]])
    tiny_fit(no_two_ones, n=4, variable_length=True, steps=0).save(tmp_path)
    predictor = posjax.load(tmp_path)
    assert np.isfinite(predictor([[1, 0, 1, 1]], [3])).all()
    with pytest.raises(ValueError, match="forbids the symbol 1 at position 2 of input 1"):
        predictor([[0, 1, 0, 1], [0, 1, 1, 0]])
    answers = jax.jit(predictor)(np.int32([[0, 1, 0, 1], [0, 1, 1, 0]]))
    assert np.isfinite(answers[0]).all()
    assert np.isnan(answers[1, 2:]).all()


@pytest.mark.slow
def test_a_long_list_of_a_function_goes_through_in_patches_too():
    model = objective_of("cumsum", n=4096).model
    x = jax.ShapeDtypeStruct((2, 4096), np.float32)
    assert jax.eval_shape(model.predict, model.param_shapes(), x).shape == (2, 4096)
    assert model.footprint.nodes == 65
