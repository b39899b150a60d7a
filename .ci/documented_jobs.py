"""Tries each documented job once, at a tiny size, and checks its answer.

It shows that the installed versions work together. It uses only public names and commands, needs
no extra, and writes into the current folder, which should be empty. Give the names of some jobs
as arguments to run only those.
"""

import os
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import scipy.sparse
from flax import nnx

import posjax
from posjax import theory

EXPERIMENTS = pathlib.Path(__file__).resolve().parent.parent / "experiments"
DATA = {"n": 3, "train_samples": 256, "eval_samples": 32}
NETWORK = {"num_layers": 1, "width": 8, "mlp_width": 8}
BRIEF = {"steps": 20, "optimizer": "adam", "progress": False}
LISTS = np.float32([[3, 1, 2], [-1, 0.5, -2]])


def command(name: str, *, status: int = 0, **flags: object) -> str:
    """Runs a script of `experiments/`, checks its exit status, and returns what it printed."""
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    process = subprocess.run(
        [sys.executable, EXPERIMENTS / f"{name}.py", *arguments],
        capture_output=True,
        text=True,
        timeout=600,
    )
    printed = process.stdout + process.stderr
    assert process.returncode == status, printed
    assert "Traceback" not in printed, printed
    return printed


def assert_close(actual: object, expected: object) -> None:
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def run_and_predict() -> None:
    command("run", task="cummin", workdir="run", steps=300, **DATA, **NETWORK)
    predictor = posjax.load("run")
    assert predictor.results["metrics"]["validation"]["relative_error"] < 0.3
    assert list(pathlib.Path("run").rglob("*.png"))
    printed = command("predict", workdir="run", values="3,1,2")
    numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", printed)
    assert_close(np.float32(numbers), predictor([3, 1, 2]))


class LinenModule(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(4)(x[..., None])
        return nn.Dense(1)(x + posjax.PositionalAttention(2)(x, posjax.one_hot_positions(3)))


class NNXModule(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(1, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.attend = posjax.nnx.PositionalAttention(4, 3, num_heads=2, rngs=rngs)
        self.read = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.dropout(self.norm(self.embed(x[..., None])))
        return self.read(x + self.attend(x, posjax.one_hot_positions(3)))


def fit_save_load_and_export(task: object, module: object, name: str, **sizes: int) -> None:
    trained = posjax.fit(task, model=module, **sizes, **BRIEF)
    trained.save(name)
    trained.export(f"{name}.bin")
    program = jax.export.deserialize(bytearray(pathlib.Path(f"{name}.bin").read_bytes()))
    from_its_copy = posjax.load(name)
    for predictor in (from_its_copy, posjax.load(name, model=module), program.call):
        assert_close(predictor(LISTS), trained(LISTS))
    assert_close(jax.jacrev(from_its_copy)(LISTS[0]), jax.jacrev(trained)(LISTS[0]))


def linen_module_on_a_function() -> None:
    fit_save_load_and_export(np.maximum.accumulate, LinenModule(), "linen", **DATA)


def nnx_module_on_arrays() -> None:
    x = np.random.default_rng(0).normal(size=(200, 3))
    fit_save_load_and_export((x, x[:, ::-1]), NNXModule(nnx.Rngs(0)), "nnx")


def sweep_and_report() -> None:
    grid = {"learning_rate": [0.003, 0.03]}
    runs = posjax.sweep("cummin", grid=grid, seeds=[0], workdir="grid", **DATA, **NETWORK, **BRIEF)
    assert len({run["metrics"]["validation"]["mse"] for run in runs}) == 2
    posjax.report("grid")
    assert "learning rate" in pathlib.Path("grid/report.html").read_text("utf-8")


def build_dataset() -> None:
    flags = {"task": "cummin", "data_dir": "data", **DATA}
    if sys.version_info >= (3, 15):  # TFDS cannot be installed there.
        assert "use an .npz file" in command("build_dataset", status=2, **flags)
        x = np.random.default_rng(0).normal(size=(200, 3))
        np.savez(dataset := "data.npz", x=x, y=np.minimum.accumulate(x, axis=1))
    else:
        command("build_dataset", **flags)
        dataset = "data/posjax_cummin"
    predictor = posjax.fit(dataset=dataset, **NETWORK, **BRIEF)
    assert predictor(LISTS).shape == LISTS.shape


def looped_model_and_its_proof() -> None:
    predictor = posjax.fit("cumsum", model="looped", eval_samples=32, lengths=(32,), progress=False)
    predictor.save("looped")
    assert_close(predictor(np.ones(100)), np.arange(1, 101))
    assert "Proved for every length" in command("explain", workdir="looped")
    assert theory.prove(theory.extract(predictor), "cummin").counterexample is not None


def graph_model() -> None:
    """The full search takes too long here, so the model is not expected to be exact."""
    sizes = {"train_samples": 64, "eval_samples": 8, "lengths": (), "scales": (1,), "restarts": 2}
    predictor = posjax.fit("shortest_paths", model="looped", steps=10, progress=False, **sizes)
    weights = np.array([[0, 1, 5], [0, 0, 2], [3, 0, 0]])
    assert predictor(weights).shape == (3, 3)
    assert_close(predictor(scipy.sparse.csr_array(weights)), predictor(weights))


def compile_exact_model() -> None:
    command("compile", task="sort", n=3, workdir="exact")
    assert_close(posjax.load("exact")(LISTS), np.sort(LISTS))


def check_the_machine() -> None:
    assert "FAIL" not in command("check", workdir="checked")


JOBS: list[Callable[[], None]] = [
    run_and_predict,
    linen_module_on_a_function,
    nnx_module_on_arrays,
    sweep_and_report,
    build_dataset,
    looped_model_and_its_proof,
    graph_model,
    compile_exact_model,
    check_the_machine,
]


def main(names: list[str]) -> None:
    # The programs are tiny, so optimising them would take far longer than running them.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jobs = {job.__name__: job for job in JOBS}
    for name in names or jobs:
        start = time.monotonic()
        jobs[name]()
        print(f"ok  {name} ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
