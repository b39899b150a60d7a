"""The paper's Transformers on mixed-type prompts."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.config import presets
from posjax.config.models import PromptSettings
from posjax.layers.encodings import append_positions
from posjax.layers.fast.folded import Folded, apply_folded, fold
from posjax.layers.transformer import PositionalTransformer
from posjax.models.base import Model
from posjax.models.kind import (
    ATTENTION_OF,
    Blueprint,
    ModelKind,
    footprint_of,
    network_of,
)
from posjax.models.prompts.layouts import LAYOUTS
from posjax.tasks.tokens.mixed import Prompts, coded
from posjax.tasks.tokens.mixed_task import PromptSpec
from posjax.types import Array, Params, Tree

# The number of features of each of the multipliers g0 and g2, which the docstring of `MixedModel`
# defines.
_OUTER_GATES = 4


class MixedModel(nn.Module):
    """Maps a batch of `Prompts` to answers [batch, 1].

    If `gates` is None, `network` reads the text and the values together. Otherwise the `gates`
    network turns the text into multipliers g0, g1 and g2 for each node, and the answer is

        sum(g2 * network(g1 * lead_in(g0 * values))) at node 0,   g0, g1, g2 = 1 + gates(text).

    The gates depend only on the text. So if `lead_in` and `network` are positional and have no
    biases, the model is exactly scale-equivariant in the values. `lead_in` is a one-layer network
    that lets each node compare its value with the others before a gate sets that value to zero. A
    minimum needs this comparison, since a zeroed value would otherwise look like the smallest.

    Attributes:
        layout: the name of the layout, in `LAYOUTS`, that turns a prompt into nodes.
        positions_in_input: whether the one-hot positional encodings are also appended to the
            inputs.
        normalize: whether to divide the values by the largest, and scale the answer back.
        text_gain: a number by which the one-hot features of the text are multiplied.
        random_codes: whether the names in each prompt are replaced by randomly assigned ones before
            the networks see them (see `coded`).
    """

    network: PositionalTransformer
    layout: str
    gates: PositionalTransformer | None = None
    lead_in: PositionalTransformer | None = None
    positions_in_input: bool = False
    normalize: bool = False
    text_gain: float = 1.0
    random_codes: bool = False

    @nn.nowrap
    def gated(self, gate_layers: int) -> "MixedModel":
        """Returns a copy with `gates` and `lead_in` sized to suit `network`."""
        width = self.network.features
        gates = self.network.clone(
            num_layers=gate_layers,
            features=2 * width,
            mlp_features=4 * width,
            out_features=width + 2 * _OUTER_GATES,
            use_bias=True,
        )
        lead_in = self.network.clone(num_layers=1, out_features=width)
        network = self.network.clone(out_features=_OUTER_GATES)
        return self.clone(network=network, gates=gates, lead_in=lead_in)

    def __call__(
        self, prompts: Prompts, folded: Mapping[str, Folded] | None = None, key: Array = None
    ) -> jax.Array:
        """Returns the answers, [batch, 1].

        Pass the result of `fold` as `folded` to use the fast path. With `random_codes`, `key` makes
        the relabelling of the names random.
        """
        prompts = coded(prompts, key) if self.random_codes else prompts
        text, values = LAYOUTS[self.layout].encode(prompts)
        text *= self.text_gain
        unit = jnp.ones_like(values[:, 0])
        if self.normalize:
            unit = jnp.where(values.any(axis=1), values.max(axis=1), unit)
            values /= unit[:, None]

        def run(name: str, x: jax.Array) -> jax.Array:
            p = self._positions()
            x = append_positions(x, p) if self.positions_in_input else x
            return getattr(self, name)(x, p) if folded is None else apply_folded(folded[name], x)

        if self.gates is None:
            return unit * run("network", jnp.concatenate([text, values], axis=-1))[:, 0]
        gates = 1 + run("gates", text)
        first, last, middle = jnp.split(gates, [_OUTER_GATES, 2 * _OUTER_GATES], axis=-1)
        outputs = last * run("network", middle * run("lead_in", first * values))
        return unit * outputs[:, 0].sum(axis=-1, keepdims=True)

    def fold(self) -> dict[str, Folded]:
        """Precomputes each network's folded matrices, which do not depend on the batch."""
        return {
            name: fold(getattr(self, name), params, self._positions())
            for name, params in self.variables["params"].items()
        }

    def _positions(self) -> jax.Array:
        return jnp.eye(LAYOUTS[self.layout].nodes)


class PromptTransformer(Model):
    module: MixedModel

    def fold(self, params: Params) -> Tree:
        return self.module.apply({"params": params}, method="fold")

    def apply(self, weights: Tree, inputs: Prompts, lengths: Array, key: Array = None) -> jax.Array:
        answers: Array = self.module.apply({}, inputs, weights, key)
        return answers[:, 0]

    def count_nodes(self, inputs: Prompts) -> int:
        return self.footprint.nodes

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Does nothing, because every valid prompt has the same length."""

    def layer_names(self, params: Params) -> list[str]:
        if self.module.gates is None:
            return []
        gates = [f"gate layer {index}" for index in range(self.module.gates.num_layers)]
        layers = [f"layer {index}" for index in range(self.module.network.num_layers)]
        return [*gates, "lead-in layer", *layers]


def _build(blueprint: Blueprint[PromptSettings, PromptSpec]) -> PromptTransformer:
    name, settings, spec, *_ = blueprint
    module = MixedModel(
        network_of(settings, name),
        settings.layout,
        positions_in_input=settings.positions_in_input,
        normalize=name == "normalized",
        text_gain=settings.text_gain,
        random_codes=spec.random_codes,
    )
    if settings.gate_layers:
        module = module.gated(settings.gate_layers)
    shared = module.network.attention == "positional"
    return PromptTransformer(
        module, spec, footprint_of(settings, LAYOUTS[module.layout].nodes, shared)
    )


KIND = ModelKind(ATTENTION_OF, PromptSpec, PromptSettings, _build, presets.PROMPTS)
