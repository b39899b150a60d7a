"""A model and its weights, called on raw lists."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.models.list_model import ListModel

# Rows go through in slices of about this many values, so memory does not grow with the batch.
_VALUES_PER_CALL = 2048


class Predictor:
    """Maps lists [batch, n] to outputs [batch, n], or one list [n] to [n].

    Attributes:
        model: the Flax module. `model.apply(variables, values)` is the same function,
            for use under `jit` or `grad`; `model.network` is its `PositionalTransformer`.
        variables: its weights.
        variable_length: whether it takes lists shorter than n.
    """

    def __init__(
        self, model: ListModel, variables: Mapping[str, Any], variable_length: bool = False
    ) -> None:
        self.model = model
        self.variables = variables
        self.variable_length = variable_length

    def __call__(self, values: ArrayLike) -> np.ndarray:
        lists = finite_lists(values)
        outputs = self._outputs(*self._padded(lists))
        if not np.isfinite(outputs).all():
            raise InputError(f"values as large as {np.abs(lists).max():g} overflow this model")
        return outputs[:, : lists.shape[-1]].reshape(lists.shape)

    def attention(self, values: ArrayLike) -> np.ndarray:
        """The attention weights for one list: [layers, heads, n + 1, n + 1]."""
        lists = finite_lists(values)
        if lists.ndim != 1:
            raise InputError(f"expected one list, got shape {lists.shape}")
        return np.asarray(_attention(self.model, self.variables, *self._padded(lists)))

    def _padded(self, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows [count, n] and their lengths."""
        n, length = self.model.n, lists.shape[-1]
        if not (1 if self.variable_length else n) <= length <= n:
            allowed = f"1 to {n}" if self.variable_length else f"exactly {n}"
            raise InputError(f"got a list of {length} values, but this model takes {allowed}")
        rows = np.pad(lists.reshape(-1, length), ((0, 0), (0, n - length)))
        return rows, np.full(len(rows), length, np.int32)

    def _outputs(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        masked_past = lengths if self.variable_length else None
        return apply_in_slices(self.model, self.variables, rows, masked_past)


def finite_lists(values: ArrayLike) -> np.ndarray:
    """`values` as float32 [..., length], or an InputError that says why not."""
    try:
        given = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"values must be real numbers in lists of one length ({error})") from None
    if given.ndim == 0:
        raise InputError(f"expected a list of values, got the single number {given}")
    usable = np.abs(given) <= np.finfo(np.float32).max
    if not usable.all():
        raise InputError(f"values must be finite in float32, got {given[~usable][0]}")
    return given.astype(np.float32)


def apply_in_slices(
    model: ListModel, variables: Mapping[str, Any], rows: np.ndarray, lengths: np.ndarray | None
) -> np.ndarray:
    """Outputs for rows [count, n]. Slices share one shape, so any count shares one compile."""
    size = max(1, _VALUES_PER_CALL // model.n)
    outputs = np.empty(rows.shape, np.float32)
    for start in range(0, len(rows), size):
        # The last slice is filled by repeating a row, whose outputs are then dropped.
        chosen = np.minimum(np.arange(start, start + size), len(rows) - 1)
        result = _apply(
            model, variables, rows[chosen], None if lengths is None else lengths[chosen]
        )
        outputs[start : start + size] = np.asarray(result)[: len(rows) - start]
    return outputs


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    model: ListModel, variables: Mapping[str, Any], rows: jax.Array, lengths: jax.Array | None
) -> Any:
    return model.apply(variables, rows, lengths, model.apply(variables, method="fold"))


@functools.partial(jax.jit, static_argnums=0)
def _attention(
    model: ListModel, variables: Mapping[str, Any], rows: jax.Array, lengths: jax.Array
) -> jax.Array:
    _, state = model.apply(variables, rows, lengths, mutable="intermediates")
    layers = state["intermediates"]["network"]
    return jax.numpy.concatenate(
        [
            layers[f"layer_{index}"]["attention"]["attention_weights"][0]
            for index in range(model.network.num_layers)
        ]
    )
