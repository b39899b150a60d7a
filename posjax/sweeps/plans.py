"""Which runs a sweep makes, and about how long they take."""

import dataclasses
import itertools
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from posjax.config.fields import Settings, setting
from posjax.config.run import PRESETS
from posjax.errors import InputError, show
from posjax.models.configs import Config, make_config
from posjax.storage.config import run_name
from posjax.sweeps.studies import EXPERIMENTS, STUDIES, Study
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.registry import TASKS, canonical_name, find_task
from posjax.types import Values

# On one CPU core, this puts the presets within about twice their measured time.
_SECONDS_PER_ACTIVATION, _SECONDS_TO_COMPILE = 4e-9, 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(Settings):
    """A sweep, as its flags give it."""

    experiment: str | None = setting("one of the paper's", None, choices=(*EXPERIMENTS, "all"))
    tasks: tuple[str, ...] = setting("names, with commas between", default=())
    models: tuple[str, ...] = setting("names, or an experiment's variants", default=())
    seeds: tuple[int, ...] = setting("a run for each, with commas between", default=(0, 1, 2))
    preset: str = setting("the recipe of every run", choices=PRESETS, default="fast")
    steps: int | None = setting("in place of the preset's", between=(0, 10**9), default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seeds:
            raise InputError("--seeds is empty: must be whole numbers, like 0,1,2")


class Entry(NamedTuple):
    """A run's place in a figure. One run may have several.

    Attributes:
        recipe: the preset, and any steps given in its place.
        value: of the study's setting.
        run: the name of the run's folder, which ends in a digest of its config.
        command: makes the same run alone, if one is known.
    """

    study: str
    recipe: str
    task: str
    variant: str
    value: int | None
    seed: int
    run: str
    command: str


class Planned(NamedTuple):
    choices: Values
    config: Config


def make_plan(request: Request) -> dict[Entry, Planned]:
    """Each entry with its run. Seeds come last, so a part of a sweep has whole curves."""
    tasks = [canonical_name(task) for task in request.tasks]
    studies = {n: s for n, s in STUDIES.items() if request.experiment in (s.experiment, "all")}
    _check_known(
        "tasks", tasks, [t for s in studies.values() for t in (*s.tasks, *_tasks(s, tasks))]
    )
    _check_known("models", request.models, [name for s in studies.values() for name in s.variants])
    overrides = {} if request.steps is None else {"steps": request.steps}
    recipe = request.preset + ("" if request.steps is None else f"-{request.steps}-steps")

    plan = {}
    for seed, (name, study) in itertools.product(request.seeds, studies.items()):
        variants = [v for v in study.variants if v in (request.models or study.variants)]
        values = study.fast_values if request.preset != "paper" else ()
        for task, variant, value in itertools.product(
            _tasks(study, tasks), variants, values or study.values
        ):
            choices = {"task": task, **study.variants[variant]}
            choices |= {study.setting: value} if study.setting else {}
            choices |= {"preset": request.preset, **overrides, "seed": seed}
            config = make_config(find_task(task), **choices)
            place = (name, recipe, task, variant, value, seed)
            plan[Entry(*place, run_name(config.stored), command_of(choices))] = Planned(
                choices, config
            )
    if not plan:
        raise InputError("--tasks and --models: no experiment has these tasks with these models")
    return plan


def estimated_seconds(config: Config) -> float:
    """On one CPU core, roughly. Zero for a pretrained model, which would have to be fetched."""
    if config.kind.pretrained:
        return 0.0
    examples = config.recipe.steps * config.recipe.batch_size
    activations = examples * config.build().footprint.activation_floats
    return _SECONDS_TO_COMPILE + _SECONDS_PER_ACTIVATION * activations


def _tasks(study: Study, wanted: Sequence[str]) -> Sequence[str]:
    """A study of the five list tasks also takes a user's own."""
    takes_own = study.tasks[0] in LIST_TASKS
    chosen = [t for t in wanted if t in study.tasks or (takes_own and t not in TASKS)]
    return chosen if wanted else study.tasks


def _check_known(flag: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(
                f"--{flag}={name}: for this experiment, must be one of "
                + ", ".join(dict.fromkeys(known))
            )


def command_of(choices: Values) -> str:
    """Empty if no flag can say it, as for a function or a module that was given in Python."""
    if not all(isinstance(choices.get(name, ""), str) for name in ("task", "model")):
        return ""

    def flag(name: str, value: object) -> str:
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no{name}"
        return f"--{name}={shlex.quote(show(tuple(value) if isinstance(value, list) else value))}"

    return " ".join(["posjax run", *itertools.starmap(flag, choices.items())])
