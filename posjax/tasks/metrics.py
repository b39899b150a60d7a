"""The built-in losses and metrics, as functions of output and target arrays.

Every example counts equally, whatever its length, unless there are `weights`. Padding does not
count. `lengths` is None if the targets have no padding, as when each example has one target.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from posjax.tasks.numbers import broadcastable, real_nodes
from posjax.types import Array

_NUMBERS_AT_ONCE = 2**20


def mean_loss(losses: jax.Array, lengths: Array, weights: Array = None) -> jax.Array:
    """Averages per-node losses [batch, n, ...], or per-example losses [batch, ...].

    The weights are not normalised here. That way, a batch can be split into equal parts, and the
    mean of their losses is the loss of the batch.
    """
    if weights is not None:
        losses = losses * broadcastable(weights, losses)
    if lengths is None:
        return losses.mean()
    by_node = losses.reshape(*losses.shape[:2], -1).mean(axis=-1) / lengths[:, None]
    return jnp.where(real_nodes(lengths, by_node), by_node, 0).sum(axis=1).mean()


def error_metrics(
    outputs: Array, targets: Array, lengths: Array = None, weights: Array = None
) -> dict[str, float]:
    """Returns the regression metrics, computed in float64.

    Returns:
        mse: mean squared error.
        mape: mean of |error| / |target|, in percent. Zero targets are left out.
        relative_error: the RMSE divided by the root mean square of the targets.

        The last two are NaN if every target is zero.
    """

    def terms(outputs: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        errors, nonzero = outputs - targets.astype(np.float64), targets != 0
        ratios = np.divide(errors, targets, out=np.zeros_like(errors), where=nonzero)
        return [errors**2, np.abs(ratios), nonzero, np.square(targets, dtype=np.float64)]

    mse, ratio, nonzero, square = _means(terms, outputs, targets, lengths, weights)
    if not nonzero:
        return {"mse": mse, "mape": np.nan, "relative_error": np.nan}
    return {"mse": mse, "mape": 100 * ratio / nonzero, "relative_error": (mse / square) ** 0.5}


def class_metrics(
    logits: Array, targets: Array, lengths: Array = None, weights: Array = None
) -> dict[str, float]:
    def terms(logits: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        shifted = logits - logits.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(shifted, targets[..., None], axis=-1)[..., 0]
        losses = np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - chosen
        return [losses, logits.argmax(axis=-1) == targets]

    cross_entropy, accuracy = _means(terms, logits, targets, lengths, weights)
    return {"cross_entropy": cross_entropy, "accuracy": accuracy}


def _means(
    terms: Callable[[Array, Array], list[Array]],
    outputs: Array,
    targets: Array,
    lengths: Array,
    weights: Array,
) -> list[float]:
    """Averages each array that `terms` returns, first within an example and then across examples.

    Padding is excluded from the first average, and `weights` apply to the second.
    """

    def sums(rows: slice) -> list[float]:
        real = True if lengths is None else real_nodes(lengths[rows], targets[rows])
        inner = tuple(range(1, targets.ndim))
        means = (term.mean(inner, where=real) for term in terms(outputs[rows], targets[rows]))
        return [(mean if weights is None else mean * weights[rows]).sum() for mean in means]

    # Work in slices. Float64 temporaries for a whole training set would dominate a run's memory.
    size = max(1, _NUMBERS_AT_ONCE // outputs[0].size)
    totals = np.sum([sums(slice(at, at + size)) for at in range(0, len(targets), size)], axis=0)
    return (totals / (len(targets) if weights is None else weights.sum(dtype=np.float64))).tolist()
