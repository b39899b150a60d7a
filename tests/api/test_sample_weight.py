"""A whole-number weight counts as that many copies of an example."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

from posjax import Task
from posjax.tasks.examples import Examples
from support import random_normal, request_of, tiny_fit, validation

X = random_normal(0, 60, 4) * [1, 10, 100, 1000] + 5
NOISE = random_normal(1, 60, 4)
COPIES = np.random.default_rng(2).integers(4, size=60) * (1 + 3 * (X[:, 0] > 5))
LENGTHS = 1 + np.arange(60) % 4
NUMBERS = {"r2": sk.r2_score, "above": lambda outputs, targets: outputs > targets}
CLASSES = {"f1": sk.f1_score, "auc": sk.roc_auc_score}


def settled(task, **choices):
    request = request_of(task, **choices)
    return request.task.with_settings(request.resolve().values)


@pytest.mark.parametrize(
    ("y", "lengths", "more"),
    [
        (X[:, 0] + NOISE[:, 0], None, {"metrics": NUMBERS}),
        (X[:, :2] + NOISE[:, :2], None, {"loss": lambda a, b: jnp.abs(a - b).mean()}),
        (50 * NOISE, LENGTHS, {"metrics": NUMBERS, "loss": optax.huber_loss}),
        (X[:, 0] + NOISE[:, 0] > 5, None, {"metrics": CLASSES}),
        (NOISE > 0, None, {"metrics": CLASSES, "num_classes": 2}),
    ],
    ids=["numbers", "a mean loss", "padded", "classes", "classes at each node"],
)
def test_the_scaling_the_losses_the_scores_and_the_baselines_count_copies(y, lengths, more):
    rows = np.repeat(np.arange(60), COPIES)
    weighted = X, y, lengths, 1e50 * COPIES
    repeated = X[rows], y[rows], None if lengths is None else lengths[rows], None
    found = []
    for arrays in weighted, repeated:
        given = {"lengths": arrays[2], "sample_weight": arrays[3], "validation": arrays}
        task = settled(Task.from_arrays(*arrays[:2], **given, **more), label_smoothing=0.1)
        train, held_out = task.splits(0)[:2]
        # Any function of the inputs will do for the network.
        shape = task.spec.output_shape(4)
        outputs = np.sin(train.inputs @ random_normal(3, 4, np.prod(shape, dtype=int)))
        outputs = outputs.reshape(-1, *shape)
        scores = task.metrics(outputs, held_out)
        scores["training"] = float(task.training_loss(outputs, train))
        scores["validation"] = float(task.loss(outputs, held_out))
        baselines = [each["validation"] for each in task.baselines().values()]
        found.append((task.spec.scaling, [scores, *baselines]))
    (scaling, scores), (expected_scaling, expected_scores) = found
    for array, expected in zip(scaling, expected_scaling, strict=True):
        assert array is expected is None or array == pytest.approx(expected, rel=1e-4, abs=1e-5)
    for each, expected in zip(scores, expected_scores, strict=True):
        assert each == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_held_out_examples_keep_their_weights_and_those_of_zero_are_left_out():
    task = settled(Task.from_arrays(X, COPIES, sample_weight=COPIES))
    train, held_out = task.splits(0)[:2]
    assert len(train.targets) + len(held_out.targets) == np.count_nonzero(COPIES)
    for part in train, held_out:
        np.testing.assert_allclose(part.weights, part.targets / part.targets.mean(), rtol=1e-5)


def test_training_finds_the_weighted_mean():
    x, y = np.ones((64, 1)), np.arange(64) % 2 * 1.0
    arrays = x, y, None, 1 + 2 * y
    task = Task.from_arrays(x, y, per_example=True, sample_weight=arrays[3], validation=arrays)
    choices = {"optimizer": "adam", "learning_rate": 0.05, "steps": 210, "batch_size": 64}
    predictor = tiny_fit(task, model=nn.Dense(1), patience=0, **choices)
    assert predictor([1]) == pytest.approx(0.75, abs=0.01)
    assert predictor.history[-1]["validation_mse"] == pytest.approx(0.1875, abs=1e-3)
    assert validation(predictor, "mse") == pytest.approx(0.1875, abs=1e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (COPIES[1:], "one number for each of the 60 examples"),
        (COPIES - 1, "not negative, but is -1"),
        (np.full(60, np.nan), "must be finite"),
        (0 * COPIES, "is zero for every example"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        Task.from_arrays(X, X[:, 0], sample_weight=weights)


def test_a_loss_with_no_value_for_each_example_takes_no_weights():
    task = Task.from_arrays(X, X[:, 0], loss=lambda a, b: -jnp.corrcoef(a, b)[0, 1])
    with pytest.raises(ValueError, match="must give a loss for each example"):
        task.with_settings(task.facts({})).loss(X[:, 1], Examples(X, X[:, 0], None, COPIES))
