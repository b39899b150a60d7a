"""Starting from another model's weights."""

import dataclasses
import os

import jax
import numpy as np

from posjax.config.recipe import Recipe
from posjax.config.symmetry import EQUIVARIANT, Symmetries, SymmetrySettings
from posjax.config.tasks import SCALINGS
from posjax.errors import InputError, named
from posjax.loading import load
from posjax.models.base import Model
from posjax.models.registry import model_names, read_config
from posjax.models.variant import VariantModel
from posjax.predictor import Predictor, ScaledModule, parts_of
from posjax.tasks.arrays.task import ArrayTask
from posjax.tasks.registry import TASKS
from posjax.trees import by_path, from_paths
from posjax.types import Params, Values

_LEARNING_RATE_FACTOR = 0.3  # The preset's own would undo what the weights have learned.
_OF_TRAINING = ("paired_init", "root_loss")  # Model settings that do not describe the network.


def open_source(init_from: Predictor | str | os.PathLike[str]) -> Predictor:
    if isinstance(init_from, Predictor):
        return init_from
    try:
        return load(init_from)
    except InputError as error:
        raise InputError(f"{named('init_from')}: {error}") from error


def inherited_from(source: Predictor) -> Values:
    """Returns the defaults that make a new run's model the same as this one."""
    model, origin = parts_of(source)
    settings = origin.settings
    inherited: Values = {"n": model.spec.n, "variable_length": model.spec.variable_length}
    inherited["trials"] = 0
    # A name does not bring back a user's sampler or loss, so their task must be given again.
    if settings.get("task") in TASKS and not settings.get("dataset"):
        inherited["task"] = settings["task"]
    if "kind" not in settings and settings["model"] in model_names():
        stored = vars(read_config(origin.config)[0].model)
        network = {k: v for k, v in stored.items() if k not in _OF_TRAINING}
        if isinstance(model, VariantModel):
            network["attention"] = model.variant
        return inherited | network | {"model": settings["model"]}
    # No settings describe it, so it is trained as any module is.
    module = source.model.module if isinstance(source.model, ScaledModule) else source.model
    return inherited | {"model": module if callable(module) else settings["model"]}


def scaled_like(source: Predictor, task: ArrayTask, choices: Values) -> tuple[ArrayTask, Values]:
    """Returns the task and the defaults with which the source's weights keep their meaning."""
    model, origin = parts_of(source)
    old, new = getattr(model.spec, "columns", None), task.stored.settings["columns"]
    if old and old != new and set(old) == set(new):
        raise InputError(f"{named('init_from')}: put the columns in its order, {', '.join(old)}")
    scalings = {name: origin.settings.get(name, False) for name in SCALINGS}
    kept = all(choices.get(name, value) == value for name, value in scalings.items())
    return dataclasses.replace(task, source=model.spec if kept else None, memo={}), scalings


def fine_tuning_defaults(preset: Values, inherited: Values, found: Symmetries) -> Values:
    """The learning rate starts lower, and the model loses each symmetry that the new task lacks.

    It gains none, as its weights would then compute something else.
    """
    offered, had = (SymmetrySettings.of(values).built_in for values in (preset, inherited))
    changes: Values = offered.shared_with(had)._asdict()
    changes["learning_rate"] = _LEARNING_RATE_FACTOR * Recipe.of(preset).learning_rate
    if "use_bias" in inherited and found.scale_symmetry != EQUIVARIANT:
        changes["use_bias"] = inherited["use_bias"] or preset.get("use_bias", True)
    return preset | inherited | changes


def starting_params(source: Predictor, model: Model, seed: int) -> tuple[Params, list[str]]:
    """Returns the source's weights in the new model, and the paths of those that start afresh.

    A bias that it lacks starts at zero, which keeps its function. The first and the last Dense
    start afresh if the task has another number of features or classes.
    """
    fresh, afresh = jax.device_get(model.init(jax.random.key(seed))), []
    given, start = by_path(jax.device_get(parts_of(source)[0].packed(source.variables))), {}
    for path, new in by_path(fresh).items():
        *modules, leaf = path.split(".")
        old = given.pop(path, np.zeros_like(new) if leaf == "bias" else None)
        if old is not None and old.shape == new.shape:
            start[path] = old.astype(new.dtype)
        elif old is not None and not old.any() and not new.any():  # It is room that was not used.
            start[path] = new
        elif old is not None and modules[-1:] in (["encoder"], ["decoder"], ["readout"]):
            afresh.append(path)
            start[path] = new
        else:
            has = f"no {path}" if old is None else f"a {path} of {old.shape}, not {new.shape}"
            raise _misfit(has)
    if given:
        raise _misfit(f"a {min(given)}, for which there is no place")
    return from_paths(start, fresh), afresh


def _misfit(has: str) -> InputError:
    return InputError(
        f"{named('init_from')}: its weights do not fit this run's model, as it has {has}; "
        "keep its model, sizes and length"
    )
