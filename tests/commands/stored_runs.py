"""Folders of runs that were never trained, for the tests of sweeps and reports."""

import csv

from posjax.config.process import Options
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import make_plan
from posjax.sweeps.studies import grids_of

AT_THREE_SCALES = {c: {"mse": float(c)} for c in ("1", "10", "2")}


def store_run(workdir, name, config, metrics=None):
    folder = SweepFolder(workdir).run(name)
    folder.write_config(config.stored)
    facts = {"environment": {}, "steps": 1, "parameters": 1, "wall_seconds": 1}
    metrics = metrics or {"validation": {"mse": 1.0}, "scale": AT_THREE_SCALES}
    folder.write_results({"config": config.values, "metrics": metrics, **facts})


def plan_of(workdir, experiment, tasks=(), models=(), seeds=(0,), **fixed):
    grids = grids_of(experiment, tasks, models, **fixed)
    return make_plan(grids, seeds, SweepFolder(workdir), Options())


def store_study(workdir, metrics_of, *arguments):
    """Writes a plan, and a run for each entry that `metrics_of` has metrics for."""
    folder, plan = SweepFolder(workdir), plan_of(workdir, *arguments)
    folder.write_plan(plan, worker=0)
    for entry, run in plan.items():
        if metrics := metrics_of(entry):
            store_run(workdir, entry.run, run.config, metrics)
    return folder


def table_of(workdir, test=None):
    with (workdir / "results.csv").open(encoding="utf-8-sig", newline="") as table:
        return [row for row in csv.DictReader(table) if test in (None, row["test"])]
