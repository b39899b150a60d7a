"""The optimiser and schedule that a config names."""

import jax
import jax.numpy as jnp
import optax

from posjax.training.config import Config
from posjax.training.soap import soap

_PLATEAU_FLOOR = 1e-6


def make_optimizer(config: Config) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the batch's loss as `value`, which the plateau schedule watches."""
    rule = {"soap": soap, "adam": optax.adam, "sgd": optax.sgd}[config.optimizer](1.0)
    parts = [rule]
    if config.clip_norm:
        parts.insert(0, optax.clip_by_global_norm(config.clip_norm))
    if config.weight_decay:
        # The rule has already turned the gradient into a step downhill, hence the sign.
        parts.append(optax.add_decayed_weights(-config.weight_decay))
    parts.append(optax.scale_by_schedule(learning_rate_schedule(config)))
    if config.schedule == "plateau":
        parts.append(
            optax.contrib.reduce_on_plateau(
                factor=0.9,
                patience=51,  # Optax acts on the 51st bad epoch; PyTorch calls that patience 50.
                rtol=1e-4,
                accumulation_size=config.steps_per_epoch,
                min_scale=_PLATEAU_FLOOR / max(config.learning_rate, _PLATEAU_FLOOR),
            )
        )
    return optax.chain(*parts)


def learning_rate_schedule(config: Config) -> optax.Schedule:
    """A linear warm-up, capped by a line from the peak down to 0 if the schedule is linear."""

    def rate(step: jax.typing.ArrayLike) -> jax.Array:
        warm = (step + 1) / max(config.warmup_steps, 1)
        cap = 1 - step / max(config.steps, 1) if config.schedule == "linear" else 1.0
        return config.learning_rate * jnp.minimum(warm, cap)

    return rate
