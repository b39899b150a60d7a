"""Short trials from fresh weights, the best of which is then trained to the end.

Each trial has a whole schedule of its own, since a model is only judged well once its rate has
fallen.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.training.config import Config

_SHARE_OF_STEPS = 0.7
_FINAL_RATE = 0.3  # Of the peak: enough to improve the best trial, too little to undo it.


class Best(NamedTuple):
    error: Any
    params: Any


def trial_ends(config: Config) -> range:
    """The step at which each trial ends. Empty if there are none, or too few steps for them."""
    length = int(_SHARE_OF_STEPS * config.steps / config.trials) if config.trials else 0
    return range(length, (config.trials + 1) * length, length) if length else range(0)


def phase_of(config: Config, step: Any) -> tuple[Any, Any, Any]:
    """Steps since the schedule last began, the steps that it has, and a factor on its peak."""
    ends = trial_ends(config)
    if not ends:
        return step, max(config.steps, 1), 1.0
    trying = step < ends[-1]
    return (
        jnp.where(trying, step % ends.step, step - ends[-1]),
        jnp.where(trying, ends.step, config.steps - ends[-1]),
        jnp.where(trying, 1.0, _FINAL_RATE),
    )


def restarted(fresh: Any, previous: Any, best: Best) -> Any:
    """A fresh optimiser's state, with this `best` and the previous one's place in the schedule."""

    def part(new: Any, old: Any) -> Any:
        if isinstance(new, Best):
            return best
        return old if isinstance(new, optax.ScaleByScheduleState) else new

    kept = (Best, optax.ScaleByScheduleState)
    return jax.tree.map(part, fresh, previous, is_leaf=lambda node: isinstance(node, kept))


def carry_best() -> optax.GradientTransformation:
    """Changes no update. It gives `Best` a place in the state, and so in each checkpoint."""
    return optax.GradientTransformation(
        lambda params: Best(np.float32(np.inf), jax.tree.map(jnp.zeros_like, params)),
        lambda updates, state, params=None: (updates, state),
    )
