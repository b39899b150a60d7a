"""What several test files share."""

import json
import os
import pathlib
import subprocess
import sys
import time

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import posjax
from posjax.config.process import Options
from posjax.training.dispatch import Dispatcher
from posjax.training.preparation.resolve import Request
from posjax.training.preparation.setup import build_training, prepare

ROOT = pathlib.Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"

TINY_CHOICES = {
    "task": "cummin",
    "n": 3,
    "num_layers": 1,
    "width": 8,
    "mlp_width": 8,
    "steps": 60,
    "warmup_steps": 10,
    "batch_size": 32,
    "train_samples": 200,
    "eval_samples": 37,
}
TINY = [
    *(f"--{name}={value}" for name, value in TINY_CHOICES.items()),
    "--scales=1,10",
    "--log_every=10",
    "--checkpoint_every=20",
]


def request_of(task, **choices):
    return Request.of({"task": task, **choices}, Options())


def config_of(task, **choices):
    return request_of(task, **choices).resolve()


def training_of(task, **choices):
    """Returns a task's objective and search (or None), without sampling any data."""
    request = request_of(task, **choices)
    return build_training(request, request.resolve())


def objective_of(task, **choices):
    return training_of(task, **choices)[0]


def run_of(task, **choices):
    return prepare(request_of(task, **choices), Options())


def dispatcher_of(run, max_steps, devices=None):
    state, devices = run.initial_state(), jax.devices()[:devices]
    return Dispatcher(run.trainer, run.replicas(), state, max_steps, devices)


def random_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_variables(module, *inputs, seed=0):
    """Returns random variables with no zeros, unlike freshly initialised biases."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map(
        lambda leaf: (rng.normal(size=leaf.shape) / np.sqrt(leaf.shape[0])).astype(leaf.dtype),
        shapes,
    )


def relative_distance(tree, reference):
    actual, expected = (np.asarray(ravel_pytree(t)[0]) for t in (tree, reference))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def results_of(workdir):
    return json.loads((workdir / "results.json").read_text())


def contents_of(folder):
    """Returns every file's bytes and modification time."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_same_run(workdir, reference):
    ours, theirs = (posjax.load(folder).variables for folder in (workdir, reference))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert (workdir / "metrics.jsonl").read_text() == (reference / "metrics.jsonl").read_text()
    assert results_of(workdir)["metrics"] == results_of(reference)["metrics"]


def start_run(*flags, command="run"):
    """Starts a script of `experiments/` as a real process, on the CPU."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    script = ROOT / "experiments" / f"{command}.py"
    return subprocess.Popen(
        [sys.executable, script, f"--compilation_cache={cache}", *flags],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """Waits for this exit status, and returns standard output and error."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


def wait_for_checkpoint(workdir, process):
    deadline = time.monotonic() + 240
    while not any(path.name.isdecimal() for path in workdir.glob("checkpoints/*")):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tiny_fit(task, **changes):
    """Trains a small model for a few steps. For arrays, it omits the sizes that the data fixes."""
    sizes = ("n", "train_samples", "eval_samples")
    sampled = (
        callable(task)
        or isinstance(task, str)
        or (isinstance(task, posjax.Task) and not task.stored)
    )
    choices = {k: v for k, v in TINY_CHOICES.items() if sampled or k not in sizes}
    if not isinstance(changes.get("model", ""), str) or "init_from" in changes:
        choices = {
            k: v for k, v in choices.items() if k not in ("num_layers", "width", "mlp_width")
        }
    return posjax.fit(**choices | {"task": task, "log_every": 30, "progress": False} | changes)


def validation(predictor, metric="relative_error"):
    return predictor.results["metrics"]["validation"][metric]


def run_python(script, *arguments, status=0):
    """Runs a script in a subprocess, asserts its exit status, and returns its output."""
    process = subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    return finish(process, status)
