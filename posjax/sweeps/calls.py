"""A sweep and its report, each in one call."""

from collections.abc import Iterable, Mapping

import jax

from posjax.config.process import options_and_choices
from posjax.distributed import hosts
from posjax.libraries import quiet_libraries
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.grids import plan_grid
from posjax.sweeps.groups import make_runs, still_to_make
from posjax.training.run import Folder
from posjax.training.setup import TaskLike
from posjax.types import Json


def sweep(
    task: TaskLike = None,
    *,
    workdir: Folder,
    grid: Mapping[str, Iterable[object]] | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    **settings: object,
) -> list[Json]:
    """Trains a run for each seed and each combination of settings, many at once on JAX's devices.

    It returns a dict for each run, with its value of each setting of the grid, its "seed", its
    "workdir" for `load`, and its "metrics" as in `results.json`. The same call resumes the sweep.
    If a run fails the others go on, and RuntimeError names it at the end.

    Args:
        task: as for `fit`. Leave it out if the grid has "task".
        workdir: a folder, local or `gs://`, that gets a folder for each run.
        grid: the values to try for each setting, which may be "task" or "model".
        seeds: each combination is trained with each of these.
        **settings: as for `fit`, and the same for all runs.

    Example:
        >>> import tempfile
        >>> brief = {"n": 2, "num_layers": 1, "steps": 20, "optimizer": "adam", "progress": False}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     grid = {"learning_rate": [0, 0.05]}
        ...     runs = sweep("cumsum", grid=grid, seeds=[0], workdir=folder, **brief)
        >>> min(runs, key=lambda run: run["metrics"]["validation"]["mse"])["learning_rate"]
        0.05
    """
    folder, grid = SweepFolder(workdir), {} if grid is None else grid
    options, fixed = options_and_choices(settings, workdir)
    with quiet_libraries(), jax.set_mesh(None):
        plan = plan_grid(grid, seeds, fixed | ({} if task is None else {"task": task}), options)
        waiting = still_to_make(folder, plan, list(plan))
        hosts.on_process_zero(folder.write_plan, plan, 0)
        for _ in make_runs(folder, {entry: plan[entry] for entry in waiting}, options):
            pass
        metrics = hosts.on_process_zero(lambda: [folder.metrics(entry) for entry in plan])
        return [
            {name: choices[name] for name in (*grid, "seed")}
            | {"workdir": folder.run(entry.run).name, "metrics": scores}
            for (entry, (choices, _)), scores in zip(
                plan.items(), hosts.json_from_process_zero(metrics or []), strict=True
            )
        ]


def report(workdir: Folder) -> str:
    """Compares the runs in a folder, and returns the path of the page that it writes there.

    It also writes `results.csv` and the figures, which show the median and range over seeds.

    Args:
        workdir: the folder of a sweep, or any folder that holds the folders of runs.

    Example:
        >>> import posjax, tempfile
        >>> brief = {"n": 2, "num_layers": 1, "steps": 0, "optimizer": "adam", "progress": False}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = posjax.fit("cumsum", workdir=f"{folder}/first", **brief)
        ...     report(folder).removeprefix(folder)
        '/report.html'
    """
    from posjax.sweeps.report import write_report  # Matplotlib is slow to import.

    folder = SweepFolder(workdir)
    write_report(folder)
    return str(folder.path / "report.html")
