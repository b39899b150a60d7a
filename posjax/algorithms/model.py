"""Base classes for the families that read lists: a Flax module, and a model that runs it."""

import abc
import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.looped.wiring import count_levels
from posjax.models.looped.base import LoopedModel
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec, Query
from posjax.types import Array, Params


class ListNetwork(nn.Module, abc.ABC):
    """Maps a task's inputs [..., n, ...] to its outputs, for any n."""

    spec: ArraySpec

    @abc.abstractmethod
    def outputs(self, inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        """Maps padded inputs [count, n, ...] and their lengths [count] to [count, n, outputs]."""

    def __call__(self, inputs: Array, lengths: Array = None) -> jax.Array:
        """Returns every node's output, or the last node's if the task has one answer per list."""
        inputs, spec = jnp.asarray(inputs), self.spec
        *batch, n = inputs.shape[:-1] if spec.in_features else inputs.shape
        lengths = jnp.broadcast_to(n if lengths is None else lengths, batch).ravel()
        y = self.outputs(inputs.reshape(math.prod(batch), *inputs.shape[len(batch) :]), lengths)
        y = y[np.arange(len(y)), lengths - 1] if spec.per_example else y
        return y.reshape(*batch, *spec.output_shape(n))


class AnyLengthModel(LoopedModel):
    """A model that runs a `ListNetwork`, and so accepts lists of any length."""

    @property
    def takes_mixed_lengths(self) -> bool:
        return True

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        return dataclasses.replace(self.spec, variable_length=True).read(given, lengths)

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, Array]:
        """Pads the lists to a power-of-two length, so that many lengths share one compilation."""
        count, n = inputs.shape[:2]
        lengths = np.full(count, n, np.int32) if lengths is None else lengths
        return pad_nodes(inputs, 2 ** count_levels(n)), lengths


def count_outputs(spec: ArraySpec) -> int:
    """Returns the number of output values that a network has at each node."""
    return math.prod(spec.answer_shape)
