import json
import os
import shutil
import sys

import matplotlib.image
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.reporting.published import published_mse
from posjax.reporting.tables import results_table
from posjax.training.progress import Progress
from support import DATA, TINY, config_of, contents_of, results_of

FIGURES = ["attention.png", "loss.png", "scale.png"]


def test_a_run_leaves_its_documented_files(finished_run):
    names = sorted(path.name for path in finished_run.iterdir() if path.name != ".lock")
    assert names == sorted(
        [*FIGURES, "checkpoints", "config.json", "metrics.jsonl", "results.json"]
    )
    assert sorted(os.listdir(finished_run / "checkpoints")) == ["20", "40", "60"]
    assert all(matplotlib.image.imread(finished_run / name).std() > 0.05 for name in FIGURES)
    rows = [json.loads(line) for line in (finished_run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50, 60]

    results = results_of(finished_run)
    assert (results["format_version"], results["steps"], results["config"]["n"]) == (3, 60, 3)
    assert list(results["metrics"]["scale"]) == ["1", "10"]
    assert results["metrics"]["validation"]["mse"] == pytest.approx(
        rows[-1]["validation_mse"], 1e-5
    )
    assert rows[-1]["validation_mse"] < rows[0]["loss"] / 2


def test_a_finished_run_is_reported_again_and_not_trained_again(finished_run, tmp_path, capsys):
    workdir = shutil.copytree(finished_run, tmp_path / "copy")
    (workdir / "loss.png").unlink()
    before = contents_of(workdir / "checkpoints")
    assert main(["run", *TINY, "--checkpoint_every=7", f"--workdir={workdir}"]) == 0
    assert (
        f"{results_of(finished_run)['metrics']['scale']['10']['mse']:.2e}"
        in capsys.readouterr().out
    )
    assert contents_of(workdir / "checkpoints") == before
    assert (workdir / "loss.png").exists()


def test_load_and_predict_agree(finished_run, capsys):
    predictor = posjax.load(finished_run)
    lists = np.float32([[3, 1, 2], [-1, 0, 1]])
    np.testing.assert_allclose(
        predictor(lists), predictor.model.apply(predictor.variables, lists), atol=1e-5
    )
    np.testing.assert_array_equal(predictor([1, -1]), predictor([1, -1, 1])[:2])
    assert predictor(np.zeros((0, 3))).shape == (0, 3)
    assert main(["predict", f"--workdir={finished_run}", "--values=3, 1, 2"]) == 0
    printed = np.float32(capsys.readouterr().out.split(","))
    np.testing.assert_allclose(printed, predictor(lists)[0], rtol=1e-5)


def test_a_format_1_run_loads_with_the_same_predictions():
    expected = json.loads((DATA / "run_v1_predictions.json").read_text())
    before = contents_of(DATA / "run_v1")
    np.testing.assert_allclose(
        posjax.load(DATA / "run_v1")(expected["inputs"]), expected["outputs"], atol=1e-5
    )
    assert contents_of(DATA / "run_v1") == before


def test_a_format_1_run_resumes_with_its_optimiser_state(tmp_path, capsys):
    workdir = shutil.copytree(DATA / "run_v1", tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "60")
    (workdir / "results.json").unlink()
    stored = json.loads((workdir / "config.json").read_text())
    del stored["format_version"], stored["input_feature"], stored["target_feature"]
    flags = [f"--{name}={value}" for name, value in stored.items() if value is not None]
    assert main(["run", *flags, f"--workdir={workdir}"]) == 0
    assert "resuming from step 50" in capsys.readouterr().err
    ours, theirs = (
        results_of(run)["metrics"]["train"]["mse"] for run in (workdir, DATA / "run_v1")
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_several_seeds_of_variable_length_with_tensorboard_and_a_trace(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    extras = ["--num_seeds=3", "--seed=4", "--variable_length", "--tensorboard", "--profile"]
    assert main(["run", *TINY, *extras]) == 0
    assert "Medians of 3 seeds" in capsys.readouterr().out
    (workdir,) = (tmp_path / "runs").iterdir()
    results = results_of(workdir)
    summaries = [results["range"]["min"], results["metrics"], results["range"]["max"]]
    errors = sorted(results["seeds"][seed]["train"]["mse"] for seed in "456")
    assert [summary["train"]["mse"] for summary in summaries] == errors
    first, last = posjax.load(workdir), posjax.load(workdir, seed=6)
    assert first([1, 0]).shape == (2,)
    assert not np.allclose(first([1, 0]), last([1, 0]))
    (events,) = (workdir / "tensorboard").iterdir()
    assert events.read_bytes().count(b"max_validation_mse") == 6
    assert len(list(workdir.glob("profile/**/*.xplane.pb"))) == 1
    assert "tensorflow" not in sys.modules


def test_zero_steps_and_one_value_make_a_whole_run(tmp_path):
    assert main(["run", *TINY, "--steps=0", "--n=1", f"--workdir={tmp_path}"]) == 0
    assert results_of(tmp_path)["steps"] == 0
    assert posjax.load(tmp_path)([[2.0]]).shape == (1, 1)


@pytest.mark.parametrize(
    ("choices", "scale", "median"),
    [
        ({}, "10", 0.0432),
        ({"model": "standard"}, "10", 19.7),
        ({"n": 32}, "1", 3.57e-5),
        ({"train_samples": 50_000}, "1", 4.27e-6),
        ({"variable_length": True, "preset": "paper"}, "7", 0.0137),
        ({"task": "mixed_sum"}, "1", 0.121),
        ({"task": "mixed_min", "model": "gpt2"}, "10", 183),
    ],
)
def test_the_papers_figure_is_that_of_the_same_experiment(choices, scale, median):
    assert published_mse(config_of(**{"task": "min"} | choices).values)[scale].median == median


@pytest.mark.parametrize(
    "choices", [{"n": 7}, {"model": "rope"}, {"strict_ood": True}, {"encoding": "binary"}]
)
def test_no_figure_is_shown_where_the_paper_has_none(choices):
    assert published_mse(config_of(task="min", **choices).values) == {}


def test_the_table_puts_the_papers_figure_on_its_scale(finished_run):
    results = results_of(finished_run) | {"config": config_of(task="cummin").values}
    (row,) = (line for line in results_table(results).splitlines() if "c = 10" in line)
    assert row.split()[-1] == "4.32e-02"


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(on_terminal, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    progress = Progress(total_steps=20)
    for step in (10, 20):
        progress({"step": step, "loss": 0.5, "validation_mse": 0.25})
    progress.close()
    shown = capsys.readouterr().err
    assert ("\r" in shown, "left" in shown) == (on_terminal, not on_terminal)
    assert "loss 5.00e-01" in shown
