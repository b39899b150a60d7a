"""The optimiser and schedule that a config names."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from posjax.optim.soap import soap
from posjax.training.config import Config
from posjax.training.trials import phase_of

_PLATEAU_FLOOR = 1e-6


def make_optimizer(config: Config) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the batch's loss as `value`, which the plateau schedule watches."""
    rules = {"soap": soap(1.0), "adam": optax.adam(1.0, b2=config.adam_b2), "sgd": optax.sgd(1.0)}
    parts = [rules[config.optimizer]]
    if config.clip_norm:
        parts.insert(0, optax.clip_by_global_norm(config.clip_norm))
    if config.weight_decay:
        # The rule has already turned the gradient into a step downhill, hence the sign.
        parts.append(optax.add_decayed_weights(-config.weight_decay, mask=_is_matrix))
    parts.append(optax.scale_by_schedule(learning_rate_schedule(config)))
    if config.schedule == "plateau":
        parts.append(
            optax.contrib.reduce_on_plateau(
                factor=0.9,
                patience=config.plateau_patience + 1,  # Optax counts the epoch that it acts on.
                rtol=1e-4,
                accumulation_size=config.steps_per_epoch,
                min_scale=_PLATEAU_FLOOR / max(config.learning_rate, _PLATEAU_FLOOR),
            )
        )
    return optax.chain(*parts)


def descend(
    objective: Callable[[jax.Array, Any, jax.Array], jax.Array],
) -> optax.GradientTransformationExtraArgs:
    """Turns the gradient of the loss into that of `objective(loss, params, step)`.

    The loss is by then the whole batch's, so the result is the same on any number of devices.
    """

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        slope, direct = jax.grad(objective, argnums=(0, 1))(extra["value"], params, state.count)
        counted = optax.ScaleByScheduleState(state.count + 1)
        return optax.tree.add_scale(direct, slope, gradient), counted

    return optax.GradientTransformationExtraArgs(
        lambda params: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update
    )


def _is_matrix(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def learning_rate_schedule(config: Config) -> optax.Schedule:
    """A linear warm-up, capped by a line from the peak down to 0 if the schedule is linear."""

    def rate(step: jax.typing.ArrayLike) -> jax.Array:
        done, length, factor = phase_of(config, step)
        warm = (done + 1) / max(config.warmup_steps, 1)
        cap = 1 - done / length if config.schedule == "linear" else 1.0
        return config.learning_rate * factor * jnp.minimum(warm, cap)

    return rate
