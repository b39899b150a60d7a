"""A model and its weights, called on raw lists."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.models.list_model import ListModel

# Rows go through in slices of about this many values, so memory does not grow with the batch.
_VALUES_PER_CALL_ON_CPU, _VALUES_PER_CALL_ELSEWHERE = 2048, 65_536


class Predictor:
    """Maps lists [batch, n] to outputs [batch, n], or one list [n] to [n].

    Attributes:
        model: the Flax module. `model.apply(variables, values)` is the same function,
            for use under `jit` or `grad`; `model.network` is its `PositionalTransformer`.
        variables: its weights.
        variable_length: whether it was trained on lists shorter than n, under a mask.
        pad_with_max: whether, failing that, a shorter list may be filled up with its largest
            value. That changes no output of a prefix task or of sorting.
    """

    def __init__(
        self,
        model: ListModel,
        variables: Mapping[str, Any],
        variable_length: bool = False,
        pad_with_max: bool = False,
    ) -> None:
        self.model = model
        self.variables = variables
        self.variable_length = variable_length
        self.pad_with_max = pad_with_max

    def __call__(self, values: ArrayLike) -> np.ndarray:
        lists = finite_lists(values)
        outputs = apply_in_slices(self.model, self.variables, *self._padded(lists))
        if not np.isfinite(outputs).all():
            raise InputError(f"values as large as {np.abs(lists).max():g} overflow this model")
        return outputs[:, : lists.shape[-1]].reshape(lists.shape)

    def attention(self, values: ArrayLike) -> np.ndarray:
        """The attention weights for one list: [layers, heads, n + 1, n + 1]."""
        lists = finite_lists(values)
        if lists.ndim != 1:
            raise InputError(f"expected one list, got shape {lists.shape}")
        return np.asarray(_attention(self.model, self.variables, *self._padded(lists)))

    def _padded(self, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows [count, n], and their lengths if the model masks what lies past them."""
        n, length = self.model.n, lists.shape[-1]
        shortest = 1 if self.variable_length or self.pad_with_max else n
        if not shortest <= length <= n:
            allowed = f"1 to {n}" if shortest < n else f"exactly {n}"
            raise InputError(f"got a list of {length} values, but this model takes {allowed}")
        rows = lists.reshape(-1, length)
        rows = np.hstack([rows, rows.max(axis=1, keepdims=True).repeat(n - length, axis=1)])
        return rows, np.full(len(rows), length, np.int32) if self.variable_length else None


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
    on_cpu = jax.default_backend() == "cpu"
    size = max(1, (_VALUES_PER_CALL_ON_CPU if on_cpu else _VALUES_PER_CALL_ELSEWHERE) // model.n)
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
    model: ListModel, variables: Mapping[str, Any], rows: jax.Array, lengths: jax.Array | None
) -> jax.Array:
    _, state = model.apply(variables, rows, lengths, mutable="intermediates")
    layers = state["intermediates"]["network"]
    sown = [layers[f"layer_{index}"]["attention"] for index in range(model.network.num_layers)]
    weights = jnp.stack([layer["attention_weights"][0] for layer in sown])
    return weights.reshape(len(sown), *weights.shape[-3:])  # Drops the batch of one, if any.
