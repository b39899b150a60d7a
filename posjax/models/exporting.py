"""Models as `jax.export` programs, which need neither posjax nor the module's class to run."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import optax
from jax.custom_batching import sequential_vmap

from posjax.errors import InputError, describe
from posjax.models.base import Model
from posjax.trees import by_path, from_paths
from posjax.types import Array, Params, Tree, Variables

PLATFORMS = ("cpu", "cuda", "tpu")


def export_for_any_batch(
    function: Callable[..., jax.Array], fixed: Tree, batch: Tree, platforms: Sequence[str]
) -> jax.export.Exported:
    """Exports `function(*fixed, *batch)` with a symbolic size for the first axis of `batch`."""

    def on_any_batch(*arguments: Tree) -> jax.Array:
        # Mapped over batches of one, so that no module meets a symbolic size.
        def of_one(*rows: Tree) -> jax.Array:
            return function(*arguments[: len(fixed)], *jax.tree.map(lambda x: x[None], rows))[0]

        return jax.vmap(of_one)(*arguments[len(fixed) :])

    (size,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    return jax.export.export(jax.jit(on_any_batch), platforms=platforms)(*fixed, *shapes)


def export_module(model: Model) -> bytes:
    """Serialises a module and its gradient. The weights stay an argument of the program."""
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
    """Runs the result of `export_module` in place of the module itself.

    Args:
        serialized: the exported program.
        source: the file that it came from, for the error if this JAX cannot run it.
        remedy: what that error tells the user to do.
    """

    def __init__(self, serialized: bytes, source: str, remedy: str) -> None:
        self._source, self._remedy = source, remedy
        with self._refusing_if_incompatible():
            self._exported = jax.export.deserialize(bytearray(serialized))
            # Deserialising leaves the StableHLO unread. Only compiling shows whether this JAX
            # knows its operations and custom calls, and would otherwise fail in the user's `jit`.
            _compile_for_one_example(self._exported)
        (shapes, *_), _ = jax.tree.unflatten(self._exported.in_tree, self._exported.in_avals)
        self.param_shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), shapes)

    def apply(self, variables: Variables, inputs: Tree, lengths: Array = None) -> jax.Array:
        # An exported program has no rule for vmap, so it and its gradient are given a loop.
        forward = sequential_vmap(self._exported.call)

        @sequential_vmap
        def backward(arguments: Tree, cotangent: jax.Array) -> tuple[Params, ...]:
            with self._refusing_if_incompatible():
                self._exported.vjp().mlir_module()  # The gradient is a program of its own.
            gradients = jax.vjp(self._exported.call, *arguments)[1](cotangent)
            return jax.tree.map(lambda g: None if g.dtype == jax.dtypes.float0 else g, gradients)

        call = jax.custom_vjp(lambda *arguments: forward(*arguments))
        call.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
        params = optax.tree.cast_like(variables["params"], self.param_shapes)
        return call(params, inputs, lengths)

    @contextlib.contextmanager
    def _refusing_if_incompatible(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # FlatBuffers, StableHLO and XLA each raise their own kinds.
            raise InputError(
                f"JAX {jax.__version__} cannot run {self._source} ({describe(error)}). A newer "
                "JAX or a much older one may have written it, or it is damaged. Use the JAX that "
                f"wrote it, or {self._remedy}"
            ) from error


def _compile_for_one_example(exported: jax.export.Exported) -> None:
    def with_batch_of_one(value: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
        shape = [1 if jax.export.is_symbolic_dim(size) else size for size in value.shape]
        return jax.ShapeDtypeStruct(shape, value.dtype)

    arguments, _ = jax.tree.unflatten(exported.in_tree, map(with_batch_of_one, exported.in_avals))
    jax.jit(exported.call).lower(*arguments).compile()
