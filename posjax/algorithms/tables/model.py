"""Wraps a table algorithm as a `Model`, which predicts by running the generated code."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from posjax.errors import InputError
from posjax.models.base import Footprint, Model
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import InputSpec
from posjax.types import Array, Json, Params, Tree, Variables


@dataclasses.dataclass(frozen=True)
class TableNetwork:
    """Gives a table algorithm the `apply` method of a Flax module.

    Its only parameter is the array `weights`, which holds the numbers in the table's rules.

    Attributes:
        build: makes the algorithm from the sizes, the parameters and the spec.
        sizes: the structure of the table's rules. It is kept as JSON text and not as a dict, so
            that this object can be hashed.
    """

    build: Callable[[Json, Params, Any], Any]
    sizes: str
    spec: InputSpec

    def algorithm(self, params: Params) -> Any:
        if is_traced(params):
            raise InputError("a table's weights are constants of its code, so cannot be traced")
        weights = np.asarray(params["weights"], np.float32).tobytes()
        return _built(self, weights, getattr(self.spec, "item_limits", None))

    def apply(self, variables: Variables, *inputs: Any) -> Array:
        return self.algorithm(variables["params"])(*inputs)


@functools.lru_cache(maxsize=32)
def _built(network: TableNetwork, weights: bytes, limits: object) -> Any:
    """Builds the algorithm, with a cache.

    `limits`, the range of items that the algorithm accepts, is an argument only so that it becomes
    part of the cache's key. `network` alone would not do, because two specs that differ only in
    their limits compare equal.
    """
    params = {"weights": np.frombuffer(weights, np.float32)}
    return network.build(json.loads(network.sizes), params, network.spec)


class TableModel(Model):
    """A model whose network is a table algorithm.

    Its `sizes` dict describes the structure of the table's rules. The numbers in those rules are
    the parameter array `weights`, whose length is `sizes["weights"]`.
    """

    module: TableNetwork

    @classmethod
    def of(cls, build: Callable[[Json, Params, Any], Any], sizes: Json, spec: InputSpec) -> Self:
        network = TableNetwork(build, json.dumps(sizes, sort_keys=True), spec)
        return cls(network, spec, Footprint.unsplit(spec.n, spec.n))

    def init(self, key: jax.Array) -> Params:
        return {"weights": np.zeros(json.loads(self.module.sizes)["weights"], np.float32)}

    def attention(self, params: Params, inputs: Tree, lengths: Array = None) -> np.ndarray:
        raise InputError("a table has no attention maps; its algorithm's diagram shows the wiring")
