"""Trains a sweep's runs in groups.

The runs of a group share one compiled program, and train at the same time so as to keep all the
devices busy.
"""

import collections
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator

import jax

from posjax.config.process import Options
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement
from posjax.errors import RunError, describe
from posjax.models.base import exact_float32
from posjax.models.objective import Objective
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import Plan
from posjax.sweeps.running import Failures, train_groups
from posjax.sweeps.table import Entry
from posjax.training.loop import Programs
from posjax.training.preparation.memory import replicas_that_fit
from posjax.training.preparation.resolve import Request
from posjax.training.preparation.setup import prepare
from posjax.training.restarts import trainers_of
from posjax.training.run import Run
from posjax.types import Array, Params, Tree

# The most runs that one GPU or TPU trains at once. A single small model would leave most of it
# idle. A CPU device takes only one run, which is enough to keep it busy.
_RUNS_PER_ACCELERATOR = 8
_logger = logging.getLogger(__name__)

Group = dict[Entry, Run]


def share_of(plan: Plan, worker: int = 0, num_workers: int = 1) -> Plan:
    """Returns the part of a plan that one worker trains, with a single entry for each run.

    A *worker* is one of `num_workers` independent processes that share the sweep. The runs are
    assigned to the workers round-robin. Finished runs are assigned too, so a worker's share does
    not change as the sweep proceeds.
    """
    firsts: dict[str, Entry] = {}
    for entry in plan:
        firsts.setdefault(entry.run, entry)
    return {entry: plan[entry] for entry in list(firsts.values())[worker::num_workers]}


def make_runs(
    folder: SweepFolder,
    plan: Plan,
    options: Options,
    worker: int = 0,
    num_workers: int = 1,
    announce: Callable[[list[Entry]], None] = lambda group: None,
) -> None:
    """Trains this worker's unfinished runs, and calls `announce` before each group of them.

    A run that fails does not stop the others. If any did, this raises RunError at the end.
    """
    share = share_of(plan, worker, num_workers)
    to_do = {entry: run for entry, run in share.items() if run.status == "to do"}
    digest = zlib.crc32("".join(entry.run for entry in to_do).encode())
    check_agreement(lambda: {"the digest of the runs to make": digest})
    made_here = [entry for entry, run in plan.items() if run.status != "imported"]
    hosts.on_process_zero(folder.write_plan, made_here, worker)
    failed: list[str] = []
    in_progress: dict[Run, Entry] = {}

    def fail(entry: Entry, error: Exception | None) -> None:
        failed.append(entry.run)
        if hosts.is_process_zero() and error:
            _logger.warning("%s failed: %s", entry.command or entry.run, describe(error))

    def prepared(entries: list[Entry]) -> Iterator[tuple[Entry, Run]]:
        for entry in entries:
            try:
                request = Request.of(plan[entry].choices, options)
                run = prepare(request, options, folder.run(entry.run).name)
            except Exception as error:  # Whatever goes wrong with one run, the others can finish.
                check_agreement({"the error": describe(error)}.copy)
                fail(entry, error)
            else:
                check_agreement(run.shared_facts)
                yield entry, run

    def groups() -> Iterator[tuple[list[Run], Programs]]:
        for entries in _by_settings(to_do):
            jax.clear_caches()  # Otherwise compiled programs pile up over hundreds of runs.
            programs: dict[str, Programs] = {}
            for loss, group in _groups(prepared(entries)):
                announce(list(group))
                in_progress.update({run: entry for entry, run in group.items()})
                yield list(group.values()), programs.setdefault(loss, collections.defaultdict(dict))

    def ended(run: Run, failures: Failures) -> None:
        entry = in_progress.pop(run)
        if run in failures.errors:
            fail(entry, failures.errors[run])

    train_groups(groups(), ended)
    if failed:
        raise RunError(f"{len(failed)} of {len(to_do)} runs failed: {', '.join(failed)}")


def _by_settings(plan: Plan) -> Iterable[list[Entry]]:
    """Groups the runs that differ only in their seed, their data and their learning rate.

    Under the "plateau" schedule, the runs of a group must also have the same learning rate.
    """
    alike = collections.defaultdict(list)
    for entry, run in plan.items():
        free = dict.fromkeys(["seed", "task", "dataset", "dataset_checksum"])
        if run.config.recipe.schedule != "plateau":
            free["learning_rate"] = None
        alike[json.dumps([run.config.values | free, run.module_fields], sort_keys=True)].append(
            entry
        )
    return alike.values()


def _groups(runs: Iterator[tuple[Entry, Run]]) -> Iterator[tuple[str, Group]]:
    """Divides runs with the same settings into groups that can share a compiled training step.

    Runs with the same settings may still have tasks that differ in the loss function or in the
    shapes of the data. So each run's loss is lowered to StableHLO text, and runs are grouped only
    if their texts and data shapes are equal. Each group is yielded with that text, which identifies
    its program.
    """
    max_group_size = jax.device_count() * (
        1 if jax.default_backend() == "cpu" else _RUNS_PER_ACCELERATOR
    )
    losses: dict[object, tuple[str, int]] = {}
    filling: dict[str, Group] = collections.defaultdict(dict)
    for entry, run in runs:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(run.data[0]))
        if (task := (run.config.run.task, run.config.task.dataset_checksum, shapes)) not in losses:
            trainers = trainers_of(run.objective, run.search)
            programs = (_loss_program(each.objective, run) for each in trainers)
            losses[task] = f"{shapes}{''.join(programs)}", replicas_that_fit(run, max_group_size)
        loss, size = losses[task]
        filling[loss][entry] = run
        if len(filling[loss]) >= size:
            yield loss, filling.pop(loss)
    yield from filling.items()


def _loss_program(objective: Objective, run: Run) -> str:
    """Returns the text of the lowered program for the training loss, including its constants."""

    def training_loss(params: Params, batch: Tree, key: Array, step: Array) -> Array:
        loss = objective.loss(objective.model.fold(params), batch, key, step)
        return objective.regularised(loss, params, step)

    with exact_float32():
        batch = objective.training_arrays(run.data[0].train.rows(slice(2)))
        arguments = objective.model.param_shapes(), batch, jax.random.key(0), 0
        return jax.jit(training_loss, keep_unused=True).lower(*arguments).as_text()
