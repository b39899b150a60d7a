"""The looped model with the `heads` block, which is the public `LoopedTransformer`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.config import presets
from posjax.config.models import HeadsSettings
from posjax.errors import InputError, named
from posjax.layers.looped.transformer import LoopedTransformer
from posjax.layers.looped.wiring import count_levels
from posjax.models.base import PRECISION, Footprint, check_between, filled_with_max
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped.base import LONGEST_PICTURE, EveryLevel, LoopedNetwork, root, step_names
from posjax.tasks.base import Task
from posjax.tasks.lists.pieces import Pieces
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params

_SOFTNESS_PENALTY = 0.3


class HeadsModule(nn.Module):
    """Maps lists [..., n] to [..., n], or with `every_level` to [..., levels + 1, n]."""

    network: LoopedTransformer

    def __call__(self, values: jax.Array, every_level: bool = False) -> jax.Array:
        values = jnp.asarray(values)
        filled = filled_with_max(values, 2 ** count_levels(values.shape[-1]))
        return self.network(filled[..., None], every_level)[..., : values.shape[-1], 0]


class HeadsModel(LoopedNetwork):
    module: HeadsModule
    fills_lists = True

    def init(self, key: jax.Array) -> Params:
        return jax.jit(self.module.init)(key, jnp.zeros((1, 2)))["params"]

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, None]:
        # Filled here too, so that all lengths with the same number of levels share a compile.
        return filled_with_max(inputs, 2 ** count_levels(inputs.shape[1])), None

    def every_level(
        self, weights: Params, batch: Pieces, key: Array, progress: Array
    ) -> tuple[jax.Array, Array]:
        outputs: Array = self.module.apply({"params": weights}, batch.inputs, every_level=True)
        return outputs[..., None], count_levels(self.spec.n)

    def mean_loss(self, by_level: jax.Array) -> jax.Array:
        return by_level.mean()

    def penalised(self, loss: Array, params: Params, penalty: float, progress: Array) -> jax.Array:
        """Soft attention has a cost too, since its leaks add up on a long list."""
        network = {"params": params["network"]}
        penalties: Array = self.module.network.apply(network, method="penalties")
        softness, size = penalties
        return root(loss) * (1 + _SOFTNESS_PENALTY * softness) + penalty * size

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns dense weights [steps, heads, N + 1, N + 1] for a list this long, once filled."""
        check_between(inputs.shape[1], 2, LONGEST_PICTURE, " for a picture")
        network, levels = {"params": params["network"]}, count_levels(inputs.shape[1])
        return np.asarray(self.module.network.apply(network, levels, method="attention_weights"))

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.module.network.steps(count_levels(self.spec.n)))

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """A test may have any length, since its score shows what filling does."""
        super().check_length(length)
        filled = 2 ** count_levels(length)
        if not (in_a_test or self.spec.pad_with_max or length == filled):
            raise InputError(
                f"got a list of {length:,} values, which {named('block', 'heads')} would fill up "
                f"to {filled:,} with its largest. That may change this task's answer, so give a "
                "power of two, or train with the default block, which takes any length"
            )


def _build(blueprint: Blueprint[HeadsSettings, ArraySpec]) -> HeadsModel:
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
    return HeadsModel(HeadsModule(network), spec, footprint)


def _check_task(task: Task) -> None:
    of_lists = isinstance(task, ListTask) and task.spec.maps_lists_to_lists
    if not of_lists or task.spec.variable_length or task.spec.n == 1:
        raise InputError(
            f"{named('model', 'looped')}: cuts lists of one length into shorter ones and needs "
            f"their targets, so it must have a function from a list to a list, "
            f"{named('n')} of 2 or more, and no {named('variable_length')}"
        )
    if task.custom_loss or not getattr(task, "has_papers_lists", False):
        raise InputError(
            f"{named('model', 'looped')}: has its own loss and its own families of lists, "
            "so it takes a task with no loss and no sampler"
        )


KIND = ModelKind(
    names=["looped"],
    reads=ArraySpec,
    settings=HeadsSettings,
    build=_build,
    presets=presets.HEADS,
    objective=EveryLevel,
    check_task=_check_task,
    block="heads",
)
