"""Prepares a run for training: finds its folder and config, and builds its model and data."""

import contextlib
import logging
from typing import NamedTuple

from posjax.config.process import Options
from posjax.config.schema import Config, differences, name_prefix
from posjax.distributed import hosts
from posjax.errors import InputError, named
from posjax.kinds import kind_for
from posjax.models.base import Model, exact_float32
from posjax.models.objective import Objective
from posjax.models.search import Search
from posjax.storage.checkpoints import Checkpoints
from posjax.storage.folder import RunFolder
from posjax.storage.state import TrainState
from posjax.storage.store import Damaged
from posjax.training.preparation.memory import check_memory
from posjax.training.preparation.resolve import Request
from posjax.training.run import Folder, Run
from posjax.training.trials import trials_of
from posjax.types import Json, Params

_logger = logging.getLogger(__name__)


class NamedRunIn(NamedTuple):
    """A `workdir` argument that names only the parent folder.

    The run goes in a subfolder of `parent`, whose name is derived from the run's config.
    """

    parent: str


def prepare(request: Request, options: Options, workdir: Folder | NamedRunIn | None = None) -> Run:
    """Builds a run and samples each seed's examples.

    It also checks the model, the test lengths and the memory, so that bad input fails before
    training.
    """
    config, folder = locate(request, workdir)
    start, afresh = request.start(config)
    for path in afresh:
        _logger.warning("%s has another shape for this task, so it starts afresh", path)
    objective, search = build_training(request, config, start)
    model = objective.model
    # Compute the model's fingerprint (its outputs on a fixed input) before anything else calls the
    # model. If a user's module is faulty, this is the call that gives the clearest error message.
    _ = model.fingerprint
    lengths = config.values.get("lengths", ())
    _check_lengths(model, [(named("lengths", lengths), length) for length in lengths])
    check_memory(config, objective, search, options)
    data = [objective.task.splits(seed) for seed in config.run.seeds]
    tests = data[0].held_out.items()
    _check_lengths(model, [(name, model.spec.size_of(examples.inputs)) for name, examples in tests])
    with exact_float32():
        return Run(config, objective, search, data, start, options, folder)


def build_training(
    request: Request, config: Config, start: Params = None
) -> tuple[Objective, Search | None]:
    task = request.task.with_settings(config.values)
    kind = kind_for(task, config.values)
    model = request.build_model(config, task)
    objective = kind.objective(model, task, config.model, config.recipe)
    return objective, (kind.search or trials_of)(objective, start)


def locate(request: Request, workdir: Folder | NamedRunIn | None) -> tuple[Config, Folder | None]:
    """Returns the config and the folder to use for a request.

    If `workdir` holds a run that the request resumes, they are that run's. Otherwise they describe
    a new run, whose config has the current defaults.
    """
    found = hosts.json_from_process_zero(hosts.on_process_zero(_stored_configs, request, workdir))
    continued = {name: request.continuing(stored) for name, stored in (found or {}).items()}
    same = {name: config for name, config in continued.items() if config}
    try:
        today = request.resolve()
    except InputError:
        if not same:
            raise
        today = next(iter(same.values()))
    if not same:
        if isinstance(workdir, NamedRunIn):
            return today, f"{workdir.parent}/{today.name}"
        return today, workdir
    folder = min(same, key=lambda name: same[name] != today)
    if changed := differences(same[folder].values, today.values):
        _logger.info(
            "%s keeps the defaults that it began with (%s); another %s gets today's",
            folder,
            "; ".join(changed),
            named("workdir"),
        )
    return same[folder], folder


def _stored_configs(request: Request, workdir: Folder | NamedRunIn | None) -> dict[str, Json]:
    """Returns the config of each stored run that the request might resume, keyed by folder."""
    if workdir is None:
        return {}
    if not isinstance(workdir, NamedRunIn):
        folder = RunFolder(workdir)
        config = _config_in(folder)
        return {folder.name: config} if config else {}
    prefix, configs = name_prefix(request.task.name, request.model), {}
    names = sorted({file.split("/")[0] for file in RunFolder(workdir.parent).glob(f"{prefix}*/*")})
    for folder in (RunFolder(f"{workdir.parent}/{name}") for name in names):
        with contextlib.suppress(InputError):  # A newer posjax wrote it, so it is not this run.
            configs[folder.name] = _config_in(folder)
    return {name: config for name, config in configs.items() if config}


def _config_in(folder: RunFolder) -> Json | None:
    """Returns the folder's config, from `config.json` or, if that is lost, from a checkpoint."""
    if not folder.names():
        return None
    with contextlib.suppress(Damaged):
        return folder.read_config()
    checkpoint, _ = Checkpoints(folder).newest(TrainState(None), {})
    return checkpoint.notes.get("config") if checkpoint else None


def _check_lengths(model: Model, tests: list[tuple[str, int]]) -> None:
    for name, length in tests:
        try:
            model.check_length(length, in_a_test=True)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
