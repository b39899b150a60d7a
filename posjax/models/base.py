"""`Model`: a Flax module, together with what posjax needs to run it on a task's examples."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, cast

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from posjax.errors import InputError, named
from posjax.models.slices import map_in_slices
from posjax.tasks.numbers import is_traced, pad_nodes
from posjax.tasks.specs import InputSpec, Query
from posjax.types import Array, Json, Params, Tree, Variables

# At their default precision, TPUs and GPUs round float32 products too coarsely for losses near
# 1e-6.
PRECISION = "highest"
# A CPU micro-batch is sized so that its widest activation has about this many floats, and stays in
# cache.
_CPU_ACTIVATION_FLOATS = 30_000


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Computes in full-precision float32, whatever JAX settings the caller has chosen."""
    with jax.enable_x64(False), jax.default_matmul_precision(PRECISION):
        yield


class Footprint(NamedTuple):
    """A rough estimate of one example's cost, for memory checks and micro-batch sizes."""

    nodes: int
    activation_floats: int  # How many floats are saved for the backward pass.
    cpu_micro_batch: float  # The best number of examples for a CPU core to process at once.

    @classmethod
    def of(cls, nodes: int, widest: int, kept_per_node: int = 0) -> "Footprint":
        """Estimates the footprint of a network with this many nodes.

        `widest` is the number of features in its widest layer, and `kept_per_node` is the number of
        floats that each node saves for the backward pass.
        """
        return cls(nodes, nodes * kept_per_node, _CPU_ACTIVATION_FLOATS / (nodes * widest))

    @classmethod
    def unsplit(cls, nodes: int, activation_floats: int) -> "Footprint":
        """Returns the footprint of a network so small that it needs no micro-batches."""
        return cls(nodes, activation_floats, cpu_micro_batch=2**20)


class Network(Protocol):
    """A Linen module, or any object with a compatible `apply` method."""

    def apply(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Wraps a module that maps a batch of inputs, and optionally their lengths, to outputs.

    Each kind of model subclasses this class. In every method, `params` holds the parameters of a
    single seed, even if the run trains several. `spec` describes the task's inputs and outputs.

    Attributes:
        architecture: a description of the network, if a search chose it (see `search.py`). It is
            stored with the weights.
    """

    module: Network
    spec: InputSpec
    footprint: Footprint
    architecture: Json | None = dataclasses.field(default=None, kw_only=True)

    def with_architecture(self, architecture: Json) -> Self:
        return dataclasses.replace(self, architecture=architecture)

    def init(self, key: jax.Array) -> Params:
        module = cast(nn.Module, self.module)  # Models whose network is not Linen override `init`.
        inputs, lengths = jax.eval_shape(lambda: self.filled(self.spec.example(), None))
        return module.lazy_init(key, inputs, *_given(lengths))["params"]

    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def count_parameters(self, params: Params) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    def unpacked(self, params: Params) -> tuple[Any, Variables]:
        """Returns the module and variables that users see as `predictor.model` and `.variables`."""
        return self.module, {"params": params}

    def packed(self, variables: Variables) -> Params:
        """Converts a module's variables back to `params`, as the inverse of `unpacked`."""
        return variables["params"]

    def fold(self, params: Params) -> Tree:
        """Converts `params` to the `weights` that `apply` takes.

        A subclass can override this to precompute whatever does not depend on the batch, such as
        products of consecutive weight matrices. By default the parameters are returned unchanged.
        """
        return params

    def apply(self, weights: Tree, inputs: Tree, lengths: Array, key: Array = None) -> jax.Array:
        """Runs the module on a batch, and returns its outputs.

        `weights` is the result of `fold`, and `inputs` and `lengths` are the result of `filled`.
        `key` is a random key in training, and None otherwise.
        """
        return self.module.apply({"params": weights}, inputs, *_given(lengths))

    def next_state(self, params: Params, inputs: Tree, lengths: Array, key: Array) -> Tree:
        """Returns the updated non-trainable state, such as batch statistics, after one batch."""
        return {}

    def filled(self, inputs: Tree, lengths: Array) -> tuple[Tree, Array]:
        """Pads the inputs to a length that the module accepts.

        Returns the padded inputs, and each example's length, or None if the module takes no
        lengths.
        """
        if not self.spec.variable_length:
            return inputs, None
        if lengths is None:
            lengths = np.full(len(inputs), inputs.shape[1], np.int32)
        return pad_nodes(inputs, max(self.spec.n, inputs.shape[1])), lengths

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        """Validates and converts the input that a user passed to the predictor."""
        return self.spec.read(given, lengths)

    def refuses(self, inputs: Tree) -> bool:
        """Says whether `inputs` has a value that is valid for the task, but that `read` rejects.

        The search for counterexamples skips such inputs, because a refusal is not a wrong answer.
        """
        return False

    def predict(self, params: Params, inputs: Tree, lengths: Array = None) -> Array:
        """Returns the outputs for any number of examples.

        Unless the call is being traced, each NaN in the outputs is replaced by infinity.
        """
        weights, batch = _fold(self, params), self.filled(inputs, lengths)
        if is_traced((weights, batch)):
            outputs = _apply(self, weights, batch)
        else:
            outputs = map_in_slices(_apply, self, weights, batch, self.count_nodes(batch[0]))
            outputs = np.where(np.isnan(outputs), np.inf, outputs)
        return outputs if self.spec.per_example else outputs[:, : self.spec.size_of(inputs)]

    def vetted(self, params: Params, inputs: Tree, outputs: Array) -> Array:
        """Checks outputs before a user sees them. Raises InputError if they overflowed."""
        if not is_traced(outputs) and not np.isfinite(outputs).all():
            largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(inputs))
            unit = "" if self.spec.scaling.mean is None else " standard deviations"
            raise InputError(f"values as large as {largest:g}{unit} overflow this model")
        return outputs

    def count_nodes(self, inputs: Tree) -> int:
        """Returns how many nodes the network has for each example of this batch."""
        return self.spec.count_nodes(self.spec.size_of(inputs))

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        """Returns the sown attention weights [layers, heads, N, N] of a batch of one example."""

        def in_order(path: str) -> list[str]:
            return [part.zfill(9) for part in re.split(r"(\d+)", path)]

        sown = traverse_util.flatten_dict(
            _sown(self, params, self.filled(inputs, lengths)), sep="/"
        )
        paths = [path for path in sorted(sown, key=in_order) if path.endswith("attention_weights")]
        layers = [call.reshape(-1, *call.shape[-2:]) for path in paths for call in sown[path]]
        if len({layer.shape for layer in layers}) != 1:
            raise InputError("this model keeps no attention weights, or none of one shape")
        return np.stack(layers)

    def intermediates(self, params: Params, inputs: Tree, lengths: Array) -> Tree:
        variables = {"params": params}
        return self.module.apply(variables, inputs, *_given(lengths), mutable="intermediates")[1]

    def layer_names(self, params: Params) -> list[str]:
        """Returns a name for each layer that `attention` returns, to label a plot.

        An empty list means that the layers are just numbered.
        """
        return []

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Raises InputError unless the model accepts inputs of this length."""
        n = self.spec.n
        check_between(length, 1 if self.spec.variable_length else n, n, self._room_for(length))

    @property
    def takes_mixed_lengths(self) -> bool:
        """Whether the inputs of one batch may differ in length."""
        return self.spec.variable_length

    def has_open_length(self, params: Params) -> bool:
        """Whether the model can be traced and exported with a symbolic input length."""
        return False

    def _room_for(self, length: int) -> str:
        too_long = self.spec.variable_length and length > self.spec.n
        return f"; train it with {named('n', length)} or more, to leave room" if too_long else ""

    @property
    def files(self) -> Mapping[str, bytes]:
        """Any extra files that must be stored, besides config and weights, to load the model."""
        return {}

    @property
    def all_files(self) -> Mapping[str, bytes]:
        return {**self.files, **self.spec.scaling.files}

    @property
    def fingerprint(self) -> list[float]:
        """The model's outputs for fixed inputs and weights, which identify the user's code.

        A run stores these numbers, and compares them on resuming or loading to detect an edit to
        that code. The list is empty if the model contains no user code.
        """
        return []

    @property
    def dtype(self) -> str:
        """The least precise float type that the model computes in."""
        return "float32"

    @property
    def needs_whole_batch(self) -> bool:
        """Whether splitting a batch across devices or micro-batches would change training."""
        return False

    def __eq__(self, other: object) -> bool:
        """Compares by value, so that equal models share an entry in `jit`'s cache."""
        same = ("__class__", "module", "spec", "fingerprint")
        return all(getattr(other, name, None) == getattr(self, name) for name in same)

    def __hash__(self) -> int:
        # The module itself is unhashable if one of its fields is a list.
        return hash((type(self.module), self.spec))


def check_between(length: int, shortest: int, longest: int, hint: str = "") -> None:
    if not shortest <= length <= longest:
        allowed = f"{shortest:,} to {longest:,}" if shortest < longest else f"exactly {longest:,}"
        raise InputError(f"got a list of {length:,} values, but this model takes {allowed}{hint}")


def filled_with_max(rows: Array, length: int) -> Array:
    """Pads each row to `length` by repeating the row's maximum."""
    xp = rows.__array_namespace__()
    filler = xp.repeat(rows.max(axis=-1, keepdims=True), length - rows.shape[-1], axis=-1)
    return xp.concat([rows, filler], axis=-1)


def _given(lengths: Array) -> list[Array]:
    return [] if lengths is None else [lengths]


@functools.partial(jax.jit, static_argnums=0)
def _fold(model: Model, params: Params) -> Tree:
    return model.fold(params)


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: Model, weights: Tree, batch: tuple[Tree, Array]) -> jax.Array:
    with jax.default_matmul_precision(PRECISION):
        return model.apply(weights, *batch)


@functools.partial(jax.jit, static_argnums=0)
def _sown(model: Model, params: Params, batch: tuple[Tree, Array]) -> Tree:
    return model.intermediates(params, *batch)
