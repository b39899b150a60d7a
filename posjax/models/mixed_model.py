"""The model for mixed-type prompts, and its predictor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.layers.attention import append_positions
from posjax.layers.folded import Folded, apply_folded, fold
from posjax.layers.transformer import PositionalTransformer
from posjax.models.layouts import LAYOUTS
from posjax.models.predictor import sown_attention
from posjax.models.slices import map_in_slices
from posjax.tasks.mixed import Prompts
from posjax.tasks.prompt_text import parse_prompts

# Gates on the way into `lead_in`, and on the way out of `network`.
_OUTER_GATES = 4


class MixedModel(nn.Module):
    """Maps a batch of `Prompts` to answers [batch, 1].

    Without gates, `network` reads the text and the values together. With them, the answer is

        sum(g2 * network(g1 * lead_in(g0 * values))) at node 0,   g0, g1, g2 = 1 + gates(text).

    The gates never see a value, so a positional `lead_in` and `network` with no biases are
    exactly scale-equivariant in the values, whatever the names. `lead_in` lets a node compare its
    value with the others before a gate shuts it out, which a minimum needs: a shut gate gives 0.

    Attributes:
        layout: one of `LAYOUTS`.
        positions_in_input: whether P, the identity, is also appended to the inputs.
        normalize: whether to divide the values by the largest, and scale the answer back.
        text_gain: multiplies the one-hot features of the text.
    """

    network: PositionalTransformer
    layout: str
    gates: PositionalTransformer | None = None
    lead_in: PositionalTransformer | None = None
    positions_in_input: bool = False
    normalize: bool = False
    text_gain: float = 1.0

    @classmethod
    def gated(
        cls, network: PositionalTransformer, gate_layers: int, **attributes: Any
    ) -> "MixedModel":
        """With `gates` and `lead_in` sized to suit `network`."""
        width = network.features
        gates = network.clone(
            num_layers=gate_layers,
            features=2 * width,
            mlp_features=4 * width,
            out_features=width + 2 * _OUTER_GATES,
            use_bias=True,
        )
        lead_in = network.clone(num_layers=1, out_features=width)
        network = network.clone(out_features=_OUTER_GATES)
        return cls(network, gates=gates, lead_in=lead_in, **attributes)

    def __call__(self, prompts: Prompts, folded: Mapping[str, Folded] | None = None) -> jax.Array:
        """`folded` is the result of `fold`, to take the tuned path."""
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
        """The work that does not depend on the batch."""
        return {
            name: fold(getattr(self, name), params, self._positions())
            for name, params in self.variables["params"].items()
        }

    def _positions(self) -> jax.Array:
        return jnp.eye(LAYOUTS[self.layout].nodes)


class PromptPredictor:
    """Maps a list of prompts, as text, to answers [batch], or one prompt to a number.

    Attributes:
        model: the Flax module.
        variables: its weights.
        operations: the questions that it was trained on.
    """

    def __init__(self, model: Any, variables: Mapping[str, Any], operations: Sequence[str]) -> None:
        self.model = model
        self.variables = variables
        self.operations = operations

    def __call__(self, texts: str | Sequence[str]) -> np.ndarray:
        single = isinstance(texts, str)
        prompts = parse_prompts([texts] if isinstance(texts, str) else texts, self.operations)
        outputs = self.answer(prompts)[:, 0]
        if np.isinf(outputs).any():
            raise InputError(f"values as large as {prompts['values'].max():g} overflow this model")
        return outputs[0] if single else outputs

    def answer(self, prompts: Prompts) -> np.ndarray:
        """[count, 1]. An answer that overflows is infinite."""
        apply = functools.partial(_apply, self.model, self.variables)
        outputs = map_in_slices(apply, prompts, LAYOUTS[self.model.layout].nodes)
        return np.where(np.isnan(outputs), np.inf, outputs)

    def attention(self, text: str) -> np.ndarray:
        """The weights for one prompt, those of the gates first: [layers, heads, N, N]."""
        return sown_attention(self.model, self.variables, parse_prompts([text], self.operations))


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: MixedModel, variables: Mapping[str, Any], prompts: Prompts) -> Any:
    return model.apply(variables, prompts, model.apply(variables, method="fold"))
