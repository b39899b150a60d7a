"""The public functions for sweeps and their reports."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jax

from posjax.config.process import options_and_choices
from posjax.distributed import hosts
from posjax.libraries import quiet_libraries
from posjax.paths import side_by_side
from posjax.storage.folder import RunFolder
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.groups import make_runs
from posjax.sweeps.plans import make_plan
from posjax.sweeps.studies import Grid
from posjax.training.preparation.resolve import TaskLike
from posjax.training.run import Folder
from posjax.types import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sweep(
    task: TaskLike = None,
    *,
    workdir: Folder,
    grid: Mapping[str, Iterable[object]] | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    **settings: object,
) -> list[Json]:
    """Trains a run for each seed and each combination of settings, many at once on JAX's devices.

    It returns a list with a dict for each run. The dict holds the run's value of each setting in
    the grid, its "seed", its "workdir" to pass to `load`, and its "metrics" as in `results.json`.

    The same call resumes an interrupted sweep. If a run fails, the others go on, and a RuntimeError
    names it at the end.

    Args:
        task: as for `fit`. Leave it out if the grid has "task".
        workdir: a folder, local or `gs://`, in which each run gets a subfolder.
        grid: maps each setting that varies to the values to try. A key may also be "task", "model"
            or "attention". If there are several models, they all train with the same settings:
            where their defaults differ, they get the "fast" preset and no built-in symmetries,
            unless you choose otherwise.
        seeds: the random seeds. Each combination of settings is trained once with each seed.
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
    fixed |= {} if task is None else {"task": task}
    with quiet_libraries(), jax.set_mesh(None):
        plan = make_plan([Grid(grid, fixed)], seeds, folder, options)
        make_runs(folder, plan, options)
        runs = [folder.run(entry.run) for entry in plan]
        stored = hosts.on_process_zero(side_by_side, RunFolder.read_results, runs) or []
        metrics = hosts.json_from_process_zero([results["metrics"] for results in stored])
    return [
        {name: planned.choices[name] for name in (*grid, "seed")}
        | {"workdir": run.name, "metrics": scores}
        for planned, run, scores in zip(plan.values(), runs, metrics, strict=True)
    ]


def report(workdir: Folder) -> str:
    """Compares the runs in a folder, and returns the path of the HTML page that it writes there.

    It also writes `results.csv`, and figures that show the median and range over seeds.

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
    from posjax.sweeps.report import PAGE, write_report  # Matplotlib is slow to import.

    folder = SweepFolder(workdir)
    write_report(folder)
    return str(folder.path / PAGE)


def report_figures(workdir: Folder) -> dict[str, "Figure"]:
    """Returns the Matplotlib figures that `report` draws, without writing any files.

    Each key is the name of the figure's file, without its extension.

    Args:
        workdir: as for `report`.

    Example:
        >>> import posjax, tempfile
        >>> brief = {"n": 2, "num_layers": 1, "steps": 0, "optimizer": "adam", "progress": False}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = posjax.fit("cumsum", workdir=f"{folder}/first", **brief)
        ...     report_figures(folder)["own-cumsum"].axes[0].get_xlabel()
        'validation MSE'
    """
    from posjax.sweeps.report import read_outcomes, sections

    finished = read_outcomes(SweepFolder(workdir)).finished
    return {section.name: section.figure for section in sections(finished)}
