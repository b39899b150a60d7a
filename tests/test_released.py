"""What users stored with a release opens, and their commands still mean the same."""

import json
import shutil
import sys
import tarfile

import flax.linen as nn
import numpy as np
import pytest
from flax import traverse_util

import posjax
from posjax.cli.main import main
from posjax.models.configs import make_config
from posjax.storage.config import run_name
from posjax.sweeps.plans import Request, make_plan
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.registry import find_task
from support import DATA, contents_of, relative_distance, results_of

ARCHIVE = DATA / "release_1.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    RUNS = json.load(archive.extractfile("answers.json"))
    RUN_NAMES = json.load(archive.extractfile("run_names.json"))


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("released_tasks", None)


def scores(workdir):
    flat = traverse_util.flatten_dict(results_of(workdir)["metrics"])
    return {path: score for path, score in flat.items() if score is not None}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_with_the_same_answers(name, tmp_path):
    before = contents_of(tmp_path)
    outputs = posjax.load(f"runs/{name}")(RUNS[name]["inputs"])
    np.testing.assert_allclose(outputs, RUNS[name]["outputs"], rtol=1e-4, atol=1e-5)
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("name", RUNS)
def test_its_command_finds_it_by_its_digest_and_scores_it_the_same(name, tmp_path, capsys):
    stored = tmp_path / "runs" / name
    workdir = shutil.copytree(stored, tmp_path / "runs" / RUNS[name]["run_name"])
    (workdir / "results.json").unlink()
    assert main(["run", *RUNS[name]["flags"].split()]) == 0
    assert "resuming from step" in capsys.readouterr().err
    assert results_of(workdir)["config"] == results_of(stored)["config"]
    assert scores(workdir) == pytest.approx(scores(stored), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", ["positional", "own_task", "looped", "looped_trials"])
def test_a_half_finished_run_ends_where_the_release_ended_it(name, capsys):
    half, whole = f"half_finished/{name}", f"runs/{name}"
    start = posjax.load(half).variables
    assert main(["run", *RUNS[name]["flags"].split(), f"--workdir={half}"]) == 0
    assert "resuming from step 10" in capsys.readouterr().err
    ours, theirs = posjax.load(half).variables, posjax.load(whole).variables
    assert relative_distance(ours, theirs) < 0.05 * relative_distance(start, theirs)


def test_a_sweep_has_nothing_left_to_do_and_gives_the_same_table(tmp_path, capsys):
    flags = ["--experiment=ablations", "--tasks=cummin", "--models=standard_depth_1", "--seeds=0"]
    table = (tmp_path / "sweep" / "results.csv").read_text()
    (tmp_path / "sweep" / "results.csv").unlink()
    assert main(["sweep", *flags, "--steps=4", "--workdir=sweep"]) == 0
    assert "[1/" not in capsys.readouterr().out
    assert main(["report", "--workdir=sweep"]) == 0
    assert (tmp_path / "sweep" / "results.csv").read_text() == table


def test_a_dataset_is_built_under_the_same_name(tmp_path, capsys):
    flags = ["--task=sort", "--n=3", "--variable_length", "--scales=1,2.5", "--train_samples=40"]
    assert main(["build_dataset", *flags, "--eval_samples=6", "--data_dir=new"]) == 0
    assert (tmp_path / capsys.readouterr().out.strip().replace("new/", "datasets/")).is_dir()


def test_every_run_of_every_sweep_keeps_its_name():
    plans = [make_plan(Request(experiment="all", seeds=(0,), preset=p)) for p in ("fast", "paper")]
    later = {"khop_codes", "mixed_codes"}  # Studies that the release did not have.
    names = {e.command: e.run for plan in plans for e in plan if e.study not in later}
    for task in [*LIST_TASKS, "released_tasks:cummax"]:
        config = make_config(find_task(task), model="looped", block="heads")
        names[f"posjax run --task={task} --model=looped"] = run_name(config.stored)
    assert names == RUN_NAMES


@pytest.mark.parametrize("name", ["classes", "module", "saved", "exact", "protocol"])
def test_what_fit_and_save_stored_opens_with_the_same_answers(name, tmp_path):
    with tarfile.open(DATA / "release_2.tar.xz") as archive:
        archive.extractall(tmp_path / "later", filter="data")
    expected = json.loads((tmp_path / "later" / "answers.json").read_text())[name]
    predictor = posjax.load(f"later/{name}", model=nn.Dense(2) if name == "module" else None)
    np.testing.assert_allclose(predictor(*expected["inputs"]), expected["outputs"], atol=1e-5)
