"""Models as `jax.export` programs, which need neither posjax nor the module's class to run."""

import collections
from collections.abc import Callable, Mapping, Sequence

import jax
import optax
from jax.custom_batching import sequential_vmap

from posjax.models.base import Model
from posjax.trees import by_path, from_paths
from posjax.types import Array, Params, Tree, Variables

PLATFORMS = ("cpu", "cuda", "tpu")


def export_for_any_batch(
    function: Callable[..., jax.Array], fixed: Tree, batch: Tree, platforms: Sequence[str]
) -> jax.export.Exported:
    """Of `function(*fixed, *batch)`, for a batch of any size with rows like these."""

    def on_any_batch(*arguments: Tree) -> jax.Array:
        # Mapped over batches of one, so that no module meets a symbolic size.
        def of_one(*rows: Tree) -> jax.Array:
            return function(*arguments[: len(fixed)], *jax.tree.map(lambda x: x[None], rows))[0]

        return jax.vmap(of_one)(*arguments[len(fixed) :])

    (size,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    return jax.export.export(jax.jit(on_any_batch), platforms=platforms)(*fixed, *shapes)


def export_module(model: Model) -> bytes:
    """With its weights left as an argument, and its gradient."""
    batch, shapes = model.filled(model.spec.example(), None), model.param_shapes()

    def apply(params: Params, *batch: Tree) -> jax.Array:
        return model.apply(from_paths(by_path(params), shapes), *batch)

    with jax.default_matmul_precision("highest"):
        exported = export_for_any_batch(apply, [_with_named_keys(shapes)], batch, PLATFORMS)
        return bytes(exported.serialize(vjp_order=1))


def _with_named_keys(tree: Tree) -> Tree:
    """NNX numbers the layers of a list, but JAX exports only names. The order of arrays is kept."""
    if not isinstance(tree, Mapping):
        return tree
    kind = dict if all(isinstance(key, str) for key in tree) else collections.OrderedDict
    return kind((str(key), _with_named_keys(tree[key])) for key in sorted(tree))


class ExportedModule:
    """Stands in for the module that `export_module` was given."""

    def __init__(self, serialized: bytes) -> None:
        self._exported = jax.export.deserialize(bytearray(serialized))
        (shapes, *_), _ = jax.tree.unflatten(self._exported.in_tree, self._exported.in_avals)
        self.param_shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), shapes)

    def apply(self, variables: Variables, inputs: Tree, lengths: Array = None) -> jax.Array:
        # An exported program has no rule for vmap, so it and its gradient are given a loop.
        forward = sequential_vmap(self._exported.call)

        @sequential_vmap
        def backward(arguments: Tree, cotangent: jax.Array) -> tuple[Params, ...]:
            gradients = jax.vjp(self._exported.call, *arguments)[1](cotangent)
            return jax.tree.map(lambda g: None if g.dtype == jax.dtypes.float0 else g, gradients)

        call = jax.custom_vjp(lambda *arguments: forward(*arguments))
        call.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
        params = optax.tree.cast_like(variables["params"], self.param_shapes)
        return call(params, inputs, lengths)
