"""Files that earlier releases stored still load, and their commands still mean the same."""

import dataclasses
import json
import shutil
import sys
import tarfile
import types
from pathlib import Path

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from flax import traverse_util

import posjax
from posjax.cli.main import main
from support import DATA, contents_of, relative_distance, results_of

EXAMPLES = {
    f"{release}-{page}": blocks
    for release in (3, 4)
    for page, blocks in json.loads((DATA / f"release_{release}_examples.json").read_text()).items()
}
RUNS, HALF_FINISHED, STOPPED_SEARCHES = {}, [], []
OF_THE_HEADS_BLOCK = ("looped", "looped_trials")  # These runs load, but cannot be trained further.
for release in (1, 3, 4):
    with tarfile.open(DATA / f"release_{release}.tar.xz") as archive:
        for name, run in json.load(archive.extractfile("answers.json")).items():
            RUNS[f"{release}-{name}"] = run | {"release": release, "name": name}
            if f"half_finished/{name}" in archive.getnames() and name not in OF_THE_HEADS_BLOCK:
                is_a_search = "--model=looped" in run["flags"]
                (STOPPED_SEARCHES if is_a_search else HALF_FINISHED).append(f"{release}-{name}")
SAVED = [key for key, run in RUNS.items() if run["release"] == 4 and "looped" in run["flags"]]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks a release's files as the working directory, and turns off the slow figures."""
    monkeypatch.setattr("posjax.cli.training.draw_figures", lambda predictor: None)

    def extract(release):
        with tarfile.open(DATA / f"release_{release}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)

    yield extract
    for module in ("released_tasks", "released_folds"):
        sys.modules.pop(module, None)


@pytest.fixture
def run(request, unpack):
    if "--dataset=datasets/" in RUNS[request.param]["flags"]:
        pytest.importorskip("array_record")
    unpack(RUNS[request.param]["release"])
    return types.SimpleNamespace(**RUNS[request.param])


def scores(workdir):
    flat = traverse_util.flatten_dict(results_of(workdir)["metrics"])
    # Skip training scores, as a looped run may now compute them on fewer lists than format 1 did.
    return {path: score for path, score in flat.items() if score is not None and path[0] != "train"}


def weights(workdir):
    """Returns the weights without the keys' biases, which affect no output and only drift."""
    flat = traverse_util.flatten_dict(posjax.load(workdir).variables)
    return [array for path, array in sorted(flat.items()) if path[-2:] != ("key", "bias")]


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_a_run_opens_with_the_same_answers_and_its_command_finds_it(run, tmp_path, capsys):
    stored, before = tmp_path / "runs" / run.name, contents_of(tmp_path)
    np.testing.assert_allclose(posjax.load(stored)(run.inputs), run.outputs, rtol=1e-4, atol=1e-5)
    assert contents_of(tmp_path) == before
    if run.name in OF_THE_HEADS_BLOCK:
        assert posjax.load(f"half_finished/{run.name}")(run.inputs).shape == np.shape(run.outputs)
        model = posjax.load(stored)._model  # Padding could change the answer of a user's task.
        custom = dataclasses.replace(
            model, spec=dataclasses.replace(model.spec, pad_with_max=False)
        )
        with pytest.raises(ValueError, match="power of two"):
            custom.check_length(3)
        return

    workdir = shutil.copytree(stored, tmp_path / "runs" / run.run_name)
    (workdir / "results.json").unlink()
    assert main(["run", *run.flags.split()]) == 0
    # It did not train.
    assert f"step {results_of(stored)['steps']}/" not in capsys.readouterr().err
    assert results_of(workdir)["steps"] == results_of(stored)["steps"]
    assert results_of(workdir).get("exact") == results_of(stored).get("exact") or run.release < 4
    assert (workdir / "config.json").read_bytes() == (stored / "config.json").read_bytes()
    ours, theirs = scores(workdir), scores(stored)
    # An exact scan's errors are rounding alone, which depends on the order of its sums.
    assert {path: ours[path] for path in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("run", HALF_FINISHED, indirect=True)
def test_a_half_finished_run_ends_where_the_release_ended_it(run, capsys):
    half, whole = f"half_finished/{run.name}", f"runs/{run.name}"
    start = weights(half)
    assert main(["run", *run.flags.split(), f"--workdir={half}"]) == 0
    assert f"resuming from step {getattr(run, 'half', 10)}" in capsys.readouterr().err
    ours, theirs = weights(half), weights(whole)
    assert relative_distance(ours, theirs) <= 0.05 * relative_distance(start, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("run", STOPPED_SEARCHES, indirect=True)
def test_a_stopped_search_goes_on_as_the_release_did_and_finishes(run, capsys, monkeypatch):
    half, whole = f"half_finished/{run.name}", posjax.load(f"runs/{run.name}")
    # Skip snapping, which would only waste time on weights that are still random.
    if not whole.results.get("exact"):
        monkeypatch.setattr("posjax.algorithms.recurrences.family.exact_weights", lambda *_: None)
    if run.release == 4:
        np.testing.assert_allclose(posjax.load(half)(run.inputs), run.half_outputs, 1e-4, 1e-5)
    assert main(["run", *run.flags.split(), f"--workdir={half}"]) == 0
    assert f"resuming from step {run.half}" in capsys.readouterr().err
    finished = posjax.load(half)
    ours, theirs = (
        next(line for line in each.history if line["step"] > run.half) for each in (finished, whole)
    )
    # Rounding depends on the machine and on XLA's flags, and training amplifies it.
    assert (ours["step"], ours["loss"]) == (theirs["step"], pytest.approx(theirs["loss"], rel=0.05))
    assert finished.results["steps"] == whole.results["steps"]
    assert finished.results["exact"] == whole.results.get("exact", False)


@pytest.mark.parametrize("run", SAVED, indirect=True)
def test_a_saved_looped_model_has_the_same_answers_and_algorithm(run, tmp_path):
    predictor = posjax.load(f"saved/{run.name}")
    predictor.save(tmp_path / "again")
    for each in (predictor, posjax.load(tmp_path / "again")):
        np.testing.assert_allclose(each(run.inputs), run.outputs, rtol=1e-4, atol=1e-5)
    if loop := getattr(run, "algorithm", "").partition("\n\n")[0]:
        assert str(posjax.theory.extract(predictor)).startswith(loop)


def test_a_model_of_a_labelled_table_opens_and_resumes(unpack, tmp_path):
    unpack(4)
    table, expected = pd.read_csv("patients.csv"), json.loads(Path("labelled.json").read_text())
    labels, choices = table.pop("outcome").to_numpy(str), {"steps": 40, "warmup_steps": 2}
    resumed = posjax.fit((table, labels), **choices, workdir="half_finished/labelled")
    shuffled = table[:8][["weight", "age", "dose"]]
    for predictor in (posjax.load("runs/labelled"), posjax.load("saved/labelled"), resumed):
        assert predictor.predict(shuffled).tolist() == expected["labels"]
        tolerance = 1e-2 if predictor is resumed else 1e-5
        chances = predictor.predict_proba(shuffled)
        np.testing.assert_allclose(chances, expected["probabilities"], atol=tolerance)


def test_a_saved_search_opens_with_the_answers_of_its_run(unpack):
    unpack(3)
    run = RUNS["3-search"]
    np.testing.assert_allclose(
        posjax.load("saved_search")(run["inputs"]), run["outputs"], atol=1e-5
    )


def test_a_dataset_is_built_under_the_same_name(unpack, tmp_path, capsys):
    pytest.importorskip("array_record")
    unpack(1)
    flags = ["--task=sort", "--n=3", "--variable_length", "--scales=1,2.5", "--train_samples=40"]
    assert main(["build_dataset", *flags, "--eval_samples=6", "--data_dir=new"]) == 0
    assert (tmp_path / capsys.readouterr().out.strip().replace("new/", "datasets/")).is_dir()


@pytest.mark.parametrize("name", ["classes", "module", "saved", "exact", "protocol"])
def test_what_fit_and_save_stored_opens_with_the_same_answers(name, unpack, tmp_path):
    unpack(2)
    expected = json.loads((tmp_path / "answers.json").read_text())[name]
    predictor = posjax.load(name, model=nn.Dense(2) if name == "module" else None)
    np.testing.assert_allclose(predictor(*expected["inputs"]), expected["outputs"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_in_the_releases_docs_run_unchanged(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(block, namespace)
