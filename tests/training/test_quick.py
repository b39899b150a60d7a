import importlib

import jax
import numpy as np
import optax
import pytest

import posjax
from posjax.optim.recipe import learning_rate_schedule
from posjax.storage.config import run_name
from posjax.storage.folder import RunFolder
from posjax.training.run import NamedRunIn
from posjax.trees import unstack
from support import config_of, job_of, relative_distance, tiny_fit, validation


class Chosen(Exception):
    pass


@pytest.fixture
def preset_of(monkeypatch):
    """That which `fit` would train with."""

    def stop(job, *_):
        raise Chosen(job.config.run.preset)

    monkeypatch.setattr(importlib.import_module("posjax.training.fit"), "Run", stop)

    def call(*task, **choices):
        with pytest.raises(Chosen) as chosen:
            posjax.fit(*task, **choices)
        return str(chosen.value)

    return call


@pytest.mark.parametrize(
    ("task", "choices", "preset"),
    [
        ("cummin", {}, "quick"),
        (posjax.scale_equivariant(np.cumsum), {"seed": 3, "scales": [1]}, "quick"),
        ("cummin", {"preset": "fast"}, "fast"),
        ("cummin", {"steps": 10_000}, "fast"),
        (np.square, {"n": 4}, "quick"),
        ("cummin", {"n": 4, "num_layers": 3}, "fast"),
        ("cummin", {"model": "standard"}, "fast"),
        ("cummin", {"use_bias": True}, "quick"),
        (np.square, {}, "quick"),
        (posjax.Task.from_function(np.argmax, num_classes=8), {}, "fast"),
        (posjax.Task.from_function(np.square, loss=optax.huber_loss), {}, "fast"),
        ((np.ones((20, 8)), np.ones((20, 8))), {}, "fast"),
        ("parity", {}, "fast"),
        ("khop", {}, "fast"),
    ],
)
def test_only_a_bare_run_of_a_function_of_lists_is_quick(preset_of, task, choices, preset):
    assert preset_of(task, **choices) == preset


@pytest.mark.parametrize("preset", ["fast", "quick"])
def test_a_run_goes_on_with_the_recipe_that_it_began_with(preset_of, preset, tmp_path):
    stored = config_of("cummin", preset=preset).stored
    folder = tmp_path / run_name(stored)
    with RunFolder(folder).claim(stored):
        pass
    assert preset_of("cummin", workdir=folder) == preset
    assert preset_of("cummin", workdir=NamedRunIn(str(tmp_path))) == preset


def test_the_released_default_run_keeps_its_name():
    assert run_name(config_of("cummin", preset="fast").stored) == "cummin-positional-eda9e75e"


def test_each_block_starts_as_the_identity_with_opposite_units():
    params = job_of("sort", preset="quick", num_layers=2, num_seeds=2).initial_state().params
    layer = params["network"]["layer_1"]
    first, second = np.split(layer["hidden_0"]["kernel"], 2, axis=-1)
    np.testing.assert_array_equal(first, -second)
    assert not np.allclose(*first)  # Of the two seeds.
    assert not layer["out"]["kernel"].any()
    assert layer["attention"]["out"]["kernel"].all()


def test_the_root_loss_reports_the_mse_and_descends_each_lists_root():
    job = job_of("sort", preset="quick", n=3, num_layers=1, train_samples=8, batch_size=8)
    params, batch = unstack(job.initial_state().params, 0), job.config.task.splits(0).train

    def errors(params):
        return ((job.model.predict(params, batch.inputs) - batch.targets) ** 2).mean(axis=1)

    loss, gradient = jax.jit(
        jax.value_and_grad(lambda p: job.objective.loss(job.model.fold(p), batch, None))
    )(params)
    assert loss == pytest.approx(errors(params).mean(), rel=1e-5)
    expected = jax.jit(jax.grad(lambda p: (errors(p) ** 0.5).mean()))(params)
    assert relative_distance(gradient, expected) < 1e-5


def test_queries_and_keys_move_further_and_biases_move_less_and_decay():
    plain = {"optimizer": "sgd", "clip_norm": 0, "schedule": "constant", "warmup_steps": 0}
    optimizer = job_of("sort", preset="quick", use_bias=True, learning_rate=1, **plain).optimizer
    ones = {name: {"kernel": np.ones((1, 1), np.float32)} for name in ("key", "query", "value")}
    ones["value"]["bias"] = np.ones(1, np.float32)
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones)
    moves = [update.item() for update in jax.tree.leaves(updates)]
    assert moves == pytest.approx([-3, -3, -0.1 - 0.2, -1])


def test_on_noisy_data_a_quick_model_aims_at_the_mean():
    targets = np.float32([0, 0, 0, 4] * 16)
    task = posjax.Task.from_arrays(np.ones((64, 3)), targets, validation=(np.ones((1, 3)), [1]))
    trained = tiny_fit(task, preset="quick", steps=400, batch_size=64)
    assert trained(np.ones(3)) == pytest.approx(1, abs=0.1)


def test_the_eased_schedule_is_a_line_until_it_lands():
    choices = {"schedule": "eased", "steps": 1000, "warmup_steps": 0, "learning_rate": 1}
    rate = learning_rate_schedule(config_of("sort", **choices).recipe)
    assert [rate(step) for step in (0, 500, 999)] == pytest.approx([1, 0.485, 3.2e-5], rel=0.01)


def test_a_quick_model_learns_loads_and_starts_another_run(tmp_path):
    trained = tiny_fit("cummin", preset="quick", num_layers=2, steps=400, workdir=tmp_path)
    assert validation(trained) < 0.1
    np.testing.assert_array_equal(posjax.load(tmp_path)([3, 1, 2]), trained([3, 1, 2]))
    task = posjax.Task.from_function(np.cumsum, loss=lambda y, t: optax.l2_loss(y, t) - 1)
    tuned = tiny_fit(task, init_from=trained)
    assert "root_loss" not in tuned.results["config"]
