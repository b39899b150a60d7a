"""Stores and runs models as `jax.export` programs, which need none of the original code."""

import collections
import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import optax
from jax.custom_batching import sequential_vmap

from posjax.errors import InputError, describe
from posjax.models.base import Footprint, Model
from posjax.storage.fingerprints import agree
from posjax.tasks.specs import InputSpec
from posjax.trees import by_path, from_paths
from posjax.types import Array, Params, StoredPath, Tree, Variables

PLATFORMS = ("cpu", "cuda", "tpu")
# A model's fingerprint (see `Model.fingerprint`) begins with this many of its outputs.
PROBED_OUTPUTS = 32
_EXPORTED, _FINGERPRINT = "module/exported.bin", "module/fingerprint.json"
_logger = logging.getLogger(__name__)


def export_for_any_batch(
    function: Callable[..., jax.Array],
    fixed: Tree,
    batch: Tree,
    platforms: Sequence[str],
    longest: int | None = None,
) -> jax.export.Exported:
    """Exports `function(*fixed, *batch)` with a symbolic size for the first axis of `batch`.

    `fixed` and `batch` are example arguments, and those in `fixed` keep their shapes. If `longest`
    is given, the second axis of each array in `batch` is symbolic too, up to that size.
    """

    def on_any_batch(*arguments: Tree) -> jax.Array:
        # vmap over batches of one, so that the module never sees a symbolic dimension.
        def of_one(*rows: Tree) -> jax.Array:
            return function(*arguments[: len(fixed)], *jax.tree.map(lambda x: x[None], rows))[0]

        return jax.vmap(of_one)(*arguments[len(fixed) :])

    if longest is None:
        sizes = jax.export.symbolic_shape("batch")
    else:
        sizes = jax.export.symbolic_shape("batch, n", constraints=[f"n <= {longest}"])

    def shape_of(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*sizes[: array.ndim], *array.shape[len(sizes) :]), array.dtype)

    shapes = jax.tree.map(shape_of, batch)
    return jax.export.export(jax.jit(on_any_batch), platforms=platforms)(*fixed, *shapes)


def export_module(model: Model) -> bytes:
    """Serialises a model's forward pass and its gradient as a `jax.export` program.

    The program takes the weights as an argument, and does not contain them.
    """
    batch, shapes = model.filled(model.spec.example(), None), model.param_shapes()

    def apply(params: Params, *batch: Tree) -> jax.Array:
        return model.apply(from_paths(by_path(params), shapes), *batch)

    with jax.default_matmul_precision("highest"):
        exported = export_for_any_batch(apply, [_with_named_keys(shapes)], batch, PLATFORMS)
        return bytes(exported.serialize(vjp_order=1))


def _with_named_keys(tree: Tree) -> Tree:
    """Converts a tree's keys to strings, and keeps their order.

    NNX stores a list as a dict with integer keys, which `jax.export` rejects.
    """
    if not isinstance(tree, Mapping):
        return tree
    kind = dict if all(isinstance(key, str) for key in tree) else collections.OrderedDict
    return kind((str(key), _with_named_keys(tree[key])) for key in sorted(tree))


class ExportedModule:
    """Runs the result of `export_module` in place of the module itself.

    Args:
        serialized: the exported program.
        source: the file that the program came from. It is named in the error that is raised if this
            version of JAX cannot run the program.
        remedy: the advice with which that error ends.
    """

    def __init__(self, serialized: bytes, source: str, remedy: str) -> None:
        self._source, self._remedy = source, remedy
        with self._refusing_if_incompatible():
            self._exported = jax.export.deserialize(bytearray(serialized))
            # Deserialising does not parse the StableHLO. Compile it now to find out whether this
            # JAX supports its operations, rather than failing later inside the user's `jit`.
            _compile_for_one_example(self._exported)
        (shapes, *_), _ = jax.tree.unflatten(self._exported.in_tree, self._exported.in_avals)
        self.param_shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), shapes)

    def apply(self, variables: Variables, inputs: Tree, lengths: Array = None) -> jax.Array:
        # An exported program has no batching rule, so `sequential_vmap` implements vmap as a loop,
        # for both the program and its gradient.
        forward = sequential_vmap(self._exported.call)

        @sequential_vmap
        def backward(arguments: Tree, cotangent: jax.Array) -> tuple[Params, ...]:
            with self._refusing_if_incompatible():
                # The gradient is a separate program, so check it too.
                self._exported.vjp().mlir_module()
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
        except Exception as error:  # FlatBuffers, StableHLO and XLA raise different types.
            raise InputError(
                f"JAX {jax.__version__} cannot run {self._source} ({describe(error)}). A newer "
                "JAX or a much older one may have written it, or it is damaged. Use the JAX that "
                f"wrote it, or {self._remedy}"
            ) from error


@dataclasses.dataclass(frozen=True, eq=False)
class ExportedModel(Model):
    """A model that runs from its exported copy, because `load` was not given the user's code."""

    module: ExportedModule
    stored: Mapping[str, bytes]

    def param_shapes(self) -> Params:
        return self.module.param_shapes

    def intermediates(self, params: Params, inputs: Tree, lengths: Array) -> Tree:
        return {}

    @property
    def files(self) -> Mapping[str, bytes]:
        return self.stored


def files_of_custom_code(model: Model, keyword: str) -> dict[str, bytes]:
    """Returns the files for a model that contains user code: its fingerprint and exported copy.

    `keyword` names the argument of `load` that takes the user's code. If the export fails, a
    warning tells the user that `load` will need that argument.
    """
    files = {_FINGERPRINT: json.dumps(model.fingerprint).encode()}
    try:
        return files | {_EXPORTED: export_module(model)}
    except Exception as error:  # Not every operation can be exported for every platform.
        _logger.warning("load will need %s=, as export failed (%s)", keyword, describe(error))
        return files | {_EXPORTED: b""}  # Overwrite any stale copy of earlier code.


def computes_as_trained(model: Model, folder: StoredPath) -> bool:
    """Returns whether the user's code still gives the outputs that the stored run recorded."""
    trained = _stored_fingerprint(folder)
    return agree(model.fingerprint[:PROBED_OUTPUTS], trained[:PROBED_OUTPUTS], model.dtype)


def open_exported(folder: StoredPath, spec: InputSpec, footprint: Footprint, remedy: str) -> Model:
    """Loads a stored run's exported copy. If that fails, the error message ends with `remedy`."""
    try:
        stored = {name: (folder / name).read_bytes() for name in (_EXPORTED, _FINGERPRINT)}
    except Exception as error:  # Errors from a bucket are seldom OSError.
        raise InputError(
            f"the exported module in {folder} cannot be read ({describe(error)}); {remedy}"
        ) from error
    exported = ExportedModule(stored[_EXPORTED], str(folder / _EXPORTED), remedy)
    return ExportedModel(exported, spec, footprint, stored)


def _stored_fingerprint(folder: StoredPath) -> list[float]:
    try:
        return json.loads((folder / _FINGERPRINT).read_bytes())
    except Exception as error:  # Errors from a bucket are seldom OSError.
        raise InputError(
            f"{folder / _FINGERPRINT} cannot be read ({describe(error)}); "
            "the call that wrote the folder writes it again"
        ) from error


def _compile_for_one_example(exported: jax.export.Exported) -> None:
    def with_batch_of_one(value: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
        shape = [1 if jax.export.is_symbolic_dim(size) else size for size in value.shape]
        return jax.ShapeDtypeStruct(shape, value.dtype)

    arguments, _ = jax.tree.unflatten(exported.in_tree, map(with_batch_of_one, exported.in_avals))
    jax.jit(exported.call).lower(*arguments).compile()
