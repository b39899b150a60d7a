"""The looped model: own-and-partner networks of rising size, of which a run keeps the best.

The smallest network that fits short lists is the likeliest to be an algorithm that fits long
ones, so they are tried in order, until one is exact.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

from posjax.layers.looped.bitwise import count_levels
from posjax.layers.looped.partner import PartnerNetwork, partners
from posjax.models.base import Model, check_between
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec, node_features
from posjax.types import Array, Params

LONGEST, LONGEST_PICTURE = 2**20, 256
CHOSEN = "chosen"


class Rung(NamedTuple):
    """One size of network, with the number of starts and the most steps that it is given."""

    name: str
    network: PartnerNetwork
    candidates: int
    steps: int


class LadderModule(nn.Module):
    """Maps a task's inputs [batch, n, ...] to its outputs, with the rung that `CHOSEN` numbers."""

    rungs: tuple[Rung, ...]
    spec: ArraySpec

    @nn.compact
    def __call__(self, inputs: Array, lengths: Array = None) -> jax.Array:
        runs = [
            functools.partial(_outputs, network, self.spec, self.param(name, network.init))
            for name, network, *_ in self.rungs
        ]
        chosen = self.param(CHOSEN, nn.initializers.zeros, (), np.float32)
        return jax.lax.switch(chosen.astype(np.int32), runs, inputs, lengths)


class Ladder(Model):
    def init(self, key: jax.Array) -> Params:
        return _init(self.module, key)

    def chosen(self, params: Params) -> tuple[PartnerNetwork, Params]:
        """The network that answers, and its weights."""
        name, network, *_ = self.module.rungs[int(np.asarray(params[CHOSEN]))]
        return network, params[name]

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        network, weights = self.chosen(params)  # So that no other is compiled.
        return OneRung(network, self.spec, self.footprint).predict(weights, inputs, lengths)

    def count_parameters(self, params: Params) -> int:
        return super().count_parameters(self.chosen(params)[1])

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """[steps, 1, n + 1, n + 1]. A node with no partner is shown reading the scratch node."""
        n = inputs.shape[1]
        check_between(n, 2, LONGEST_PICTURE, " for a picture")
        network, weights = self.chosen(params)
        wiring = np.asarray(network.wiring(weights))
        read = [partners(np.arange(n), level, wiring[loop]) for level, loop in network.steps(n)]
        senders = np.pad(np.minimum(read, n), ((0, 0), (0, 1)), constant_values=n)
        return np.eye(n + 1, dtype=np.float32)[senders[:, None]]

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.chosen(params)[0].steps(self.spec.n))

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, LONGEST)


@dataclasses.dataclass(frozen=True, eq=False)
class OneRung(Model):
    """Its `module` is a `PartnerNetwork`."""

    def init(self, key: jax.Array) -> Params:
        return self.module.init(key)

    def apply(self, weights: Params, inputs: Array, lengths: Array, key: Array = None) -> jax.Array:
        return _outputs(self.module, self.spec, weights, inputs, lengths)

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, Array]:
        """To a power of two, so that all lengths with as many levels share a compile."""
        count, n = inputs.shape[:2]
        lengths = np.full(count, n, np.int32) if lengths is None else lengths
        return pad_nodes(inputs, 2 ** count_levels(n)), lengths


def step_names(steps: np.ndarray) -> list[str]:
    return [f"{'inner' if inner else 'level'} {level}" for level, inner in steps]


def features_of(spec: ArraySpec, inputs: Array) -> jax.Array:
    return node_features(inputs, spec.in_features is not None, spec.num_symbols)


def _outputs(
    network: PartnerNetwork, spec: ArraySpec, params: Params, inputs: Array, lengths: Array
) -> jax.Array:
    """An answer for the whole list is that of its last node."""
    x = features_of(spec, inputs)
    batch, n = x.shape[:-2], x.shape[-2]
    ends = jax.numpy.broadcast_to(n if lengths is None else lengths, batch).ravel()
    y = network.apply(params, x.reshape(math.prod(batch), *x.shape[-2:]), ends)
    y = y[np.arange(len(y)), ends - 1] if spec.per_example else y
    return y.reshape(*batch, *spec.output_shape(n))


@functools.partial(jax.jit, static_argnums=0)
def _init(module: LadderModule, key: jax.Array) -> Params:
    return module.init(key, module.spec.example())["params"]
