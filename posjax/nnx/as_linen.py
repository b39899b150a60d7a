"""Wraps a user's NNX module in Linen's `init` and `apply`, which is what the trainer calls.

Flax's own bridge, `nnx.bridge.to_linen`, is not enough. It takes a class and not an instance, and
it does not switch dropout and batch normalisation between training and evaluation.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx, traverse_util

from posjax.types import Array, Module, Variables

_STATE = nnx.All(nnx.Variable, nnx.Not((nnx.Param, nnx.RngState, nnx.Intermediate)))


class AsLinen:
    """Gives Linen's interface to an NNX instance, or to the result of `nnx.bridge.to_linen`.

    It always runs a copy, so the user's own instance is never changed.
    """

    def __init__(self, given: Module) -> None:
        self.bridge = None if isinstance(given, nnx.Module) else given
        self.template: Any = self._build(jax.random.key(0)) if self.bridge else nnx.clone(given)

    def init(self, key: jax.Array, *_: object, **__: object) -> Variables:
        """Returns the initial variables.

        A class wrapped by `to_linen` is initialised from `key`. An instance keeps the weights that
        it already has, and `key` is ignored.
        """
        return _variables_of(self._build(key) if self.bridge else self.template)

    def apply(
        self,
        variables: Variables,
        inputs: Array,
        rngs: Mapping[str, jax.Array] | None,
        mutable: Collection[str],
        **arguments: object,
    ) -> tuple[Array, Variables]:
        """Runs the module, and returns its outputs and the collections named in `mutable`.

        If `rngs` is given, the module runs in training mode. If it is None, the module runs in
        evaluation mode.
        """
        module = self._copy_with(variables)
        if "rngs" in inspect.signature(module.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(rngs["params"] if rngs else 0)
        if rngs:
            module.train()
            tags = sorted({key.tag for _, key in nnx.to_flat_state(nnx.state(module, nnx.RngKey))})
            seeds = {tag: jax.random.fold_in(rngs["params"], at) for at, tag in enumerate(tags)}
            nnx.reseed(module, graph=True, policy="match_shape", **seeds)
        outputs, sown = nnx.capture(module, nnx.Intermediate)(inputs, **arguments)
        flat = traverse_util.flatten_dict(nnx.to_pure_dict(sown))
        by_name = {"/".join(map(str, path)): calls for path, calls in flat.items()}
        collections = _variables_of(module) | {"intermediates": by_name}
        return outputs, {name: collections[name] for name in mutable}

    def trained(self, variables: Variables) -> Module:
        """Returns a copy of the user's instance, with these variables.

        If the user passed the result of `to_linen`, that Linen module is returned unchanged.
        """
        return self.bridge or self._copy_with(variables)

    def _copy_with(self, variables: Variables) -> Any:
        module = nnx.clone(self.template)
        nnx.update(module, *variables.values())
        module.eval()
        return module

    def _build(self, key: jax.Array) -> nnx.Module:
        bridge: Any = self.bridge
        rngs = {} if bridge.skip_rng else {"rngs": nnx.Rngs(key)}
        return bridge.nnx_class(*bridge.args, **dict(bridge.kwargs) | rngs)


def _variables_of(module: nnx.Module) -> Variables:
    params, state = map(nnx.to_pure_dict, nnx.state(module, nnx.Param, _STATE))
    return {"params": params} | ({"state": state} if state else {})
