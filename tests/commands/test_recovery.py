"""After damage or an edit to the user's code, a run recovers or is refused, and is never stale."""

import asyncio
import json
import os
import shutil
import sys
import tarfile
import threading

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from shortcuts import shortcuts  # noqa: F401

import posjax
from posjax.cli.main import main
from support import (
    DATA,
    TINY,
    assert_same_run,
    contents_of,
    finish,
    results_of,
    start_run,
    tiny_fit,
)


@pytest.fixture
def copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def rerun(copy, finished_run, capsys):
    """Reruns the command on the copy, checks that it is repaired, and returns the output."""

    def run():
        capsys.readouterr()
        assert main(["run", *TINY, f"--workdir={copy}"]) == 0
        said = capsys.readouterr().err
        assert_same_run(copy, finished_run)
        assert (copy / "config.json").read_bytes() == (finished_run / "config.json").read_bytes()
        return said

    return run


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Rewrites a module's source file, as a user might between two commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        names.add(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def refusal(capsys):
    """Returns a refused command's last line. An edit may also log a note about changed defaults."""

    def run(*arguments):
        assert main(list(arguments)) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return run


def cut(path, share=0.5):
    os.truncate(path, int(share * path.stat().st_size))


def test_lost_checkpoints_are_trained_again(copy, rerun):
    shutil.rmtree(copy / "checkpoints")
    assert "weights of step 60 are lost, so the run is trained again from step 0" in rerun()
    for path in (copy / "checkpoints" / "60" / "params").rglob("d/*"):
        cut(path)
    assert "weights of step 60 are lost, so the run is trained again from step 40" in rerun()
    for path in (copy / "checkpoints").glob("*/record/metadata"):
        cut(path)
    assert "trained again from step 0" in rerun()
    assert len(list(copy.glob("damaged_checkpoints/*/record"))) == 4
    assert results_of(copy / "damaged_checkpoints")["metrics"] == results_of(copy)["metrics"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results.json", '{"format_version": 1, "con'),
        ("results.json", '{"format_version": 1}'),
        ("results.json", '{"format_version": 1, "metrics": {}}'),
        ("metrics.jsonl", '{"step": 10, "lo'),
        ("metrics.jsonl", ""),
        ("config.json", '{"format_version": 1}'),
    ],
)
def test_what_a_whole_checkpoint_gives_is_made_again_without_training(name, text, copy, rerun):
    checkpoints = contents_of(copy / "checkpoints")
    (copy / name).write_text(text)
    said = rerun()
    assert any(line.startswith("warning") and name in line for line in said.splitlines())
    assert contents_of(copy / "checkpoints") == checkpoints


@pytest.mark.slow
@pytest.mark.exhaustive
def test_any_one_file_may_be_cut_or_deleted(copy, rerun, finished_run):
    rng = np.random.default_rng(0)
    paths = [path for path in sorted(copy.rglob("*")) if path.is_file() and path.suffix != ".png"]
    assert len(paths) > 30
    for path in paths:
        for delete in (False, True):
            shutil.rmtree(copy)
            shutil.copytree(finished_run, copy)
            path.unlink() if delete else cut(path, rng.random())
            rerun()


def test_a_damaged_config_is_not_replaced_by_another_runs(copy, refusal):
    cut(copy / "config.json")
    before = contents_of(copy)
    assert "pick another" in refusal("run", *TINY, "--seed=1", f"--workdir={copy}")
    assert contents_of(copy) == before


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("digest", ["kept", "deleted"])
def test_an_edited_config_is_refused(saved, digest, copy, tmp_path):
    folder = tmp_path / "saved" if saved else copy
    if saved:
        posjax.load(copy).save(folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("of", config)["model"]["residual"] ^= True
    if digest == "deleted":
        del config["digest"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"config.json (was changed|is not the one.*residual)"):
        posjax.load(folder)


def test_load_does_not_pair_earlier_weights_with_the_final_results(copy):
    shutil.rmtree(copy / "checkpoints" / "60")
    predictor = posjax.load(copy)
    assert (predictor.results, predictor.history[-1]["step"]) == (None, 40)


def test_an_edited_function_is_refused_and_a_reworded_one_is_not(define, refusal, tmp_path):
    command = ["run", *TINY, "--task=mine:f", "--optimizer=sgd", "--workdir=run"]
    define("mine", "def f(v): return v")
    assert main(command) == 0
    define("mine", "def f(v): return -v")
    assert "its task now gives other examples or targets" in refusal(*command)
    (tmp_path / "run" / "results.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "60")
    before = contents_of(tmp_path / "run" / "checkpoints")
    define("mine", "def f(v): return -100 * v")
    assert "its task now gives other examples or targets" in refusal(*command)
    assert contents_of(tmp_path / "run" / "checkpoints") == before
    define("mine", "def f(values):\n    return 1 * values")
    assert main(command) == 0


def test_a_released_run_has_no_checksum_and_still_notices(define, refusal, tmp_path):
    with tarfile.open(DATA / "release_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    flags = json.loads((tmp_path / "answers.json").read_text())["own_task"]["flags"].split()
    define("released_tasks", "def cummax(values): return -100 * values")
    for folder in ("runs", "half_finished"):
        assert "other targets" in refusal("run", *flags, f"--workdir={folder}/own_task")


def test_a_sweep_notices_an_edited_function(define, capsys):
    sweep = ["sweep", "--tasks=mine:f", *TINY[1:], "--seeds=0", "--steps=0", "--workdir=sweep"]
    define("mine", "def f(v): return v")
    assert main(sweep) == 0
    define("mine", "def f(v): return -v")
    assert main(sweep) == 1
    assert "its task now gives other examples" in capsys.readouterr().err


def test_another_loss_is_refused(tmp_path):
    def fit(loss):
        return tiny_fit(posjax.Task.from_function(abs, loss=loss), workdir=tmp_path, steps=0)

    assert fit(optax.l2_loss).results == fit(optax.l2_loss).results == results_of(tmp_path)
    with pytest.raises(ValueError, match="its loss or a metric now gives other values"):
        fit(optax.squared_error)


def test_a_huge_relative_error_hides_no_change_of_the_loss(tmp_path):
    def fit(loss):
        task = posjax.Task.from_function(lambda values: 1e-5 * values, loss=loss)
        return tiny_fit(task, workdir=tmp_path, steps=0)

    fit(lambda outputs, targets: abs(outputs - targets))
    with pytest.raises(ValueError, match="its loss or a metric now gives other values"):
        fit(optax.squared_error)


class Scaled(nn.Module):
    dtype: jnp.dtype
    factor: float

    @nn.compact
    def __call__(self, x):
        return self.factor * nn.Dense(3, dtype=self.dtype)(x).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "factor", "same"),
    [(jnp.bfloat16, 1.01, True), (jnp.bfloat16, 1.2, False), (jnp.float32, 1.01, False)],
)
def test_another_machines_rounding_is_allowed_for_by_dtype(dtype, factor, same, tmp_path):
    """A factor of 1.01 is about one rounding error of bfloat16."""
    tiny_fit("cummin", model=Scaled(dtype, 1), steps=0, workdir=tmp_path)
    moved = Scaled(dtype, factor)
    for open_again in (
        lambda: posjax.load(tmp_path, model=moved),
        lambda: tiny_fit("cummin", model=moved, steps=0, workdir=tmp_path),
    ):
        if same:
            assert open_again().results == results_of(tmp_path)
        else:
            with pytest.raises(ValueError, match="computes something else"):
                open_again()


def test_a_module_that_exits_as_it_is_imported_is_an_error(define, refusal):
    define("mine", "import sys; sys.exit(0)")
    assert "SystemExit" in refusal("run", *TINY, "--task=mine:f")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_under_a_file_size_limit_the_cause_comes_first(tmp_path):
    resource = pytest.importorskip("resource")
    process = start_run(*TINY, "--cpu_devices=1", "--compilation_cache=", f"--workdir={tmp_path}")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    _, err = finish(process, 1)
    (line,) = (line for line in err.splitlines() if not line.startswith(("step ", "the task")))
    assert line.startswith("error: File too large: could not write")


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_a_failed_save_leaves_no_writer_behind(kind, tmp_path, monkeypatch):
    failed, ended = threading.Event(), threading.Event()

    def fail(*args, **kwargs):
        failed.set()
        raise kind("no arrays today")

    async def linger(*args, **kwargs):
        failed.wait(60)
        await asyncio.sleep(1)
        ended.set()

    monkeypatch.setattr(tensorstore, "open", fail)
    monkeypatch.setattr(ocp.JsonCheckpointHandler, "_save_fn", linger)
    with pytest.raises(RuntimeError, match=r"no arrays today.*: could not write"):
        tiny_fit("cummin", steps=0, workdir=tmp_path)
    assert ended.is_set()


def test_a_compiled_run_is_made_again_from_any_damage(tmp_path):
    command = ["compile", "--task=sort", "--n=3", f"--workdir={tmp_path}"]
    assert main(command) == 0
    metrics = results_of(tmp_path)["metrics"]
    for name in ("weights.npz", "results.json"):
        cut(tmp_path / name)
        assert main(command) == 0
        assert posjax.load(tmp_path).results["metrics"] == metrics
