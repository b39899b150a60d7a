"""Each way of learning is run by itself, on a task that suits it, and its result is proved."""

import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.algorithms.search import AlgorithmSearch

FEW = {
    "model": "looped",
    "train_samples": 600,
    "eval_samples": 32,
    "lengths": (),
    "progress": False,
}
NUMBERS = FEW | {"n": 8, "scales": (1,)}
BEST_SUFFIX_PRODUCT = theory.Fold(
    lambda best, x: max(best, 1) * (0.5, 1, 2)[x], start=1, num_symbols=3
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage", "task", "choices"),
    [
        ("recurrences", "linear", "cumsum", NUMBERS),
        ("recurrences", "max_plus_2", "maxsubarray", NUMBERS),
        ("recurrences", "max_times_4", BEST_SUFFIX_PRODUCT, FEW | {"n": 8, "steps": 800}),
        ("automata", "automaton", "cycle_navigation", FEW | {"n": 8}),
        ("networks", "small", "cummin", NUMBERS | {"n": 4, "semirings": False, "steps": 600}),
        ("paths", "pairs", "shortest_paths", FEW | {"n": 4, "restarts": 24, "scales": (1,)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_exact_and_proved(family, stage, task, choices, monkeypatch):
    every_stage = AlgorithmSearch.stages.func

    def one_stage(search):
        return [each for each in every_stage(search) if each.name == stage]

    monkeypatch.setattr(AlgorithmSearch, "stages", property(one_stage))
    predictor = posjax.fit(task, **choices)
    assert predictor.results["exact"]
    assert predictor.results["families"] == {"0": family}
    assert theory.prove(theory.extract(predictor), task).longest == np.inf
