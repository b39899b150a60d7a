import jax
import numpy as np
import pytest

from posjax.config.models import ENCODINGS
from posjax.models.kind import ATTENTION_OF
from posjax.tasks.lists.task import LIST_TASKS
from posjax.training.dispatch import DataOrder, Dispatcher, argument_shapes, make_program
from posjax.training.restarts import trainers_of
from posjax.training.step import Trainer
from posjax.trees import unstack
from support import (
    TINY_CHOICES,
    dispatcher_of,
    objective_of,
    random_variables,
    relative_distance,
    run_of,
    training_of,
)

# With this recipe, one step changes the weights by exactly minus the gradient.
PLAIN_SGD = {
    "optimizer": "sgd",
    "learning_rate": 1,
    "schedule": "constant",
    "warmup_steps": 0,
    "clip_norm": 0,
}


def tiny(**choices):
    return run_of(**TINY_CHOICES | choices)


def plain_loss(objective, params, batch):
    module = objective.model.module
    unfolded = module.clone(network=module.network.clone(folded=False))
    outputs = unfolded.apply({"params": params}, batch.inputs, batch.lengths)
    return objective.task.loss(outputs, batch)


def first_move(run, devices=None):
    dispatcher = dispatcher_of(run, 1, devices)
    dispatcher.advance(0, 1)
    return jax.tree.map(np.subtract, run.initial_state().params, dispatcher.collect().params)


@pytest.mark.parametrize(
    "choices", [{}, {"variable_length": True, "encoding": "learned", "use_bias": True}]
)
def test_four_devices_one_device_and_the_plain_formula_give_one_gradient(choices, monkeypatch):
    run = tiny(preset="fast", **PLAIN_SGD, **choices)

    def gradient(devices, micro_batches):
        monkeypatch.setattr(Trainer, "micro_batch", lambda *_: 32 // devices // micro_batches)
        return first_move(run, devices)

    batch = run.data[0].train.rows(DataOrder(0, 200, 32).batches(0, 1)[0])
    plain = jax.jit(jax.grad(lambda params: plain_loss(run.objective, params, batch)))
    on_one = gradient(devices=1, micro_batches=1)
    assert relative_distance(gradient(devices=4, micro_batches=2), on_one) < 1e-5
    assert relative_distance(on_one, plain(unstack(run.initial_state().params, 0))) < 1e-5


def test_each_of_several_seeds_starts_as_its_own_run():
    def first_step(**choices):
        run = tiny(**PLAIN_SGD, **choices)
        return unstack(run.initial_state(), -1), run.data[-1], unstack(first_move(run), -1)

    *start, gradient = first_step(seed=3, num_seeds=3)
    *start_alone, gradient_alone = first_step(seed=5)
    jax.tree.map(np.testing.assert_array_equal, start, start_alone)
    assert relative_distance(gradient, gradient_alone) < 1e-5


def test_how_steps_are_cut_into_dispatches_does_not_matter():
    whole, pieces = (dispatcher_of(tiny(), 25) for _ in range(2))
    whole.advance(0, 25)
    pieces.advance(0, 7)
    pieces.advance(7, 18)
    jax.tree.map(np.testing.assert_array_equal, pieces.collect(), whole.collect())


def test_every_epoch_is_a_new_permutation_whatever_the_batch():
    epochs = DataOrder(seed=0, num_examples=10, batch_size=4).batches(0, 5).reshape(2, 10)
    assert np.sort(epochs).tolist() == [list(range(10))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()
    assert DataOrder(0, 10, 4).batches(2, 2).ravel().tolist() == epochs.ravel()[8:16].tolist()


@pytest.mark.parametrize(
    "model",
    ["positional", "standard"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("rope", "hybrid", "normalized")],
)
def test_every_model_learns_every_task(model):
    # A task only supplies data, so all five tasks train in one program, as if they were five seeds.
    sizes = {"model": model, "num_layers": 2, "train_samples": 1000, "learning_rate": 0.03}
    run = tiny(task="cumsum", num_seeds=len(LIST_TASKS), steps=300, **sizes)
    data, trainer = [tiny(task=task, **sizes).data[0] for task in LIST_TASKS], run.trainer
    replicas = list(map(trainer.replica, data, run.seeds))
    losses, errors, _ = Dispatcher(trainer, replicas, run.initial_state(), 300).advance(0, 300)
    assert (losses[:, -10:].mean(axis=1) < 0.15 * losses[:, :3].mean(axis=1)).all()
    # A linear map could achieve most of that decrease, so two of the tasks must also beat the best
    # linear map.
    for task, splits, error in zip(LIST_TASKS, data, errors[:, -1], strict=True):
        if task in ("cummin", "maxsubarray"):
            weights = np.linalg.lstsq(splits.train.inputs, splits.train.targets)[0]
            linear = np.mean((splits.validation.inputs @ weights - splits.validation.targets) ** 2)
            assert error < linear / 5


@pytest.mark.parametrize(
    ("model", "encoding"), list(zip(ATTENTION_OF, [*ENCODINGS, "one_hot"], strict=True))
)
def test_a_shorter_list_is_not_touched_by_its_padding(model, encoding):
    module = objective_of(**TINY_CHOICES, model=model, encoding=encoding).model.module
    lists, lengths = np.float32([[1, -2, 0], [1, -2, 50], [1, -2, 0]]), np.int32([2, 2, 3])
    outputs = jax.jit(module.apply)(random_variables(module, lists), lists, lengths)
    np.testing.assert_allclose(outputs[0, :2], outputs[1, :2], rtol=1e-6)
    assert not np.allclose(outputs[0, :2], outputs[2, :2])


def test_the_normalized_baseline_is_scale_equivariant_whatever_the_task():
    module = objective_of(**TINY_CHOICES | {"task": np.square}, model="normalized").model.module
    lists = np.float32([[1, -2, 0.5], [1000, -2000, 500], [0, 0, 0]])
    outputs = jax.jit(module.apply)(random_variables(module, lists), lists)
    np.testing.assert_allclose(outputs[1:], [1000 * outputs[0], np.zeros(3)], rtol=1e-5)


def test_evaluation_counts_each_example_once_whatever_the_remainder():
    run = tiny(eval_samples=1501)
    objective, params = run.objective, unstack(run.initial_state().params, 0)
    examples = run.data[0].validation
    expected = pytest.approx(float(plain_loss(objective, params, examples)), rel=1e-5)
    assert objective.score(params, examples)["mse"] == expected
    assert objective.validation_loss(params, jax.device_put(examples), 32) == expected


@pytest.mark.parametrize(
    "choices",
    [
        {"num_layers": 2},
        {"preset": "paper", "model": "standard"},
        {"model": "looped", "task": "parity", "n": 4, "semirings": False},
        {"task": "khop", "num_layers": 1},
        {"task": "mixed_min", "num_layers": 1, "gate_layers": 1},
    ],
)
def test_the_step_lowers_for_accelerators_at_full_precision(choices, monkeypatch):
    trainer = trainers_of(*training_of(**{"task": "cummin"} | choices))[0]
    placement = trainer.placement(1)
    share = trainer.objective.recipe.batch_size // placement.parts
    monkeypatch.setattr(Trainer, "micro_batch", lambda *_: share)
    # jit around pmap is wrong on several hosts, but `export` needs it and runs nothing.
    export = jax.export.export(jax.jit(make_program(trainer, placement)), platforms=["tpu", "cuda"])
    text = export(*argument_shapes(trainer, placement, num_steps=10)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert ("all_reduce" in text) == (placement.parts > 1)
    assert "lapack" not in text
    assert len(products) > 20
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
