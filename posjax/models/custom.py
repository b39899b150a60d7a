"""A user's own Flax module as a model."""

import dataclasses
import enum
import functools
import inspect
import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.config import presets
from posjax.config.fields import Settings
from posjax.errors import InputError, named, users_code
from posjax.models.base import Footprint, Model, exact_float32
from posjax.models.exporting import (
    PROBED_OUTPUTS,
    computes_as_trained,
    files_of_custom_code,
    open_exported,
)
from posjax.models.kind import Blueprint, ModelKind
from posjax.storage.fingerprints import agree, coarsest_dtype
from posjax.tasks.base import BaseTask
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import InputSpec
from posjax.trees import random_like
from posjax.types import Array, Module, Params, Tree, Values, Variables

if TYPE_CHECKING:
    from posjax.nnx.as_linen import AsLinen

# The file that stores the module's fields, such as its width. A report uses them to label runs.
_FIELDS = "module/fields.json"
# The key in `params` that holds the module's other variable collections. No layer can have this
# name.
_STATE = "@state"
_GUESSED_WIDTH = 32
_PLAIN = int | float | str | np.generic


@dataclasses.dataclass(frozen=True, eq=False)
class CustomModel(Model):
    """A user's Linen module, or an NNX module behind Linen's interface.

    Its `params` also hold the module's state, such as batch statistics, so checkpoints and saved
    predictors store both. Parameters and state are kept in float32, because half precision would
    lose small updates, and are cast to the module's own dtypes for each call.
    """

    module: "nn.Module | AsLinen"
    name: str

    def init(self, key: jax.Array) -> Params:
        return self.packed(jax.jit(self._init)(key))

    def param_shapes(self) -> Params:
        with users_code(self._complaint):
            return jax.eval_shape(self.packed, self._shapes)

    def count_parameters(self, params: Params) -> int:
        return super().count_parameters(self._shapes["params"])

    def packed(self, variables: Variables) -> Params:
        state = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), variables)
        params = state.pop("params", {})  # This leaves only the other collections in `state`.
        return params | {_STATE: state} if state else params

    def unpacked(self, params: Params) -> tuple[Module, Variables]:
        module, variables = self.module, self._variables(params)
        return module if isinstance(module, nn.Module) else module.trained(variables), variables

    def apply(self, weights: Params, inputs: Tree, lengths: Array, key: Array = None) -> jax.Array:
        outputs, _ = self._call(weights, inputs, lengths, key)
        count, length = jax.tree.leaves(inputs)[0].shape[:2]
        wanted, given = (count, *self.spec.output_shape(length)), getattr(outputs, "shape", None)
        if given not in (wanted, (*wanted, 1)):
            what = type(outputs).__name__ if given is None else list(given)
            raise self._refusal(f"must give outputs {list(wanted)} for this task, but gave {what}")
        return outputs.reshape(wanted).astype(np.float32)

    def next_state(self, params: Params, inputs: Tree, lengths: Array, key: Array) -> Tree:
        state = self.packed(self._call(params, inputs, lengths, key)[1])
        old, new = (jax.tree.map(jnp.shape, tree.get(_STATE)) for tree in (params, state))
        if old != new:
            raise self._refusal(f"has state whose shapes change in a call, from {old} to {new}")
        return state

    def intermediates(self, params: Params, inputs: Tree, lengths: Array) -> Tree:
        return self._call(params, inputs, lengths, None, sow=True)[1].get("intermediates", {})

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Accepts the training lengths, and any other length at which the module can be traced."""
        try:
            super().check_length(length)
        except InputError as refusal:
            other = jax.tree.map(lambda x: pad_nodes(x[:, :1], max(length, 1)), self.spec.example())
            try:
                jax.eval_shape(self.apply, self.param_shapes(), *self.filled(other, None))
            except InputError:
                raise refusal from None
            if not length:
                raise

    @functools.cached_property
    def fingerprint(self) -> list[float]:
        """The module's outputs for fixed inputs and weights. See `Model.fingerprint`.

        Computing them also checks the module, and raises InputError if its predictions are random
        or depend on other examples in the batch.
        """
        (first, second), (beside, _) = self._probe(self._random_params, None)
        if not agree(first, beside):
            raise self._refusal(
                "mixes the examples of a batch when it predicts. Batch normalisation must use its "
                "running averages unless `train`, and a plain list [batch, n] needs x[..., None] "
                "before it goes into an attention layer"
            )
        if not agree(first, second, self.dtype):
            raise self._refusal("is random when it predicts; use dropout only if `train`")
        numbers = first + self._in_training[0][0] + self._probe_state()
        if isinstance(self.module, nn.Module) or self.module.bridge:
            return numbers
        # Training starts from an NNX instance's own weights, so the fingerprint also includes
        # outputs for those weights.
        return numbers + self._probe(self.init(_key()), None)[0][0]

    @functools.cached_property
    def dtype(self) -> str:
        return coarsest_dtype(self.apply, self.param_shapes(), *self._pair(apart=False))

    @functools.cached_property
    def needs_whole_batch(self) -> bool:
        (first, _), (beside, _) = self._in_training
        return len(self._shapes) > 1 or not agree(first, beside)

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        fields = json.dumps(_plain_fields(vars(self._users_module))).encode()
        return files_of_custom_code(self, "model") | {_FIELDS: fields}

    @property
    def _users_module(self) -> Module:
        return self.module if isinstance(self.module, nn.Module) else self.module.template

    @functools.cached_property
    def _shapes(self) -> Variables:
        with users_code(self._complaint), exact_float32():
            shapes = jax.eval_shape(self._init, _key())
        if not jax.tree.leaves(shapes.get("params")):
            raise self._refusal("has no parameters")
        return shapes

    @functools.cached_property
    def _random_params(self) -> Params:
        params = random_like(self.param_shapes())
        if _STATE in params:  # Keep the state positive, since it may be a variance or a count.
            params[_STATE] = jax.tree.map(lambda x: 1 + abs(x), params[_STATE])
        return params

    @functools.cached_property
    def _in_training(self) -> list[list[list[float]]]:
        return self._probe(self._random_params, _key())

    def _probe(self, params: Params, key: Array) -> list[list[list[float]]]:
        """Runs the module on two batches of two examples, and returns some outputs of each example.

        The first batch holds the same example twice. The second holds that example and a different
        one. If the first batch's two outputs differ, the module is random. If the first example's
        output differs between the batches, the module mixes the examples of a batch.
        """
        with exact_float32():
            apply = jax.jit(self.apply)
            batches = [np.asarray(apply(params, *self._pair(it), key)) for it in (False, True)]
        return [
            [np.resize(row.ravel()[::-1], PROBED_OUTPUTS).tolist() for row in b] for b in batches
        ]

    def _probe_state(self) -> list[float]:
        """Returns the mean of each state array after one training batch."""
        if _STATE not in self._random_params:
            return []
        with exact_float32():
            start = jax.tree.leaves(jax.device_get(jax.jit(self._init)(_key())))
            state = jax.jit(self.next_state)(self._random_params, *self._pair(apart=True), _key())
        if any(leaf.dtype.kind in "iu" and (abs(leaf) > 2**24).any() for leaf in start):
            raise self._refusal("has state with integers above 2**24, which float32 rounds")
        return [float(np.asarray(leaf).mean()) for leaf in jax.tree.leaves(state)]

    def _pair(self, apart: bool) -> tuple[Tree, Array]:
        """Returns a batch of two examples, which differ if `apart` is true and are equal if not."""

        def pair(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([rows, rows[..., ::-1] // 2 if apart else rows])

        return self.filled(jax.tree.map(pair, self.spec.example()), None)

    def _init(self, key: jax.Array) -> Variables:
        inputs, lengths = self.filled(self.spec.example(), None)
        return nn.unbox(self.module.init(key, inputs, **self._arguments(lengths, training=False)))

    def _variables(self, params: Params) -> Variables:
        """Converts `params` back to the module's variables, as the inverse of `packed`."""
        trained = dict(params)
        variables = {"params": trained, **jax.lax.stop_gradient(trained.pop(_STATE, {}))}
        return jax.tree.map(lambda x, like: x.astype(like.dtype), variables, self._shapes)

    def _call(
        self, params: Params, inputs: Tree, lengths: Array, key: Array, sow: bool = False
    ) -> tuple[Array, Variables]:
        """Returns the outputs, and the module's updated state with anything that it sowed."""
        variables = self._variables(params)
        arguments = self._arguments(lengths, key is not None, sow)
        mutable = ["intermediates"] if sow else []
        mutable += variables.keys() - {"params"}
        # Flax falls back on the "params" key for any RNG stream that is not given.
        rngs = None if key is None else {"params": key}
        with users_code(self._complaint):
            outputs, state = self.module.apply(
                variables, inputs, rngs=rngs, mutable=mutable, **arguments
            )
        return outputs, nn.unbox(state)

    def _arguments(self, lengths: Array, training: bool, sow: bool = False) -> Values:
        """Returns the keyword arguments for a call of the user's module.

        posjax offers several, such as `train` and `lengths`, and passes only those that the
        module's `__call__` declares.
        """
        offered = dict.fromkeys(("train", "training", "is_training"), training)
        offered |= dict.fromkeys(("deterministic", "use_running_average"), not training)
        offered |= {"lengths": lengths, "sow_weights": sow}
        wanted = inspect.signature(self._users_module.__call__).parameters
        return {name: value for name, value in offered.items() if name in wanted}

    @property
    def _complaint(self) -> str:
        return (
            f"model={self.name}(...): failed as module(x) on a batch of the task's inputs. "
            "It may also take `lengths`, and for dropout `deterministic` or `train`"
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"model={self.name}(...): {reason}")


def name_of(module: object) -> str:
    """Returns the module's "module:Class" name, which a config stores as its `model` setting."""
    if not ((isinstance(module, nn.Module) or _uses_nnx(module)) and callable(module)):
        raise InputError(
            f"model={module!r:.80}: must be a model's name, or a Linen or NNX module's instance"
        )
    return f"{type(module).__module__}:{type(module).__qualname__}"


def fields_of(module: Module) -> dict[str, str]:
    """Returns the module's fields as text, to distinguish it from others of the same class."""
    wrapped = _as_linen(module)
    return _plain_fields(vars(wrapped if isinstance(wrapped, nn.Module) else wrapped.template))


def _build(blueprint: Blueprint[Settings, InputSpec]) -> Model:
    spec, folder = blueprint.spec, blueprint.folder
    footprint = Footprint.of(spec.n, _GUESSED_WIDTH)
    if blueprint.module is not None:
        name = type(blueprint.module).__name__
        model = CustomModel(_as_linen(blueprint.module), spec, footprint, name)
        if folder and not computes_as_trained(model, folder):
            raise model._refusal("computes something else than the module that was trained")
        return model
    if folder is None:
        raise InputError(f"{named('model', blueprint.name)}: pass a module itself, from Python")
    remedy = f"pass the module, a {blueprint.name}, to posjax.load as model="
    return open_exported(folder, spec, footprint, remedy)


def _uses_nnx(module: object) -> bool:
    """Whether this is an NNX instance, or an NNX class wrapped by `nnx.bridge.to_linen`.

    Neither can exist unless the user has already imported NNX, so this function never imports it.
    Linen modules then keep working with versions of JAX under which importing NNX fails.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    return isinstance(module, nnx.Module) or type(module).__call__ is nnx.bridge.ToLinen.__call__


def _as_linen(module: Module) -> "nn.Module | AsLinen":
    if isinstance(module, nn.Module) and not _uses_nnx(module):
        return module
    from posjax.nnx.as_linen import AsLinen

    with users_code("model: the NNX module could not be built or copied"):
        return AsLinen(module)


def _plain_fields(attributes: Mapping[Any, Any]) -> dict[str, str]:
    """Returns the attributes that can be written as short text, by name.

    Those are numbers, strings, lists or tuples of them, and objects that have a `__name__`, such as
    functions.

    An attribute that is a dict or a dataclass, such as a config or a Linen submodule, is expanded
    into its own attributes, under dotted names like "config.width".
    """
    fields: dict[str, str] = {}
    for name, given in attributes.items():
        if str(name).startswith("_") or _uses_nnx(given):
            continue
        value = given.name if isinstance(given, enum.Enum) else getattr(given, "__name__", given)
        if dataclasses.is_dataclass(value):
            own = (field.name for field in dataclasses.fields(value) if field.name != "parent")
            value = {"class": type(value)} | {key: getattr(value, key, None) for key in own}
        if isinstance(value, Mapping):
            fields |= {f"{name}.{key}": text for key, text in _plain_fields(value).items()}
        elif isinstance(value, _PLAIN | tuple | list) and all(
            isinstance(leaf, _PLAIN) for leaf in jax.tree.leaves(value)
        ):
            fields[str(name)] = str(value)
    return fields


def _key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _check_task(task: BaseTask) -> None:
    if task.spec.may_be_infinite:
        raise InputError(
            "model: a module of your own cannot train on this task, whose inputs or targets "
            "may be infinite; give finite arrays to Task.from_arrays"
        )


# This kind has no name, because it is selected by passing a module instance.
KIND = ModelKind([], InputSpec, Settings, _build, presets.CUSTOM, check_task=_check_task)  # type: ignore[type-abstract]
