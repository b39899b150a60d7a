"""Losses and metrics of arrays.

Every example counts equally, whatever its length, and padding does not count. `lengths` is None
where the targets are for whole examples.
"""

import jax
import jax.numpy as jnp
import numpy as np

from posjax.tasks.numbers import real_nodes
from posjax.types import Array


def mean_loss(losses: jax.Array, lengths: Array) -> jax.Array:
    """Of losses [batch, n, ...], or [batch, ...] for whole examples."""
    if lengths is None:
        return losses.mean()
    by_node = losses.reshape(*losses.shape[:2], -1).mean(axis=-1) / lengths[:, None]
    return jnp.where(real_nodes(lengths, by_node), by_node, 0).sum(axis=1).mean()


def error_metrics(outputs: Array, targets: Array, lengths: Array = None) -> dict[str, float]:
    """In float64.

    Returns:
        mse: mean squared error.
        mape: mean of |error| / |target|, in percent. Zero targets are left out.
        relative_error: root mean squared error over root mean squared target.

        The last two are NaN if every target is zero.
    """
    weights = _weights(targets, lengths)
    real = weights > 0
    weights, targets = weights[real], targets[real].astype(np.float64)
    errors = outputs[real] - targets
    mse = float(np.average(errors**2, weights=weights))
    nonzero = targets != 0
    if not nonzero.any():
        return {"mse": mse, "mape": np.nan, "relative_error": np.nan}
    ratios = np.abs(errors[nonzero] / targets[nonzero])
    return {
        "mse": mse,
        "mape": float(100 * np.average(ratios, weights=weights[nonzero])),
        "relative_error": float(np.sqrt(mse / np.average(targets**2, weights=weights))),
    }


def class_metrics(logits: Array, targets: Array, lengths: Array = None) -> dict[str, float]:
    weights = _weights(targets, lengths)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    chosen = np.take_along_axis(shifted, targets[..., None], axis=-1)[..., 0]
    losses = np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - chosen
    return {
        "cross_entropy": float(np.average(losses, weights=weights)),
        "accuracy": float(np.average(logits.argmax(axis=-1) == targets, weights=weights)),
    }


def _weights(targets: np.ndarray, lengths: Array) -> np.ndarray:
    if lengths is None:
        return np.ones(targets.shape)
    real = real_nodes(lengths, targets)
    return np.broadcast_to(real / real.sum(axis=1, keepdims=True), targets.shape)
