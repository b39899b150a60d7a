"""Grids of settings, and the paper's experiments written as such grids.

A *study* is one figure of one of the paper's experiments. Each of its *variants*, such as a model,
is one curve in that figure. A *custom* run is one that belongs to no study, such as a run in a
user's own grid.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from posjax.config.models import ENCODINGS
from posjax.errors import InputError
from posjax.sweeps.recipes import COMMON_PRESET
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.registry import TASKS, canonical_name
from posjax.tasks.tokens.mixed_task import MIXED_TASKS
from posjax.types import Values

CUSTOM = "own"  # The value of `study` for runs that belong to no study.


class Grid(NamedTuple):
    """Describes one run for each combination of the values in `axes`.

    Attributes:
        axes: the values to try for each setting that varies.
        fixed: the settings that all the runs share.
        study: the study that the grid belongs to, or `CUSTOM` for a user's own grid.
        recipe: in a study, the name of the preset, followed by the number of steps if the user
            chose one, as in "fast-2000-steps".
        variant: in a study, the name of the curve to which these runs belong.
    """

    axes: Mapping[str, Iterable[object]]
    fixed: Values
    study: str = CUSTOM
    recipe: str = ""
    variant: str = ""


class Study(NamedTuple):
    """One figure of the paper. It has a run for each task, variant and value of `setting`.

    Attributes:
        experiment: the name that `--experiment` takes. An experiment may have several studies.
        variants: the settings of each curve, keyed by the name that `--models` takes.
        fixed: the settings that all the study's runs share. Most of them turn off features that
            posjax has and the paper does not.
        setting: the setting that varies along the x axis. If it is None, the x axis shows the scale
            of the test values.
        values: that setting's values in the paper.
        fast_values: a shorter list of values, which replaces `values` under any preset other than
            `paper`. If it is empty, `values` is always used.
        tests: the test sets to show, each in its own row of panels.
    """

    experiment: str
    title: str
    variants: Mapping[str, Values]
    fixed: Values
    tasks: Sequence[str] = tuple(LIST_TASKS)
    setting: str | None = None
    values: Sequence[int] = ()
    fast_values: Sequence[int] = ()
    tests: Sequence[str] = ("scale",)
    metric: str = "mse"


def _models(*names: str) -> dict[str, Values]:
    return {name: {"model": name} for name in names}


_AS_IN_THE_PAPER: Values = {"symmetries": False, "mixed_shapes": False}
_POSITIONAL: Values = {"model": "positional", "use_bias": True}
_BIAS_FREE: Values = {"model": "positional", "use_bias": False}
_MODELS = {"positional": _POSITIONAL, **_models("standard"), "bias_free": _BIAS_FREE}
_ENCODINGS = {name: _POSITIONAL | {"encoding": name} for name in ENCODINGS}
_ABLATIONS = _MODELS | {
    "positional_with_p": _POSITIONAL | {"positions_in_input": True},
    "standard_without_p": {"model": "standard", "positions_in_input": False},
    **_models("hybrid", "normalized"),
}
_AT_1_AND_3 = ("scale/1", "scale/3")
_KHOP = Study(
    "khop",
    "k-hop induction heads",
    _models("positional", "standard", "hybrid"),
    {"random_codes": False},
    tasks=("khop",),
    setting="num_layers",
    values=range(1, 9),
    fast_values=range(1, 7),
    tests=("test", "ood/skewed_letters", "ood/three_letters", "ood/unseen_letters"),
    metric="cross_entropy",
)
_MIXED = Study(
    "mixed",
    "Mixed-type input",
    _MODELS | _models("gpt2"),
    {"random_codes": False},
    tasks=tuple(MIXED_TASKS),
    tests=("seen_names", "unseen_names"),
)

STUDIES = {
    "scale": Study(
        "scale", "Error against scale", _MODELS | _models("rope", "normalized"), _AS_IN_THE_PAPER
    ),
    "samples": Study(
        "samples",
        "Error against training samples",
        _MODELS,
        _AS_IN_THE_PAPER,
        setting="train_samples",
        values=range(5000, 50_001, 5000),
        fast_values=(5000, 20_000, 50_000),
        tests=_AT_1_AND_3,
    ),
    "length": Study(
        "length",
        "Error against list length",
        _MODELS,
        _AS_IN_THE_PAPER,
        setting="n",
        values=(2, 4, 8, 16, 32),
        tests=_AT_1_AND_3,
    ),
    "variable_length": Study(
        "variable_length",
        "Lists of 1 to 8 values",
        _MODELS,
        _AS_IN_THE_PAPER | {"variable_length": True},
    ),
    "encodings": Study("encodings", "Positional encodings", _ENCODINGS, _AS_IN_THE_PAPER),
    "ablations": Study(
        "ablations", "What the attention and the input read", _ABLATIONS, _AS_IN_THE_PAPER
    ),
    "small_standard": Study(
        "ablations",
        "Small standard models",
        {f"standard_depth_{depth}": {"model": "standard", "num_layers": depth} for depth in (1, 4)},
        _AS_IN_THE_PAPER,
        setting="mlp_width",
        values=(2, 4, 8, 16),
        fast_values=(2, 16),
        tests=_AT_1_AND_3,
    ),
    "khop": _KHOP,
    "mixed": _MIXED,
    "khop_codes": _KHOP._replace(
        experiment="codes",
        title="k-hop with random codes",
        fixed={"random_codes": True},
        values=(3,),
        fast_values=(),
        tests=("test", "ood/unseen_letters"),
    ),
    "mixed_codes": _MIXED._replace(
        experiment="codes",
        title="Mixed-type input with random codes",
        variants=_MODELS,
        # A few prompts cause most of the error, so a stable mean needs many test samples.
        fixed={"random_codes": True, "eval_samples": 10_000},
    ),
}
EXPERIMENTS = tuple(dict.fromkeys(study.experiment for study in STUDIES.values()))


def grids_of(
    experiment: str, tasks: Sequence[str] = (), models: Sequence[str] = (), **chosen: object
) -> list[Grid]:
    """Returns the grids of an experiment.

    If `tasks` or `models` is not empty, only those tasks or models are included. The settings in
    `chosen` apply to every run.
    """
    fixed: Values = {"preset": COMMON_PRESET} | chosen
    tasks = [canonical_name(task) for task in tasks]
    recipe = fixed["preset"] + (f"-{fixed['steps']}-steps" if "steps" in fixed else "")
    studies = {name: s for name, s in STUDIES.items() if experiment in (s.experiment, "all")}
    _check_known("tasks", tasks, [t for s in studies.values() for t in _tasks_of(s, tasks)])
    _check_known("models", models, [name for s in studies.values() for name in s.variants])
    grids = []
    for name, study in studies.items():
        values = study.values if fixed["preset"] == "paper" else study.fast_values or study.values
        axes = {study.setting: values} if study.setting else {}
        grids += [
            Grid(axes, {"task": task, **flags, **study.fixed, **fixed}, name, recipe, variant)
            for task in _tasks_of(study, tasks)
            for variant, flags in study.variants.items()
            if task in (tasks or [task]) and variant in (models or [variant])
        ]
    if not grids:
        raise InputError("--tasks and --models: no experiment has these tasks with these models")
    return grids


def _tasks_of(study: Study, wanted: Sequence[str]) -> list[str]:
    """Returns the tasks that a study can run.

    A study of the paper's list tasks also accepts any task in `wanted` that is not built in.
    """
    custom = [task for task in wanted if task not in TASKS and study.tasks[0] in LIST_TASKS]
    return [*study.tasks, *custom]


def _check_known(flag: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        names = ", ".join(dict.fromkeys(known))
        raise InputError(f"--{flag}={unknown[0]}: for this experiment, must be one of {names}")
