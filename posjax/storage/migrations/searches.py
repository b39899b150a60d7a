"""Upgrades checkpoints in formats 1 and 2, for runs that make several attempts at a task.

The attempts are either the stages of a search for an algorithm, or the trials of a run with the
`trials` setting.

Format 2 stored the optimiser state of every stage, as zeros until the stage began, and gave each
stage a fixed range of steps. Format 1 supported only trials, and stored one trial at a time. In
both formats, a run that ended early set its step counter to the final step.
"""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import numpy as np
import optax
from flax import traverse_util

from posjax.config.recipe import Recipe
from posjax.config.schema import settings_of
from posjax.optim.recipe import make_optimizer
from posjax.storage.migrations.format_1 import upgraded_config
from posjax.storage.migrations.networks import chose_a_network, chosen_network
from posjax.storage.state import Arrays, Best, SearchState, TrainState, Weights
from posjax.trees import by_path, unstack
from posjax.types import Array, Json, Params, Tree, Values

_TRIALS_SHARE = 0.7
_EXACT_ON_LISTS, _EXACT_ON_GRAPHS = 1e-6, 1e-10
_MOST_STEPS = {"max_plus_2": 1000, "max_plus_3": 1200, "max_times_4": 2500, "max_plus_5": 2000}
_MOST_STEPS_ON_NUMBERS = {"small": 4000, "small_with_inner_loop": 2500}
_MOST_STEPS_ON_CLASSES = {"small": 600, "small_with_inner_loop": 300}
_RECURRENCE_RECIPE: Values = {"optimizer": "adam", "schedule": "linear", "weight_decay": 0.0}


class StoredParts(Protocol):
    """Reads the parts of one checkpoint. The keys of `checksums` are the parts' names."""

    @property
    def step(self) -> int: ...

    @property
    def checksums(self) -> dict[str, int]: ...

    def unverified(self, name: str) -> Arrays: ...

    def verified(self, name: str, shapes: Tree = None) -> Tree: ...


class _AllStages(NamedTuple):
    error: Array
    stages: dict[str, TrainState]


class _BestTrial(NamedTuple):
    error: Array
    params: Params


def upgraded_notes(notes: Json, step: int, config: Json) -> Json:
    """Converts `Checkpoint.notes` to the current format.

    `config` is the run's config, or an empty dict if the caller does not know it.
    """
    if "config" in notes:
        notes = notes | {"config": upgraded_config(notes["config"])}
    if "finished" in notes:
        return notes
    recipe = (config or notes.get("config", {})).get("recipe", {})
    notes = notes | {"finished": step == recipe.get("steps")}
    if notes["finished"] and "history" in notes:
        notes["steps_taken"] = notes["history"][-1]["step"] if notes["history"] else 0
    return notes


def upgraded_search(stored: StoredParts, like: TrainState, config: Json) -> SearchState | None:
    """Converts a search's checkpoint from an older format. Returns None if the run had no search.

    Args:
        stored: the checkpoint.
        like: the shapes of the parts that the caller wants. If `like.optimizer` is None, the caller
            is not resuming training, so only each seed's best weights are read.
        config: the run's config.
    """
    settings, to_resume = settings_of(config), like.optimizer is not None
    if "search" in stored.checksums and chose_a_network(settings):
        padded = traverse_util.unflatten_dict(stored.unverified("params"), sep=".")
        padded = stored.verified("params", padded)
        seeds = range(settings.get("num_seeds", 1))
        best = [chosen_network(unstack(padded, index), settings) for index in seeds]
        return _algorithm_search(stored, best, settings) if to_resume else SearchState(best, {})
    if not (to_resume and settings.get("trials")):
        return None
    if "search" in stored.checksums:
        one_restart = jax.eval_shape(_with_one_restart, like)
        shapes = _AllStages(np.zeros(settings["num_seeds"]), {"trial": one_restart})
        errors, stages = stored.verified("search", shapes)
        best_params = stored.verified("params", like.params)
        return _trials(best_params, errors, stages["trial"], stored.step, settings)
    if "best" in stored.checksums and "error" in stored.unverified("best"):
        return _trials_of_format_1(stored, like, settings)
    return None


def _algorithm_search(stored: StoredParts, best: list[Weights], settings: Values) -> SearchState:
    errors, stages = _all_stages(stored, settings)
    are_exact = errors < (_EXACT_ON_GRAPHS if "pairs" in stages else _EXACT_ON_LISTS)
    standings = [
        {"error": float(error), "exact": bool(is_exact)}
        for error, is_exact in zip(errors, are_exact, strict=True)
    ]
    name, first_step = _stage_at(stored.step, stages, settings)
    restarts = by_path(unstack(stages[name], ~are_exact))
    return SearchState(best, {"stage": name, "seeds": standings}, first_step, restarts)


def _stage_at(step: int, stages: dict[str, TrainState], settings: Values) -> tuple[str, int]:
    """Returns the stage that was under way at this step, and the step at which it began."""
    of_networks = _MOST_STEPS_ON_CLASSES if settings.get("num_classes") else _MOST_STEPS_ON_NUMBERS
    limits = _MOST_STEPS | of_networks | dict.fromkeys(("large", "pairs"), int(settings["steps"]))
    plan, first_step = [name for name in limits if name in stages], 0
    for index, name in enumerate(plan[:-1]):
        even_share = math.ceil((settings["steps"] - first_step) / (len(plan) - index))
        if step < first_step + (steps := min(limits[name], even_share)):
            return name, first_step
        first_step += steps
    return plan[-1], first_step


def _all_stages(stored: StoredParts, settings: Values) -> _AllStages:
    """Reads and verifies the checkpoint's "search" part.

    Its checksum depends on the tree structure of the optimiser states, so those are rebuilt first.
    """
    nested = traverse_util.unflatten_dict(stored.unverified("search"), sep=".")
    recipe, shapes = Recipe.of(settings), {}
    for name, stage in nested["stages"].items():
        changes = _RECURRENCE_RECIPE if name in _MOST_STEPS else {}
        shapes[name] = _state_shapes(stage["params"], dataclasses.replace(recipe, **changes))
    return stored.verified("search", _AllStages(nested["error"], shapes))


def _state_shapes(params: Params, recipe: Recipe) -> TrainState:
    """Returns the shapes of a training state. `params` has leading axes [seeds, restarts]."""

    def init(params: Params) -> TrainState:
        optimizer = make_optimizer(recipe, recipe.batch_size, recipe.learning_rate)
        best = Best(np.float32(0), np.int32(0), params) if recipe.patience else None
        return TrainState(params, optimizer.init(params), best)

    return jax.eval_shape(jax.vmap(jax.vmap(init)), params)


def _trials(
    best: Params, errors: Array, current: TrainState, step: int, settings: Values
) -> SearchState:
    trial, first_step = _trial_at(step, settings)
    weights = [Weights.of(unstack(best, index)) for index in range(len(errors))]
    position = {"trial": trial, "errors": errors.tolist()}
    return SearchState(weights, position, first_step, by_path(current))


def _trial_at(step: int, settings: Values) -> tuple[int, int]:
    """Returns the trial that was under way at this step, and the step at which it began."""
    length = int(_TRIALS_SHARE * settings["steps"] / settings["trials"])
    trial = min(step // length, settings["trials"])
    return trial, trial * length


def _trials_of_format_1(stored: StoredParts, like: TrainState, settings: Values) -> SearchState:
    params = stored.verified("params", like.params)
    best = stored.verified("best", _BestTrial(np.zeros(settings["num_seeds"]), like.params))
    optimizer = stored.verified("optimizer", like.optimizer)
    optimizer = _with_schedule_at(optimizer, stored.step - _trial_at(stored.step, settings)[1])
    current = _with_one_restart(TrainState(params, optimizer))
    best_params = params if stored.step == settings["steps"] else best.params
    return _trials(best_params, best.error, current, stored.step, settings)


def _with_one_restart(state: TrainState) -> TrainState:
    return jax.tree.map(lambda array: array[:, None], state)


def _with_schedule_at(optimizer: Tree, step: int) -> Tree:
    """Sets the step counter of the learning-rate schedule to `step`.

    Format 1 counted steps from the start of the run. They are now counted from the start of the
    trial.
    """

    def is_schedule(node: Tree) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    def moved(node: Tree) -> Tree:
        return node._replace(count=np.full_like(node.count, step)) if is_schedule(node) else node

    return jax.tree.map(moved, optimizer, is_leaf=is_schedule)
