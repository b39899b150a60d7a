"""A user's own Flax module as a model."""

import dataclasses
import functools
import inspect
import json
import logging
from collections.abc import Mapping

import flax.linen as nn
import jax
import numpy as np
from etils import epath

from posjax.config import presets
from posjax.config.fields import Settings
from posjax.errors import InputError, describe, named, users_code
from posjax.models.base import PRECISION, Footprint, Model
from posjax.models.exporting import ExportedModule, export_module
from posjax.models.kind import Blueprint, ModelKind
from posjax.storage.fingerprints import agree
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import InputSpec
from posjax.trees import random_like
from posjax.types import Array, Params, Tree, Values

_EXPORTED, _FINGERPRINT = "module/exported.bin", "module/fingerprint.json"
_GUESSED_WIDTH, _PROBED = 32, 32
_logger = logging.getLogger(__name__)


class CustomModel(Model):
    module: nn.Module

    def init(self, key: jax.Array) -> Params:
        with users_code(self._complaint):
            variables = jax.jit(self._init)(key)
        if others := variables.keys() - {"params"}:
            raise self._refusal(f"has the collection {min(others)!r}; only 'params' is trained")
        if not jax.tree.leaves(variables):
            raise self._refusal("has no parameters")
        return nn.unbox(variables["params"])

    def apply(self, weights: Params, inputs: Tree, lengths: Array, key: Array = None) -> jax.Array:
        # Flax draws any stream that it is not given from "params".
        rngs = None if key is None else {"params": key}
        with users_code(self._complaint):
            outputs: Array = self.module.apply(
                {"params": weights}, inputs, rngs=rngs, **self._arguments(lengths, key is not None)
            )
        count, length = jax.tree.leaves(inputs)[0].shape[:2]
        wanted, given = (
            (count, *self.spec.output_shape(length)),
            getattr(outputs, "shape", None),
        )
        if given not in (wanted, (*wanted, 1)):
            what = type(outputs).__name__ if given is None else list(given)
            raise self._refusal(f"must give outputs {list(wanted)} for this task, but gave {what}")
        return outputs.reshape(wanted).astype(np.float32)

    def intermediates(self, params: Params, inputs: Tree, lengths: Array) -> Tree:
        variables, arguments = {"params": params}, self._arguments(lengths, training=False)
        return self.module.apply(variables, inputs, mutable="intermediates", **arguments)[1]

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        """Beyond the trained lengths, it takes whichever the module runs on."""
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
        """Outputs in evaluation and in training, which also show that examples stay apart."""
        alone, beside = (self._probe(apart, key=None) for apart in (False, True))
        if not agree(alone, beside):
            raise self._refusal(
                "mixes the examples of a batch. Its input has the task's own shape, so a plain "
                "list [batch, n] needs x[..., None] before it goes into an attention layer"
            )
        return alone + self._probe(False, jax.random.key(0, impl="threefry2x32"))

    def _probe(self, apart: bool, key: Array) -> list[float]:
        """Some outputs for one input at fixed random weights, beside itself or another."""

        def pair(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([rows, rows[..., ::-1] // 2 if apart else rows])

        batch = self.filled(jax.tree.map(pair, self.spec.example()), None)
        with jax.default_matmul_precision(PRECISION), jax.enable_x64(False):
            outputs = jax.jit(self.apply)(random_like(self.param_shapes()), *batch, key)
        return np.resize(np.ravel(outputs[0])[::-1], _PROBED).tolist()

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        files = {_FINGERPRINT: json.dumps(self.fingerprint).encode()}
        try:
            return files | {_EXPORTED: export_module(self)}
        except Exception as error:  # Not every operation can be exported for every platform.
            _logger.warning("load will need model=, as export failed (%s)", describe(error))
            return files

    def _init(self, key: jax.Array) -> Tree:
        inputs, lengths = self.filled(self.spec.example(), None)
        return self.module.init(key, inputs, **self._arguments(lengths, training=False))

    def _arguments(self, lengths: Array, training: bool) -> Values:
        """Those that the module's `__call__` names."""
        offered = dict.fromkeys(("train", "training", "is_training"), training)
        offered |= {"deterministic": not training, "lengths": lengths}
        wanted = inspect.signature(self.module.__call__).parameters
        return {name: value for name, value in offered.items() if name in wanted}

    @property
    def _complaint(self) -> str:
        return (
            f"model={type(self.module).__name__}(...): failed as module(x) on a batch of the "
            "task's inputs. It may also take `lengths`, and for dropout `deterministic` or `train`"
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"model={type(self.module).__name__}(...): {reason}")


@dataclasses.dataclass(frozen=True, eq=False)
class ExportedModel(Model):
    """What is left of a user's module in a process that does not have its class."""

    module: ExportedModule
    stored: Mapping[str, bytes]

    def param_shapes(self) -> Params:
        return self.module.param_shapes

    def intermediates(self, params: Params, inputs: Tree, lengths: Array) -> Tree:
        return {}

    @property
    def files(self) -> Mapping[str, bytes]:
        return self.stored


def name_of(module: object) -> str:
    """As the setting `model` is stored."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model={module!r:.80}: must be a model's name or an instance of a Linen module. "
            "For an NNX class, pass nnx.bridge.to_linen(YourClass, *its_arguments)"
        )
    return f"{type(module).__module__}:{type(module).__qualname__}"


def _build(blueprint: Blueprint[Settings, InputSpec]) -> Model:
    spec, folder = blueprint.spec, blueprint.folder
    footprint = Footprint.of(spec.n, _GUESSED_WIDTH)
    if blueprint.module is not None:
        model = CustomModel(blueprint.module, spec, footprint)
        if folder and not agree(model.fingerprint[:_PROBED], _stored_fingerprint(folder)[:_PROBED]):
            raise model._refusal("computes something else than the module that was trained")
        return model
    if folder is None:
        raise InputError(f"{named('model', blueprint.name)}: pass a module itself, from Python")
    try:
        stored = {name: (folder / name).read_bytes() for name in (_EXPORTED, _FINGERPRINT)}
        return ExportedModel(ExportedModule(stored[_EXPORTED]), spec, footprint, stored)
    except Exception as error:  # It is missing, torn, or older than this JAX reads.
        raise InputError(
            f"{folder / _EXPORTED} cannot be read ({describe(error)}); "
            f"pass the module, a {blueprint.name}, to posjax.load as model="
        ) from error


def _stored_fingerprint(folder: epath.Path) -> list[float]:
    try:
        return json.loads((folder / _FINGERPRINT).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder / _FINGERPRINT} cannot be read ({describe(error)}); "
            "the call that wrote the folder writes it again"
        ) from error


# It has no name in the registry: a module picks it.
KIND = ModelKind([], InputSpec, Settings, _build, presets.CUSTOM)  # type: ignore[type-abstract]
