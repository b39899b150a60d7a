"""Makes the runs of one of the paper's experiments. The same command resumes it."""

import collections
import dataclasses
import logging
import math
import shlex
import time
from collections.abc import Mapping, Sequence

import jax
import tqdm

from posjax.cli.flags import Flags
from posjax.cluster import hosts
from posjax.errors import InputError, RunError, describe
from posjax.reporting.tables import format_table
from posjax.settings import Settings, setting
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import Entry, Planned, Request, estimated_seconds, make_plan
from posjax.tasks.table import TASKS
from posjax.training.fit import fit
from posjax.training.options import Options

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Share(Settings):
    num_workers: int = setting("processes that share the sweep", between=(1, 10**5), default=1)
    worker: int = setting("which of them this is, from 0", between=(0, 10**5), default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worker >= self.num_workers:
            raise InputError(
                f"--worker={self.worker}: must be below --num_workers={self.num_workers}"
            )


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "holds a folder for each run; local or gs://", required=True)
    flags.add("dry_run", bool, "show the plan, and write nothing")
    for owner in (Request, _Share, Options):
        flags.add_settings(owner)
    flags.add_settings(hosts.Cluster, ["cpu_devices", "compilation_cache"])
    flags.parse(arguments)
    share, options = _Share(**flags.given(_Share)), Options(**flags.given(Options))
    plan = make_plan(Request(**flags.given(Request)))
    hosts.start(
        hosts.Cluster(**flags.given(hosts.Cluster)),
        math.gcd(*(config.recipe.batch_size for _, config in plan.values())),
        large_model=any(config.kind.pretrained for _, config in plan.values()),
    )
    folder = SweepFolder(flags["workdir"])

    first_entries: dict[str, Entry] = {}
    for entry in plan:
        first_entries.setdefault(entry.run, entry)
    # Shares are cut from the whole plan, so they stay the same as runs finish.
    runs = list(first_entries.values())[share.worker :: share.num_workers]
    finished = folder.outcomes(runs).finished
    # A user's function may have changed since its run, which only `fit` can tell.
    waiting = [
        entry
        for entry in runs
        if entry not in finished
        or (entry.task not in TASKS and folder.run(entry.run).path.exists())
    ]
    seconds = {entry: estimated_seconds(plan[entry].config) for entry in waiting}
    _show_plan(runs, seconds)
    if not flags["dry_run"]:
        folder.write_plan(plan, share.worker)
        _make_runs(folder, plan, seconds, options)
        print(f"Done. Next: posjax report --workdir={shlex.quote(folder.name)}")


def _show_plan(runs: Sequence[Entry], seconds: Mapping[Entry, float]) -> None:
    by_curve = collections.defaultdict(list)
    for entry in runs:
        by_curve[entry.study, entry.variant].append(entry)
    rows = [["study", "model", "runs", "to do", "time"]]
    for labels, entries in {**by_curve, ("all", ""): runs}.items():
        left = [seconds[entry] for entry in entries if entry in seconds]
        rows.append([*labels, str(len(entries)), str(len(left)), _clock(sum(left))])
    print(format_table(rows))
    print("Times are rough, for one CPU core, and leave out GPT-2.", flush=True)


def _make_runs(
    folder: SweepFolder,
    plan: Mapping[Entry, Planned],
    seconds: Mapping[Entry, float],
    options: Options,
) -> None:
    """Raises RunError at the end, if any run failed."""
    failed, started, done = [], time.monotonic(), 0.0
    for number, entry in enumerate(seconds, start=1):
        line = f"[{number}/{len(seconds)}] {entry.command}"
        if done:
            pace = (time.monotonic() - started) / done
            line += f"  (about {_clock(pace * (sum(seconds.values()) - done))} left)"
        print(line, flush=True)
        try:
            fit(workdir=folder.run(entry.run).name, **plan[entry].choices, **vars(options))
        except Exception as error:  # Whatever one run meets, the others may still finish.
            _logger.warning("%s failed: %s", entry.run, describe(error))
            failed.append(entry.run)
        done += seconds[entry]
        jax.clear_caches()  # Or compiled programs pile up over hundreds of runs.
    if failed:
        raise RunError(f"{len(failed)} of {len(seconds)} runs failed: {', '.join(failed)}")


def _clock(seconds: float) -> str:
    return tqdm.tqdm.format_interval(seconds)
