"""Compares posjax's default `fit` with four baselines on nine public datasets, unprocessed.

The datasets ship with scikit-learn, statsmodels and aeon, whose documentation credits their
authors.

    pip install scikit-learn statsmodels aeon==1.6.0  # Later releases drop OSULeaf.
    python examples/real_data.py [--sets diabetes wine]
"""

import argparse
import functools
import importlib
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets, dummy, linear_model, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import posjax

COLUMNS = ("constant", "linear", "MLP", "standard", "positional")


class Data(NamedTuple):
    """A training and a test split. The targets of a classification task are strings."""

    x: Any
    x_test: Any
    y: np.ndarray
    y_test: np.ndarray

    @property
    def has_classes(self) -> bool:
        return self.y.dtype.kind == "U"


def diabetes() -> Data:
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return Data(*train_test_split(x, y, random_state=0))


def labelled(load: Callable[[], Any]) -> Data:
    table = load()
    return Data(*train_test_split(table.data, table.target.astype(str), random_state=0))


def forecast(name: str) -> Data:
    """The task of predicting a series' next value from the last 12, tested on its last quarter."""
    series = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data.iloc[:, -1]
    if name == "co2":  # This series is weekly and has gaps, so use monthly means.
        series = series.resample("MS").mean().interpolate()
    windows = np.lib.stride_tricks.sliding_window_view(series.to_numpy(), 13)
    return Data(*train_test_split(windows[:, :-1], windows[:, -1], shuffle=False))


def archived(name: str) -> Data:
    """A dataset of the UCR or UEA time-series archive, with the archive's own split."""
    load = getattr(importlib.import_module("aeon.datasets"), f"load_{name}")
    (x, y), (x_test, y_test) = load(split="train"), load(split="test")
    return Data([each.T for each in x], [each.T for each in x_test], y, y_test)


SETS: dict[str, Callable[[], Data]] = {
    "diabetes": diabetes,
    "CO2": functools.partial(forecast, "co2"),
    "sunspots": functools.partial(forecast, "sunspots"),
    "wine": functools.partial(labelled, datasets.load_wine),
    "digits": functools.partial(labelled, datasets.load_digits),
    "ItalyPowerDemand": functools.partial(archived, "italy_power_demand"),
    "GunPoint": functools.partial(archived, "gunpoint"),
    "JapaneseVowels": functools.partial(archived, "japanese_vowels"),
    "OSULeaf": functools.partial(archived, "osuleaf"),
}


def scikit_learn_scores(data: Data, column: str, seeds: range) -> list[float]:
    """Returns a scikit-learn baseline's test scores, with one for each seed if it is random.

    Each input is flattened, padded with zeros and standardised. Regression targets are standardised
    too.
    """
    longest = max(np.size(each) for each in (*data.x, *data.x_test))
    x, x_test = (
        np.array([np.pad(np.ravel(each), (0, longest - np.size(each))) for each in part])
        for part in (data.x, data.x_test)
    )

    def score(seed: int) -> float:
        mlp = {"random_state": seed, "max_iter": 1000}
        ridge = linear_model.RidgeCV(np.logspace(-6, 4, 21))
        decays = {"alpha": [1e-4, 0.1, 1, 10]}
        classifier, regressor = {
            "constant": (dummy.DummyClassifier(), dummy.DummyRegressor()),
            "linear": (linear_model.LogisticRegression(max_iter=1000), ridge),
            "MLP": (
                neural_network.MLPClassifier(**mlp),
                GridSearchCV(neural_network.MLPRegressor(**mlp), decays, cv=3),
            ),
        }[column]
        if data.has_classes:
            model = make_pipeline(StandardScaler(), classifier).fit(x, data.y)
            return model.score(x_test, data.y_test)
        mean, deviation = data.y.mean(), data.y.std()
        model = make_pipeline(StandardScaler(), regressor).fit(x, (data.y - mean) / deviation)
        return np.sqrt(np.mean((mean + deviation * model.predict(x_test) - data.y_test) ** 2))

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return [score(seed) for seed in (seeds if column == "MLP" else seeds[:1])]


def posjax_scores(data: Data, model: str, seeds: range) -> list[float]:
    task = posjax.Task.from_arrays(data.x, data.y, tests={"test": (data.x_test, data.y_test)})
    results = posjax.fit(task, model=model, num_seeds=len(seeds), progress=False).results
    assert results
    by_seed = results["seeds"].values() if len(seeds) > 1 else [results["metrics"]]
    tests = [scores["tests"]["test"] for scores in by_seed]
    return [test["accuracy"] if data.has_classes else test["mse"] ** 0.5 for test in tests]


def main(arguments: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--num_seeds", type=int, default=3)
    flags, table = parser.parse_args(arguments), {}
    print(f"| RMSE or accuracy | {' | '.join(COLUMNS)} | CPU seconds |\n{'|---' * 7}|")
    for name in flags.sets:
        data, medians = SETS[name](), {}
        for column in COLUMNS:
            scores = posjax_scores if column in COLUMNS[-2:] else scikit_learn_scores
            started = time.process_time()
            medians[column] = float(np.median(scores(data, column, range(flags.num_seeds))))
        cells = (format(value, ".1%" if data.has_classes else "#.3g") for value in medians.values())
        print(f"| {name} | {' | '.join(cells)} | {time.process_time() - started:.0f} |", flush=True)
        table[name] = medians
    return table


if __name__ == "__main__":
    main()
