"""Calls a user's loss and metrics in the way that each expects, and keeps padding from them."""

import contextlib
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import USERS_ERRORS, InputError, users_code
from posjax.tasks.metrics import mean_loss
from posjax.tasks.numbers import real_nodes
from posjax.tasks.specs import InputSpec
from posjax.types import Array

Score = Callable[[Array, Array], Array]  # It takes outputs and targets.

_TARGET_NAMES = {"y_true", "labels_true", "targets", "target", "labels"}
_LABEL_NAMES, _PROBABILITY_NAMES = {"y_pred", "labels_pred"}, {"y_score", "y_proba", "y_prob"}


def batch_loss(function: Score, spec: InputSpec) -> Score:
    """Returns the user's loss as a function of a batch, having tried it on a random one.

    That batch's size is no other axis's, so class numbers cannot broadcast against logits. A loss
    that fails on them gets one-hot targets. One that was written for a single example, or that
    sums over the batch, is mapped over the examples.
    """
    loss, classes, shape = _outputs_first(function), spec.num_classes, spec.output_shape(spec.n)
    rng, count = np.random.default_rng(0), min({3, 5, 7} - set(shape))
    outputs, targets = rng.uniform(0.1, 1, (2, count, *shape)).astype(np.float32)

    def on_one_hot(outputs: Array, targets: Array) -> Array:
        return loss(outputs, jax.nn.one_hot(targets, outputs.shape[-1]))

    def without_broadcasting(outputs: Array, targets: Array) -> Array:
        with jax.numpy_rank_promotion("raise"):
            return loss(outputs, targets)

    with jax.ensure_compile_time_eval():
        probe = jnp.asarray(outputs), jnp.asarray(targets.argmax(axis=-1) if classes else targets)
        for candidate in (loss, on_one_hot) if classes else (loss,):
            with contextlib.suppress(*USERS_ERRORS):
                jax.eval_shape(candidate, *probe)
                return _on_each(candidate) if _is_for_one(candidate, *probe) else candidate
    return _on_each(without_broadcasting if classes else loss)


def masked_loss(loss: Score, outputs: Array, targets: Array, lengths: Array) -> jax.Array:
    """Returns the mean of a `batch_loss`. `lengths` is None unless the targets are padded."""
    if lengths is not None:  # Padding repeats the first node, so that its slope is finite.
        outputs, targets = (
            jnp.where(real_nodes(lengths, array), array, array[:, :1])
            for array in (outputs, targets)
        )
    with users_code("loss(outputs, targets), which must be written with jax.numpy, failed"):
        losses = jnp.asarray(loss(jnp.asarray(outputs), jnp.asarray(targets)))
    if lengths is not None and losses.shape[:2] != targets.shape[:2]:
        raise InputError(
            "loss: the examples differ in length, so it must give a loss for each node and leave "
            "the mean to posjax, which knows where the padding is"
        )
    return mean_loss(losses, lengths)


def custom_metrics(
    metrics: Mapping[str, Score], spec: InputSpec, outputs: Array, targets: Array, lengths: Array
) -> dict[str, float]:
    """Scores a whole split. Padded examples are given as all their real nodes, end to end."""
    if lengths is not None:
        real = np.arange(targets.shape[1]) < lengths[:, None]
        outputs, targets = outputs[real], targets[real]
    scores = {}
    for name, metric in metrics.items():
        arrays = _as_named(metric, spec, outputs.copy(), targets.copy())
        with users_code(f"metrics[{name!r}](outputs, targets) failed"):
            scores[name] = float(np.mean(_outputs_first(metric)(*arrays)))
    return scores


def _as_named(metric: Score, spec: InputSpec, outputs: Array, targets: Array) -> tuple[Array, ...]:
    """Gives a metric with scikit-learn's parameters the labels or probabilities that it names."""
    names = set(_parameters(metric))
    if not spec.num_classes or not names & (_LABEL_NAMES | _PROBABILITY_NAMES):
        return outputs, targets
    logits, labels = outputs.reshape(-1, spec.num_classes), np.arange(spec.num_classes)
    # In older releases of scikit-learn, log_loss calls its probabilities y_pred.
    if names & _LABEL_NAMES and "function log_loss" not in repr(metric):
        return labels[logits.argmax(axis=-1)], labels[targets.ravel()]
    chances = np.asarray(jax.nn.softmax(logits))
    return chances[:, 1] if spec.num_classes == 2 else chances, labels[targets.ravel()]


def _outputs_first(score: Score) -> Score:
    if _TARGET_NAMES.intersection(_parameters(score)[:1]):
        return lambda outputs, targets: score(targets, outputs)
    return score


def _parameters(score: Score) -> list[str]:
    try:
        return list(inspect.signature(score).parameters)[:2]
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []


def _on_each(loss: Score) -> Score:
    def on_a_batch_of_one(output: Array, target: Array) -> jax.Array:
        losses = jnp.asarray(loss(output[None], target[None]))
        return losses[0] if losses.shape[:1] == (1,) else losses

    return jax.vmap(on_a_batch_of_one)


def _is_for_one(loss: Score, outputs: Array, targets: Array) -> bool:
    """Tells whether it adds up the examples' losses, or reads only the first example."""
    with contextlib.suppress(*USERS_ERRORS):
        alone = np.reshape(_on_each(loss)(outputs, targets), (len(outputs), -1)).mean(axis=1)
        together = [np.mean(loss(outputs[::order], targets[::order])) for order in (1, -1)]
        return any(np.allclose(together, what, 1e-4, 0) for what in (alone.sum(), alone[[0, -1]]))
    return False
