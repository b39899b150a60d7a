"""The paper's Transformers on lists."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import named
from posjax.layers.attention import append_positions
from posjax.layers.encodings import FIXED_ENCODINGS, LearnedPositions, sinusoidal_positions
from posjax.layers.folded import Folded, apply_folded, fold
from posjax.layers.transformer import PositionalTransformer
from posjax.models.kind import (
    ATTENTION_OF,
    PAPER,
    PAPER_EPOCHS,
    Blueprint,
    ModelKind,
    TransformerSettings,
    input_for,
    steps_of,
)
from posjax.models.model import Model, check_between, filled_with_max, sown_attention
from posjax.settings import setting
from posjax.tasks.forms import Arrays
from posjax.tasks.task import Task
from posjax.types import Array, Params, Tree, Values

ENCODINGS = (*FIXED_ENCODINGS, "learned")
_LONGEST_TEST = 4096  # These models build N x N matrices.


class ListModel(nn.Module):
    """Adds the scratch node and P to a batch of lists, and runs `network` on them.

    Attributes:
        network: reads and writes one feature per node.
        n: the longest list. Node n is the scratch node: it holds 0 and gives no output.
        encoding: the kind of P, one of `ENCODINGS`.
        positions_in_input: whether P is also appended to the network's input.
        normalize: whether to divide each list by its largest magnitude and scale the output back.
        sinusoids: the width of a sinusoidal P, where the weights were trained with another n.
    """

    network: PositionalTransformer
    n: int
    encoding: str = "one_hot"
    positions_in_input: bool = False
    normalize: bool = False
    sinusoids: int | None = None

    def setup(self) -> None:
        if self.encoding == "learned":
            self.positions = LearnedPositions(self.n + 1, self.n + 1)

    def __call__(
        self, values: jax.Array, lengths: jax.Array | None = None, folded: Folded | None = None
    ) -> jax.Array:
        """Maps [batch, n] to [batch, n].

        Args:
            values: the lists.
            lengths: [batch]. No node attends to those past a list's length, so a shorter
                list uses the first rows of P and the scratch node keeps the last.
            folded: the result of `fold`, to take the tuned path. That sows no attention weights.
        """
        p = self._positions()
        visible = None
        if lengths is not None:
            real = jnp.arange(self.n)[None, :] < lengths[:, None]
            values = jnp.where(real, values, 0)
            visible = jnp.pad(real, ((0, 0), (0, 1)), constant_values=True)
        if self.normalize:
            magnitude = jnp.abs(values).max(axis=1, keepdims=True)
            values = values / jnp.where(magnitude > 0, magnitude, 1)
        x = jnp.pad(values, ((0, 0), (0, 1)))[..., None]
        if self.positions_in_input:
            x = append_positions(x, p)

        if folded is not None:
            outputs = apply_folded(folded, x, visible)
        else:
            outputs = self.network(x, p, None if visible is None else visible[:, None, None, :])
        outputs = outputs[:, : self.n, 0]
        return outputs * magnitude if self.normalize else outputs

    def fold(self) -> Folded:
        """The work that does not depend on the batch."""
        return fold(self.network, self.variables["params"]["network"], self._positions())

    def _positions(self) -> jax.Array:
        if self.encoding == "learned":
            return self.positions()
        if self.encoding == "sinusoidal":
            return sinusoidal_positions(self.n + 1, self.sinusoids)
        return FIXED_ENCODINGS[self.encoding](self.n + 1)


class ListTransformer(Model):
    def fold(self, params: Params) -> Tree:
        folded = self.module.apply({"params": params}, method="fold")
        # Of the parameters, the tuned path still reads only a learned P.
        return {name: tree for name, tree in params.items() if name != "network"}, folded

    def apply(self, weights: Tree, inputs: Array, lengths: Array) -> jax.Array:
        params, folded = weights
        lengths = lengths if self.form.variable_length else None
        return self.module.apply({"params": params}, inputs, lengths, folded)

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        n, length = self.form.n, inputs.shape[1]
        if length > n:
            module = self.module.clone(n=length, sinusoids=n + 1)
            return dataclasses.replace(self, module=module, form=Arrays(length)).predict(
                params, inputs
            )
        return super().predict(params, *self._filled(inputs, lengths))[:, :length]

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        return sown_attention(self.module, params, *self._filled(inputs, lengths))

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        form, module = self.form, self.module
        shortest = 1 if form.variable_length or (form.pad_with_max and not in_a_test) else form.n
        any_length = module.network.attention == "rope" or module.encoding == "sinusoidal"
        stretches = any_length and not module.positions_in_input and module.encoding != "learned"
        hint = (
            f". Shorter lists need {named('variable_length', True)}, and longer ones "
            f"{named('model', 'looped')}, {named('model', 'rope')} or "
            f"{named('encoding', 'sinusoidal')}, with no P in the input"
        )
        longest = _LONGEST_TEST if stretches and in_a_test else form.n
        check_between(length, shortest, longest, hint * in_a_test)

    def _filled(self, inputs: Array, lengths: Array) -> tuple[Array, Array]:
        """Rows of n, and their lengths if the model masks what lies past them."""
        if lengths is None:
            lengths = np.full(len(inputs), inputs.shape[1], np.int32)
        return filled_with_max(inputs, self.form.n), lengths if self.form.variable_length else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListSettings(TransformerSettings):
    encoding: str = setting("the kind of P", choices=ENCODINGS, default="one_hot")


def _build(blueprint: Blueprint) -> ListTransformer:
    name, settings, form, _ = blueprint
    network, normalize = settings.network(name), name == "normalized"
    module = ListModel(network, form.n, settings.encoding, settings.positions_in_input, normalize)
    shared = network.attention == "positional" and not form.variable_length
    return ListTransformer(module, form, settings.footprint(form.n + 1, shared))


def _paper(chosen: Values, task: Task) -> Values:
    sizes: Values = {"train_samples": 30_000, "batch_size": 1000}
    if chosen.get("variable_length"):
        sizes = {"train_samples": 500_000, "batch_size": 2048, "learning_rate": 1e-4}
    sizes["steps"] = steps_of(PAPER_EPOCHS, sizes | chosen)
    layers = chosen.get("n", 8).bit_length()  # floor(log2 n) + 1
    network = {"num_layers": layers, "width": 64, "mlp_width": 64, "residual": False}
    return PAPER | sizes | network | input_for(chosen)


def _fast(chosen: Values, task: Task) -> Values:
    # Only positional attention gains the task's symmetry by losing its biases.
    symmetric = task.scale_equivariant and ATTENTION_OF[chosen["model"]] == "positional"
    layers = 3 * chosen.get("n", 8).bit_length()
    return {"num_layers": layers, "use_bias": not symmetric} | input_for(chosen)


KIND = ModelKind(ATTENTION_OF, Arrays, ListSettings, _build, {"fast": _fast, "paper": _paper})
