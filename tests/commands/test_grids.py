"""Custom grids: how their runs are grouped, trained and found again."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.cli.parsers import several
from posjax.config.process import Options
from posjax.sweeps.curves import ranked_curves
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import make_plan
from posjax.sweeps.studies import Grid
from posjax.training.step import Trainer
from stored_runs import store_study, table_of
from support import (
    ROOT,
    TINY_CHOICES,
    config_of,
    contents_of,
    finish,
    relative_distance,
    results_of,
)

SMALL = {name: value for name, value in TINY_CHOICES.items() if name != "task"}
SMALL |= {"optimizer": "sgd", "steps": 20, "log_every": 5, "checkpoint_every": 10, "scales": 1}
FLAGS = [*(f"--{name}={value}" for name, value in SMALL.items()), "--scales=1,2"]
GRID = ["sweep", "--tasks=cummin", "--grid=learning_rate=0.01,0.1", "--seeds=0,1", *FLAGS]


def losses_of(folder):
    return [
        json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]


def assert_trained_alike(folder, predictor):
    assert losses_of(folder) == pytest.approx([row["loss"] for row in predictor.history], rel=1e-4)
    assert relative_distance(posjax.load(folder).variables, predictor.variables) < 1e-5


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("grid")
    assert main([*GRID, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def traced(monkeypatch):
    """A list that gains an item each time a training step is traced, and therefore compiled."""
    calls, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: calls.append(1) or step(*args))
    return calls


def test_seeds_tasks_and_learning_rates_share_a_program_and_train_as_alone(traced, tmp_path):
    grid = {"task": ["cummin", "sort"], "learning_rate": np.array([0.01, 0.1])}
    runs = posjax.sweep(grid=grid, seeds=[0, 3], workdir=tmp_path, **SMALL)
    assert (len(traced), len({run["workdir"] for run in runs})) == (1, 8)
    last = runs[-1]
    assert (last["task"], last["learning_rate"], last["seed"]) == ("sort", 0.1, 3)
    assert last["metrics"] == posjax.load(last["workdir"]).results["metrics"]
    alone = posjax.fit("sort", learning_rate=0.1, seed=3, **SMALL)
    assert_trained_alike(tmp_path / last["workdir"], alone)


@pytest.mark.slow
def test_tasks_whose_losses_differ_in_a_constant_share_no_program(tmp_path):
    def weighted(function, weights):
        return posjax.Task.from_function(function, loss=lambda a, b: ((a - b) ** 2)[0] @ weights)

    tasks = [weighted(np.cumsum, jnp.float32([1, 0, 0])), weighted(np.sort, jnp.float32([0, 0, 1]))]
    runs = posjax.sweep(grid={"task": tasks}, seeds=[0], workdir=tmp_path, **SMALL)
    assert_trained_alike(tmp_path / runs[1]["workdir"], posjax.fit(tasks[1], **SMALL))


def test_a_run_that_diverges_leaves_its_group_to_finish(tmp_path, capsys):
    flags = ["sweep", "--tasks=cummin", "--grid=learning_rate=1e20,0.1", "--seeds=0,1", *FLAGS]
    assert main([*flags, f"--workdir={tmp_path}"]) == 1
    log = capsys.readouterr().err
    assert "1e+20 --task=cummin --seed=1 --preset=quick failed: RunError: the loss of seed" in log
    assert "error: 2 of 4 runs failed" in log
    finished = [results_of(path.parent)["config"] for path in tmp_path.glob("*/results.json")]
    assert [config["learning_rate"] for config in finished] == [0.1, 0.1]


@pytest.mark.slow
def test_each_run_resumes_from_its_own_step_in_the_sweep_or_alone(swept, tmp_path, capsys):
    workdir = shutil.copytree(swept, tmp_path / "runs")
    entries = list(SweepFolder(workdir).outcomes().finished)
    folders = [workdir / entry.run for entry in entries]
    for folder, lost in zip(folders, [["20"], ["20"], ["10", "20"], []], strict=True):
        (folder / "results.json").unlink()
        for name in lost:
            shutil.rmtree(folder / "checkpoints" / name)
    alone = [*shlex.split(entries[0].command)[1:], "--log_every=5", f"--workdir={folders[0]}"]
    assert main(alone) == 0
    before = contents_of(folders[0])
    assert main([*GRID, f"--workdir={workdir}"]) == 0
    assert capsys.readouterr().err.count("resuming from step 10") == 2
    assert contents_of(folders[0]) == before
    for folder in folders:
        assert_trained_alike(folder, posjax.load(swept / folder.name))


def test_a_recorded_command_makes_the_same_run_in_an_empty_folder(swept, tmp_path, monkeypatch):
    entry = list(SweepFolder(swept).outcomes().finished)[-1]
    monkeypatch.chdir(tmp_path)
    assert main([*shlex.split(entry.command)[1:], "--log_every=5"]) == 0
    alone = tmp_path / "runs" / entry.run
    assert results_of(alone)["config"] == results_of(swept / entry.run)["config"]
    assert_trained_alike(alone, posjax.load(swept / entry.run))


def test_a_grid_has_the_defaults_of_fit_except_where_models_disagree(tmp_path):
    axes = {"task": ["sort", "khop"], "model": ["positional", "standard"]}
    plan = make_plan([Grid(axes, {})], [0], SweepFolder(tmp_path), Options())
    assert [run.config for run in plan.values()] == [config_of(**r.choices) for r in plan.values()]
    assert [run.config.run.preset for run in plan.values()] == ["fast"] * 4


def test_a_report_compares_a_grid_and_runs_made_one_by_one(swept, tmp_path):
    workdir = shutil.copytree(swept, tmp_path / "runs")
    more = SMALL | {"steps": 5, "num_seeds": 4, "scales": (1, 2)}
    extra = posjax.fit("cummin", workdir=workdir / "by <hand>", **more)
    extra.save(workdir / "saved")
    assert posjax.report(workdir) == str(workdir / "report.html")
    rows = table_of(workdir, "validation")
    by_hand = {row["seed"]: float(row["mse"]) for row in rows if row["run"] == "by <hand>"}
    expected = {seed: each["validation"]["mse"] for seed, each in extra.results["seeds"].items()}
    assert by_hand == pytest.approx(expected, rel=1e-4)
    assert "5 of 5 planned runs" in (workdir / "report.html").read_text()
    _, curves = ranked_curves(SweepFolder(workdir).outcomes().finished)
    assert curves[0].label == "positional, learning rate 0.1, 20 steps"
    assert {(curve.label, curve.seeds) for curve in curves} == {
        ("positional, learning rate 0.1, 20 steps", 2),
        ("positional, learning rate 0.01, 20 steps", 2),
        ("positional, 5 steps", 4),
    }

    shutil.rmtree(workdir / "by <hand>")  # results.csv must keep the deleted run's rows.
    assert main(["report", f"--workdir={workdir}"]) == 0
    assert table_of(workdir, "validation") == rows


def test_a_run_that_a_study_and_a_grid_share_is_in_both(tmp_path):
    folder = store_study(tmp_path, lambda _: {"scale": {}}, "scale", ["sort"], ["standard"])
    as_in_the_paper = {"task": "sort", "model": "standard", "mixed_shapes": False}
    plan = make_plan([Grid({}, as_in_the_paper)], [0], folder, Options())
    folder.write_plan(plan, worker=0)
    assert {entry.study for entry in folder.outcomes().finished} == {"own", "scale"}


def test_a_sweep_of_arrays_finds_its_run_and_trains_a_deleted_one_again(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3))
    settings = {"num_layers": 1, "steps": 0, "optimizer": "sgd", "seeds": [0], "workdir": tmp_path}
    (first,) = posjax.sweep((x, x[:, ::-1]), **settings)
    before = contents_of(tmp_path / first["workdir"] / "checkpoints")
    assert posjax.sweep((x, x[:, ::-1]), **settings) == [first]
    assert contents_of(tmp_path / first["workdir"] / "checkpoints") == before
    assert SweepFolder(tmp_path).outcomes().missing == []
    posjax.report(tmp_path)
    shutil.rmtree(first["workdir"])
    assert posjax.sweep((x, x[:, ::-1]), **settings) == [first]
    assert posjax.load(first["workdir"]).results["metrics"] == first["metrics"]


@pytest.mark.parametrize(
    ("kind", "text", "values"),
    [
        (float, "[1e-3, 0.1]", [0.001, 0.1]),
        (bool, "true,False,", [True, False]),
        (str, "adam, 'sgd'", ["adam", "sgd"]),
        (tuple[int, ...], "[16, 32],[]", [(16, 32), ()]),
    ],
)
def test_a_grids_values_are_read_as_their_flag_reads_them(kind, text, values):
    assert several(kind, text) == values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid=n", "must be NAME=VALUES"),
        ("--grid=learningrate=1", "unknown setting (nearest: learning_rate)"),
        ("--grid=n=4,x", "cannot read 'x': must be a whole number"),
        ("--grid=n=", "it is empty"),
        ("--grid=n=4,0", "--n=0: must be from 1"),
        ("--grid=n=4 --grid=n=8", "n is in an earlier --grid"),
        ("--grid=n=4 --n=8", "--n: is in --grid too"),
        ("--grid=task=cummin", "--tasks: task is in --grid too"),
        ("--grid=seed=0,1", "a run for each of --seeds"),
        ("--grid=scales=1,2", "put each in brackets"),
        ("--grid=layout=characters", "does not apply to --task=sort"),
        ("--grid=n=4 --experiment=scale", "--grid: the paper fixes the settings"),
        ("--seeds=-1", "must be from 0"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(flags, message, refusal, tmp_path):
    assert message in refusal("sweep", "--tasks=sort", *flags.split(), f"--workdir={tmp_path}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"task": [lambda x: x, lambda x: -x]}, "two values of task are both called"),
        ({"task": "sort"}, "grid: task must be a list of values"),
        ({"task": ["sort"], "width": range(10**9)}, "and the limit is 10,000"),
        ({"task": ["sort"], "log_every": [1, 2]}, "log_every changes no run's result"),
    ],
)
def test_a_bad_grid_is_refused_in_python(grid, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        posjax.sweep(grid=grid, workdir=tmp_path, steps=0)


def start_sweep(count, *flags):
    """Starts a sweep in real processes with one CPU device each, connected over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cache = jax.config.values["jax_compilation_cache_dir"]
    command = [sys.executable, ROOT / "experiments" / "sweep.py", *flags, "--distributed"]
    command += [f"--coordinator={address}", f"--num_processes={count}", "--cpu_devices=1"]
    return [
        subprocess.Popen(
            [*command, f"--process_id={index}", f"--compilation_cache={cache}"],
            env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(count)
    ]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_hosts_lose_one_and_two_finish_the_grid(tmp_path):
    flags = [*GRID[1:], "--seeds=0,1,2,3", "--steps=100", "--checkpoint_every=25"]
    flags += ["--peer_timeout=60", f"--workdir={tmp_path}"]
    hosts = start_sweep(4, *flags)
    try:
        deadline = time.monotonic() + 400
        while not list(tmp_path.glob("*/checkpoints/25")):
            assert hosts[0].poll() is None, hosts[0].stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        hosts[2].kill()
        assert "error: lost contact" in finish(hosts[0], 1)[1]
        assert not list(tmp_path.glob("*/results.json"))
        hosts += start_sweep(2, *flags)
        (printed, log), (silence, _) = map(finish, hosts[4:])
    finally:
        for process in hosts:
            process.kill()
            process.communicate()
    assert "resuming from step" in log
    assert "[8/8]" in printed
    assert "posjax" not in silence
    folders = [path.parent for path in tmp_path.glob("*/results.json")]
    assert len(folders) == 8
    for folder in folders:
        own = {name: results_of(folder)["config"][name] for name in ("seed", "learning_rate")}
        assert_trained_alike(folder, posjax.fit("cummin", **SMALL | own | {"steps": 100}))


@pytest.mark.slow
def test_teams_that_span_hosts_train_their_own_runs(tmp_path):
    hosts = start_sweep(4, *GRID[1:], "--seeds=5", f"--workdir={tmp_path}")
    try:
        list(map(finish, hosts))
    finally:
        for process in hosts:
            process.kill()
    folders = [path.parent for path in tmp_path.glob("*/results.json")]
    assert len(folders) == 2
    for folder in folders:
        rate = results_of(folder)["config"]["learning_rate"]
        assert_trained_alike(folder, posjax.fit("cummin", seed=5, learning_rate=rate, **SMALL))
