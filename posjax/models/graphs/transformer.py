"""Baseline Transformers for graphs of a fixed size, with a node for each pair of vertices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config import presets
from posjax.config.models import TransformerSettings
from posjax.errors import named
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.encodings import append_positions
from posjax.layers.transformer import PositionalTransformer
from posjax.models.base import Model
from posjax.models.kind import Blueprint, ModelKind, footprint_of, network_of
from posjax.models.objective import Objective
from posjax.tasks.examples import Examples
from posjax.tasks.graphs.matrices import GraphSpec, check_vertices
from posjax.tasks.graphs.task import without_infinities
from posjax.types import Array, Params

# An answer may be infinite, which regression cannot fit. So for each pair of vertices the model
# outputs a number, and logits for three classes: finite, +inf and -inf. Its answer is the number
# plus the likeliest class's entry in this tuple.
_KINDS = (0, np.inf, -np.inf)


class GraphModule(nn.Module):
    """Maps edge weights [..., n, n] to answers [..., n, n].

    The positional encoding of the pair (i, j) is the one-hot encodings of i and j, concatenated.
    """

    network: PositionalTransformer
    positions_in_input: bool

    def __call__(self, graphs: Array) -> jax.Array:
        values, logits = self.values_and_logits(graphs)
        return values + jnp.asarray(_KINDS, values.dtype)[logits.argmax(axis=-1)]

    def values_and_logits(self, graphs: Array) -> tuple[jax.Array, jax.Array]:
        graphs, n = jnp.asarray(graphs), graphs.shape[-1]
        rows, columns = np.indices((n, n)).reshape(2, -1)
        p = jnp.hstack([np.eye(n, dtype=np.float32)[each] for each in (rows, columns)])
        loops = (rows == columns)[None]
        weights = jnp.where(loops, np.inf, graphs.reshape(-1, n * n))
        features = without_infinities(weights), jnp.isinf(weights), loops
        x = jnp.stack(jnp.broadcast_arrays(*features), axis=-1)
        y = self.network(append_positions(x, p) if self.positions_in_input else x, p)
        y = y.reshape(*graphs.shape, y.shape[-1])
        return y[..., 0], y[..., 1:]


class GraphTransformer(Model):
    module: GraphModule

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        hint = f"; only {named('model', 'looped')} takes any size"
        check_vertices(length, self.spec.n, self.spec.n, hint)

    def vetted(self, params: Params, inputs: Array, outputs: Array) -> Array:
        """Accepts any outputs: for a graph, infinity is a valid answer and not an overflow."""
        return outputs


class _ValuesAndKinds(Objective):
    def loss(self, weights: Params, batch: Examples, key: Array, step: Array = 0) -> jax.Array:
        variables = {"params": weights}
        values, logits = self.model.module.apply(
            variables, batch.inputs, method="values_and_logits"
        )
        kinds = jnp.isposinf(batch.targets) + 2 * jnp.isneginf(batch.targets)
        wrong_kind = optax.softmax_cross_entropy_with_integer_labels(logits, kinds).mean()
        return self.task.loss(values, batch) + wrong_kind


def _build(blueprint: Blueprint[TransformerSettings, GraphSpec]) -> GraphTransformer:
    name, settings, spec, *_ = blueprint
    network = network_of(settings, name).clone(out_features=1 + len(_KINDS))
    footprint = footprint_of(settings, spec.n**2, name == "positional")
    return GraphTransformer(GraphModule(network, settings.positions_in_input), spec, footprint)


KIND = ModelKind(
    ATTENTION_TYPES, GraphSpec, TransformerSettings, _build, presets.GRAPHS, _ValuesAndKinds
)
