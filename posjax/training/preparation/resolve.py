"""Resolves a user's choices into a full config.

A choice is a setting that the user gave explicitly. Every other setting gets its default here, in
the same way for `posjax run`, `fit` and `sweep`.
"""

import dataclasses
import difflib
import functools
import os
from collections.abc import Callable
from typing import Self

from posjax.config.presets import Problem, default_preset
from posjax.config.process import Options
from posjax.config.recipe import Recipe
from posjax.config.run import RunSettings, run_flags
from posjax.config.schema import Config, differences
from posjax.config.symmetry import Standardization, Symmetries
from posjax.config.tasks import SCALINGS, STANDARDIZATIONS
from posjax.errors import InputError, named
from posjax.kinds import build_model, kind_for, read_config
from posjax.models import custom
from posjax.models.base import Model
from posjax.models.kind import ModelKind
from posjax.models.variant import Variant, is_custom, read_variant
from posjax.predictor import Predictor, parts_of
from posjax.tasks.arrays.task import ArrayTask
from posjax.tasks.base import BaseTask
from posjax.tasks.custom import Task
from posjax.tasks.examples import Examples
from posjax.tasks.io.opening import dataset_task
from posjax.tasks.lists.task import ListTask
from posjax.tasks.registry import TASKS, find_task
from posjax.training.preparation import warm_start
from posjax.trees import checksum
from posjax.types import Array, Json, Module, Params, Values

TaskLike = str | BaseTask | Callable[[Array], Array] | tuple[Array, Array] | None
InitFrom = Predictor | str | os.PathLike[str] | None

_OF_OWN_DATA = ("holdout", "label_smoothing", *SCALINGS)
_NAMES = ("labels", "columns", "target_columns", "transitions")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of one call of `fit`, before defaults are applied.

    Attributes:
        choices: the settings that the user gave. If the user passed the task or the model as a
            Python object, this dict holds only the object's name.
        module: the user's Flax module, if that is the model.
        source: the `init_from` predictor, whose weights to start from.
        inherited: the settings taken over from `source`. They override the preset's defaults, and
            are in turn overridden by `choices`.
        variant: the attention layer to use in place of the built-in layer. It is the layer that the
            user chose, or else the layer of `source`. None means the built-in layer.
    """

    task: BaseTask
    choices: Values
    module: Module | None = None
    source: Predictor | None = None
    inherited: Values = dataclasses.field(default_factory=dict)
    variant: Variant | None = None
    _found: list[Symmetries] = dataclasses.field(default_factory=list, init=False, compare=False)

    @classmethod
    def of(cls, choices: Values, options: Options, init_from: InitFrom = None) -> Self:
        """Builds a request from the keywords of `fit`, and loads its task and `init_from`."""
        source = None if init_from is None else warm_start.open_source(init_from)
        inherited = {} if source is None else warm_start.inherited_from(source)
        choices = {k: v for k, v in choices.items() if v is not None or k not in ("task", "preset")}
        if "task" not in choices and choices.get("dataset") is None:
            choices["task"] = inherited.get("task")
        task = _task_of(choices, options)
        if source is not None and isinstance(task, ArrayTask | ListTask):
            task, scalings = warm_start.scaled_like(source, task, choices)
            inherited |= scalings
        model = (inherited | choices).get("model", RunSettings.model)
        module = None if isinstance(model, str) else model
        names = {"task": task.name, "model": model if module is None else custom.name_of(module)}
        if variant := _variant_of(choices, inherited):
            names["attention"] = variant.name
        inherited, choices = (
            values | {name: names[name] for name in names.keys() & values.keys()}
            for values in (inherited, choices)
        )
        return cls(task, choices, module, source, inherited, variant)

    @property
    def model(self) -> str:
        return (self.inherited | self.choices).get("model", RunSettings.model)

    def resolve(self, defaults: Values | None = None) -> Config:
        """Returns the config: the preset's settings, overridden by the user's choices.

        When resuming, `defaults` holds the stored run's settings, which replace the preset.
        """
        task, asked = self.task, self.inherited | self.choices
        asked |= {"task": task.name, "model": self.model}
        kind = kind_for(task, (defaults or {}) | asked | RunSettings.checked(asked))
        for group in (RunSettings, task.Settings, kind.settings, Recipe):
            asked |= group.checked(asked)
        facts = task.facts(asked)
        if defaults is None:
            defaults = self._defaults(kind, asked | facts)
        facts = facts | task.sizes(defaults | asked)
        # An older stored run did not record its labels or column names, so it resumes without them.
        facts |= {k: None for k in _NAMES if defaults.get(k, ()) is None and k in facts}
        # The dataset's path and the checksums of the dataset and of the initial weights must
        # describe what this request loads. So do not take them from `defaults`, which may be a
        # stored run's.
        origins = dict.fromkeys(("dataset", "dataset_checksum", "init_checksum"))
        chosen = {name: asked[name] for name in ("task", "model", *self.choices)}
        values = defaults | origins | chosen | facts
        config = Config(
            RunSettings.of(values),
            task.Settings.of(values),
            kind.settings.of(values),
            Recipe.of(values),
            chosen=frozenset(self.choices),
        )
        kind.check_task(task.with_settings(config.values))
        config.task.check_sampling(sampled=task.stored is None)
        self._check_choices_apply(config, facts)
        if self.source is None:
            return config
        run = dataclasses.replace(config.run, init_checksum=checksum(self.start(config)[0]))
        return dataclasses.replace(config, run=run)

    def continuing(self, stored: Json) -> Config | None:
        """Returns the stored run's config if this request would resume that run, and else None.

        The request resumes the run if two conditions hold:

        1. Every setting that the request gives has the same value as in the stored run.
        2. If the user gave a setting when starting the run but leaves it out now, the stored value
           equals the setting's current default.

        All other settings keep their stored values, even if the presets have changed since the run
        began.
        """
        try:
            before, _ = read_config(stored)
            config = self.resolve(defaults=before.values)
            today = self.resolve().values if before.chosen - self.choices.keys() else {}
        except InputError:
            return None
        dropped = {name: today.get(name) for name in before.chosen - self.choices.keys()}
        if differences(before.values, config.values | dropped):
            return None
        return dataclasses.replace(config, chosen=before.chosen)

    def build_model(self, config: Config, task: BaseTask) -> Model:
        """Builds the run's model.

        If the `init_from` predictor has an architecture that a search chose, the new model gets the
        same architecture.
        """
        architecture = None if self.source is None else parts_of(self.source)[0].architecture
        return build_model(config, task, self.module, None, self.variant, architecture)

    def start(self, config: Config) -> tuple[Params, list[str]]:
        """Returns the initial weights from `init_from`, or None if there is no `init_from`.

        The second result lists the paths of any parameters that had to be reinitialised.
        """
        if self.source is None:
            return None, []
        model = self.build_model(config, self.task)
        return warm_start.starting_params(self.source, model, config)

    def _defaults(self, kind: ModelKind, given: Values) -> Values:
        name = given.get("preset", default_preset(kind.presets, self.model))
        if name not in kind.presets:
            raise InputError(
                f"{named('preset', name)}: has no recipe for {named('model', self.model)} on "
                f"{named('task', self.task.name)}; use fast"
            )
        traits = [field.name for field in dataclasses.fields(Problem) if field.type is bool]
        of_task = {trait: bool(getattr(self.task, trait, False)) for trait in traits}

        # Build the task lazily, since some tasks need settings that only the preset supplies.
        task = functools.cache(lambda: self.task.with_settings(given))

        def find_symmetries() -> Symmetries:
            # Cache the task's symmetries, because `resolve` is called again for each stored run
            # that this request might resume.
            if not self._found:
                self._found.append(task().find_symmetries())
            return self._found[0]

        def standardization(laws: Symmetries) -> Standardization:
            return task().standardization(laws)

        problem = Problem(self.model, given, find_symmetries, standardization, **of_task)
        preset = {"preset": name} | kind.presets[name](problem)
        if self.source is None:
            return preset
        return warm_start.fine_tuning_defaults(preset, self.inherited, problem.found)

    def _check_choices_apply(self, config: Config, facts: Values) -> None:
        """Raises InputError for a choice that is unknown, has no effect or contradicts the task."""
        known = {
            *run_flags(),
            *(f.name for f in dataclasses.fields(config.task) if f.metadata["help"]),
        }
        requested = vars(self.task.Settings.of(config.values | self.choices))
        for name, value in self.choices.items():
            if name not in known:
                (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
                raise InputError(f"{named(name)}: unknown setting (nearest: {named(nearest)})")
            if name not in config.values:
                raise InputError(f"{named(name, value)}: {_why_unused(config)}")
            is_of_lists = name in STANDARDIZATIONS and isinstance(self.task, ListTask)
            if name in _OF_OWN_DATA and value and not (self.task.has_own_data or is_of_lists):
                raise InputError(f"{named(name, value)}: applies only to arrays of your own")
            if name in facts and name in requested and requested[name] != config.values[name]:
                fixer = "data" if self.task.stored else "task"
                raise InputError(
                    f"{named(name, value)}: the {fixer} fixes it at {config.values[name]}; drop it"
                )


def _variant_of(choices: Values, inherited: Values) -> Variant | None:
    attention = choices.get("attention", inherited.get("attention"))
    # A custom attention layer is loaded by importing its name. Never do that for a name that came
    # from a stored run, because the user did not ask to run that code.
    if "attention" not in choices and isinstance(attention, str) and is_custom(attention):
        raise InputError(
            f"{named('init_from')}: it was trained with your own layer, {attention}; "
            f"pass that as {named('attention')} too"
        )
    return None if attention is None else read_variant(attention)


def _why_unused(config: Config) -> str:
    picks = [name for name in ("task", "model", "block") if config.values.get(name)]
    return f"does not apply to {' '.join(named(k, config.values[k]) for k in picks)}; drop it"


def _task_of(choices: Values, options: Options) -> BaseTask:
    """Returns the task that the user chose.

    If the task has stored examples, such as arrays or a dataset, they are read now, because their
    checksum is part of the config.
    """
    task = _find_task(choices, options)
    if task.stored is None:
        return task
    splits = task.stored.read()
    facts = task.stored.settings | {"dataset_checksum": checksum(splits.map(Examples.in_float32))}
    stored = task.stored._replace(settings=facts, read=lambda: splits)
    return dataclasses.replace(task, stored=stored)


def _find_task(choices: Values, options: Options) -> BaseTask:
    task = choices.get("task")
    if choices.get("dataset") is not None:
        if not isinstance(task, str | None):
            raise InputError("task and dataset: both give the examples; drop one")
        return dataset_task(choices, options.max_memory_gb)
    for name in ("input_feature", "target_feature"):
        if choices.get(name, run_flags()[name].default) != run_flags()[name].default:
            raise InputError(f"{named(name, choices[name])}: must be given with {named('dataset')}")
    if isinstance(task, BaseTask):
        return task
    if isinstance(task, str):
        return find_task(task)
    if callable(task):
        return Task.from_function(task)
    if isinstance(task, tuple | list) and len(task) == 2:
        about_targets = {k: choices[k] for k in ("num_classes", "per_example") if k in choices}
        return Task.from_arrays(*task, **about_targets)
    if task is None:
        raise InputError(
            f"{named('task')} is required: one of {', '.join(TASKS)}, or module:function"
        )
    raise InputError(
        f"task: got {type(task).__name__}; must be a name, a function, a pair (x, y) or a Task"
    )
