"""From grids to the runs that a sweep must make, and those that its folder already has."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from posjax.config.process import Options
from posjax.config.run import run_flags
from posjax.config.schema import Config, name_prefix
from posjax.distributed import hosts
from posjax.errors import InputError, named, show
from posjax.models.registry import read_config
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.labels import StoredRun, custom_entries
from posjax.sweeps.studies import CUSTOM, STUDIES, Grid
from posjax.sweeps.table import Entry
from posjax.tasks.registry import TASKS
from posjax.training.resolve import Request
from posjax.types import Json, Values

_MOST_RUNS = 10_000
_Stored = Mapping[str, tuple[Values, Json]]  # Each folder's settings, and its config.


class Planned(NamedTuple):
    """A run of a sweep. An imported one has its scores in `results.csv`, and needs no folder."""

    choices: Values
    config: Config
    status: Literal["to do", "finished", "imported"]


Plan = dict[Entry, Planned]


def make_plan(
    grids: Sequence[Grid], seeds: Iterable[int], folder: SweepFolder, options: Options
) -> Plan:
    """Checks every run before any is trained. Seeds vary slowest, so a part has whole curves."""
    seeds = _values(named("seeds"), seeds)
    points = [(grid, point) for grid in grids for point in _points(grid, len(seeds))]
    configs, finished, listed = hosts.json_from_process_zero(
        hosts.on_process_zero(_survey, folder, grids[0].study != CUSTOM) or ({}, [], [])
    )
    imported = {entry.place: entry for entry in itertools.starmap(Entry, listed)}
    stored = {name: (read_config(config)[0].values, config) for name, config in configs.items()}
    by_seed: list[Plan] = [{} for _ in seeds]
    first_choices: dict[tuple, Values] = {}
    for grid, point in points:
        unseeded = Request.of(point, options)
        defaults = unseeded.resolve().values  # Once for all seeds, as it may probe the task.
        code = defaults["task"], defaults["model"], defaults["dataset_checksum"]
        _check_same_code(point, first_choices.setdefault(code, point), defaults)
        for seed, part in zip(seeds, by_seed, strict=True):
            request = dataclasses.replace(unseeded, choices=unseeded.choices | {"seed": seed})
            today = request.resolve(defaults)
            name, config = _locate(request, today, stored)
            value = point.get(STUDIES[grid.study].setting or "") if grid.study != CUSTOM else None
            place = grid.study, grid.recipe, config.run.task or "", grid.variant, value
            entry = Entry(*place, config.run.seed, name, _command(point, request, config, today))
            run = Planned(point | {"seed": config.run.seed}, config, "to do")
            # Custom code may have changed since its run, which only opening the run can tell.
            if name in finished and config.run.task in TASKS and request.module is None:
                run = run._replace(status="finished")
            elif name not in stored and entry.place in imported:
                entry, run = imported[entry.place], run._replace(status="imported")
            part[entry] = run
    return _labelled({entry: run for part in by_seed for entry, run in part.items()})


def _points(grid: Grid, seeds: int) -> Iterator[Values]:
    if not isinstance(grid.axes, Mapping):
        raise InputError(f"{named('grid', grid.axes)}: must be a dict from settings to lists")
    for name in [*grid.axes, *grid.fixed]:
        if name in ("seed", "num_seeds"):
            raise InputError(f"{name}: a sweep makes a run for each of {named('seeds')}; use that")
        if name in vars(Options()):
            raise InputError(f"{named('grid')}: {name} changes no run's result; drop it")
        if name in grid.axes and name in grid.fixed:
            raise InputError(f"{named(name)}: is in {named('grid')} too; drop one")
    axes = {name: _values(f"{named('grid')}: {name}", given) for name, given in grid.axes.items()}
    if (count := seeds * math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise InputError(f"{named('grid')}: makes {count:,} runs, and the limit is {_MOST_RUNS:,}")
    for values in itertools.product(*axes.values()):
        yield grid.fixed | dict(zip(axes, values, strict=True))


def _values(what: str, given: object) -> list:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"{what} must be a list of values, and is {given!r}")
    if not (values := list(itertools.islice(given, _MOST_RUNS + 1))):
        raise InputError(f"{what} is empty, and must have a value")
    return values


def _survey(folder: SweepFolder, imports: bool) -> tuple[dict[str, Json], list[str], list[Entry]]:
    runs = folder.stored_runs()
    finished = [name for name, run in runs.items() if run.results]
    configs = {name: run.config.stored for name, run in runs.items()}
    return configs, finished, folder.imported() if imports else []


def _locate(request: Request, today: Config, stored: _Stored) -> tuple[str, Config]:
    """Returns the folder and the config of the stored run that the request means, or new ones."""
    if today.name not in stored:
        prefix = name_prefix(today.run.task, today.run.model)
        chosen = today.stored["chosen"] | {"dataset": None}
        for name, (settings, config) in stored.items():
            # This is much quicker than `continuing`, and rules out nearly all of a large folder.
            agrees = all(v is None or settings.get(k) == v for k, v in chosen.items())
            if agrees and name.startswith(prefix) and (same := request.continuing(config)):
                return name, same
    return today.name, today


def _check_same_code(one: Values, other: Values, settings: Values) -> None:
    """A config only names custom code, so one name must mean one function or module."""
    for name in ("task", "model"):
        first, second = one.get(name), other.get(name)
        if first is not second and not (isinstance(first, str) and isinstance(second, str)):
            raise InputError(
                f"{named('grid')}: two values of {name} are both called "
                f"{settings[name] or 'arrays'}, so their runs could not be told apart; "
                "give each a name or a workdir of its own"
            )


def _command(point: Values, request: Request, config: Config, today: Config) -> str:
    """Spells out the choices, the preset, and any default that has changed since the run began."""
    names = {*run_flags(), *request.choices}
    values = {name: value for name, value in config.values.items() if name in names}
    flags: Values = {}
    changed = {name: values[name] for name in (*request.choices, "preset")}
    while changed:  # One choice may move other defaults, as the preset does.
        flags |= changed
        if today != config:
            today = dataclasses.replace(request, choices=flags).resolve()
        made = today.values | flags
        changed = {name: value for name, value in values.items() if made.get(name) != value}
    by_name = all(isinstance(point.get(name, ""), str) for name in ("task", "model"))
    if not by_name or None in flags.values():
        return ""
    return " ".join(["posjax run", *itertools.starmap(_flag, flags.items())])


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"--{name}={shlex.quote(show(value))}"


def _labelled(plan: Plan) -> Plan:
    """A study names its curves, and those of a custom grid follow from how its runs differ."""
    runs = {e.run: StoredRun(run.config) for e, run in plan.items() if e.study == CUSTOM}
    labelled = {entry.place: entry for entry in custom_entries(runs)}
    return {labelled.get(e.place, e)._replace(command=e.command): run for e, run in plan.items()}
