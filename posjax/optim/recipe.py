"""How a run descends: its settings, and the optimiser and schedule that they name."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.optim.soap import soap
from posjax.optim.stacks import Stacking, on_stacks
from posjax.settings import Settings, setting
from posjax.types import Array, Tree

_PLATEAU_FLOOR = 1e-6
# The share of the peak rate, from the share of the steps that is left.
_DECAYS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda left: left,
    "quadratic": lambda left: left**2,
    "eased": lambda left: left**2 / (0.97 * left + 0.03),  # A line that lands as a parabola.
    "constant": lambda left: 1,
    "plateau": lambda left: 1,
}
_TRIALS_SHARE = 0.7
_RATE_AFTER_TRIALS = 0.3  # Of the peak: enough to improve the best trial, too little to undo it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The defaults are what the `fast` recipes start from."""

    steps: int = setting("optimiser steps", 10_000, between=(0, 10**9))
    batch_size: int = setting("examples a step, over all devices", 128, between=(1, 2**20))
    optimizer: str = setting("the update rule", "soap", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak rate", 1.4e-2, between=(0, 10**30))
    schedule: str = setting("of the rate", "linear", choices=tuple(_DECAYS))
    warmup_steps: int = setting("steps over which the rate rises", 200, between=(0, 10**9))
    clip_norm: float = setting("largest gradient norm; 0 for none", 1.0, between=(0, 10**30))
    weight_decay: float = setting("decoupled, and of matrices only", 0.0, between=(0, 1))
    trials: int = setting("short starts, of which the best goes on", 0, between=(0, 100))
    adam_b2: float = setting("decay of Adam's second moment", 0.999, between=(0, 0.99999))
    plateau_patience: int = setting("epochs with no gain to wait for", 50, between=(0, 10**6))
    attention_rate: float = setting(None, 1.0)  # Of Q and K, over that of the other weights.

    @property
    def trial_ends(self) -> range:
        """The step at which each trial ends. Empty if there are none, or too few steps for them."""
        length = int(_TRIALS_SHARE * self.steps / self.trials) if self.trials else 0
        return range(length, (self.trials + 1) * length, length) if length else range(0)


def make_optimizer(recipe: Recipe, train_samples: int) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the batch's loss as `value`, which the plateau schedule watches."""
    rules = {"soap": soap(1.0), "adam": optax.adam(1.0, b2=recipe.adam_b2), "sgd": optax.sgd(1.0)}
    parts = [rules[recipe.optimizer]]
    if recipe.clip_norm:
        parts.insert(0, on_stacks(optax.clip_by_global_norm(recipe.clip_norm)))
    if recipe.attention_rate != 1:
        parts.append(_scale_queries_and_keys(recipe.attention_rate))
    if recipe.weight_decay:
        # The rule has already turned the gradient into a step downhill, hence the sign.
        parts.append(optax.add_decayed_weights(-recipe.weight_decay, mask=_is_matrix))
    parts.append(on_stacks(optax.scale_by_schedule(learning_rate_schedule(recipe))))
    if recipe.schedule == "plateau":
        parts.append(
            optax.contrib.reduce_on_plateau(
                factor=0.9,
                patience=recipe.plateau_patience + 1,  # Optax counts the epoch that it acts on.
                rtol=1e-4,
                accumulation_size=-(-train_samples // recipe.batch_size),
                min_scale=_PLATEAU_FLOOR / max(recipe.learning_rate, _PLATEAU_FLOOR),
            )
        )
    return optax.chain(*parts)


def learning_rate_schedule(recipe: Recipe) -> optax.Schedule:
    """A linear warm-up, capped by the decay from the peak.

    Each trial has a whole schedule of its own, since a model is only judged well once its rate
    has fallen.
    """
    ends = recipe.trial_ends

    def rate(step: Array) -> jax.Array:
        done, length, factor = step, max(recipe.steps, 1), 1.0
        if ends:
            done, length, factor = optax.tree.where(
                step < ends[-1],
                (step % ends.step, ends.step, 1.0),
                (step - ends[-1], recipe.steps - ends[-1], _RATE_AFTER_TRIALS),
            )
        warm = (done + 1) / max(recipe.warmup_steps, 1)
        cap = _DECAYS[recipe.schedule](1 - done / length)
        return recipe.learning_rate * factor * jnp.minimum(warm, cap)

    return rate


def _scale_queries_and_keys(factor: float) -> optax.GradientTransformation:
    def factors(path: jax.tree_util.KeyPath, update: Array) -> np.ndarray:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return np.full(update.shape, factor if {"query", "key"} & set(names) else 1, update.dtype)

    def scale(updates: Tree, _: Tree) -> Tree:
        stacking = Stacking(updates)
        stacks = map(stacking.stack, (updates, jax.tree.map_with_path(factors, updates)))
        return stacking.unstack(optax.tree.mul(*stacks))

    return optax.stateless(scale)


def _is_matrix(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda param: param.ndim > 1, params)
