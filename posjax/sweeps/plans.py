"""Turns grids into a plan, which lists a sweep's runs and says which of them are already done."""

import collections
import dataclasses
import itertools
import json
import logging
import math
import shlex
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from posjax.config.process import Options
from posjax.config.run import run_flags
from posjax.config.schema import Config, name_prefix
from posjax.distributed import hosts
from posjax.errors import InputError, named, show
from posjax.kinds import read_config
from posjax.models.custom import fields_of
from posjax.models.variant import is_custom
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.labels import StoredRun, custom_entries
from posjax.sweeps.recipes import shared_recipe, with_choices
from posjax.sweeps.studies import CUSTOM, STUDIES, Grid
from posjax.sweeps.table import Entry
from posjax.tasks.registry import TASKS
from posjax.training.preparation.resolve import Request
from posjax.types import Json, Values

_MAX_RUNS = 10_000
_FIELDS_MARK = "-fields-"  # In a folder's name, it comes before the digest of a module's fields.
# The settings whose value may be the user's own code. Each maps to the advice that an error message
# gives if two different values of that setting have the same name.
_ADVICE_ON_NAMES = {
    "task": "give each a name or a workdir of its own",
    "model": "keep what differs in a field that is a number or text, or use a workdir for each",
    "attention": "give each a name of its own, or set a number or text with functools.partial",
}
_logger = logging.getLogger(__name__)


class Planned(NamedTuple):
    """One run of a sweep.

    Attributes:
        choices: the keywords with which `fit` would make this run.
        status: whether the run still needs training. An "imported" run does not, because its scores
            are in a `results.csv` that was copied from another folder.
        module_fields: the fields of the user's module, if that is the model.
    """

    choices: Values
    config: Config
    status: Literal["to do", "finished", "imported"]
    module_fields: Values | None = None


Plan = dict[Entry, Planned]


class _Point(NamedTuple):
    """One combination of a grid's values.

    `choices` holds it as keywords for `fit`, and `request` holds the `Request` built from them.
    """

    grid: Grid
    choices: Values
    request: Request


class _StoredRuns:
    """What a sweep's folder already holds. Process 0 reads it, and shares it with all hosts."""

    def __init__(self, folder: SweepFolder, with_imported: bool) -> None:
        survey = hosts.on_process_zero(_survey, folder, with_imported) or {}
        found = hosts.json_from_process_zero(survey)
        self.configs: dict[str, Json] = found["configs"]
        self.finished = set(found["finished"])
        self.imported = {e.place: e for e in itertools.starmap(Entry, found["imported"])}
        self._comparing_models = set(found["comparing_models"])
        self._module_fields: dict[str, Values | None] = found["module_fields"]
        self._settings = {name: read_config(c)[0].values for name, c in self.configs.items()}

    def locate(self, request: Request, today: Config, fields: Values | None) -> tuple[str, Config]:
        """Returns the folder and config of the stored run that matches a request, or new ones.

        `today` is the request's config under the current defaults. If the matching run was started
        under older defaults, the returned config keeps those older values. `fields` holds the
        fields of the request's module, if it has one.
        """
        new_name = today.name
        if fields is not None:  # The config names only the module's class.
            digest = zlib.crc32(json.dumps(fields, sort_keys=True).encode())
            new_name += f"{_FIELDS_MARK}{digest:08x}"
        if new_name in self.configs:
            return new_name, today
        prefix = name_prefix(today.run.task, today.run.model)
        chosen = today.stored["chosen"] | {"dataset": None}
        for name, settings in self._settings.items():
            # Check the name and the chosen settings first. These checks are much quicker than
            # `Request.continuing`, and rule out most of the runs in a large folder.
            agrees = all(v is None or settings.get(k) == v for k, v in chosen.items())
            may_match = agrees and name.startswith(prefix) and self._may_have_fields(name, fields)
            if may_match and (config := request.continuing(self.configs[name])):
                self._module_fields[name] = fields  # No other module may now match this folder.
                return name, config
        return new_name, today

    def began_without(self, shared: Values, request: Request, seeds: Sequence[int]) -> bool:
        """Returns whether this run is already stored, and was started without `shared` settings.

        `shared` holds the settings that `shared_recipe` adds so that all models train alike. A
        sweep that began without them trained each model with its own defaults, and must continue
        that way. Only the stored runs of sweeps that compare several models are considered.
        """
        if not (shared and self._comparing_models):
            return False
        defaults, fields = request.resolve().values, _module_fields(request)
        for seeded in (with_choices(request, {"seed": seed}) for seed in seeds):
            name, _ = self.locate(seeded, seeded.resolve(defaults), fields)
            is_stored = name in self._comparing_models and name in self.configs
            if is_stored and shared.keys().isdisjoint(self.configs[name]["chosen"]):
                return True
        return False

    def _may_have_fields(self, name: str, fields: Values | None) -> bool:
        stored = self._module_fields[name]
        if fields is None or stored == fields:
            return True
        # A folder from an earlier release may record no fields, or none of the nested ones.
        top_level = {field: value for field, value in fields.items() if "." not in field}
        return _FIELDS_MARK not in name and stored in (None, top_level)


def make_plan(
    grids: Sequence[Grid], seeds: Iterable[int], folder: SweepFolder, options: Options
) -> Plan:
    """Lists a sweep's runs, and checks the settings of all of them before any is trained.

    The runs are ordered by seed first. A half-finished sweep then has every point of each curve for
    some seeds, rather than all seeds for only some points.
    """
    seeds = _values(named("seeds"), seeds)
    combinations = [(grid, list(_combinations(grid, len(seeds)))) for grid in grids]
    stored = _StoredRuns(folder, with_imported=grids[0].study != CUSTOM)
    by_seed: list[Plan] = [{} for _ in seeds]
    first_with_names: dict[str, Values] = {}
    for grid, choices, unseeded in itertools.chain.from_iterable(
        _points(grid, of_grid, seeds, stored, options) for grid, of_grid in combinations
    ):
        # Resolve the defaults once for all seeds, because doing so may call the task's code.
        defaults = unseeded.resolve().values
        fields = _module_fields(unseeded)
        names = repr([fields, *map(defaults.get, (*_ADVICE_ON_NAMES, "dataset_checksum"))])
        _check_same_code(choices, first_with_names.setdefault(names, choices), defaults)
        has_custom_model = fields is not None or is_custom(defaults.get("attention"))
        for seed, part in zip(seeds, by_seed, strict=True):
            request = with_choices(unseeded, {"seed": seed})
            today = request.resolve(defaults)
            name, config = stored.locate(request, today, fields)
            value = choices.get(STUDIES[grid.study].setting or "") if grid.study != CUSTOM else None
            place = grid.study, grid.recipe, config.run.task or "", grid.variant, value
            entry = Entry(*place, config.run.seed, name, _command(choices, request, config, today))
            run = Planned(choices | {"seed": config.run.seed}, config, "to do", fields)
            # A run on the user's own code is never marked as finished here. The code may have been
            # edited since, and that is detected only when the run is opened.
            if name in stored.finished and config.run.task in TASKS and not has_custom_model:
                run = run._replace(status="finished")
            elif name not in stored.configs and entry.place in stored.imported:
                entry, run = stored.imported[entry.place], run._replace(status="imported")
            part[entry] = run
    return _labelled({entry: run for part in by_seed for entry, run in part.items()})


def _points(
    grid: Grid,
    combinations: list[Values],
    seeds: Sequence[int],
    stored: _StoredRuns,
    options: Options,
) -> Iterator[_Point]:
    """Builds a `Request` for each combination of values.

    If the grid compares models, the requests are also given common training settings by
    `shared_recipe`.
    """
    if "model" not in grid.axes:
        yield from (_Point(grid, each, Request.of(each, options)) for each in combinations)
        return
    requests = [Request.of(choices, options) for choices in combinations]
    # Group the combinations that differ only in their model. The key uses `id`, because some values
    # cannot be hashed.
    rivals = collections.defaultdict(list)
    for index, choices in enumerate(combinations):
        rivals[tuple(id(value) for name, value in choices.items() if name != "model")].append(index)
    shared: dict[int, Values] = {}
    for indices in rivals.values():
        shared.update(zip(indices, shared_recipe([requests[i] for i in indices]), strict=True))
    if any(stored.began_without(shared[i], request, seeds) for i, request in enumerate(requests)):
        _logger.warning(
            "this sweep began with each model's own recipe, and keeps them; in another %s all "
            "models get the same one",
            named("workdir"),
        )
        shared = {index: {} for index in shared}
    for index, request in enumerate(requests):
        yield _Point(
            grid, combinations[index] | shared[index], with_choices(request, shared[index])
        )


def _combinations(grid: Grid, num_seeds: int) -> Iterator[Values]:
    """Checks a grid, and yields its fixed settings with each combination of its values."""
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
    if (count := num_seeds * math.prod(map(len, axes.values()))) > _MAX_RUNS:
        raise InputError(f"{named('grid')}: makes {count:,} runs, and the limit is {_MAX_RUNS:,}")
    for values in itertools.product(*axes.values()):
        yield grid.fixed | dict(zip(axes, values, strict=True))


def _values(what: str, given: object) -> list:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"{what} must be a list of values, and is {given!r}")
    if not (values := list(itertools.islice(given, _MAX_RUNS + 1))):
        raise InputError(f"{what} is empty, and must have a value")
    return values


def _survey(folder: SweepFolder, with_imported: bool) -> Json:
    runs = folder.stored_runs()
    return {
        "configs": {name: run.config.stored for name, run in runs.items()},
        "module_fields": {name: run.module_fields for name, run in runs.items()},
        "finished": [name for name, run in runs.items() if run.results],
        "imported": folder.imported() if with_imported else [],
        "comparing_models": folder.runs_that_compare_models(),
    }


def _module_fields(request: Request) -> Values | None:
    return None if request.module is None else fields_of(request.module)


def _check_same_code(one: Values, other: Values, settings: Values) -> None:
    """Refuses two different functions or modules whose runs would be stored under one name."""
    for name, advice in _ADVICE_ON_NAMES.items():
        first, second = one.get(name), other.get(name)
        if first is not second and not (isinstance(first, str) and isinstance(second, str)):
            raise InputError(
                f"{named('grid')}: two values of {name} are both called "
                f"{settings.get(name) or 'arrays'}, so their runs could not be told apart; {advice}"
            )


def _command(choices: Values, request: Request, config: Config, today: Config) -> str:
    """Returns the `posjax run` command that trains this run by itself.

    The command has a flag for each of the user's choices, for the preset, and for any default that
    has changed since the run began. The result is "" if flags cannot describe the run, as when its
    task is a Python object.
    """
    names = {*run_flags(), *request.choices}
    values = {name: value for name, value in config.values.items() if name in names}
    flags: Values = {}
    changed = {name: values[name] for name in (*request.choices, "preset")}
    while changed:  # Giving one flag, such as the preset, may change the defaults of others.
        flags |= changed
        if today != config:
            today = dataclasses.replace(request, choices=flags).resolve()
        made = today.values | flags
        changed = {name: value for name, value in values.items() if made.get(name) != value}
    by_name = all(isinstance(choices.get(name, ""), str) for name in _ADVICE_ON_NAMES)
    if not by_name or None in flags.values():
        return ""
    return " ".join(["posjax run", *itertools.starmap(_flag, flags.items())])


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"--{name}={shlex.quote(show(value))}"


def _labelled(plan: Plan) -> Plan:
    """Labels each custom run by how it differs from the others.

    The entries of the paper's studies already have labels, and are left as they are.
    """
    runs = {
        entry.run: StoredRun(run.config, module_fields=run.module_fields)
        for entry, run in plan.items()
        if entry.study == CUSTOM
    }
    labelled = {entry.place: entry for entry in custom_entries(runs)}
    return {labelled.get(e.place, e)._replace(command=e.command): run for e, run in plan.items()}
