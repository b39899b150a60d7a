"""A model and its weights, called on raw lists."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np
from flax import traverse_util
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.models.list_model import ListModel
from posjax.models.slices import map_in_slices


class AnyPredictor(Protocol):
    """A model and its weights, called on a raw batch."""

    model: Any
    variables: Mapping[str, Any]

    def __call__(self, inputs: Any, /) -> np.ndarray: ...

    def attention(self, one_input: Any, /) -> np.ndarray: ...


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
        outputs = apply_to_lists(self.model, self.variables, *self._padded(lists))
        check_no_overflow(lists, outputs)
        return outputs[:, : lists.shape[-1]].reshape(lists.shape)

    def attention(self, values: ArrayLike) -> np.ndarray:
        """The attention weights for one list: [layers, heads, n + 1, n + 1]."""
        lists = finite_lists(values)
        if lists.ndim != 1:
            raise InputError(f"expected one list, got shape {lists.shape}")
        return sown_attention(self.model, self.variables, *self._padded(lists))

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


def check_no_overflow(lists: np.ndarray, outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise InputError(f"values as large as {np.abs(lists).max():g} overflow this model")


def apply_to_lists(
    model: ListModel, variables: Mapping[str, Any], rows: np.ndarray, lengths: np.ndarray | None
) -> np.ndarray:
    """Outputs for rows [count, n], by the tuned path."""
    folded = _fold(model, variables)
    # The tuned path reads only a learned P, and each array passed adds to the cost of a call.
    params = {k: v for k, v in variables["params"].items() if k != "network"}
    apply = functools.partial(_apply, model, {"params": params}, folded)
    return map_in_slices(apply, (rows, lengths), model.n)


def sown_attention(model: Any, variables: Mapping[str, Any], *inputs: Any) -> np.ndarray:
    """Every layer's attention weights for a batch of one: [layers, heads, N, N]."""

    def in_order(path: str) -> list[str]:
        return [part.zfill(9) for part in re.split(r"(\d+)", path)]

    sown = traverse_util.flatten_dict(_intermediates(model, variables, *inputs), sep="/")
    layers = np.stack([sown[path][0] for path in sorted(sown, key=in_order)])
    return layers.reshape(len(layers), *layers.shape[-3:])  # Drops the batch, if there is one.


@functools.partial(jax.jit, static_argnums=0)
def _fold(model: ListModel, variables: Mapping[str, Any]) -> Any:
    return model.apply(variables, method="fold")


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: ListModel, variables: Mapping[str, Any], folded: Any, lists: Any) -> Any:
    return model.apply(variables, *lists, folded)


@functools.partial(jax.jit, static_argnums=0)
def _intermediates(model: Any, variables: Mapping[str, Any], *inputs: Any) -> Any:
    return model.apply(variables, *inputs, mutable="intermediates")[1]
