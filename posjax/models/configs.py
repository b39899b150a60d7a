"""What a run is: a task, a kind of model and a recipe, each with its own settings."""

import dataclasses
import difflib
from typing import Any

import flax.linen as nn
import numpy as np
from etils import epath

from posjax.config.recipe import Recipe
from posjax.config.run import OF_A_RUN, RunSettings
from posjax.errors import InputError, named
from posjax.models import custom as own
from posjax.models.base import Model
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.registry import kind_for
from posjax.storage.config import UNUSED, stored_form
from posjax.tasks.base import Task
from posjax.tasks.registry import TASKS
from posjax.types import Values

_FINE_TUNING_RATE = 0.3  # Of the preset's peak, which would undo what the weights have learned.


@dataclasses.dataclass(frozen=True)
class Config:
    """Two runs whose `stored` forms are equal are the same run.

    Attributes:
        task: with its settings.
        network: the settings of `kind`.
        module: the user's own, if that is the model.
        implied: settings of other kinds that the recipe gives a value all the same.
    """

    run: RunSettings
    task: Task
    kind: ModelKind
    network: Any
    recipe: Recipe
    module: nn.Module | None = None
    implied: Values = dataclasses.field(default_factory=dict)

    @property
    def own_values(self) -> Values:
        groups = (self.run, self.task.settings, self.network, self.recipe)
        return {name: value for group in groups for name, value in vars(group).items()}

    @property
    def stored(self) -> Values:
        return stored_form(self.own_values | self.implied)

    def build(self, folder: epath.Path | None = None) -> Model:
        return self.kind.build(
            Blueprint(self.run.model, self.network, self.task.spec, folder, self.module)
        )


def make_config(task: Task, inherited: Values | None = None, /, **choices: Any) -> Config:
    """The preset's settings, with these choices in place of its own.

    `inherited` comes between the two. It has the settings of a model to start from.
    """
    inherited = inherited or {}
    given = (inherited | choices).get("model", RunSettings.model)
    model, module = (given, None) if isinstance(given, str) else (own.name_of(given), given)
    choices |= {"task": task.name, "model": model}
    run = RunSettings.of(choices)
    kind = kind_for(run.model, task, inherited | choices)
    if run.preset not in kind.presets:
        raise InputError(
            f"{named('preset', run.preset)}: has no recipe for {named('model', model)} on "
            f"{named('task', task.name)}; use fast"
        )
    chosen = choices | vars(run)
    for group in (task.Settings, kind.settings, Recipe):
        chosen = group.checked(inherited) | chosen | group.checked(choices)
    facts = task.facts(chosen)
    defaults = kind.presets[run.preset](chosen | facts, task)
    if inherited:
        chosen |= _for_fine_tuning(task, defaults, inherited, choices)
    config = _assemble(task, kind, defaults | chosen | facts, defaults, module)
    config.task.settings.check_sampling(sampled=task.stored is None)
    _check_choices(choices, facts, config)
    return config


def stored_config(stored: Values, module: nn.Module | None = None) -> Config:
    """From a `config.json`. It imports no user's task, so its task has no examples."""
    values = stored_form(stored)
    try:
        task = TASKS.get(values["task"]) or Task(name=values["task"])
        config = _assemble(task, kind_for(values["model"], task, values), values, values, module)
        if unknown := config.implied.keys() - UNUSED.keys():
            raise InputError(f"unknown setting {min(unknown)}")
    except (KeyError, TypeError, InputError) as error:
        raise InputError(
            f"config.json is not that of a training run that this posjax knows ({error})"
        ) from error
    # Its module may have moved, so the names need not match; what it computes must.
    if module is not None and own.name_of(module) and config.kind is not own.KIND:
        raise InputError(f"model: this run trained {values['model']!r}, not a module; drop it")
    return config


def _for_fine_tuning(task: Task, defaults: Values, inherited: Values, choices: Values) -> Values:
    """A model gains biases if the new task needs them, and the rate starts lower."""
    changes = {"learning_rate": _FINE_TUNING_RATE * Recipe.of(defaults).learning_rate}
    if "use_bias" in inherited and not task.scale_equivariant:
        changes["use_bias"] = inherited["use_bias"] or defaults.get("use_bias", True)
    return {name: value for name, value in changes.items() if name not in choices}


def _assemble(
    task: Task, kind: ModelKind, values: Values, defaults: Values, module: nn.Module | None
) -> Config:
    groups = (task.with_settings(values), kind, kind.settings.of(values), Recipe.of(values))
    config = Config(RunSettings.of(values), *groups, module)
    implied = {name: value for name, value in defaults.items() if name not in config.own_values}
    return dataclasses.replace(config, implied=implied)


def _check_choices(choices: Values, facts: Values, config: Config) -> None:
    """None may go unheeded. Another kind's setting passes only with the value stored for it."""
    groups = [*OF_A_RUN, config.task.Settings]
    known = {f.name for group in groups for f in dataclasses.fields(group) if f.metadata["help"]}
    outcome = UNUSED | config.stored
    wished = choices | vars(config.task.Settings.of(outcome | choices))
    for name, value in choices.items():
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise InputError(f"{named(name)}: unknown setting (nearest: {named(nearest)})")
        if name in outcome and np.array_equal(wished[name], outcome[name]):
            continue
        if name in facts:
            cause = f"the {'data' if config.task.stored else 'task'} fixes it at {outcome[name]}"
            raise InputError(f"{named(name, value)}: {cause}; drop it")
        if name not in config.own_values:
            task = f"{named('task', config.run.task)} " * bool(config.run.task)
            raise InputError(
                f"{named(name, value)}: does not apply to {task}"
                f"{named('model', config.run.model)}; drop it"
            )
