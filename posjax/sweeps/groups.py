"""Making a plan's runs, in groups that fill the devices and share one compiled program."""

import collections
import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence

import jax

from posjax.config.process import Options
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement
from posjax.errors import RunError, describe
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import Entry, Planned
from posjax.tasks.registry import TASKS
from posjax.training.loop import exact_float32, train
from posjax.training.memory import members_that_fit
from posjax.training.run import Run
from posjax.training.setup import prepare
from posjax.training.step import Programs

_RUNS_AN_ACCELERATOR = 8  # One of these models leaves most of it idle, but keeps a CPU core busy.
_logger = logging.getLogger(__name__)

Plan = Mapping[Entry, Planned]


def still_to_make(folder: SweepFolder, plan: Plan, entries: Sequence[Entry]) -> list[Entry]:
    """Those of `entries` that the lead finds unfinished, on every host."""
    digest = zlib.crc32("".join(entry.run for entry in entries).encode())
    check_agreement(lambda: {"the digest of the runs to make": digest})

    def unfinished() -> list[bool]:
        finished = folder.outcomes(entries).finished
        # A user's code may have changed since its run, which only opening the run can tell.
        return [
            entry not in finished
            or (_has_own_code(plan[entry]) and folder.run(entry.run).path.exists())
            for entry in entries
        ]

    waiting = hosts.json_from_process_zero(hosts.on_process_zero(unfinished) or [])
    return [entry for entry, waits in zip(entries, waiting, strict=True) if waits]


def make_runs(folder: SweepFolder, plan: Plan, options: Options) -> Iterator[list[Entry]]:
    """Yields each group before it trains. Raises RunError at the end, if any run failed."""
    failed: list[Entry] = []

    def fail(entry: Entry, error: Exception | None) -> None:
        failed.append(entry)
        if hosts.is_process_zero() and error:
            _logger.warning("%s failed: %s", entry.command or entry.run, describe(error))

    def opened(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Run]]:
        for entry in entries:
            try:
                job, data = prepare(plan[entry].choices, options)
                with exact_float32():
                    run = Run(job, data, folder.run(entry.run).name, options)
                    _ = run.members  # It may call the user's function again.
            except Exception as error:  # Whatever one run meets, the others may still finish.
                check_agreement({"the error": describe(error)}.copy)
                fail(entry, error)
            else:
                check_agreement(run.shared_facts)
                yield entry, run

    for entries in _by_settings(plan):
        programs: dict[str, Programs] = collections.defaultdict(dict)
        for loss, group in _groups(opened(entries), options):
            yield list(group)
            try:
                with exact_float32():
                    train(list(group.values()), programs[loss])
            except Exception as error:
                if jax.process_count() > 1:  # The hosts may no longer be in step.
                    raise
                for run in group.values():
                    if run.log.results is None:
                        run.failed, run.error = True, run.error or error
            for entry, run in group.items():
                if run.failed:
                    fail(entry, run.error)
        jax.clear_caches()  # Or compiled programs pile up over hundreds of runs.
    if failed:
        names = ", ".join(entry.run for entry in failed)
        hosts.on_process_zero(
            _raise, RunError(f"{len(failed)} of {len(plan)} runs failed: {names}")
        )


def _by_settings(plan: Plan) -> list[list[Entry]]:
    """Runs that differ only in their seed, their examples and their rate."""
    alike = collections.defaultdict(list)
    for entry, (_, config) in plan.items():
        free = ["seed", "task", "dataset", "dataset_checksum"]
        free += ["learning_rate"] * (config.recipe.schedule != "plateau")
        alike[json.dumps(config.stored | dict.fromkeys(free), sort_keys=True)].append(entry)
    return list(alike.values())


def _groups(
    runs: Iterator[tuple[Entry, Run]], options: Options
) -> Iterator[tuple[str, dict[Entry, Run]]]:
    """Of runs with like settings, by their loss: a task may bring its own, or other shapes."""
    most = jax.device_count() * (1 if jax.default_backend() == "cpu" else _RUNS_AN_ACCELERATOR)
    losses: dict[object, str] = {}
    sizes: dict[str, int] = {}
    filling: dict[str, dict[Entry, Run]] = collections.defaultdict(dict)
    for entry, run in runs:
        examples, stored = run.members[0].examples, run.job.config.stored
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(examples))
        task = stored["task"], stored["dataset_checksum"], shapes
        if task not in losses:
            with exact_float32():
                losses[task] = "".join(leg.job.loss_program(examples) for leg in run.job.legs)
        if (loss := losses[task]) not in sizes:
            sizes[loss] = members_that_fit(run.job, options, most)
        filling[loss][entry] = run
        if len(filling[loss]) == sizes[loss]:
            yield loss, filling.pop(loss)
    yield from filling.items()


def _has_own_code(planned: Planned) -> bool:
    return planned.config.task.name not in TASKS or planned.config.module is not None


def _raise(error: Exception) -> None:
    raise error
