"""The default looped model: partner networks of several sizes, of which one answers."""

import dataclasses
import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.looped.partner import PartnerNetwork
from posjax.layers.looped.wiring import count_levels, partners
from posjax.models.base import check_between
from posjax.models.looped.base import (
    EASED_PENALTY,
    LONGEST_PICTURE,
    LoopedModel,
    LoopedNetwork,
    features_of,
    root,
    step_names,
)
from posjax.tasks.lists.pieces import Pieces
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params

CHOSEN = "chosen"
# When things happen in training, as shares of a stage's steps.
_HARDENING, _PENALTY_EASED = (0.4, 0.5), 0.8
_ALL_LEVELS_ON, _ALL_LEVELS_ON_FOR_CLASSES = 0.3, 0.8
_HARDEST, _JITTER = 3000.0, 0.05


class ModelSize(NamedTuple):
    """One size of network, with the restarts and the most steps that the search gives it."""

    name: str
    network: PartnerNetwork
    restarts: int
    steps: int


class PartnerModule(nn.Module):
    """Maps a task's inputs [batch, n, ...] to its outputs, with the size that `CHOSEN` numbers."""

    sizes: tuple[ModelSize, ...]
    spec: ArraySpec

    @nn.compact
    def __call__(self, inputs: Array, lengths: Array = None) -> jax.Array:
        branches = [
            functools.partial(_outputs, network, self.spec, self.param(name, network.init))
            for name, network, *_ in self.sizes
        ]
        chosen = self.param(CHOSEN, nn.initializers.zeros, (), np.float32)
        return jax.lax.switch(chosen.astype(np.int32), branches, inputs, lengths)


class PartnerModel(LoopedModel):
    module: PartnerModule

    def init(self, key: jax.Array) -> Params:
        return _init(self.module, key)

    def chosen(self, params: Params) -> tuple[PartnerNetwork, Params]:
        """Returns the network that answers, and its weights."""
        name, network, *_ = self.module.sizes[int(np.asarray(params[CHOSEN]))]
        return network, params[name]

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        network, weights = self.chosen(params)  # So that no other is compiled.
        return OneSize(network, self.spec, self.footprint).predict(weights, inputs, lengths)

    def count_parameters(self, params: Params) -> int:
        return super().count_parameters(self.chosen(params)[1])

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns [steps, 1, n + 1, n + 1], where a node with no partner reads the scratch node."""
        n = inputs.shape[1]
        check_between(n, 2, LONGEST_PICTURE, " for a picture")
        network, weights = self.chosen(params)
        wiring = np.asarray(network.wiring(weights))
        read = [partners(np.arange(n), level, wiring[loop]) for level, loop in network.steps(n)]
        senders = np.pad(np.minimum(read, n), ((0, 0), (0, 1)), constant_values=n)
        return np.eye(n + 1, dtype=np.float32)[senders[:, None]]

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.chosen(params)[0].steps(self.spec.n))


@dataclasses.dataclass(frozen=True, eq=False)
class OneSize(LoopedNetwork):
    """One of a `PartnerModel`'s networks, as a model by itself."""

    module: PartnerNetwork
    spec: ArraySpec

    def init(self, key: jax.Array) -> Params:
        return self.module.init(key)

    def apply(self, weights: Params, inputs: Array, lengths: Array, key: Array = None) -> jax.Array:
        return _outputs(self.module, self.spec, weights, inputs, lengths)

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, Array]:
        """Pads to a power of two, so that all lengths with as many levels share a compile."""
        count, n = inputs.shape[:2]
        lengths = np.full(count, n, np.int32) if lengths is None else lengths
        return pad_nodes(inputs, 2 ** count_levels(n)), lengths

    def every_level(
        self, weights: Params, batch: Pieces, key: Array, progress: Array
    ) -> tuple[jax.Array, Array]:
        """Switches the levels on one at a time, and makes the wiring hard halfway."""
        network, levels = self.module, count_levels(self.spec.n)
        all_on = _ALL_LEVELS_ON_FOR_CLASSES if self.spec.num_classes else _ALL_LEVELS_ON
        last_level = 1 + progress * levels / all_on // 1
        # States that recover from noise do not drift on a long string.
        noise = jax.random.uniform(key, (network.features, 2**levels, len(batch.inputs)), minval=-1)
        outputs = network.every_level(
            weights,
            features_of(self.spec, batch.inputs),
            batch.lengths,
            levels=last_level,
            sharpness=_HARDEST ** jnp.interp(progress, np.array(_HARDENING), np.array([0.0, 1.0])),
            jitter=_JITTER * math.sqrt(3) * noise if network.discrete else 0,
        )
        return outputs, last_level

    def mean_loss(self, by_level: jax.Array) -> jax.Array:
        return jnp.mean(by_level if self.spec.num_classes else root(by_level))

    def penalised(self, loss: Array, params: Params, penalty: float, progress: Array) -> jax.Array:
        eased = jnp.where(progress < _PENALTY_EASED, 1, EASED_PENALTY)
        return loss + penalty * eased * self.module.relu_size(params)


def _outputs(
    network: PartnerNetwork, spec: ArraySpec, params: Params, inputs: Array, lengths: Array
) -> jax.Array:
    """An answer for the whole list is that of its last node."""
    x = features_of(spec, inputs)
    batch, n = x.shape[:-2], x.shape[-2]
    ends = jnp.broadcast_to(n if lengths is None else lengths, batch).ravel()
    y = network.apply(params, x.reshape(math.prod(batch), *x.shape[-2:]), ends)
    y = y[np.arange(len(y)), ends - 1] if spec.per_example else y
    return y.reshape(*batch, *spec.output_shape(n))


@functools.partial(jax.jit, static_argnums=0)
def _init(module: PartnerModule, key: jax.Array) -> Params:
    return module.init(key, module.spec.example())["params"]
