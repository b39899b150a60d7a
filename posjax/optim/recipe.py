"""Builds the optimiser and the learning-rate schedule from a run's settings."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config.recipe import Recipe
from posjax.optim.soap import soap
from posjax.optim.stacks import Stacking, on_stacks
from posjax.types import Array, Tree

_MIN_PLATEAU_LEARNING_RATE = 1e-6
# Each function maps the fraction of the steps that remain to a fraction of the peak learning rate.
_DECAYS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda left: left,
    "quadratic": lambda left: left**2,
    # Nearly linear, but quadratic near the end.
    "eased": lambda left: left**2 / (0.97 * left + 0.03),
    "constant": lambda left: 1,
    "plateau": lambda left: 1,
}


def make_optimizer(
    recipe: Recipe, train_samples: int, learning_rate: Array
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimiser that `recipe`, a run's training settings, describes.

    Its `update` takes the batch's loss as `value`, for the plateau schedule. `learning_rate` may be
    traced, so that runs with different learning rates can share one compiled program.
    """
    rules = {"soap": soap(1.0), "adam": optax.adam(1.0, b2=recipe.adam_b2), "sgd": optax.sgd(1.0)}
    parts = [rules[recipe.optimizer]]
    if recipe.clip_norm:
        parts.insert(0, on_stacks(optax.clip_by_global_norm(recipe.clip_norm)))
    factors = dict.fromkeys(("query", "key"), recipe.attention_lr_factor)
    factors["bias"] = recipe.bias_lr_factor
    if set(factors.values()) != {1}:
        parts.append(_scale_by_name(factors))
    for decay, mask in ((recipe.weight_decay, _is_matrix), (recipe.bias_decay, _is_bias)):
        if decay:
            # The updates have already been negated for descent, so the decay must be negative too.
            parts.append(optax.add_decayed_weights(-decay, mask=mask))
    parts.append(on_stacks(optax.scale_by_schedule(learning_rate_schedule(recipe, learning_rate))))
    if recipe.schedule == "plateau":
        parts.append(
            optax.contrib.reduce_on_plateau(
                factor=0.9,
                # Add 1, because Optax's patience includes the epoch in which it lowers the learning
                # rate, and `plateau_patience` does not.
                patience=recipe.plateau_patience + 1,
                rtol=1e-4,
                accumulation_size=-(-train_samples // recipe.batch_size),
                min_scale=_MIN_PLATEAU_LEARNING_RATE
                / max(recipe.learning_rate, _MIN_PLATEAU_LEARNING_RATE),
            )
        )
    return optax.chain(*parts)


def learning_rate_schedule(recipe: Recipe, peak: Array) -> optax.Schedule:
    """Returns the learning rate as a function of the step.

    The rate is the smaller of two curves: a linear warm-up to `peak`, and the decay from `peak`
    that `recipe.schedule` names.
    """

    def schedule(step: Array) -> jax.Array:
        warm = (step + 1) / max(recipe.warmup_steps, 1)
        return peak * jnp.minimum(warm, _DECAYS[recipe.schedule](1 - step / max(recipe.steps, 1)))

    return schedule


def _scale_by_name(by_name: Mapping[str, float]) -> optax.GradientTransformation:
    """Multiplies each parameter's update by a factor that depends on the parameter's path.

    `by_name` maps a name, such as "query" or "bias", to a factor. If a path contains several of the
    names, their factors are multiplied together.
    """

    def factors(path: jax.tree_util.KeyPath, update: Array) -> np.ndarray:
        factor = math.prod(by_name.get(name, 1) for name in _names(path))
        return np.full(update.shape, factor, update.dtype)

    def scale(updates: Tree, _: Tree) -> Tree:
        stacking = Stacking(updates)
        stacks = map(stacking.stack, (updates, jax.tree.map_with_path(factors, updates)))
        return stacking.unstack(optax.tree.mul(*stacks))

    return optax.stateless(scale)


def _is_matrix(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def _is_bias(params: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, _: "bias" in _names(path), params)


def _names(path: jax.tree_util.KeyPath) -> list[str]:
    return jax.tree_util.keystr(path, simple=True, separator="/").split("/")
