"""A model and its weights, called on raw inputs."""

import dataclasses
from typing import Any

import jax
import numpy as np

from posjax.errors import InputError
from posjax.models.model import Model
from posjax.tasks.forms import Query
from posjax.types import Array, Json, Params, Variables


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a predictor's weights came from."""

    config: Json
    seed: int | None = None
    history: list[Json] = dataclasses.field(default_factory=list)
    results: Json | None = None
    workdir: str | None = None


class Predictor:
    """Maps a batch of inputs to their outputs, or one input to its output.

    Attributes:
        model: the Flax module.
        variables: its weights.
    """

    def __init__(self, model: Model, params: Params, origin: Origin) -> None:
        self._model, self._origin = model, origin
        self.model: Any = model.module
        self.variables: Variables = {"params": jax.device_put(params)}

    def __call__(self, values: Array) -> Array:
        query = self._read(values)
        outputs = self._model.predict(self.variables["params"], query.inputs, query.lengths)
        if np.isinf(outputs).any():
            largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(query.inputs))
            raise InputError(f"values as large as {largest:g} overflow this model")
        return outputs.reshape(query.shape + outputs.shape[1:])[()]

    def attention(self, values: Array) -> np.ndarray:
        """The attention weights for one input: [layers, heads, N, N]."""
        query = self._read(values)
        if query.shape:
            raise InputError("expected one list or prompt, not a batch")
        return self._model.attention(self.variables["params"], query.inputs, query.lengths)

    @property
    def variable_length(self) -> bool:
        """Whether it was trained on shorter lists too, under a mask."""
        return self._model.form.variable_length

    @property
    def pad_with_max(self) -> bool:
        """Whether, failing that, it fills a shorter list up with its largest value."""
        return self._model.form.pad_with_max

    @property
    def operations(self) -> tuple[str, ...]:
        """The questions that a model of prompts was trained on."""
        return self._model.form.operations

    def _read(self, values: Array) -> Query:
        query = self._model.form.read(values)
        self._model.check_length(self._model.nodes(query.inputs))
        return query


def parts_of(predictor: Predictor) -> tuple[Model, Origin]:
    """For the rest of posjax. These are not offered to users."""
    return predictor._model, predictor._origin
