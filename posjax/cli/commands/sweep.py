"""Makes the runs of your own grid, or of one of the paper's. The same command resumes it."""

import collections
import dataclasses
import itertools
import math
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import tqdm

from posjax.cli.flags import Flags
from posjax.config.fields import Settings, setting
from posjax.config.process import Cluster, Options
from posjax.distributed import hosts
from posjax.errors import InputError, named
from posjax.models.registry import is_pretrained
from posjax.reporting.tables import format_table
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.grids import plan_grid
from posjax.sweeps.groups import Plan, make_runs, still_to_make
from posjax.sweeps.plans import Entry, Request, estimated_seconds, make_plan
from posjax.types import Values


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
    flags.add_grid("NAME=VALUES: a setting, and values of it with commas between; may be repeated")
    flags.add_settings(Request)
    flags.add_config(without=("task", "model", "seed", "num_seeds", "preset", "steps"))
    for owner in (_Share, Options, Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    share, options = _Share(**flags.given(_Share)), Options(**flags.given(Options))
    cluster, folder = Cluster(**flags.given(Cluster)), SweepFolder(flags["workdir"])
    make, choices = _planner(flags, options)
    hosts.start(
        cluster,
        math.gcd(*choices.get("batch_size", ())),
        large_model=any(map(is_pretrained, choices.get("model", ()))),
    )
    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        plan = make()
        first_entries: dict[str, Entry] = {}
        for entry in plan:
            first_entries.setdefault(entry.run, entry)
        # Shares are cut from the whole plan, so they stay the same as runs finish.
        runs = list(first_entries.values())[share.worker :: share.num_workers]
        seconds = {e: estimated_seconds(plan[e].config) for e in still_to_make(folder, plan, runs)}
        _show_plan(runs, seconds)
        if not flags["dry_run"]:
            hosts.on_process_zero(folder.write_plan, plan, share.worker)
            _show_groups(make_runs(folder, {e: plan[e] for e in seconds}, options), seconds)
            _say(f"Done. Next: posjax report --workdir={shlex.quote(folder.name)}")


def _planner(flags: Flags, options: Options) -> tuple[Callable[[], Plan], Values]:
    """What makes the plan, and the values that settings take in it.

    A user's task may use JAX, so a grid is planned only once the devices are set up.
    """
    request, grid, fixed = Request(**flags.given(Request)), flags.grid(), flags.choices()
    if request.experiment is not None:
        if grid or fixed:
            raise InputError(
                f"{named('grid' if grid else min(fixed))}: the paper fixes the settings of "
                f"--experiment={request.experiment}; drop one of them"
            )
        plan = make_plan(request)
        stored = [config.stored for _, config in plan.values()]
        return lambda: plan, {name: [s[name] for s in stored] for name in ("batch_size", "model")}
    for name, values in {"task": request.tasks, "model": request.models}.items():
        if values and name in grid:
            raise InputError(f"--{name}s: {name} is in --grid too; drop one")
        grid |= {name: list(values)} if values else {}
    if not {"task", "dataset"} & (grid | fixed).keys():
        raise InputError("--experiment is required, or for your own grid --tasks or --dataset")
    fixed |= {k: v for k, v in flags.given(Request).items() if k in ("preset", "steps")}
    choices = {name: [value] for name, value in fixed.items()} | grid
    return lambda: plan_grid(grid, request.seeds, fixed, options), choices


def _show_plan(runs: Sequence[Entry], seconds: Mapping[Entry, float]) -> None:
    by_curve = collections.defaultdict(list)
    for entry in runs:
        by_curve[entry.study, entry.variant].append(entry)
    rows = [["study", "model", "runs", "to do", "time"]]
    for labels, entries in {**by_curve, ("all", ""): runs}.items():
        left = [seconds[entry] for entry in entries if entry in seconds]
        rows.append([*labels, str(len(entries)), str(len(left)), _clock(sum(left))])
    _say(format_table(rows))
    _say("Times are rough, for one CPU core, and leave out GPT-2.")


def _show_groups(groups: Iterable[list[Entry]], seconds: Mapping[Entry, float]) -> None:
    started, done, numbers = time.monotonic(), 0.0, itertools.count(1)
    for group in groups:
        lines = [f"[{next(numbers)}/{len(seconds)}] {entry.command}" for entry in group]
        if done:
            pace = (time.monotonic() - started) / done
            lines[-1] += f"  (about {_clock(pace * (sum(seconds.values()) - done))} left)"
        _say("\n".join(lines))
        done += sum(seconds[entry] for entry in group)


def _say(text: str) -> None:
    if hosts.is_process_zero():
        print(text, flush=True)


def _clock(seconds: float) -> str:
    return tqdm.tqdm.format_interval(seconds)
