"""The model for k-hop induction heads, and its predictor."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.layers.causal import SMALL_NORMAL, CausalBlock
from posjax.models.predictor import finite_lists, sown_attention
from posjax.models.slices import map_in_slices
from posjax.tasks.khop import VOCABULARY


class KHopModel(nn.Module):
    """Maps ids [batch, length] to logits [batch, length, 16], causally.

    Attributes:
        block: the settings of every layer.
        n: the longest input, and the rows of the one learned P.
        positions_in_input: whether P is also added to the stream.
    """

    block: CausalBlock
    num_layers: int
    features: int
    n: int
    positions_in_input: bool

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        p = self.param("positions", SMALL_NORMAL, (self.n, self.features))[: ids.shape[1]]
        x = nn.Embed(VOCABULARY, self.features, embedding_init=SMALL_NORMAL, name="embedding")(ids)
        if self.positions_in_input:
            x += p[None]
        for index in range(self.num_layers):
            x = self.block.copy(name=f"layer_{index}")(x, p)
        return nn.Dense(
            VOCABULARY,
            use_bias=self.block.use_bias,
            precision=self.block.precision,
            kernel_init=SMALL_NORMAL,
            name="decoder",
        )(x)


class KHopPredictor:
    """Maps ids [batch, length] to logits [batch, length, 16], or [length] to [length, 16]."""

    def __init__(self, model: KHopModel, variables: Mapping[str, Any]) -> None:
        self.model = model
        self.variables = variables

    def __call__(self, ids: ArrayLike) -> np.ndarray:
        checked = self._checked(ids)
        rows = checked.reshape(-1, checked.shape[-1])
        apply = functools.partial(_apply, self.model, self.variables)
        return map_in_slices(apply, rows, self.model.n).reshape(*checked.shape, VOCABULARY)

    def attention(self, ids: ArrayLike) -> np.ndarray:
        """The attention weights for one input: [layers, heads, length, length]."""
        checked = self._checked(ids)
        if checked.ndim != 1:
            raise InputError(f"expected one list of ids, got shape {checked.shape}")
        return sown_attention(self.model, self.variables, checked[None])

    def _checked(self, ids: ArrayLike) -> np.ndarray:
        numbers = finite_lists(ids)
        if not 1 <= numbers.shape[-1] <= self.model.n:
            raise InputError(
                f"got {numbers.shape[-1]} ids, but this model takes 1 to {self.model.n}"
            )
        known = np.isin(numbers, range(VOCABULARY))
        if not known.all():
            raise InputError(
                f"ids must be whole numbers from 0 to {VOCABULARY - 1}, got {numbers[~known][0]:g}"
            )
        return numbers.astype(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: KHopModel, variables: Mapping[str, Any], ids: jax.Array) -> Any:
    return model.apply(variables, ids)
