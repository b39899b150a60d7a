"""The scikit-learn estimators."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import posjax
from posjax.sklearn import PositionalClassifier, PositionalRegressor
from support import random_normal

# Each new shape of data triggers a compilation, which is nearly the whole cost of these tests.
SIZES = {"num_layers": 1, "width": 4, "num_heads": 1, "batch_size": 1}
SETTINGS = {"optimizer": "adam", "mlp_width": 4, "patience": 0}
TINY = SIZES | {"max_steps": 2, "settings": SETTINGS}
X = random_normal(0, 60, 3)
TABLE = pd.DataFrame(X, columns=list("abc"))
Y = X @ [1, -2, 3]
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "The rows that are held out, and those of each batch, are drawn at random. A weight of 2 "
        "gives the same loss as two copies of a row, but not the same draws."
    )
}


@pytest.mark.slow
@parametrize_with_checks(
    [PositionalRegressor(**TINY), PositionalClassifier(**TINY)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_regressor_is_fit_with_the_same_settings_and_weights():
    y, weights = np.stack([Y, X[:, 0] ** 2, X[:, 1]], axis=1), 1 + np.arange(60) % 3
    estimator = clone(PositionalRegressor(**TINY, random_state=3)).fit(TABLE, y, weights)
    task = posjax.Task.from_arrays(np.float64(X), y, per_example=True, sample_weight=weights)
    predictor = posjax.fit(task, steps=2, seed=3, progress=False, **SIZES, **SETTINGS)
    restored = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(restored.predict(TABLE), predictor(np.float64(X)))
    assert restored.feature_names_in_.tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="same order"):
        restored.predict(TABLE[["c", "b", "a"]])


@pytest.mark.slow
def test_a_search_over_a_pipeline_passes_weights_on():
    y = np.where(Y > 0, "up", "down")
    pipeline = make_pipeline(StandardScaler(), PositionalClassifier(**TINY))
    grid = {"positionalclassifier__learning_rate": [1e-3, 1e-2]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    search.fit(TABLE, y, positionalclassifier__sample_weight=np.where(Y > 0, 100, 1))
    unweighted = clone(search.best_estimator_).fit(TABLE, y)
    assert unweighted.score(TABLE, y) > 0.9
    assert np.mean(search.predict(TABLE) == "up") > np.mean(unweighted.predict(TABLE) == "up")
    assert unweighted[-1].predictor_.classes.tolist() == ["down", "up"]


@pytest.mark.slow
def test_nodes_may_have_features_and_a_classifier_may_have_several_outputs():
    nodes = random_normal(1, 60, 3, 2)
    scores = cross_val_score(PositionalRegressor(**TINY), nodes, nodes.sum(axis=(1, 2)), cv=2)
    assert scores.min() > 0.99
    flags = X[:, :2] > 0
    both = MultiOutputClassifier(PositionalClassifier(**TINY)).fit(X, flags)
    assert np.mean(both.predict(X) == flags) > 0.9


def test_a_setting_that_is_given_twice_is_refused():
    with pytest.raises(ValueError, match="'steps' is also set by a parameter"):
        PositionalRegressor(max_steps=5, settings={"steps": 6}).fit(X, Y)


def test_only_these_estimators_need_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "posjax.sklearn")
    assert "sklearn" not in {*posjax.__all__, *dir(posjax)}
    with pytest.raises(ImportError, match=r"pip install 'scikit-learn>=1\.6'"):
        importlib.import_module("posjax.sklearn")
