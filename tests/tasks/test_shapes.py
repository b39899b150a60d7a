"""Training and testing on lists of other shapes than the paper's."""

import numpy as np
import pytest

import posjax
from posjax.reporting.tables import results_table
from posjax.sweeps.studies import grids_of
from posjax.tasks.lists.shapes import TEST_SHAPES
from support import config_of, objective_of, tiny_fit

FEW = {"train_samples": 800, "eval_samples": 200, "scales": (1, 10)}


def splits_of(task, **choices):
    return objective_of(task, **FEW | choices).task.splits(0)


def distinct(lists):
    return np.array([len(set(values)) for values in lists])


def largest_over_second(lists):
    magnitudes = np.sort(np.abs(lists), axis=1)
    return magnitudes[:, -1] / magnitudes[:, -2]


def own_sampler(rng, count, n):
    return rng.normal(size=(count, n))


@pytest.mark.parametrize("task", ["sort", np.sort])
def test_the_default_trains_on_many_shapes_and_tests_scale_on_the_papers_lists(task):
    mixed, plain = splits_of(task), splits_of(task, preset="paper")
    lists = mixed.train.inputs
    np.testing.assert_array_equal(mixed.train.targets, np.sort(lists, axis=1))
    assert np.abs(lists).max() <= 2
    assert 0.015 < np.mean(distinct(lists) < 8) < 0.06
    assert 0.02 < np.mean(largest_over_second(lists) > 100) < 0.1
    assert 0.1 < np.mean((lists == plain.train.inputs).all(axis=1)) < 0.2
    assert distinct(plain.train.inputs).min() == 8
    assert largest_over_second(plain.train.inputs).max() < 10
    for path, examples in plain.held_out.items():
        if path != "validation":
            np.testing.assert_array_equal(examples.inputs, mixed.held_out[path].inputs)


def test_each_test_has_its_shape():
    tests = {path[6:]: examples.inputs for path, examples in splits_of("sort").others.items()}
    assert tests.keys() == TEST_SHAPES.keys()
    assert all(np.abs(lists).max() <= 2 for lists in tests.values())
    assert np.log(tests["lognormal"]).var(axis=1, ddof=1).mean() == pytest.approx(4, rel=0.15)
    assert np.mean(largest_over_second(tests["cauchy"]) > 10) > 0.05
    assert set(distinct(tests["ties"])) == {2, 3}
    assert largest_over_second(tests["outlier"]).min() > 99
    correlations = [np.corrcoef(values, range(8))[0, 1] for values in tests["nearly_sorted"]]
    assert 0.75 < np.abs(correlations).mean() < 0.95
    assert np.sign(correlations).mean() == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(
    ("task", "choices", "trains", "tests"),
    [
        ("cumsum", {"model": "normalized"}, True, True),
        ("cumsum", {"model": posjax.PositionalTransformer()}, True, True),
        ("cumsum", {"model": "looped"}, False, True),
        ("cumsum", {"preset": "paper"}, False, True),
        ("parity", {}, False, False),
        (posjax.Task.from_function(np.sort, sampler=own_sampler), {}, False, False),
    ],
)
def test_who_gets_them(task, choices, trains, tests):
    settings = config_of(task, train_samples=100, **choices).task
    assert (settings.mixed_shapes, settings.shape_tests) == (trains, tests)


def test_the_papers_experiments_keep_its_lists():
    grids = grids_of("all", tasks=["sort"])
    assert {grid.fixed["mixed_shapes"] for grid in grids} == {False}


@pytest.mark.parametrize(
    "task", [posjax.Task.from_function(np.sort, sampler=own_sampler), (np.eye(20), np.eye(20) + 1)]
)
def test_a_task_with_its_own_examples_refuses_them(task):
    with pytest.raises(ValueError, match=r"mixed_shapes=True: the \w+ fixes it"):
        config_of(task, train_samples=18, mixed_shapes=True)


def test_short_lists_have_shapes_too():
    train = splits_of("cummin", variable_length=True).train
    for values, targets, length in zip(*train[:3], strict=True):
        np.testing.assert_array_equal(targets[:length], np.minimum.accumulate(values[:length]))
    assert (distinct(train.inputs[train.lengths == 8]) < 8).any()


def test_a_function_with_no_value_on_ties_trains_without_them(caplog):
    def needs_distinct_values(values):
        if len(set(values)) < len(values):
            raise ValueError("tied")
        return np.sort(values)

    splits = splits_of(needs_distinct_values)
    assert distinct(splits.train.inputs).min() == 8
    assert largest_over_second(splits.train.inputs).max() > 100
    assert "shape/ties" not in splits.others
    assert "'ties' leaves out 200 of 200 lists" in caplog.text


def test_a_ratio_does_not_get_huge_targets_from_heavy_tails():
    targets = splits_of(lambda x: np.abs(x).max() / np.median(np.abs(x))).train.targets
    assert 10 < targets.max() < 200


def test_a_law_must_hold_on_ties_too():
    def counts_ties_in_its_own_unit(values):
        return np.sort(values) + (len(set(values)) < 4)

    found = config_of(counts_ties_in_its_own_unit, train_samples=300).model.built_in
    assert found == (None, "equivariant")


def test_a_comparison_with_tied_values_keeps_its_laws():
    def is_above_the_running_mean(values):
        return values > values.cumsum() / np.arange(1, 9)

    task = posjax.Task.from_function(is_above_the_running_mean, num_classes=2)
    assert config_of(task, train_samples=1000).model.built_in == ("invariant", "invariant")


def test_a_run_scores_and_prints_each_shape():
    predictor = tiny_fit("cummin", steps=20)
    ties = objective_of("cummin", n=3, eval_samples=37).task.splits(0).others["shape/ties"]
    error = np.mean((predictor(ties.inputs) - ties.targets) ** 2)
    assert predictor.results["metrics"]["shape"]["ties"]["mse"] == pytest.approx(error, rel=1e-4)
    rows = [line.strip() for line in results_table(predictor.results).splitlines()]
    starts = ["c = 10", "lognormal", "cauchy", "ties", "outlier", "nearly sorted"]
    assert all(map(str.startswith, rows[-6:], starts))
