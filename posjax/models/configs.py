"""What a run is: a task, a kind of model and a recipe, each with its own settings."""

import dataclasses
import difflib
from typing import Any

from etils import epath

from posjax.errors import InputError, named
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.model import Model
from posjax.models.table import KINDS, kind_for
from posjax.optim.recipe import Recipe
from posjax.runs.config import UNUSED, stored_form
from posjax.settings import Settings, setting
from posjax.tasks.table import TASKS
from posjax.tasks.task import Task
from posjax.types import Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    task: str | None = setting("a built-in task, or module:function for your own", default=None)
    model: str = setting("the kind of network", default="positional")
    preset: str = setting("the recipe that the rest override", "fast", choices=("fast", "paper"))
    seed: int = setting("seeds the data, its order and the weights", 0, between=(0, 2**31 - 1))
    num_seeds: int = setting("consecutive seeds to train at once", between=(1, 1024), default=1)

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)


@dataclasses.dataclass(frozen=True)
class Config:
    """Two runs whose `stored` forms are equal are the same run.

    Attributes:
        task: with its settings.
        network: the settings of `kind`.
        implied: settings of other kinds that the recipe gives a value all the same.
    """

    run: RunSettings
    task: Task
    kind: ModelKind
    network: Any
    recipe: Recipe
    implied: Values

    @property
    def own_values(self) -> Values:
        groups = (self.run, self.task.settings, self.network, self.recipe)
        return {name: value for group in groups for name, value in vars(group).items()}

    @property
    def stored(self) -> Values:
        return stored_form(self.own_values | self.implied)

    def build(self, folder: epath.Path | None = None) -> Model:
        return self.kind.build(Blueprint(self.run.model, self.network, self.task.form, folder))


def setting_groups() -> list[type[Settings]]:
    """Every dataclass that some run takes settings from."""
    of_tasks = (task.Settings for task in TASKS.values())
    return [RunSettings, *of_tasks, *(kind.settings for kind in KINDS), Recipe]


def make_config(task: Task, /, **choices: object) -> Config:
    """The preset's settings, with these choices in place of its own."""
    run = RunSettings.of(choices | {"task": task.name})
    kind = kind_for(run.model, task)
    if run.preset not in kind.presets:
        model = named("model", run.model)
        raise InputError(f"{named('preset', run.preset)}: has no recipe for {model}; use fast")
    chosen: Values = choices | vars(run)
    for group in (task.Settings, kind.settings, Recipe):
        chosen |= group.checked(choices)
    facts = task.stored.settings if task.stored else {}
    defaults = kind.presets[run.preset](chosen | facts, task)
    config = _assemble(task, kind, defaults | chosen | facts, defaults)
    config.task.settings.check_sampling(sampled=task.stored is None)

    wished = vars(task.Settings.of(defaults | facts | chosen))
    for name, value in choices.items():
        if name in facts and wished.get(name, value) != config.stored[name]:
            raise InputError(
                f"{named(name, value)}: the data fixes it at {config.stored[name]}; drop it"
            )
        if name not in config.own_values:
            _refuse_unless_moot(name, value, config)
    return config


def stored_config(stored: Values) -> Config:
    """From a `config.json`. It imports no user's task, so its task has no examples."""
    values = stored_form(stored)
    try:
        task = TASKS.get(values["task"]) or Task(name=values["task"])
        config = _assemble(task, kind_for(values["model"], task), values, values)
        if unknown := config.implied.keys() - UNUSED.keys():
            raise InputError(f"unknown setting {min(unknown)}")
    except (KeyError, TypeError, InputError) as error:
        raise InputError(
            f"config.json is not that of a training run that this posjax knows ({error})"
        ) from error
    return config


def _assemble(task: Task, kind: ModelKind, values: Values, defaults: Values) -> Config:
    groups = (task.with_settings(values), kind, kind.settings.of(values), Recipe.of(values))
    config = Config(RunSettings.of(values), *groups, implied={})
    own = config.own_values
    return dataclasses.replace(config, implied={k: v for k, v in defaults.items() if k not in own})


def _refuse_unless_moot(name: str, value: object, config: Config) -> None:
    """Another kind's setting is let through only with the value that is stored for it anyway."""
    known = {field.name for group in setting_groups() for field in dataclasses.fields(group)}
    if name not in known:
        (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise InputError(f"{named(name)}: unknown setting (nearest: {named(nearest)})")
    if name not in config.stored or value != config.stored[name]:
        raise InputError(
            f"{named(name, value)}: does not apply to {named('task', config.run.task)} "
            f"{named('model', config.run.model)}; drop it"
        )
