"""A user's own grid: a run for each seed and each combination of some settings' values."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping

from posjax.config.process import Options
from posjax.errors import InputError, named
from posjax.models.configs import Config, make_config
from posjax.storage.config import run_name
from posjax.sweeps.own_runs import own_entries
from posjax.sweeps.plans import Entry, Planned, command_of
from posjax.training.setup import task_of, with_checksum
from posjax.types import Values

_MOST_RUNS = 10_000


def plan_grid(
    grid: Mapping[str, Iterable[object]], seeds: Iterable[int], fixed: Values, options: Options
) -> dict[Entry, Planned]:
    """Each entry with its run. Every combination is checked before any is trained."""
    axes, seeds = _axes(grid, fixed), _values(named("seeds"), seeds)
    if (count := len(seeds) * math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise InputError(f"{named('grid')}: makes {count:,} runs, and the limit is {_MOST_RUNS:,}")
    points: dict[str, Planned] = {}
    for values in itertools.product(*axes.values()):
        choices = fixed | dict(zip(axes, values, strict=True))
        point = Planned(choices, _config(choices, options))
        _check_same(point, points.setdefault(run_name(point.config.stored), point))

    runs: dict[str, Planned] = {}
    for seed, (choices, config) in itertools.product(seeds, points.values()):
        seeded = dataclasses.replace(config, run=dataclasses.replace(config.run, seed=seed))
        runs[run_name(seeded.stored)] = Planned(choices | {"seed": seeded.run.seed}, seeded)
    entries = own_entries({name: config.stored for name, (_, config) in runs.items()})
    return {e._replace(command=command_of(runs[e.run].choices)): runs[e.run] for e in entries}


def _axes(grid: Mapping[str, Iterable[object]], fixed: Values) -> dict[str, list]:
    if not isinstance(grid, Mapping):
        raise InputError(f"{named('grid', grid)}: must be a dict from settings to lists of values")
    for name in [*grid, *fixed]:
        if name in ("seed", "num_seeds"):
            raise InputError(f"{name}: a sweep makes a run for each of {named('seeds')}; use that")
        if name in vars(Options()):
            raise InputError(f"{named('grid')}: {name} changes no run's result; drop it")
        if name in grid and name in fixed:
            raise InputError(f"{named(name)}: is in {named('grid')} too; drop one")
    return {name: _values(f"{named('grid')}: {name}", values) for name, values in grid.items()}


def _values(what: str, given: object) -> list:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"{what} must be a list of values, and is {given!r}")
    if not (values := list(itertools.islice(given, _MOST_RUNS + 1))):
        raise InputError(f"{what} is empty, and must have a value")
    return values


def _config(choices: Values, options: Options) -> Config:
    config = make_config(task_of(choices, options), **choices)
    return with_checksum(config, config.task.stored.read()) if config.task.stored else config


def _check_same(one: Planned, other: Planned) -> None:
    """They have one folder. A config only names a user's code, so that must be the same too."""
    for name in ("task", "model"):
        first, second = one.choices.get(name), other.choices.get(name)
        if first is not second and not (isinstance(first, str) and isinstance(second, str)):
            raise InputError(
                f"{named('grid')}: two values of {name} are both called "
                f"{one.config.stored[name] or 'arrays'}, so their runs would share a folder; "
                "give each a name or a workdir of its own"
            )
