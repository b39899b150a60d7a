"""The looped model with the `heads` block, which is the public `LoopedTransformer`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config.models import LoopedSettings
from posjax.errors import InputError, named, warn
from posjax.layers.looped.bitwise import count_levels
from posjax.layers.looped.transformer import LoopedTransformer
from posjax.models.base import PRECISION, Footprint, Model, check_between, filled_with_max
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped.partner import LONGEST, LONGEST_PICTURE, step_names
from posjax.models.objective import Objective
from posjax.tasks.base import Task
from posjax.tasks.examples import VALIDATION, Examples, Splits
from posjax.tasks.lists.sampling import FAMILIES, sample_family
from posjax.tasks.lists.splits import block_targets
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params, Values

_SOFTNESS_PENALTY = 0.3
_SMALLEST_SIZE = 1e-3
_TINY_MSE = 1e-20  # Keeps the root's slope finite.
_VALIDATION_STRETCH = 4
# Once the trials have found the algorithm, the whole penalty would only bend it in rare cases.
_FINAL_PENALTY = 0.05


class LoopedModel(nn.Module):
    """Maps lists [..., n] to [..., n], or with `every_level` to [..., levels + 1, n]."""

    network: LoopedTransformer

    def __call__(self, values: jax.Array, every_level: bool = False) -> jax.Array:
        values = jnp.asarray(values)
        filled = filled_with_max(values, 2 ** count_levels(values.shape[-1]))
        return self.network(filled[..., None], every_level)[..., : values.shape[-1], 0]


class Looped(Model):
    def init(self, key: jax.Array) -> Params:
        return jax.jit(self.module.init)(key, jnp.zeros((1, 2)))["params"]

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, None]:
        # Filled here too, so that all lengths with the same number of levels share a compile.
        return filled_with_max(inputs, 2 ** count_levels(inputs.shape[1])), None

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Dense weights for a list this long, once filled: [steps, heads, N + 1, N + 1]."""
        check_between(inputs.shape[1], 2, LONGEST_PICTURE, " for a picture")
        network, levels = {"params": params["network"]}, count_levels(inputs.shape[1])
        return np.asarray(self.module.network.apply(network, levels, method="attention_weights"))

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.module.network.steps(count_levels(self.spec.n)))

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, LONGEST)
        if not (in_a_test or self.spec.pad_with_max) and length != (
            filled := 2 ** count_levels(length)
        ):
            warn(
                f"the looped model fills a list of {length:,} up to {filled:,} with its largest "
                "value, so its answer is wrong if that changes the task's targets"
            )


class EveryLevel(Objective):
    """Trains on lengths 1, 2, 4, ..., n at once.

    After l levels the model has treated each group of 2^l values as a list by itself, so one
    pass over a list of n also runs all the shorter lists that it can be cut into.
    """

    def arrays(self, examples: Examples) -> Examples:
        return Examples(examples.inputs, block_targets(self.task.targets, examples.inputs))

    def loss(self, weights: Params, batch: Examples, key: Array, step: Array = 0) -> jax.Array:
        """Each list's MSE over its mean square, so that small lists count as much as large."""
        outputs = self.model.module.apply({"params": weights}, batch.inputs, every_level=True)
        sizes = jnp.mean(batch.inputs**2, axis=1) + _SMALLEST_SIZE
        return jnp.mean(optax.squared_error(outputs, batch.targets).mean(axis=(1, 2)) / sizes)

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """Of the blocks that fit short lists, one with hard attention and few ReLUs fits long ones.

        Against the root of the MSE, unlike the MSE, a small penalty leaves an exact fit exact.
        """
        network = self.model.module.network
        softness, size = network.apply({"params": params["network"]}, method="penalties")
        penalty = self.settings.relu_penalty * size
        if ends := self.recipe.trial_ends:
            penalty *= jnp.where(step < ends[-1], 1, _FINAL_PENALTY)
        return jnp.sqrt(loss + _TINY_MSE) * (1 + _SOFTNESS_PENALTY * softness) + penalty

    def trial_error(self, params: Params, seed: int, splits: Splits) -> float:
        """The worst family's relative MSE on longer lists, which nearly right algorithms fail.

        Unlike `relative_error`, it still ranks trials where a family's targets are all zero.
        """
        plan, errors = self.task.split_plan(seed), []
        length = _VALIDATION_STRETCH * plan.n
        for family in FAMILIES:
            rng = plan.rng(VALIDATION, 1, family, str(length))
            lists = sample_family(rng, family, plan.eval_samples, length)
            targets = self.task.targets(lists)
            outputs = self.model.predict(params, lists).astype(np.float64)
            errors.append(np.mean((outputs - targets) ** 2) / (np.mean(targets**2) + _TINY_MSE))
        return float(np.max(errors))


def _build(blueprint: Blueprint) -> Looped:
    _, settings, spec, *_ = blueprint
    network = LoopedTransformer(
        features=settings.width,
        num_heads=settings.num_heads,
        mlp_features=(settings.mlp_width,) * settings.num_layers,
        inner_loop=settings.inner_loop,
        use_bias=settings.use_bias,
        precision=PRECISION,
    )
    levels, widest = count_levels(spec.n), max(settings.width, settings.mlp_width)
    kept = 2 * (settings.num_heads * settings.width + settings.num_layers * settings.mlp_width)
    footprint = Footprint.of(2**levels, widest, kept * len(network.steps(levels)))
    return Looped(LoopedModel(network), spec, footprint)


def _fast(chosen: Values, task: Task) -> Values:
    other = ("variable_length", "in_features", "out_features", "num_classes", "per_example")
    if not isinstance(task, ListTask) or any(map(chosen.get, other)) or chosen.get("n") == 1:
        raise InputError(
            f"{named('model', 'looped')}: cuts lists of one length into shorter ones and needs "
            f"their targets, so it must have a function from a list to a list, "
            f"{named('n')} of 2 or more, and no {named('variable_length')}"
        )
    if task.custom_loss or not task.has_papers_lists:
        raise InputError(
            f"{named('model', 'looped')}: has its own loss and its own families of lists, "
            "so it takes a task with no loss and no sampler"
        )
    # Spare heads and several starts make it likely that the one exact algorithm is found.
    search: Values = {"num_heads": 8, "trials": 3, "steps": 56_000, "train_samples": 100_000}
    if task.one_number_suffices:
        search = {"num_heads": 4, "steps": 30_000}
    data = {"n": 16, "families": True, "lengths": () if task.stored else (16, 64, 256, 1000, 4096)}
    network = {"num_layers": 2, "width": 6, "mlp_width": 24, "encoding": "binary"}
    network |= {"inner_loop": task.looks_ahead, "use_bias": not task.scale_equivariant}
    return search | data | network | {"batch_size": 32, "learning_rate": 1e-2, "relu_penalty": 1e-3}


def _is_meant(values: Values) -> bool:
    """By name, or by a setting that only this block has."""
    own = values.get("trials") or "num_heads" in values
    return values.get("block", "heads" if own else "partner") == "heads"


KIND = ModelKind(
    ["looped"], ArraySpec, LoopedSettings, _build, {"fast": _fast}, EveryLevel, is_meant=_is_meant
)
