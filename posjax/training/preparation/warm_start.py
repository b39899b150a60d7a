"""Fine-tuning: initialising a run from another model's weights.

The *source* is the trained model that the user passes as `init_from`.
"""

import collections
import dataclasses
import os
from collections.abc import Mapping

import jax
import numpy as np

from posjax.config.recipe import Recipe
from posjax.config.schema import Config
from posjax.config.symmetry import EQUIVARIANT, Symmetries, SymmetrySettings
from posjax.config.tasks import SCALINGS, STANDARDIZATIONS
from posjax.errors import InputError, named
from posjax.kinds import model_names, read_config
from posjax.loading import load
from posjax.models.base import Model
from posjax.models.variant import VariantModel
from posjax.predictor import Predictor, ScaledModule, parts_of
from posjax.tasks.arrays.names import places_in
from posjax.tasks.arrays.task import ArrayTask
from posjax.tasks.lists.task import ListTask
from posjax.tasks.registry import TASKS
from posjax.tasks.specs import InputSpec, answer_places
from posjax.trees import by_path, from_paths, random_like
from posjax.types import Params, Values

# By default, fine-tuning uses this fraction of the preset's learning rate. The full rate would undo
# what the weights have learned.
_LEARNING_RATE_FACTOR = 0.3
# Model settings that affect only training, and so are not inherited.
_OF_TRAINING = ("paired_init", "root_loss")
# `_head_paths` accepts a layer if shifting its weights shifts the model's outputs, up to an error.
# This is the largest error allowed, as a fraction of the largest difference between neighbouring
# outputs. Half-precision rounding causes a smaller error than this, and shifting the wrong layer
# causes a far larger one.
_TOLERANCE = 0.02


def open_source(init_from: Predictor | str | os.PathLike[str]) -> Predictor:
    if isinstance(init_from, Predictor):
        return init_from
    try:
        return load(init_from)
    except InputError as error:
        raise InputError(f"{named('init_from')}: {error}") from error


def inherited_from(source: Predictor) -> Values:
    """Returns the default settings that give a new run the same model as `source`."""
    model, origin = parts_of(source)
    settings = origin.settings
    inherited: Values = {"n": model.spec.n, "variable_length": model.spec.variable_length}
    inherited |= {"trials": 0, "matched_by_name": True}
    # Only a built-in task is inherited. A user's task cannot be rebuilt from its name, so it must
    # be passed again.
    if settings.get("task") in TASKS and not settings.get("dataset"):
        inherited["task"] = settings["task"]
    if "kind" not in settings and settings["model"] in model_names():
        stored = vars(read_config(origin.config)[0].model)
        network = {k: v for k, v in stored.items() if k not in _OF_TRAINING}
        if isinstance(model, VariantModel):
            network["attention"] = model.variant
        return inherited | network | {"model": settings["model"]}
    # The source's model cannot be rebuilt from settings, so take its Flax module and train that as
    # if the user had passed it as `model`.
    module = source.model.module if isinstance(source.model, ScaledModule) else source.model
    return inherited | {"model": module if callable(module) else settings["model"]}


def scaled_like(
    source: Predictor, task: ArrayTask | ListTask, choices: Values
) -> tuple[ArrayTask | ListTask, Values]:
    """Makes the new task scale its data and order its columns as the source did.

    It returns the updated task, and the settings for scaling and column order that the new run
    inherits. The source's scaling is not reused if the user's `choices` change any of the scaling
    settings.
    """
    model, origin = parts_of(source)
    names = SCALINGS if isinstance(task, ArrayTask) else STANDARDIZATIONS
    defaults = {name: origin.settings.get(name, False) for name in names}
    kept = all(choices.get(name, value) == value for name, value in defaults.items())
    if isinstance(task, ArrayTask):
        defaults["column_order"] = _column_order(model.spec, task.stored.settings)
    return dataclasses.replace(task, source=model.spec if kept else None, memo={}), defaults


def fine_tuning_defaults(preset: Values, inherited: Values, found: Symmetries) -> Values:
    """Returns the default settings for fine-tuning.

    The learning rate is lower than the preset's. A symmetry, such as scale equivariance, stays
    built into the model only if the source had it built in and the new task has it too. No symmetry
    is added, because enforcing a new one would change the function that the source's weights
    compute.
    """
    offered, had = (SymmetrySettings.of(values).built_in for values in (preset, inherited))
    changes: Values = offered.shared_with(had)._asdict()
    changes["learning_rate"] = _LEARNING_RATE_FACTOR * Recipe.of(preset).learning_rate
    if "use_bias" in inherited and found.scale_symmetry != EQUIVARIANT:
        changes["use_bias"] = inherited["use_bias"] or preset.get("use_bias", True)
    return preset | inherited | changes


def starting_params(source: Predictor, model: Model, config: Config) -> tuple[Params, list[str]]:
    """Adapts the source's weights to the new model.

    It returns the weights, and the paths of any parameters that had to be reinitialised.

    The weights are adapted as follows:

    - A bias that the source lacks starts at zero, so the model computes the same function as
      before.
    - If the source has a class or target column of the same name as one of the new model's, its
      output weights are copied to that class or column.
    - The first Dense layer is reinitialised if the number of input features has changed.
    - The last Dense layer is reinitialised if the two models have no class or target column in
      common.
    """
    fresh, afresh = jax.device_get(model.init(jax.random.key(config.run.seed))), []
    old_model = parts_of(source)[0]
    params = jax.device_get(old_model.packed(source.variables))
    head = _matched_head(old_model, params, model) if config.values.get("matched_by_name") else {}
    given, start = by_path(params) | dict(head), {}
    for path, new in by_path(fresh).items():
        *modules, leaf = path.split(".")
        old = given.pop(path, np.zeros_like(new) if leaf == "bias" else None)
        is_at_an_end = modules[-1:] in (["encoder"], ["decoder"], ["readout"])
        if old is not None and old.shape == new.shape:
            start[path] = old.astype(new.dtype)
        elif path in head if old is None else is_at_an_end:
            afresh.append(path)
            start[path] = new
        else:
            has = f"no {path}" if old is None else f"a {path} of {old.shape}, not {new.shape}"
            raise _misfit(has, old_model, model)
    if given:
        raise _misfit(f"a {min(given)}, for which there is no place", old_model, model)
    return from_paths(start, fresh), afresh


def _misfit(has: str, source: Model, model: Model) -> InputError:
    return InputError(
        f"{named('init_from')}: its weights do not fit this run's model, as it has {has}; "
        f"keep its model, sizes and length{_column_changes(source.spec, model.spec)}"
    )


def _column_order(source: InputSpec, facts: Values) -> tuple[int, ...] | None:
    """Returns the order in which to feed the new table's columns to the source's network.

    Entry i is the index of the column that goes to the network's input i. The result is None if no
    column has moved, or if the number of columns has changed.

    Columns are matched by name. A column whose name the source does not know takes the place of one
    of the source's columns that the new table lacks.
    """
    old, new = _network_columns(source), facts["columns"]
    if len(old) != len(new):
        return None
    order = places_in(new, old)
    order[order < 0] = [place for place, name in enumerate(new) if name not in old]
    if (order == np.arange(len(new))).all():
        return None
    if not facts["in_features"] and (facts["variable_length"] or not facts["per_example"]):
        # Here each column is one position in a list, so reordering the columns would change the
        # task itself.
        raise InputError(f"{named('init_from')}: put the columns in its order, {', '.join(old)}")
    return tuple(order.tolist())


def _column_changes(source: InputSpec, spec: InputSpec) -> str:
    """Returns a sentence on the columns that were added or dropped, or "" if none were."""
    old, new = _network_columns(source), _network_columns(spec)
    changes = [f"adds {name!r}" for name in new if name not in old]
    changes += [f"lacks {name!r}" for name in old if name not in new]
    return f". The new table {' and '.join(changes[:5])}" if old and new and changes else ""


def _matched_head(source: Model, params: Params, model: Model) -> Mapping[str, np.ndarray | None]:
    """Rearranges the source's last layer to match the new model's outputs.

    It returns a dict from each of that layer's parameter paths to the rearranged array.

    Classes and target columns are matched by name. A class that the source lacks gets the mean of
    the weights of the classes that both models have, so that it never has the top logit at first.
    If the models have no class or column in common, every path maps to None, which means that its
    array must be reinitialised.
    """
    places, count = answer_places(source.spec, model.spec), len(source.spec.answer_names)
    if places is None:
        return {}
    kept, arrays = places[places >= 0], by_path(params)
    has_answer_axis = source.spec.answer_shape == (count,)
    paths = _head_paths(source, params, count) if has_answer_axis else []
    if not kept.size:
        return dict.fromkeys(paths)
    if not paths and len(places) == count and (kept != np.flatnonzero(places >= 0)).any():
        raise InputError(
            f"{named('init_from')}: it has no last layer in which to reorder its answers; give "
            f"them in its order, {', '.join(map(str, source.spec.answer_names))}"
        )

    def matched(array: np.ndarray) -> np.ndarray:
        by_answer = array.reshape(*array.shape[:-1], -1, count)
        mean = by_answer[..., kept].mean(axis=-1, keepdims=True)
        # The weights of a new regression output start at zero, so that at first its prediction
        # comes from the linear skip connection alone.
        chosen = np.where(places < 0, mean if model.spec.num_classes else 0, by_answer[..., places])
        return chosen.reshape(*array.shape[:-1], -1)

    return {path: matched(arrays[path]) for path in paths}


def _head_paths(model: Model, params: Params, count: int) -> list[str]:
    """Returns the parameter paths of the last layer, which in a user's module may have any name.

    The last layer is found by experiment. If the arrays of the last layer are shifted cyclically
    along their last axis, the model's `count` outputs shift in the same way. The result is empty if
    no layer behaves like that.
    """
    arrays, layers = by_path(params), collections.defaultdict(list)
    for path, array in arrays.items():
        if array.ndim and array.shape[-1] % count == 0:
            layers[path.rpartition(".")[0]].append(path)
    # Besides trying each layer alone, try shifting all the arrays whose last axis has size `count`
    # together. That finds the end of a module in which a normalisation layer follows the last Dense
    # layer.
    as_wide = [path for path, array in arrays.items() if array.shape[-1:] == (count,)]

    def rotated(array: np.ndarray) -> np.ndarray:
        return np.roll(array.reshape(-1, count), 1, axis=-1).reshape(array.shape)

    def outputs(changed: Mapping[str, np.ndarray]) -> np.ndarray:
        return model.predict(from_paths(arrays | dict(changed), params), model.spec.example())

    for paths in [*layers.values(), as_wide]:
        # Probe with random weights, since the trained weights may give two outputs the same value.
        # Keep the weights positive, in case one of the arrays is a variance.
        probe = {k: abs(v) for k, v in random_like({path: arrays[path] for path in paths}).items()}
        before, after = outputs(probe), outputs({k: rotated(v) for k, v in probe.items()})
        spread = np.abs(rotated(before) - before).max()
        if paths and np.abs(rotated(before) - after).max() < _TOLERANCE * spread:
            return paths
    return []


def _network_columns(spec: InputSpec) -> list[str]:
    """Returns the names of the columns in the order in which the network reads them."""
    columns = getattr(spec, "columns", None) or ()
    return [columns[place] for place in getattr(spec, "column_order", None) or range(len(columns))]
