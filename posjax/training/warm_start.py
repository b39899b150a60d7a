"""Starting from another model's weights."""

import dataclasses
import logging

import flax.linen as nn
import jax
import numpy as np

from posjax.errors import InputError, named
from posjax.models.configs import Config, stored_config
from posjax.predictor import Predictor, parts_of
from posjax.tasks.registry import TASKS
from posjax.trees import by_path, from_paths
from posjax.types import Params, Values

_logger = logging.getLogger(__name__)


def inherited_from(source: Predictor) -> Values:
    """The defaults that make a new run's model the same as this one."""
    model, origin = parts_of(source)
    stored, spec = origin.config, model.spec
    inherited = {"n": spec.n, "variable_length": spec.variable_length, "trials": 0}
    # A name does not bring back a user's sampler or loss, so their task must be given again.
    if stored.get("task") in TASKS and not stored.get("dataset"):
        inherited["task"] = stored["task"]
    config = None if "kind" in stored else stored_config(stored)
    if config is not None and config.kind.names:
        # Those that are no flag belong to the source's recipe, and not to its model.
        flags = [
            field.name for field in dataclasses.fields(config.network) if field.metadata["help"]
        ]
        return inherited | {name: config.own_values[name] for name in (*flags, "model")}
    # No settings describe it, so it is trained as any module is.
    has_module = isinstance(source.model, nn.Module)
    return inherited | {"model": source.model if has_module else stored["model"]}


def starting_params(source: Predictor, config: Config) -> Params:
    """The source's weights, in the new run's model.

    A bias that it lacks starts at zero, which keeps its function. The first and the last Dense
    start afresh if the task has another number of features or classes.
    """
    fresh = jax.device_get(config.build().init(jax.random.key(config.run.seed)))
    given, start = by_path(jax.device_get(source.variables["params"])), {}
    for path, new in by_path(fresh).items():
        *modules, leaf = path.split(".")
        old = given.pop(path, np.zeros_like(new) if leaf == "bias" else None)
        if old is not None and old.shape == new.shape:
            start[path] = old.astype(new.dtype)
        elif old is not None and modules[-1:] in (["encoder"], ["decoder"]):
            _logger.warning("%s has another shape for this task, so it starts afresh", path)
            start[path] = new
        else:
            has = f"no {path}" if old is None else f"a {path} of {old.shape}, not {new.shape}"
            raise _misfit(has)
    if given:
        raise _misfit(f"a {min(given)}, for which there is no place")
    return from_paths(start, fresh)


def _misfit(has: str) -> InputError:
    return InputError(
        f"{named('init_from')}: its weights do not fit this run's model, as it has {has}; "
        "keep its model, sizes and length"
    )
