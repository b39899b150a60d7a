"""The `--block=heads` model, a `LoopedTransformer`, which is kept only to load stored runs.

posjax refuses to train a new run with this model.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.config.models import HeadsSettings
from posjax.errors import InputError, named
from posjax.layers.looped.transformer import LoopedTransformer
from posjax.layers.looped.wiring import count_levels
from posjax.models.base import PRECISION, Footprint, check_between, filled_with_max
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped.base import LONGEST_PICTURE, LoopedModel, step_names
from posjax.tasks.base import BaseTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params


class HeadsModule(nn.Module):
    """Maps lists [..., n] to [..., n]."""

    network: LoopedTransformer

    def __call__(self, values: jax.Array) -> jax.Array:
        values = jnp.asarray(values)
        filled = filled_with_max(values, 2 ** count_levels(values.shape[-1]))
        return self.network(filled[..., None])[..., : values.shape[-1], 0]


class HeadsModel(LoopedModel):
    module: HeadsModule

    def init(self, key: jax.Array) -> Params:
        return jax.jit(self.module.init)(key, jnp.zeros((1, 2)))["params"]

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, None]:
        # The module pads too, but padding here lets all lengths with the same number of levels
        # share one compilation.
        return filled_with_max(inputs, 2 ** count_levels(inputs.shape[1])), None

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns dense weights [steps, heads, N + 1, N + 1], where N is the padded length."""
        check_between(inputs.shape[1], 2, LONGEST_PICTURE, " for a picture")
        network, levels = {"params": params["network"]}, count_levels(inputs.shape[1])
        return np.asarray(self.module.network.apply(network, levels, method="attention_weights"))

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.module.network.steps(count_levels(self.spec.n)))

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        super().check_length(length)
        filled = 2 ** count_levels(length)
        if not (self.spec.pad_with_max or length == filled):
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
    return HeadsModel(HeadsModule(network), spec, Footprint.of(2**levels, widest))


def _refuse(task: BaseTask) -> None:
    raise InputError(
        f"{named('block', 'heads')}: is not trained any more, though its stored runs still open; "
        "drop it, as the default does better"
    )


KIND = ModelKind(
    names=["looped"],
    reads=ArraySpec,
    settings=HeadsSettings,
    build=_build,
    presets={"fast": lambda problem: {}},
    check_task=_refuse,
    block="heads",
)
