"""A user's own loss and metrics."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics

from posjax import Task
from posjax.tasks.examples import Examples
from support import random_normal, tiny_fit, validation

X = random_normal(0, 300, 3, 2)
LISTS = X[..., 0]
ADAM = {"optimizer": "adam", "learning_rate": 0.1}


def settled(task):
    return task.with_settings(task.facts({}))


def correlation(outputs, targets):
    return -jnp.corrcoef(outputs, targets)[0, 1]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (correlation, lambda a, b: -np.corrcoef(a, b)[0, 1]),
        (lambda a, b: jnp.sqrt(jnp.mean((a - b) ** 2)), lambda a, b: np.mean((a - b) ** 2) ** 0.5),
        (lambda a, b: jnp.abs(a - b).sum(), lambda a, b: np.abs(a - b).mean()),
        (lambda a, b: jnp.abs(a[0] - b[0]), lambda a, b: np.abs(a - b).mean()),
        (lambda a, b: jnp.abs(a - b).reshape(()), lambda a, b: np.abs(a - b).mean()),
        (lambda y_true, y_pred: y_pred - y_true, lambda a, b: np.mean(a - b)),
    ],
    ids=["correlation", "root", "sum", "first", "one alone", "targets first"],
)
def test_a_loss_sees_the_whole_batch_unless_it_is_written_for_one_example(loss, expected):
    outputs, targets = LISTS[:, 0] + LISTS[:, 1], LISTS[:, 0]
    task = settled(Task.from_arrays(LISTS, targets, loss=loss))
    actual = jax.jit(task.loss)(outputs, Examples(LISTS, targets))
    assert actual == pytest.approx(expected(outputs, targets), rel=1e-4)


@pytest.mark.parametrize("shape", [(3,), (1,), (3, 3)])
@pytest.mark.parametrize(
    "loss", [optax.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels]
)
def test_class_numbers_are_never_broadcast_against_logits(loss, shape):
    y = X.argmax(axis=2) + (LISTS > 1) if len(shape) == 2 else LISTS.argmax(axis=1)
    task = settled(Task.from_arrays(LISTS, y, num_classes=3, loss=loss))
    logits, batch = random_normal(1, *shape, 3), Examples(LISTS[: shape[0]], y[: shape[0]])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()
    with jax.numpy_rank_promotion("allow"):
        assert task.loss(logits, batch) == pytest.approx(float(expected), rel=1e-5)


def test_scikit_learns_metrics_get_what_their_parameters_name():
    y, scores = LISTS[:, 0], sklearn.metrics
    task = settled(Task.from_arrays(LISTS, y, metrics={"r2": scores.r2_score}))
    assert task.metrics(y / 2, Examples(LISTS, y))["r2"] == pytest.approx(scores.r2_score(y, y / 2))

    y, logits = np.int32(y > 0), X[:, 0] * [-1, 1]
    metrics = {"hits": scores.accuracy_score, "log": scores.log_loss, "auc": scores.roc_auc_score}
    task = settled(Task.from_arrays(LISTS, y, num_classes=2, metrics=metrics))
    found = task.metrics(logits, Examples(LISTS, y))
    assert (found["hits"], found["log"]) == pytest.approx(
        (found["accuracy"], found["cross_entropy"])
    )
    assert found["auc"] == pytest.approx(scores.roc_auc_score(y, logits[:, 1] - logits[:, 0]))


def test_a_metric_with_the_outputs_first_gets_the_logits_whatever_it_calls_them():
    y = LISTS.argmax(axis=1)
    metrics = {"hits": lambda y_pred, y_true: y_pred.argmax(axis=-1) == y_true}
    task = settled(Task.from_arrays(LISTS, y, num_classes=3, metrics=metrics))
    assert task.metrics(LISTS, Examples(LISTS, y))["hits"] == 1


@pytest.mark.parametrize(
    ("loss", "whole"),
    [
        (optax.huber_loss, False),
        (lambda a, b: jnp.abs(a - b).mean(), False),
        (lambda a, b: jnp.abs(a - b).sum(), False),
        (lambda a, b: (a - b) ** 2 / (1 + b.var()), True),
        (correlation, True),
    ],
)
def test_a_batch_is_shared_out_only_if_the_loss_is_a_mean_over_it(loss, whole):
    assert settled(Task.from_arrays(LISTS, LISTS[:, 0], loss=loss)).loss_needs_whole_batch == whole


def test_a_loss_that_broadcasts_the_examples_against_each_other_is_refused():
    task = settled(Task.from_arrays(LISTS, LISTS[:, 0], loss=lambda a, b: (a - b[:, None]) ** 2))
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="against every other"):
        task.loss(LISTS[:, 0], Examples(LISTS, LISTS[:, 0]))


def test_a_loss_over_all_pairs_gets_a_large_split_in_parts():
    sizes, y = set(), random_normal(0, 9000)

    def loss(outputs, targets):
        sizes.add(len(targets))
        return jnp.abs(outputs - targets).mean() / (1 + targets.var())

    task = settled(Task.from_arrays(LISTS, LISTS[:, 0], loss=loss))
    assert task.loss(y + 1, Examples(None, y)) == pytest.approx(1 / (1 + y.var()), rel=1e-3)
    assert max(sizes) == 3000


@pytest.mark.slow
def test_a_correlation_is_trained_on_whole_batches_and_r2_is_that_of_the_whole_split():
    y, metrics = LISTS @ [1, -2, 0.5], {"r2": sklearn.metrics.r2_score}
    held_out = LISTS[256:], y[256:]
    task = Task.from_arrays(
        LISTS[:256], y[:256], validation=held_out, loss=correlation, metrics=metrics
    )
    model = nn.Dense(1, kernel_init=nn.initializers.ones)
    predictor = tiny_fit(task, model=model, batch_size=256, steps=200, log_every=1, **ADAM)
    at_the_start = -np.corrcoef(LISTS[:256].sum(axis=1), y[:256])[0, 1]
    assert predictor.history[0]["loss"] == pytest.approx(at_the_start, rel=1e-4)
    assert validation(predictor, "loss") < -0.99
    r2 = sklearn.metrics.r2_score(held_out[1], predictor(held_out[0]))
    assert validation(predictor, "r2") == pytest.approx(r2, rel=1e-4)


@pytest.mark.slow
def test_softmax_cross_entropy_trains_on_class_numbers():
    y = np.int32(LISTS.sum(axis=1) > 0)
    task = Task.from_arrays(LISTS, y, num_classes=2, loss=optax.softmax_cross_entropy)
    predictor = tiny_fit(task, model=nn.Dense(2), **ADAM)
    assert validation(predictor, "accuracy") > 0.9
    assert validation(predictor, "loss") == pytest.approx(
        validation(predictor, "cross_entropy"), rel=1e-4
    )
