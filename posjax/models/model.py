"""A Flax module with what posjax needs to know to run it on a task's examples."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from posjax.errors import InputError
from posjax.models.slices import map_in_slices
from posjax.types import Array, Params, Tree

# TPUs and GPUs otherwise round float32 products too coarsely for losses near 1e-6.
PRECISION = "highest"
# A micro-batch's widest activation holds about this many floats, so that it stays in cache.
_CPU_ACTIVATION_FLOATS = 30_000


class Footprint(NamedTuple):
    """Roughly what one example costs."""

    nodes: int
    activation_floats: int  # What the backward pass keeps.
    cpu_micro_batch: float  # The ideal number for a CPU core to take at once.

    @classmethod
    def of(cls, nodes: int, widest: int, kept_per_node: int = 0) -> "Footprint":
        return cls(nodes, nodes * kept_per_node, _CPU_ACTIVATION_FLOATS / (nodes * widest))


@dataclasses.dataclass(frozen=True)
class Model:
    """As it stands, it suits a module that maps a batch of inputs to their outputs.

    Equal models share their compiled programs. `params` are always one seed's.
    """

    module: Any
    form: Any
    footprint: Footprint

    def init(self, key: jax.Array) -> Params:
        shapes = jax.eval_shape(self.form.example)
        return self.module.lazy_init(key, shapes)["params"]

    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def fold(self, params: Params) -> Tree:
        """The weights that `apply` reads: here goes any work that needs no batch."""
        return params

    def apply(self, weights: Tree, inputs: Tree, lengths: Array) -> jax.Array:
        return self.module.apply({"params": weights}, inputs)

    def predict(self, params: Params, inputs: Tree, lengths: Array = None) -> Array:
        """Outputs for any number of examples. One that overflows is infinite."""
        apply = functools.partial(_apply, self, _fold(self, params))
        outputs = map_in_slices(apply, (inputs, lengths), self.nodes(inputs))
        return np.where(np.isnan(outputs), np.inf, outputs)

    def nodes(self, inputs: Tree) -> int:
        return jax.tree.leaves(inputs)[0].shape[1]

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        """The weights that the layers sow for a batch of one: [layers, heads, N, N]."""
        return sown_attention(self.module, params, inputs)

    def layer_names(self) -> list[str]:
        """For each of `attention`'s layers, where their numbers would not do."""
        return []

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Raises InputError unless it takes inputs this long."""
        check_between(length, self.form.n, self.form.n)

    @property
    def files(self) -> Mapping[str, bytes]:
        """What a run must store to be opened again, besides its config and weights."""
        return {}


def check_between(length: int, shortest: int, longest: int, hint: str = "") -> None:
    if not shortest <= length <= longest:
        allowed = f"{shortest:,} to {longest:,}" if shortest < longest else f"exactly {longest:,}"
        raise InputError(f"got a list of {length:,} values, but this model takes {allowed}{hint}")


def filled_with_max(rows: Array, length: int) -> Array:
    xp = rows.__array_namespace__()
    filler = xp.repeat(rows.max(axis=1, keepdims=True), length - rows.shape[1], axis=1)
    return xp.concat([rows, filler], axis=1)


def sown_attention(module: Any, params: Params, *inputs: Tree) -> np.ndarray:
    def in_order(path: str) -> list[str]:
        return [part.zfill(9) for part in re.split(r"(\d+)", path)]

    sown = traverse_util.flatten_dict(_intermediates(module, params, *inputs), sep="/")
    layers = np.stack([sown[path][0] for path in sorted(sown, key=in_order)])
    return layers.reshape(len(layers), *layers.shape[-3:])  # Drops the batch, if there is one.


@functools.partial(jax.jit, static_argnums=0)
def _fold(model: Model, params: Params) -> Tree:
    return model.fold(params)


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: Model, weights: Tree, batch: tuple[Tree, Array]) -> jax.Array:
    return model.apply(weights, *batch)


@functools.partial(jax.jit, static_argnums=0)
def _intermediates(module: Any, params: Params, *inputs: Tree) -> Tree:
    return module.apply({"params": params}, *inputs, mutable="intermediates")[1]
