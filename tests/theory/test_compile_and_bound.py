"""`posjax compile` and `posjax bound`, and the folder that the first one writes."""

import json
import pathlib
import re
import shutil

import jax
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.tasks.lists.targets import maxsubarray

# The first release wrote this with `compile --task=maxsubarray --n=3`. Never regenerate it.
FIRST_FORMAT = pathlib.Path(__file__).parent / "compiled_v1"
TINY = ["--task=cummin", "--n=3", "--num_layers=1", "--steps=5", "--train_samples=200"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("compiled")
    assert main(["compile", "--task=sort", "--n=3", f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    flags = ["--scales=1", "--optimizer=adam", "--num_seeds=2", f"--workdir={workdir}"]
    assert main(["run", *TINY, *flags]) == 0
    return workdir


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


def figure(report, name):
    return float(re.search(rf"^  {name} +(\S+)", report, re.MULTILINE)[1])


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


def test_a_compiled_run_loads_and_predicts(compiled, printed):
    assert printed("predict", f"--workdir={compiled}", "--values=3,1,2") == "1,2,3\n"
    loaded, built = posjax.load(compiled), posjax.theory.exact_model("sort", 3)
    assert loaded.model == built.model
    lists = np.random.default_rng(0).normal(size=(50, 3))
    np.testing.assert_array_equal(loaded(lists), built(lists))


@pytest.mark.parametrize("values", ["1000001,1000002,1000003", "-1e-30,0.1,1.2345679e+20"])
def test_predict_prints_digits_that_read_back_the_same(values, compiled, printed):
    backwards = ",".join(reversed(values.split(",")))
    assert printed("predict", f"--workdir={compiled}", f"--values={backwards}") == f"{values}\n"


def test_a_compiled_run_has_its_errors_and_figures(compiled):
    by_scale = json.loads((compiled / "results.json").read_text())["metrics"]["scale"]
    assert list(by_scale) == [*map(str, range(1, 11)), "100", "1000"]
    assert all(0 < scores["worst_error"] < 1e-5 for scores in by_scale.values())
    for name in ("attention.png", "scale.png"):
        assert (compiled / name).read_bytes().startswith(b"\x89PNG")


def test_a_run_in_the_first_format_still_loads():
    lists = np.random.default_rng(0).uniform(-1000, 1000, (200, 3))
    np.testing.assert_allclose(posjax.load(FIRST_FORMAT)(lists), maxsubarray(lists), atol=1e-3)


def test_compiling_again_keeps_the_stored_model(tmp_path, printed):
    workdir = shutil.copytree(FIRST_FORMAT, tmp_path / "run")
    for _ in range(2):  # The first time, it has no results yet.
        printed("compile", "--task=maxsubarray", "--n=3", f"--workdir={workdir}")
        before, after = (posjax.load(folder) for folder in (FIRST_FORMAT, workdir))
        jax.tree.map(np.testing.assert_array_equal, before.variables, after.variables)
        assert after.results["metrics"]["scale"]["1000"]["worst_error"] < 1e-5


def test_compile_and_save_write_the_same_model(compiled, tmp_path):
    posjax.theory.exact_model("sort", 3).save(tmp_path)
    assert (tmp_path / "config.json").read_text() == (compiled / "config.json").read_text()


def test_a_folder_with_another_run_is_refused_and_left_alone(compiled, trained, refusal):
    before = contents(compiled) | contents(trained)
    assert "n is 3 there and 4 here" in refusal(
        "compile", "--task=sort", "--n=4", f"--workdir={compiled}"
    )
    assert "holds another run (a training run)" in refusal(
        "compile", "--task=cummin", "--n=3", f"--workdir={trained}"
    )
    assert "a saved model" in refusal("run", *TINY, "--nosymmetries", f"--workdir={compiled}")
    assert contents(compiled) | contents(trained) == before


def test_weights_that_posjax_did_not_write_are_left_alone(tmp_path, refusal):
    (tmp_path / "weights.npz").write_bytes(b"mine")
    assert "holds weights.npz" in refusal("compile", "--task=sort", f"--workdir={tmp_path}")
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_damaged_weights_are_named_and_can_be_compiled_again(compiled, tmp_path, printed, refusal):
    workdir = shutil.copytree(compiled, tmp_path / "copy")
    weights = workdir / "weights.npz"
    weights.write_bytes(weights.read_bytes()[:-100])
    predict = ("predict", f"--workdir={workdir}", "--values=3,1,2")
    assert "weights.npz is missing or damaged" in refusal(*predict)
    weights.unlink()
    assert "layers 3, heads 2" in printed("compile", "--task=sort", "--n=3", f"--workdir={workdir}")
    assert printed(*predict) == "1,2,3\n"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--task=khop", "--task=khop: has no exact model"),
        ("--n=0", "--n=0: must be"),
        ("--error=-1", "--error=-1.0: must be positive"),
    ],
)
def test_compile_names_a_bad_flag(flag, message, tmp_path, refusal):
    assert message in refusal("compile", "--task=sort", flag, f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("seed", "flags"), [(0, []), (1, ["--seed=1"])])
def test_bound_reports_the_chosen_seed(seed, flags, trained, printed):
    report = printed("bound", f"--workdir={trained}", *flags)
    metrics = json.loads((trained / "results.json").read_text())["seeds"][str(seed)]
    gap = metrics["validation"]["mse"] - metrics["train"]["mse"]
    assert figure(report, "measured gap") == pytest.approx(gap, rel=1e-3)
    layer = posjax.load(trained, seed).variables["params"]["network"]["layer_0"]
    kernel = np.asarray(layer["hidden_0"]["kernel"])
    assert f"{np.linalg.norm(kernel, 2):.3g} / {np.linalg.norm(kernel, axis=0).sum():.3g}" in report
    assert 0 < figure(report, "steepest slope found") <= figure(report, "certified bound")
    assert 0 < figure(report, "positional term") < figure(report, "standard term")
    assert "not a certificate" in report
    assert "The positional term is this model's" in report


def test_bound_on_unfinished_compiled_and_missing_runs(
    trained, compiled, tmp_path, printed, refusal
):
    unfinished = shutil.copytree(trained, tmp_path / "copy")
    (unfinished / "results.json").unlink()
    assert "unknown until the run has finished" in printed("bound", f"--workdir={unfinished}")
    report = printed("bound", f"--workdir={compiled}")
    assert "no capacity term" in report
    assert figure(report, "steepest slope found") == 1
    assert "has no seeds" in refusal("bound", f"--workdir={compiled}", "--seed=1")
    assert "holds no config.json" in refusal("bound", f"--workdir={tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--model=positional --variable_length --encoding=learned",
        "--model=positional --encoding=binary --positions_in_input",
        *(f"--model={model}" for model in ("standard", "rope", "hybrid", "normalized")),
    ],
)
def test_bound_covers_every_model(flags, tmp_path, printed):
    printed("run", *TINY, "--preset=paper", *flags.split(), f"--workdir={tmp_path}")
    report = printed("bound", f"--workdir={tmp_path}")
    assert figure(report, "steepest slope found") > 0
    if "positional" in flags:
        assert figure(report, "steepest slope found") <= figure(report, "certified bound")
    else:
        assert "The standard term is this model's" in report
        assert "none, as this model's attention reads the values" in report
