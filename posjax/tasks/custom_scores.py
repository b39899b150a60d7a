"""Adapts a user's loss to batches, and masks out the padding."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import USERS_ERRORS, InputError, users_code
from posjax.tasks.metrics import mean_loss
from posjax.tasks.numbers import real_nodes
from posjax.tasks.specs import InputSpec
from posjax.types import Array

Score = Callable[[Array, Array], Array]  # It takes outputs and targets.

# The most examples passed to one call of a loss. If the loss compares all pairs of examples, a
# whole split would not fit in memory.
_LARGEST_BATCH = 4096
TARGET_NAMES = {"y_true", "labels_true", "targets", "target", "labels"}


class BatchLoss(NamedTuple):
    function: Score
    needs_whole_batch: bool = False  # True unless the loss is a mean over examples.


def batch_loss(function: Score, spec: InputSpec) -> BatchLoss:
    """Returns the user's loss as a function of a batch, after trying it on a random batch.

    The trial batch's size differs from the length of every other axis, so that an accidental
    broadcast shows in the shape of the result. If the loss fails on class indices, it is given
    one-hot targets. If it fails on a batch, it is applied to each example separately, with `vmap`.
    """
    loss, classes, shape = _outputs_first(function), spec.num_classes, spec.output_shape(spec.n)
    rng, count = np.random.default_rng(0), min({11, 13, 17} - set(shape))
    outputs, targets = rng.uniform(0.1, 1, (2, count, *shape)).astype(np.float32)

    def on_one_hot(outputs: Array, targets: Array) -> Array:
        return loss(outputs, jax.nn.one_hot(targets, outputs.shape[-1]))

    def without_broadcasting(outputs: Array, targets: Array) -> Array:
        with jax.numpy_rank_promotion("raise"):
            return loss(outputs, targets)

    with jax.ensure_compile_time_eval():
        probe = jnp.asarray(outputs), jnp.asarray(targets.argmax(axis=-1) if classes else targets)
        for candidate in (loss, on_one_hot) if classes else (loss,):
            try:
                losses = jax.jit(candidate)(*probe)
            except USERS_ERRORS:
                continue
            if count in np.shape(losses)[1:]:
                raise InputError(
                    f"loss: gave {list(losses.shape)} for a batch of {count}, so it broadcasts "
                    "each example against every other; if that is meant, return the mean"
                )
            return _detect_reduction(candidate, *probe)
    return BatchLoss(_on_each(without_broadcasting if classes else loss))


def masked_loss(
    of_a_batch: BatchLoss, outputs: Array, targets: Array, lengths: Array, weights: Array
) -> jax.Array:
    """Returns the mean of a loss that `batch_loss` has prepared, ignoring any padding.

    `lengths` is None unless the targets are padded.
    """
    loss = of_a_batch.function
    if weights is not None and not of_a_batch.needs_whole_batch:
        # Weighting needs a loss for each example, but the user's function may return only the
        # batch's mean. So call the function on one example at a time.
        loss = _on_each(loss)
    # Fill the padding with the first node's values, so that the loss has a finite gradient there.
    if lengths is not None:
        outputs, targets = (
            jnp.where(real_nodes(lengths, array), array, array[:, :1])
            for array in (outputs, targets)
        )
    with users_code("loss(outputs, targets), which must be written with jax.numpy, failed"):
        count = math.ceil(len(targets) / _LARGEST_BATCH)
        batches = (jnp.array_split(array, count) for array in (outputs, targets))
        parts = list(map(loss, *batches))
        losses = jnp.concatenate([jnp.atleast_1d(part) for part in parts])
    if weights is not None and not (jnp.ndim(parts[0]) and len(losses) == len(weights)):
        raise InputError("loss: with sample_weight, it must give a loss for each example")
    if lengths is not None and losses.shape[:2] != targets.shape[:2]:
        raise InputError(
            "loss: the examples differ in length, so it must give a loss for each node and leave "
            "the mean to posjax, which knows where the padding is"
        )
    return mean_loss(losses, lengths, weights)


def _outputs_first(score: Score) -> Score:
    if TARGET_NAMES.intersection(_parameters(score)[:1]):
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


def _detect_reduction(loss: Score, outputs: Array, targets: Array) -> BatchLoss:
    """Detects whether the loss is a mean over the batch, a sum, or something else.

    It computes the loss of the batch, and of the batch in reverse order, and compares both with the
    losses of the individual examples.
    """
    whole = [np.mean(jax.jit(loss)(outputs[::order], targets[::order])) for order in (1, -1)]
    with contextlib.suppress(*USERS_ERRORS):
        alone = np.asarray(jax.jit(_on_each(loss))(outputs, targets)).reshape(len(outputs), -1)
        alone = alone.mean(axis=1)
        if np.allclose(whole, alone.mean(), rtol=1e-5, atol=0):
            return BatchLoss(loss)
        # Two kinds of loss must be applied to each example separately. A sum over the batch would
        # grow with the batch size, and a loss that reads only `outputs[0]` would ignore the other
        # examples.
        if any(np.allclose(whole, it, rtol=1e-5, atol=0) for it in (alone.sum(), alone[[0, -1]])):
            return BatchLoss(_on_each(loss))
    return BatchLoss(loss, needs_whole_batch=True)
