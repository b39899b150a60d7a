"""A network wrapped for lists: raw values in, one value per position out."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.layers.attention import ATTENTION_TYPES, append_positions
from posjax.layers.encodings import FIXED_ENCODINGS, LearnedPositions, sinusoidal_positions
from posjax.layers.folded import Folded, apply_folded, fold
from posjax.layers.transformer import PositionalTransformer

# "normalized" is a standard model whose input is divided by its largest magnitude.
MODELS = {**{name: name for name in ATTENTION_TYPES}, "normalized": "standard"}
ENCODINGS = (*FIXED_ENCODINGS, "learned")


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
