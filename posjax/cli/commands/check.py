"""Checks a new machine or pod, and prints a line for each check. Launch it as you would `run`."""

import collections
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import posjax
from posjax.cli.flags import Flags
from posjax.config.process import Cluster
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement, from_all
from posjax.distributed.environment import environment
from posjax.errors import RunError, in_words
from posjax.paths import Path, writing
from posjax.predictor import Predictor
from posjax.storage.store import Store
from posjax.trees import checksum
from posjax.types import Json

_STEPS, _LISTS_PER_DEVICE = 5, 8
_MODEL: Json = {"n": 4, "num_layers": 2, "width": 16, "mlp_width": 16, "eval_samples": 32}
_MODEL |= {"preset": "fast", "scales": (1,)}
# Train with SGD, because the other optimisers amplify rounding differences.
_RECIPE: Json = {"optimizer": "sgd", "learning_rate": 0.1, "warmup_steps": 0, "log_every": 1}
# How far the losses and the weight updates may differ from those on one CPU device, as relative
# errors. Float32 rounding stays far within these limits. The updates have the looser limit, because
# rounding can switch a ReLU on or off, which changes the gradient but hardly changes the loss.
_LOSS_TOLERANCE, _MOVE_TOLERANCE = 1e-4, 1e-3
# The number of floats that each device contributes to the test all-reduce. It is about the size of
# a model's gradient.
_SUMMED = 2**16
_ON_ONE_CPU_DEVICE = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 1)
from posjax.cli.commands.check import trained
print(json.dumps([trained(int(sys.argv[1]), int(steps)) for steps in sys.argv[2:]]))
"""


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "where to try a run, local or gs://; default .", default=".")
    flags.add("expect_devices", int, "fail unless the hosts have this many devices in all")
    flags.add_settings(Cluster)
    flags.parse(arguments)
    workdir, cluster = Store(flags["workdir"]).path, Cluster(**flags.given(Cluster))
    hosts.start(cluster)
    trials: dict[str, Callable[[], str | None]] = {
        "devices": lambda: _devices(flags["expect_devices"]),
        "all-reduce": _all_reduce,
        "training": _training,
        "checkpoint": lambda: _checkpoint(workdir),
    }
    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        failed = [name for name, trial in trials.items() if not _passes(name, trial)]
    if failed:
        raise RunError(f"{len(failed)} of {len(trials)} checks failed: {', '.join(failed)}")


def _passes(name: str, trial: Callable[[], str | None]) -> bool:
    """Runs one check on every host, and returns whether it passed. Process 0 prints the result."""
    try:
        passed, words = True, trial()
    except Exception as error:  # Any error is reported as a failed check.
        passed, words = False, in_words(error)[:500]
    outcomes = from_all((passed, words))
    failing = [host for host, (fine, _) in enumerate(outcomes) if not fine]
    if hosts.is_process_zero():
        host = min(failing, default=0)
        where = f"on host {host}, " if host else ""
        line = where + " ".join(str(outcomes[host][1]).split())
        print(f"{'FAIL' if failing else 'ok':4}  {name:10}  {line}", flush=True)
    return not failing


def _devices(expected: int | None) -> str:
    facts = environment()
    names = collections.Counter(from_all(socket.gethostname()))
    versions = ("posjax", "jax", "flax", "optax", "numpy", "python")
    words = (
        f"{facts['devices']} x {facts['device_kind']} ({facts['backend']}), "
        f"{jax.local_device_count()} for each process, on "
        + ", ".join(f"{name} ({n} processes)" if n > 1 else name for name, n in names.items())
        + "; "
        + ", ".join(f"{name} {facts[name]}" for name in versions)
    )
    check_agreement(lambda: facts)
    if expected not in (None, facts["devices"]):
        raise RunError(f"expected {expected} devices, and found {words}")
    return words


def _all_reduce() -> str:
    """Checks an all-reduce of small integers, which float32 must sum exactly."""
    pattern = np.arange(_SUMMED, dtype=np.float32) % 7
    rows = {device: pattern + index % 251 + 1 for index, device in enumerate(jax.devices())}
    ours = np.stack([rows[device] for device in jax.local_devices()])
    if wrong := np.count_nonzero(hosts.sum_over_devices(ours) != sum(rows.values())):
        raise RunError(f"{wrong:,} of {ours.size:,} sums over {len(rows)} devices are wrong")
    started = time.perf_counter()
    hosts.sum_over_devices(ours)
    return (
        f"{pattern.nbytes // 1024} KiB from each of {len(rows)} devices sum exactly, "
        f"in {1000 * (time.perf_counter() - started):.1f} ms with the copies to and from them"
    )


def _training() -> str:
    batch_size = _LISTS_PER_DEVICE * jax.device_count()
    here = trained(batch_size, _STEPS)
    start, there = hosts.json_from_process_zero(hosts.on_process_zero(on_the_cpu, batch_size) or [])
    losses = np.abs(np.divide(here["losses"], there["losses"]) - 1).max()
    # Compare the weight updates, which is a stricter test than comparing the weights.
    ours, theirs = (np.subtract(end["weights"], start["weights"]) for end in (here, there))
    moves = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    words = (
        f"after {_STEPS} steps the losses differ from one CPU device's by {losses:.0e} "
        f"(limit {_LOSS_TOLERANCE:.0e}), and the updates by {moves:.0e} ({_MOVE_TOLERANCE:.0e})"
    )
    if not (losses < _LOSS_TOLERANCE and moves < _MOVE_TOLERANCE):
        raise RunError(words)
    return words


def trained(batch_size: int, steps: int) -> Json:
    """Trains a small model for `steps` steps, and returns its losses and flattened weights."""
    predictor = _fit(batch_size, steps)
    weights = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(predictor.variables)])
    return {"losses": [row["loss"] for row in predictor.history], "weights": weights.tolist()}


def _fit(batch_size: int, steps: int, **options: Any) -> Predictor:
    sizes: Json = {"batch_size": batch_size, "train_samples": batch_size * _STEPS, "steps": steps}
    return posjax.fit("cummin", **_MODEL, **_RECIPE, **sizes, **options, progress=False)


def on_the_cpu(batch_size: int) -> list[Json]:
    """Returns the reference results on one CPU device, before and after training.

    They come from a subprocess, because `fit` uses every device of its process.
    """
    process = subprocess.run(
        [sys.executable, "-c", _ON_ONE_CPU_DEVICE, str(batch_size), "0", str(_STEPS)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RunError(f"the CPU's own run failed: {process.stderr[-300:]}")
    return json.loads(process.stdout.splitlines()[-1])


def _checkpoint(workdir: Path) -> str:
    """Checks the workdir by saving and loading a real run in a temporary subfolder."""
    folder = workdir / hosts.json_from_process_zero(f"posjax-check-{uuid.uuid4().hex}")
    batch_size, started = _LISTS_PER_DEVICE * jax.device_count(), time.perf_counter()
    try:
        saved = _fit(batch_size, _STEPS, workdir=folder, checkpoint_every=1)
        hosts.on_process_zero(_read_back, folder, saved)
    except Exception:
        if hosts.is_process_zero():
            with contextlib.suppress(Exception):
                folder.rmtree()
        raise
    seconds = time.perf_counter() - started
    return f"a run was saved in {workdir}, read back and removed, in {seconds:.1f} s"


def _read_back(folder: Path, saved: Predictor) -> None:
    if checksum(posjax.load(folder).variables) != checksum(saved.variables):
        raise RunError(f"what was saved in {folder} did not come back whole")
    with writing(folder):
        folder.rmtree()
