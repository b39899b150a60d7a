import jax
import numpy as np
import optax
import pytest

import posjax
from posjax.optim.recipe import learning_rate_schedule, make_optimizer
from posjax.trees import unstack
from support import config_of, relative_distance, run_of, tiny_fit, validation


def test_each_block_starts_as_the_identity_with_opposite_units():
    params = run_of("sort", num_layers=2, num_seeds=2, train_samples=8).initial_state().params
    layer = params["network"]["layer_1"]
    first, second = np.split(layer["hidden_0"]["kernel"], 2, axis=-1)
    np.testing.assert_array_equal(first, -second)
    assert not np.allclose(*first)  # The two seeds differ.
    assert not layer["out"]["kernel"].any()
    assert layer["attention"]["out"]["kernel"].all()


def test_the_root_loss_reports_the_mse_and_descends_each_lists_root():
    run = run_of("sort", n=3, num_layers=1, train_samples=8, batch_size=8)
    model, params, batch = (
        run.objective.model,
        unstack(run.initial_state().params, 0),
        run.data[0].train,
    )

    def errors(params):
        return ((model.predict(params, batch.inputs) - batch.targets) ** 2).mean(axis=1)

    loss, gradient = jax.jit(
        jax.value_and_grad(lambda p: run.objective.loss(model.fold(p), batch, None))
    )(params)
    assert loss == pytest.approx(errors(params).mean(), rel=1e-5)
    expected = jax.jit(jax.grad(lambda p: (errors(p) ** 0.5).mean()))(params)
    assert relative_distance(gradient, expected) < 1e-5


def test_a_loss_of_the_whole_batch_has_no_root_for_each_list():
    task = posjax.Task.from_function(np.sort, loss=lambda y, t: ((y - t) ** 2).mean() ** 0.5)
    with pytest.raises(ValueError, match="root_loss=True: your loss is no mean"):
        tiny_fit(task, root_loss=True)


def test_queries_and_keys_move_further_and_biases_move_less_and_decay():
    plain = {"optimizer": "sgd", "clip_norm": 0, "schedule": "constant", "warmup_steps": 0}
    optimizer = make_optimizer(config_of("sort", **plain).recipe, 1, learning_rate=1)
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
    choices = {"schedule": "eased", "steps": 1000, "warmup_steps": 0}
    rate = learning_rate_schedule(config_of("sort", **choices).recipe, 1)
    assert [rate(step) for step in (0, 500, 999)] == pytest.approx([1, 0.485, 3.2e-5], rel=0.01)


@pytest.mark.slow
def test_a_quick_model_learns_loads_and_starts_another_run(tmp_path):
    trained = tiny_fit("cummin", preset="quick", num_layers=2, steps=400, workdir=tmp_path)
    assert validation(trained) < 0.1
    np.testing.assert_array_equal(posjax.load(tmp_path)([3, 1, 2]), trained([3, 1, 2]))
    task = posjax.Task.from_function(np.cumsum, loss=lambda y, t: optax.l2_loss(y, t) - 1)
    tuned = tiny_fit(task, init_from=trained)
    assert not tuned.results["config"]["root_loss"]
