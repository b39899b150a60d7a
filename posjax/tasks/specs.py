"""What a task's examples look like. This is all that a model knows of a task."""

import abc
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.tasks.numbers import finite_lists, is_traced, padded_batch, zero_past
from posjax.types import Array, Tree


class Query(NamedTuple):
    """What a predictor was given, as a plain batch."""

    inputs: Tree  # [count, ...]
    shape: tuple[int, ...]  # The batch dimensions that the caller had.
    lengths: Array = None
    ragged: bool = False  # Whether the caller gave lists of different lengths, unpadded.


class InputSpec(abc.ABC):
    """An example has up to n nodes, and targets for each of them or for the whole of it."""

    n: int
    variable_length: bool = False
    per_example: bool = False
    num_classes: int | None = None

    @abc.abstractmethod
    def example(self) -> Tree:
        """Returns a batch of one typical input."""

    @abc.abstractmethod
    def read(self, given: Array, lengths: Array = None) -> Query:
        """Raises InputError, with the cause, for what no model of this task can take."""

    @property
    def answer_shape(self) -> tuple[int, ...]:
        """The shape of a model's output for one node, or for one example."""
        return axis_of(self.num_classes)

    def output_shape(self, length: int) -> tuple[int, ...]:
        return self.answer_shape if self.per_example else (length, *self.answer_shape)


@dataclasses.dataclass(frozen=True)
class ArraySpec(InputSpec):
    """The inputs and targets are numbers at each node.

    Attributes:
        pad_with_max: whether filling a list up with its largest value changes no target.
        in_features: the size of the input's last axis; None if a node has one plain number.
        out_features: the size of the targets' last axis, likewise.
        num_symbols: if given, a node's number is a symbol, from 0 to one less than this.
    """

    n: int
    variable_length: bool = False
    pad_with_max: bool = False
    in_features: int | None = None
    out_features: int | None = None
    num_classes: int | None = None
    per_example: bool = False
    num_symbols: int | None = None

    @property
    def maps_lists_to_lists(self) -> bool:
        return not (self.in_features or self.answer_shape or self.per_example)

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return axis_of(self.num_classes or self.out_features)

    def example(self) -> np.ndarray:
        rng, shape = np.random.default_rng(0), (1, self.n, *axis_of(self.in_features))
        if self.num_symbols:
            return rng.integers(self.num_symbols, size=shape, dtype=np.int32)
        return rng.uniform(-2, 2, shape).astype(np.float32)

    def read(self, given: Array, lengths: Array = None) -> Query:
        features, ragged = axis_of(self.in_features), False
        if self.variable_length and lengths is None:
            given, lengths = padded_batch(given, "values")
            ragged = lengths is not None
        elif lengths is not None:
            given, lengths = zero_past(given, lengths, "values")
        values = finite_lists(given)
        nodes = values.ndim - len(features) - 1
        if nodes < 0 or values.shape[nodes + 1 :] != features:
            raise InputError(
                f"got shape {values.shape}, but this model takes [..., n, {features[0]}]"
            )
        if lengths is not None and lengths.shape != values.shape[:nodes]:
            raise InputError(f"got lengths {lengths.shape} for a batch {values.shape[:nodes]}")
        query = as_rows(_as_ids(values, self.num_symbols) if self.num_symbols else values, nodes)
        return query._replace(lengths=None if lengths is None else lengths.ravel(), ragged=ragged)


def node_features(inputs: Array, are_vectors: bool, num_symbols: int | None) -> jax.Array:
    """Returns [..., n, features]. A symbol becomes one-hot, and an unknown one NaN."""
    inputs = jnp.asarray(inputs)
    if not num_symbols:
        return inputs if are_vectors else inputs[..., None]
    codes = jax.nn.one_hot(inputs, num_symbols, dtype=np.float32)
    return jnp.where(codes.any(axis=-1, keepdims=True), codes, jnp.nan)


def _as_ids(values: Array, num_symbols: int) -> Array:
    known = (values >= 0) & (values < num_symbols) & (values % 1 == 0)
    if is_traced(values):  # Nothing can be raised, but an id past the last is read as NaN.
        return jnp.where(known, values, num_symbols).astype(np.int32)
    if not known.all():
        raise InputError(
            f"symbols must be whole numbers from 0 to {num_symbols - 1}, got {values[~known][0]:g}"
        )
    return values.astype(np.int32)


def as_rows(values: Array, batch_axes: int) -> Query:
    shape = values.shape[:batch_axes]
    return Query(values.reshape(math.prod(shape), *values.shape[batch_axes:]), shape)


def position_name(row: int, at: int, count: int) -> str:
    return f"position {at} of input {row}" if count > 1 else f"position {at}"


def axis_of(size: int | None) -> tuple[int, ...]:
    return () if size is None else (size,)
