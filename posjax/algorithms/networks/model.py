"""A partner network as a model of a task."""

import flax.linen as nn
import jax
import numpy as np

from posjax.algorithms.model import AnyLengthModel, ListNetwork, count_outputs
from posjax.layers.looped.partner import PartnerNetwork
from posjax.layers.looped.wiring import count_levels
from posjax.models.base import Footprint
from posjax.models.looped.base import attention_of, step_names
from posjax.tasks.specs import ArraySpec, node_features
from posjax.types import Array, Json, Params

_FLOATS_KEPT_PER_UNIT = 4  # The floats saved for the backward pass, for each unit and step.


class PartnerModule(ListNetwork):
    """Wraps a `PartnerNetwork` as a Flax module, with the same parameter names."""

    network: PartnerNetwork

    @nn.compact
    def outputs(self, inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        names = jax.eval_shape(self.network.init, jax.random.key(0))
        params = {name: self.param(name, self._initial, name) for name in names}
        return self.network.apply(params, self.features(inputs), lengths)

    @nn.nowrap
    def features(self, inputs: Array) -> jax.Array:
        return node_features(inputs, self.spec.in_features is not None, self.spec.num_symbols)

    @nn.nowrap
    def _initial(self, key: jax.Array, name: str) -> Params:
        return self.network.init(key)[name]


class PartnerModel(AnyLengthModel):
    module: PartnerModule

    @classmethod
    def of(cls, sizes: Json, spec: ArraySpec, restarts: int = 1) -> "PartnerModel":
        """Builds the model for these sizes.

        `restarts` is the number of copies that train at once. It affects only the estimate of the
        memory that training needs.
        """
        network = PartnerNetwork(
            in_features=spec.num_symbols or spec.in_features or 1,
            features=sizes["features"],
            out_features=count_outputs(spec),
            mlp_features=tuple(sizes["mlp_features"]),
            inner_loop=sizes["inner_loop"],
            use_bias=sizes["use_bias"],
            discrete=bool(spec.num_classes),
        )
        nodes, units = 2 ** count_levels(spec.n), network.features + sum(network.mlp_features)
        kept = restarts * nodes * len(network.steps(spec.n)) * _FLOATS_KEPT_PER_UNIT * units
        return cls(PartnerModule(spec, network), spec, Footprint.unsplit(nodes, kept))

    @property
    def network(self) -> PartnerNetwork:
        return self.module.network

    def init(self, key: jax.Array) -> Params:
        return _init(self.network, key)

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        n, wiring = inputs.shape[1], np.asarray(self.network.wiring(params))
        return attention_of(n, list(wiring), self.network.steps(n))

    def layer_names(self, params: Params) -> list[str]:
        return step_names(self.network.steps(self.spec.n))


_init = jax.jit(PartnerNetwork.init, static_argnums=0)
