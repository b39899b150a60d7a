"""Input specs, which describe a task's examples. A model sees a task only through its spec."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.config.tasks import DataSettings
from posjax.errors import InputError
from posjax.tasks.arrays.names import Label, by_name, label_array, places_in
from posjax.tasks.arrays.scaling import Scaling
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.numbers import finite_lists, is_traced, padded_batch, real_nodes, zero_past
from posjax.types import Array, Tree, Values

MOST_SYMBOLS = 256


class Query(NamedTuple):
    """A predictor's input, flattened to one batch axis."""

    inputs: Tree  # [count, ...]
    shape: tuple[int, ...]  # The caller's original batch dimensions.
    lengths: Array = None
    ragged: bool = False  # Whether the caller passed unpadded lists of different lengths.


class InputFlag(NamedTuple):
    """A flag of `posjax predict` that gives an input, or a part of one."""

    name: str
    kind: Any
    help: str


VALUES_FLAG = InputFlag(
    "values", tuple[float, ...], "the list, like 3,1,2; ids for khop; a graph row by row"
)


class InputSpec(abc.ABC):
    """Describes one kind of input, such as lists or graphs: its shapes, and how to read it.

    An input has a *size*, such as a list's length or a graph's number of vertices. The size in
    training is `n`. A *node* is one position of the input, such as an item of a list or a pair of
    vertices. There is either a target for each node, or one for the whole input.

    To add a kind of input, write a subclass. Then set it as the `SpecType` of a task, and as the
    `reads` field of each `ModelKind` that accepts such inputs. The defaults here suit a list.

    Attributes:
        size_label: the axis label for the input size in a figure.
        flags: the flags of `posjax predict` whose values `parse` takes.
        may_be_infinite: whether an input or a target can be infinite, like the weight of a missing
            edge.
    """

    n: int
    size_label: ClassVar[str] = "length"
    flags: ClassVar[tuple[InputFlag, ...]] = (VALUES_FLAG,)
    may_be_infinite: ClassVar[bool] = False
    variable_length: bool = False
    per_example: bool = False
    num_classes: int | None = None
    labels: tuple[Label, ...] | None = None
    scaling: Scaling = Scaling()

    @abc.abstractmethod
    def example(self) -> Tree:
        """Returns a batch of one typical input."""

    @abc.abstractmethod
    def read(self, given: Array, lengths: Array = None) -> Query:
        """Converts a user's input to a batch. Raises InputError if it is invalid for the task."""

    def parse(self, *given: Any) -> Any:
        """Turns the values of `flags` into one input, as a predictor takes it."""
        return given[0]

    def size_of(self, inputs: Tree) -> int:
        """Returns the size of the inputs in a batch, padding included."""
        return jax.tree.leaves(inputs)[0].shape[1]

    def nodes_shape(self, size: int) -> tuple[int, ...]:
        """Returns the shape of the node axes of one input: (n,) for a list, (n, n) for a graph."""
        return (size,)

    def count_nodes(self, size: int) -> int:
        return math.prod(self.nodes_shape(size))

    def input_shape(self, size: int) -> tuple[int, ...]:
        """Returns the shape of one input, which must be a single array."""
        nodes = self.nodes_shape(size)
        return nodes + self.example().shape[1 + len(nodes) :]

    @property
    def wraps_the_network(self) -> bool:
        """Whether the network's inputs or outputs differ from the user's, as when standardised."""
        return not self.scaling.changes_nothing

    @property
    def answer_names(self) -> tuple[Label, ...]:
        """The class labels or target column names, in output order. Empty if there are none."""
        return self.labels or tuple(range(self.num_classes or 0))

    @property
    def classes(self) -> np.ndarray | None:
        """The label of each logit, or None if the targets are numbers."""
        return label_array(self.answer_names) if self.num_classes else None

    @property
    def answer_shape(self) -> tuple[int, ...]:
        """The shape of a model's output for one node, or for one example."""
        return axis_of(self.num_classes)

    def output_shape(self, length: int) -> tuple[int, ...]:
        nodes = () if self.per_example else self.nodes_shape(length)
        return nodes + self.answer_shape


@dataclasses.dataclass(frozen=True)
class ArraySpec(InputSpec):
    """The spec of inputs that have a number, a vector or a symbol at each of n nodes.

    Attributes:
        pad_with_max: whether padding a list with its largest value leaves its targets unchanged.
        in_features: the size of the input's last axis; None if a node has one plain number.
        out_features: the size of the targets' last axis; None if a target is one plain number.
        num_symbols: if given, each node holds an integer symbol from 0 to `num_symbols - 1`.
        transitions: an automaton's transition table, as `table_as_text` writes it. It is None
            unless the automaton forbids some strings.
        detrend: whether each input's own mean is subtracted before the network reads it.
        labels: the user's class labels, unless they are simply 0, 1, and so on.
        columns: the column names of the training DataFrame. The columns of a later DataFrame are
            selected by these names.
        target_columns: the names of the targets' columns, if they were a table of numbers.
        column_order: for each of the network's inputs, the index of the column that it reads.
            Fine-tuning sets this when the new table's columns are in a different order.
        item_limits: the range of items that `read` accepts, if the model is known to be wrong
            outside that range.
        scaling: the standardisation. `read` uses it to standardise the inputs, and the predictor
            uses it to convert the network's outputs to the user's units.
    """

    n: int
    variable_length: bool = False
    pad_with_max: bool = False
    in_features: int | None = None
    out_features: int | None = None
    num_classes: int | None = None
    per_example: bool = False
    num_symbols: int | None = None
    transitions: str | None = None
    detrend: bool = False
    labels: tuple[Label, ...] | None = None
    columns: tuple[str, ...] | None = None
    target_columns: tuple[str, ...] | None = dataclasses.field(default=None, compare=False)
    column_order: tuple[int, ...] | None = None
    item_limits: ItemLimits | None = dataclasses.field(default=None, compare=False)
    scaling: Scaling = dataclasses.field(default=Scaling(), compare=False)

    @classmethod
    def of(cls, settings: DataSettings, **more: Any) -> "ArraySpec":
        return cls(**fields_of(cls, settings), **more)

    @property
    def maps_lists_to_lists(self) -> bool:
        return not (self.in_features or self.answer_shape or self.per_example)

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return axis_of(self.num_classes or self.out_features)

    @property
    def wraps_the_network(self) -> bool:
        return super().wraps_the_network or bool(self.column_order)

    @property
    def answer_names(self) -> tuple[Label, ...]:
        return super().answer_names or self.target_columns or ()

    def in_network_order(self, inputs: Array) -> Array:
        if not self.column_order:
            return inputs
        if inputs.shape[-1] != len(self.column_order):
            raise InputError(
                f"got {inputs.shape[-1]} columns, but this model takes {len(self.column_order)}"
            )
        return inputs[..., np.array(self.column_order)]

    def example(self) -> np.ndarray:
        rng, shape = np.random.default_rng(0), (1, self.n, *axis_of(self.in_features))
        if self.num_symbols:
            return rng.integers(self.num_symbols, size=shape, dtype=np.int32)
        return rng.uniform(-2, 2, shape).astype(np.float32)

    def parse(self, *given: Any) -> np.ndarray:
        (values,), features = given, self.in_features
        if features and len(values) % features:
            raise InputError(f"must be {features} values for each node, node after node")
        return np.reshape(values, (-1, *axis_of(features)))

    def read(self, given: Array, lengths: Array = None) -> Query:
        given, features, ragged = by_name(given, self.columns), axis_of(self.in_features), False
        if self.variable_length and lengths is None:
            given, lengths = padded_batch(given, "values")
            ragged = lengths is not None
        elif lengths is not None:
            given, lengths = zero_past(given, lengths, "values")
        values = finite_lists(given, rounded=False)
        nodes = values.ndim - len(features) - 1
        if nodes < 0 or values.shape[nodes + 1 :] != features:
            raise InputError(
                f"got shape {values.shape}, but this model takes [..., n, {features[0]}]"
            )
        if lengths is not None and lengths.shape != values.shape[:nodes]:
            raise InputError(f"got lengths {lengths.shape} for a batch {values.shape[:nodes]}")
        query, lengths = as_rows(values, nodes), None if lengths is None else lengths.ravel()
        if self.num_symbols:
            inputs = as_ids(query.inputs, self.num_symbols)
            inputs = _allowed(inputs, lengths, self.transitions) if self.transitions else inputs
        else:
            inputs = self.scaling.inputs(self.in_network_order(query.inputs), lengths)
            inputs = self.item_limits.enforced(inputs, lengths) if self.item_limits else inputs
        return Query(inputs, query.shape, lengths, ragged)


def answer_places(old: InputSpec, new: InputSpec) -> np.ndarray | None:
    """Matches the outputs of two specs by name, for fine-tuning a model on a new task.

    For each class or target column of `new`, the result holds its index in `old`, or -1 if `old`
    lacks it. The result is None if no matching is needed, because the names are the same or absent.
    """
    named_alike = bool(old.num_classes) == bool(new.num_classes) and old.answer_names
    if not (named_alike and new.answer_names) or old.answer_names == new.answer_names:
        return None
    places = places_in(old.answer_names, new.answer_names)
    # A target column with a new name in the same position is assumed to be the old column, renamed.
    # A class with a new name is always treated as a new class.
    is_renamed = not new.num_classes and all(at in (-1, i) for i, at in enumerate(places))
    return None if is_renamed and len(places) == len(old.answer_names) else places


def node_features(inputs: Array, are_vectors: bool, num_symbols: int | None) -> jax.Array:
    """Returns the inputs as [..., n, features].

    A symbol becomes a one-hot vector, or a vector of NaN if it is out of range.
    """
    inputs = jnp.asarray(inputs)
    if not num_symbols:
        return inputs if are_vectors else inputs[..., None]
    codes = jax.nn.one_hot(inputs, num_symbols, dtype=np.float32)
    return jnp.where(codes.any(axis=-1, keepdims=True), codes, jnp.nan)


def as_ids(values: Array, num_symbols: int) -> Array:
    known = (values >= 0) & (values < num_symbols) & (values % 1 == 0)
    # A compiled program cannot raise an error. So replace an invalid symbol with an out-of-range
    # id, which `node_features` turns into NaN.
    if is_traced(values):
        return jnp.where(known, values, num_symbols).astype(np.int32)
    if not known.all():
        raise InputError(
            f"symbols must be whole numbers from 0 to {num_symbols - 1}, got {values[~known][0]:g}"
        )
    return values.astype(np.int32)


def table_as_text(table: np.ndarray) -> str:
    """Formats an automaton's transition table as text to store in a config, like "0 1; 1 -1"."""
    return "; ".join(" ".join(map(str, row)) for row in table)


def visited_states(table: np.ndarray, strings: Array) -> Array:
    """Returns an automaton's state after each symbol of `strings`, as [count, n].

    From the first forbidden symbol onwards, the state is -1.
    """
    moves = np.vstack([table, np.full(table.shape[1], -1)]).astype(np.int32)
    states: Array = np.zeros(len(strings), np.int32)
    if is_traced(strings):
        return jax.lax.scan(lambda *at: (jnp.asarray(moves)[at],) * 2, states, strings.T)[1].T
    visited = np.empty(strings.shape, np.int32)
    for at, column in enumerate(strings.T.astype(int)):
        states = visited[:, at] = moves[states, column]
    return visited


def _allowed(strings: Array, lengths: Array, transitions: str) -> Array:
    """Returns the strings, or raises InputError if the automaton forbids one of them.

    Traced code cannot raise. There, the symbols from the first forbidden one onwards are replaced
    by an out-of-range id, which `node_features` turns into NaN.
    """
    table = np.array([row.split() for row in transitions.split(";")], np.int32)
    forbidden = visited_states(table, strings) < 0
    forbidden = forbidden if lengths is None else forbidden & real_nodes(lengths, forbidden)
    if is_traced(forbidden):
        return jnp.where(forbidden, table.shape[1], strings)
    if forbidden.any():
        row, at = np.argwhere(forbidden)[0]
        raise InputError(
            f"the automaton forbids the symbol {strings[row, at]} at "
            f"{position_name(row, at, len(strings))}, so the string has no answer"
        )
    return strings


def as_rows(values: Array, batch_axes: int) -> Query:
    shape = values.shape[:batch_axes]
    return Query(values.reshape(math.prod(shape), *values.shape[batch_axes:]), shape)


def position_name(row: int, at: int, count: int) -> str:
    return f"position {at} of input {row}" if count > 1 else f"position {at}"


def fields_of(owner: type, settings: DataSettings) -> Values:
    """Returns the settings whose names are also fields of the dataclass `owner`."""
    names = {field.name for field in dataclasses.fields(owner)}
    return {name: value for name, value in vars(settings).items() if name in names}


def axis_of(size: int | None) -> tuple[int, ...]:
    return () if size is None else (size,)
