"""The looped network wrapped for lists of any length, and its predictor."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.layers.looped import LoopedTransformer
from posjax.models.predictor import check_no_overflow, finite_lists
from posjax.models.slices import map_in_slices

MAX_LENGTH = 2**20
_LONGEST_PICTURE = 256


class LoopedModel(nn.Module):
    """Maps lists [batch, n] to [batch, n], or with `every_level` to [batch, levels + 1, n]."""

    network: LoopedTransformer

    def __call__(self, values: jax.Array, every_level: bool = False) -> jax.Array:
        filled = _fill_to_power_of_two(values, jnp)
        return self.network(filled[..., None], every_level)[..., : values.shape[1], 0]


class LoopedPredictor:
    """Maps lists [batch, n] to outputs [batch, n], or one list [n] to [n], for any n to 2^20."""

    def __init__(self, model: LoopedModel, variables: Mapping[str, Any]) -> None:
        self.model = model
        self.variables = variables

    def __call__(self, values: ArrayLike) -> np.ndarray:
        lists = finite_lists(values)
        outputs = self.unchecked(lists.reshape(-1, _length(lists, 1, MAX_LENGTH)))
        check_no_overflow(lists, outputs)
        return outputs.reshape(lists.shape)

    def unchecked(self, rows: np.ndarray) -> np.ndarray:
        # Filled here, so that all lengths with the same number of levels share a compile.
        filled = _fill_to_power_of_two(rows, np)
        apply = functools.partial(_apply, self.model, self.variables)
        return map_in_slices(apply, filled, filled.shape[1])[:, : rows.shape[1]]

    def attention(self, values: ArrayLike) -> np.ndarray:
        """Dense weights for a list this long, once filled: [steps, heads, N + 1, N + 1]."""
        levels = (_length(finite_lists(values), 2, _LONGEST_PICTURE) - 1).bit_length()
        network = {"params": self.variables["params"]["network"]}
        return np.asarray(self.model.network.apply(network, levels, method="attention_weights"))


def _fill_to_power_of_two(rows: Any, library: Any) -> Any:
    """With each list's largest value, which changes no output of a prefix task or of sorting."""
    missing = 2 ** (rows.shape[1] - 1).bit_length() - rows.shape[1]
    return library.hstack([rows, rows.max(axis=1, keepdims=True).repeat(missing, axis=1)])


def _length(lists: np.ndarray, shortest: int, longest: int) -> int:
    if not shortest <= lists.shape[-1] <= longest:
        raise InputError(
            f"got a list of {lists.shape[-1]:,} values, but this takes {shortest} to {longest:,}"
        )
    return int(lists.shape[-1])


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: LoopedModel, variables: Mapping[str, Any], rows: jax.Array) -> Any:
    return model.apply(variables, rows)
