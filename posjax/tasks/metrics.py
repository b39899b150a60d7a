"""The loss and the metrics of list tasks.

Every list counts equally, whatever its length, and padding does not count.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.tasks.examples import Examples


def mse_loss(outputs: jax.Array, batch: Examples) -> jax.Array:
    """Mean squared error of outputs [batch, n], for training."""
    lengths = batch.lengths[:, None]
    real = jnp.arange(outputs.shape[1])[None, :] < lengths
    errors = jnp.where(real, optax.squared_error(outputs, batch.targets) / lengths, 0)
    return errors.sum(axis=1).mean()


def list_metrics(outputs: np.ndarray, examples: Examples) -> dict[str, float]:
    """Scores outputs [count, n], in float64.

    Returns:
        mse: mean squared error.
        mape: mean of |error| / |target|, in percent. Zero targets are left out.
        relative_error: root mean squared error over root mean squared target.

        The last two are NaN if every target is zero.
    """
    lengths = examples.lengths[:, None]
    real = np.arange(outputs.shape[1]) < lengths
    weights = np.broadcast_to(1 / lengths, real.shape)[real]
    targets = examples.targets[real].astype(np.float64)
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
