"""A user's own loss and metrics, kept away from padding."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError, users_code
from posjax.tasks.metrics import mean_loss
from posjax.tasks.numbers import real_nodes
from posjax.types import Array

Score = Callable[[Array, Array], Array]  # Of outputs and targets.


def custom_loss(loss: Score, outputs: Array, targets: Array, lengths: Array) -> jax.Array:
    """The mean over examples. `lengths` is None unless the targets are padded."""
    if lengths is not None:  # Padding repeats the first node, so that its slope is finite.
        outputs, targets = (
            jnp.where(real_nodes(lengths, array), array, array[:, :1])
            for array in (outputs, targets)
        )
    # One example at a time, so that the result does not depend on how a batch is shared out.
    with users_code("loss(outputs, targets), which must be written with jax.numpy, failed"):
        losses = jax.vmap(lambda output, target: jnp.asarray(loss(output[None], target[None])))(
            outputs, targets
        )
    if lengths is None:
        return losses.mean()
    if losses.shape[1:3] != (1, targets.shape[1]):
        raise InputError(
            "loss: the examples differ in length, so it must give a loss for each node and leave "
            "the mean to posjax, which knows where the padding is"
        )
    return mean_loss(losses[:, 0], lengths)


def custom_metrics(
    metrics: Mapping[str, Score], outputs: np.ndarray, targets: np.ndarray, lengths: Array
) -> dict[str, float]:
    """Of a whole split. Padded examples are given as all their real nodes, end to end."""
    if lengths is not None:
        real = np.arange(targets.shape[1]) < lengths[:, None]
        outputs, targets = outputs[real], targets[real]
    scores = {}
    for name, metric in metrics.items():
        with users_code(f"metrics[{name!r}](outputs, targets) failed"):
            scores[name] = float(np.mean(metric(outputs.copy(), targets.copy())))
    return scores
