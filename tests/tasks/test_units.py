"""A sampler's values may have any offset and any unit."""

import jax
import numpy as np
import pytest

import posjax
from support import config_of, objective_of, tiny_fit


def uniform(centre, radius):
    return lambda rng, count, n: rng.uniform(centre - radius, centre + radius, (count, n))


def amounts_and_rates(rng, count, n):
    return rng.uniform(0, [1000, 0.2], (count, n, 2))


def interest(rows):
    return rows[:, 0] * rows[:, 1]


def task_of(function, sampler, **more):
    return posjax.Task.from_function(function, sampler=sampler, **more)


def as_the_network_sees_them(task, **choices):
    """Returns its inputs, and the outputs that it must give, before any symmetry is applied."""
    task = objective_of(task, n=4, train_samples=300, eval_samples=10, **choices).task
    train = task.splits(0).train
    return train.inputs, task.spec.scaling.network_targets(train)


def is_of_unit_size(values):
    return 0.1 < values.std() < 10 and abs(values.mean()) < 10


@pytest.mark.parametrize("symmetries", [True, False])
@pytest.mark.parametrize(
    ("function", "sampler"),
    [
        (np.cumsum, uniform(1000, 0.2)),
        (np.cumsum, uniform(0, 1e-9)),
        (np.sort, uniform(1.7e9, 60)),
        (np.square, uniform(0, 1e6)),
        (interest, amounts_and_rates),
        (lambda x: 1e9 + np.tanh(x), None),
        (lambda x: 1e-8 * x.max(), None),
    ],
)
def test_the_network_reads_and_writes_values_of_unit_size(function, sampler, symmetries):
    x, y = as_the_network_sees_them(task_of(function, sampler), symmetries=symmetries)
    assert is_of_unit_size(x)
    assert is_of_unit_size(y)
    assert len(np.unique(x)) > 0.5 * x.size  # Rounding to float32 has not flattened them.
    assert len(np.unique(y)) > 0.5 * y.size


def test_the_looped_model_and_the_papers_get_the_raw_values():
    for choices in ({"model": "looped"}, {"preset": "paper"}):
        x, _ = as_the_network_sees_them(task_of(np.cumsum, uniform(1000, 0.2)), **choices)
        assert np.abs(x - 1000).max() < 0.21


def test_ids_and_logits_are_not_scaled():
    def on_logits(outputs, targets):
        return jax.nn.softplus(outputs) - targets * outputs

    rare = task_of(lambda x: x > 49.9, uniform(0, 50), loss=on_logits)
    settings = config_of(rare, train_samples=100).task
    assert (settings.standardize_inputs, settings.standardize_targets) == (True, False)

    ids = task_of(np.sum, lambda rng, count, n: rng.integers(500, size=(count, n)))
    settings = config_of(ids, model=posjax.PositionalTransformer()).task
    assert (settings.standardize_inputs, settings.standardize_targets) == (False, True)


def test_a_sampler_with_a_generator_of_its_own_gets_one_scaling():
    own = np.random.default_rng(0)
    objective = objective_of(task_of(np.sin, lambda _, count, n: own.normal(50, 1, (count, n))))
    assert objective.model.spec.scaling.files == objective.task.spec.scaling.files


def test_the_scaling_keeps_the_symmetries_and_is_stored(tmp_path):
    tests = {"wide": [[0.0, 500, 2000]]}
    task = task_of(np.maximum.accumulate, uniform(1000, 0.2), tests=tests)
    predictor = tiny_fit(task, steps=20, workdir=tmp_path)
    values = np.array([0.5, -1, 2])
    answer = predictor(values)
    np.testing.assert_allclose(predictor(values + 1000), answer + 1000, atol=2e-4)
    np.testing.assert_allclose(predictor(values * 1e-20), answer * 1e-20, rtol=1e-4)
    np.testing.assert_array_equal(posjax.load(tmp_path)(values), answer)
    error = np.mean((predictor(tests["wide"]) - [0, 500, 2000]) ** 2)
    assert predictor.results["metrics"]["tests"]["wide"]["mse"] == pytest.approx(error, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "centre", "radius", "symmetries"),
    [(np.ptp, 1000, 0.2, False), (np.sort, 1.7e9, 60, True)],
)
def test_it_trains_as_well_as_around_zero(function, centre, radius, symmetries):
    def error(centre, radius):
        sampler = uniform(centre, radius)
        small = {"n": 4, "num_layers": 3, "steps": 800, "train_samples": 5000}
        predictor = posjax.fit(task_of(function, sampler), symmetries=symmetries, **small)
        lists = sampler(np.random.default_rng(1), 500, 4)
        errors = predictor(lists) - np.array([function(values) for values in lists])
        return np.sqrt(np.mean(errors**2)) / radius

    assert error(centre, radius) < max(3 * error(0, 1), 3e-3)


@pytest.mark.slow
def test_the_largest_digit_is_learned_as_a_class():
    task = task_of(np.max, lambda rng, count, n: rng.integers(10, size=(count, n)), num_classes=10)
    predictor = posjax.fit(task, num_layers=4, steps=1000, train_samples=10_000)
    assert predictor.results["metrics"]["validation"]["accuracy"] > 0.99


def test_fine_tuning_keeps_the_scaling_unless_the_units_change():
    def tuned(centre):
        return tiny_fit(task_of(np.tanh, uniform(centre, 0.2)), init_from=source, steps=0)

    source, values = tiny_fit(task_of(np.sin, uniform(30, 0.2)), steps=20), [29.9, 30, 30.1]
    alike = task_of(np.sin, uniform(30.05, 0.25))
    np.testing.assert_allclose(tiny_fit(alike, init_from=source, steps=0)(values), source(values))
    assert tuned(1000).results["metrics"]["validation"]["mse"] < 10


def test_the_looped_model_refuses_a_scaling():
    with pytest.raises(ValueError, match="in the task's own units"):
        config_of("cumsum", model="looped", standardize_inputs=True)
