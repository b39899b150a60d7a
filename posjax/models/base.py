"""A Flax module with what posjax needs to know to run it on a task's examples."""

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

# TPUs and GPUs otherwise round float32 products too coarsely for losses near 1e-6.
PRECISION = "highest"
# A micro-batch's widest activation holds about this many floats, so that it stays in cache.
_CPU_ACTIVATION_FLOATS = 30_000


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Runs are opened and trained within this, whatever the caller has set."""
    with jax.enable_x64(False), jax.default_matmul_precision(PRECISION):
        yield


class Footprint(NamedTuple):
    """Roughly what one example costs."""

    nodes: int
    activation_floats: int  # What the backward pass keeps.
    cpu_micro_batch: float  # The ideal number for a CPU core to take at once.

    @classmethod
    def of(cls, nodes: int, widest: int, kept_per_node: int = 0) -> "Footprint":
        return cls(nodes, nodes * kept_per_node, _CPU_ACTIVATION_FLOATS / (nodes * widest))

    @classmethod
    def unsplit(cls, nodes: int, activation_floats: int) -> "Footprint":
        """For a network so small that a CPU core should take its whole batch at once."""
        return cls(nodes, activation_floats, cpu_micro_batch=2**20)


class Network(Protocol):
    """A Linen module, or anything that is applied to its weights as one is."""

    def apply(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Runs a module that maps a batch of inputs, and their lengths if these differ, to outputs.

    Each kind of model overrides what differs for it. `params` are always those of one seed.

    Attributes:
        architecture: describes the network, if a search chose it. It is stored with the weights.
    """

    module: Network
    spec: InputSpec
    footprint: Footprint
    architecture: Json | None = dataclasses.field(default=None, kw_only=True)

    def with_architecture(self, architecture: Json) -> Self:
        return dataclasses.replace(self, architecture=architecture)

    def init(self, key: jax.Array) -> Params:
        module = cast(nn.Module, self.module)  # A model of any other network overrides this.
        inputs, lengths = jax.eval_shape(lambda: self.filled(self.spec.example(), None))
        return module.lazy_init(key, inputs, *_given(lengths))["params"]

    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def count_parameters(self, params: Params) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    def unpacked(self, params: Params) -> tuple[Any, Variables]:
        """Returns the module and its variables, as a predictor shows them to its user."""
        return self.module, {"params": params}

    def packed(self, variables: Variables) -> Params:
        return variables["params"]

    def fold(self, params: Params) -> Tree:
        """Returns the weights that `apply` reads, having done any work that needs no batch."""
        return params

    def apply(self, weights: Tree, inputs: Tree, lengths: Array, key: Array = None) -> jax.Array:
        """Runs the module on the result of `filled`. There is a `key` only in training."""
        return self.module.apply({"params": weights}, inputs, *_given(lengths))

    def next_state(self, params: Params, inputs: Tree, lengths: Array, key: Array) -> Tree:
        """Returns the part of `params` that a training batch sets, such as batch statistics."""
        return {}

    def filled(self, inputs: Tree, lengths: Array) -> tuple[Tree, Array]:
        """Returns the inputs at a length that the module takes, and any lengths that it needs."""
        if not self.spec.variable_length:
            return inputs, None
        if lengths is None:
            lengths = np.full(len(inputs), inputs.shape[1], np.int32)
        return pad_nodes(inputs, max(self.spec.n, inputs.shape[1])), lengths

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        """Reads what a user gave to the predictor."""
        return self.spec.read(given, lengths)

    def predict(self, params: Params, inputs: Tree, lengths: Array = None) -> Array:
        """Answers any number of examples. Unless traced, an output that overflows is infinite."""
        weights, batch = _fold(self, params), self.filled(inputs, lengths)
        if is_traced((weights, batch)):
            outputs = _apply(self, weights, batch)
        else:
            outputs = map_in_slices(_apply, self, weights, batch, self.count_nodes(batch[0]))
            outputs = np.where(np.isnan(outputs), np.inf, outputs)
        return outputs if self.spec.per_example else outputs[:, : self.spec.size_of(inputs)]

    def vetted(self, params: Params, inputs: Tree, outputs: Array) -> Array:
        """Returns outputs that are fit for a user, or raises InputError with the cause."""
        if not is_traced(outputs) and not np.isfinite(outputs).all():
            largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(inputs))
            unit = "" if self.spec.scaling.mean is None else " standard deviations"
            raise InputError(f"values as large as {largest:g}{unit} overflow this model")
        return outputs

    def count_nodes(self, inputs: Tree) -> int:
        """Returns how many nodes the network has for each example of this batch."""
        return self.spec.count_nodes(self.spec.size_of(inputs))

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        """Returns the weights that the layers sow for a batch of one: [layers, heads, N, N]."""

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
        """Returns a name for each layer of `attention`, or none if their numbers will do."""
        return []

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Raises InputError unless it takes inputs this long."""
        n = self.spec.n
        check_between(length, 1 if self.spec.variable_length else n, n, self._room_for(length))

    def _room_for(self, length: int) -> str:
        too_long = self.spec.variable_length and length > self.spec.n
        return f"; train it with {named('n', length)} or more, to leave room" if too_long else ""

    @property
    def files(self) -> Mapping[str, bytes]:
        """What a run must store to be opened again, besides its config and weights."""
        return {}

    @property
    def all_files(self) -> Mapping[str, bytes]:
        return {**self.files, **self.spec.scaling.files}

    @property
    def fingerprint(self) -> list[float]:
        """Numbers that change with the user's own code in it, if there is any."""
        return []

    @property
    def dtype(self) -> str:
        """The least precise float type that it computes in."""
        return "float32"

    @property
    def needs_whole_batch(self) -> bool:
        """Whether it would train otherwise on a batch that is shared out."""
        return False

    def __eq__(self, other: object) -> bool:
        """Equal models share their compiled programs."""
        same = ("__class__", "module", "spec", "fingerprint")
        return all(getattr(other, name, None) == getattr(self, name) for name in same)

    def __hash__(self) -> int:
        return hash((type(self.module), self.spec))  # A module with a list in it has no hash.


def check_between(length: int, shortest: int, longest: int, hint: str = "") -> None:
    if not shortest <= length <= longest:
        allowed = f"{shortest:,} to {longest:,}" if shortest < longest else f"exactly {longest:,}"
        raise InputError(f"got a list of {length:,} values, but this model takes {allowed}{hint}")


def filled_with_max(rows: Array, length: int) -> Array:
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
