"""Trains a grid of runs: your own, or one of the paper's. Repeat the command to resume it."""

import collections
import dataclasses
import itertools
import math
import shlex
import time
from collections.abc import Callable, Mapping, Sequence

import tqdm

from posjax.cli.flags import Flags
from posjax.config.fields import Settings, setting
from posjax.config.process import Cluster, Options
from posjax.distributed import hosts
from posjax.errors import InputError, named
from posjax.kinds import build_model, is_pretrained
from posjax.reporting.tables import format_table
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.groups import make_runs, share_of
from posjax.sweeps.plans import Plan, Planned, make_plan
from posjax.sweeps.studies import EXPERIMENTS, Grid, grids_of
from posjax.sweeps.table import Entry
from posjax.training.preparation.resolve import Request

# The two constants of `_estimated_seconds`. For runs with a preset's settings on one CPU core, its
# estimates are right to within about a factor of two.
_SECONDS_PER_ACTIVATION, _SECONDS_TO_COMPILE = 4e-9, 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sweep(Settings):
    experiment: str | None = setting(
        "one of the paper's experiments", None, choices=(*EXPERIMENTS, "all")
    )
    tasks: tuple[str, ...] = setting("task names, separated by commas", default=())
    models: tuple[str, ...] = setting("model names, or an experiment's variants", default=())
    seeds: tuple[int, ...] = setting(
        "seeds, separated by commas; each gets a run", default=(0, 1, 2)
    )
    num_workers: int = setting("processes that share the sweep", between=(1, 10**5), default=1)
    worker: int = setting("this process's index among the workers", between=(0, 10**5), default=0)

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
    flags.add_settings(_Sweep)
    flags.add_config(without=("task", "model", "seed", "num_seeds"))
    for owner in (Options, Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    sweep, options = _Sweep(**flags.given(_Sweep)), Options(**flags.given(Options))
    cluster, folder = Cluster(**flags.given(Cluster)), SweepFolder(flags["workdir"])
    grids = _grids(flags, sweep)
    large_model = any(map(is_pretrained, _values_of("model", grids)))
    hosts.start(cluster, math.gcd(*_values_of("batch_size", grids)), large_model=large_model)
    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        plan = make_plan(grids, sweep.seeds, folder, options)
        share = share_of(plan, sweep.worker, sweep.num_workers)
        to_do = {entry: run for entry, run in share.items() if run.status == "to do"}
        seconds = {entry: _estimated_seconds(run, options) for entry, run in to_do.items()}
        _show_plan(share, seconds)
        if not flags["dry_run"]:
            make_runs(folder, plan, options, sweep.worker, sweep.num_workers, _announcer(seconds))
            _say(f"Done. Next: posjax report --workdir={shlex.quote(folder.name)}")


def _grids(flags: Flags, sweep: _Sweep) -> list[Grid]:
    axes, fixed = flags.grid(), flags.choices()
    if sweep.experiment is not None:
        if others := ["grid"] if axes else sorted(fixed.keys() - {"preset", "steps"}):
            raise InputError(
                f"{named(others[0])}: the paper fixes the settings of "
                f"--experiment={sweep.experiment}; drop one of them"
            )
        return grids_of(sweep.experiment, sweep.tasks, sweep.models, **fixed)
    for name, values in {"task": sweep.tasks, "model": sweep.models}.items():
        if values and name in axes:
            raise InputError(f"--{name}s: {name} is in --grid too; drop one")
        axes |= {name: list(values)} if values else {}
    if not {"task", "dataset"} & (axes | fixed).keys():
        raise InputError("--experiment is required, or for your own grid --tasks or --dataset")
    return [Grid(axes, fixed)]


def _values_of(name: str, grids: Sequence[Grid]) -> list:
    """Returns every value that the grids give this setting, whether it is fixed or varied."""
    fixed = [grid.fixed[name] for grid in grids if name in grid.fixed]
    return fixed + [value for grid in grids for value in grid.axes.get(name, ())]


def _estimated_seconds(run: Planned, options: Options) -> float:
    """Roughly estimates a run's time on one CPU core.

    It returns zero for a pretrained model, whose size is unknown until it is downloaded.
    """
    if is_pretrained(run.config.run.model):
        return 0.0
    request, recipe = Request.of(run.choices, options), run.config.recipe
    model = build_model(run.config, request.task, variant=request.variant)
    activations = recipe.steps * recipe.batch_size * model.footprint.activation_floats
    return _SECONDS_TO_COMPILE + _SECONDS_PER_ACTIVATION * activations


def _show_plan(runs: Plan, seconds: Mapping[Entry, float]) -> None:
    by_curve = collections.defaultdict(list)
    for entry in runs:
        by_curve[entry.study, entry.variant].append(entry)
    rows = [["study", "model", "runs", "to do", "time"]]
    for labels, entries in {**by_curve, ("all", ""): list(runs)}.items():
        left = [seconds[entry] for entry in entries if entry in seconds]
        rows.append([*labels, str(len(entries)), str(len(left)), _clock(sum(left))])
    _say(format_table(rows))
    _say("Times are rough, for one CPU core, and leave out GPT-2.")


def _announcer(seconds: Mapping[Entry, float]) -> Callable[[list[Entry]], None]:
    started, done, numbers = time.monotonic(), 0.0, itertools.count(1)

    def announce(group: list[Entry]) -> None:
        nonlocal done
        lines = [f"[{next(numbers)}/{len(seconds)}] {entry.command}" for entry in group]
        if done:
            pace = (time.monotonic() - started) / done
            lines[-1] += f"  (about {_clock(pace * (sum(seconds.values()) - done))} left)"
        _say("\n".join(lines))
        done += sum(seconds[entry] for entry in group)

    return announce


def _say(text: str) -> None:
    if hosts.is_process_zero():
        print(text, flush=True)


def _clock(seconds: float) -> str:
    return tqdm.tqdm.format_interval(seconds)
