"""Real processes, joined on loopback."""

import concurrent.futures
import json
import os
import signal
import socket
import subprocess
import sys

import jax
import pytest

import posjax
from posjax.cli.main import main
from posjax.trees import unstack
from support import (
    TINY,
    TINY_CHOICES,
    finish,
    job_of,
    relative_distance,
    results_of,
    run_python,
    start_run,
    wait_for_checkpoint,
)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start_hosts():
    """Starts processes of 2 CPU devices each, out of a cluster of 2."""
    started = []

    def start(*flags, ids=(0, 1), command="run"):
        cluster = [
            "--distributed",
            f"--coordinator={free_address()}",
            "--num_processes=2",
            "--cpu_devices=2",
        ]
        started.extend(
            start_run(*cluster, f"--process_id={index}", *flags, command=command) for index in ids
        )
        return started[-len(ids) :]

    yield start
    for process in started:
        process.kill()


def test_two_hosts_match_one_device_over_20_sgd_steps(start_hosts, tmp_path):
    flags = [*TINY, "--optimizer=sgd", "--learning_rate=0.1", "--steps=20"]
    first, other = start_hosts(*flags, f"--workdir={tmp_path / 'pod'}")
    assert "relative error" in finish(first)[0]
    assert not any("step" in text or "MSE" in text for text in finish(other))
    finish(start_run(*flags, "--cpu_devices=1", f"--workdir={tmp_path / 'one'}"))

    environment = results_of(tmp_path / "pod")["environment"]
    assert (environment["processes"], environment["devices"]) == (2, 4)
    start = unstack(job_of(**TINY_CHOICES).initial_state().params, 0)
    pod, one = (posjax.load(tmp_path / name).variables["params"] for name in ("pod", "one"))
    # How far the weights moved, which is stricter than where they are.
    moves = [jax.tree.map(lambda a, b: a - b, params, start) for params in (pod, one)]
    assert relative_distance(*moves) < 1e-5


def test_sigterm_to_one_host_stops_both_and_one_process_resumes(start_hosts, tmp_path, capsys):
    flags = [*TINY, "--steps=1000", "--checkpoint_every=100"]
    first, other = start_hosts(*flags, f"--workdir={tmp_path / 'moved'}")
    wait_for_checkpoint(tmp_path / "moved", first)
    other.send_signal(signal.SIGTERM)
    (message,) = {finish(process, 143)[1].splitlines()[-1] for process in (first, other)}
    step = int(message.split("step ")[1].split(";")[0])

    for name in ("moved", "unbroken"):
        assert main(["run", *flags, f"--workdir={tmp_path / name}"]) == 0
    assert f"resuming from step {step}\n" in capsys.readouterr().err
    moved, unbroken = (
        [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("moved", "unbroken")
    )
    assert [row["step"] for row in moved] == [row["step"] for row in unbroken]
    # SOAP amplifies rounding, so only the losses can be compared, and loosely.
    assert moved[0]["loss"] == pytest.approx(unbroken[0]["loss"], rel=1e-3)
    assert moved[-1]["loss"] < max(3 * unbroken[-1]["loss"], 1e-4)


def ending_of(process):
    """Its status and what it said, which may be JAX's own stack trace."""
    try:
        said = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    return process.returncode, said


@pytest.mark.parametrize(
    ("victim", "fate"),
    [
        (1, signal.SIGKILL),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.slow),
        (0, signal.SIGSTOP),
    ],
)
def test_a_lost_host_ends_the_other(start_hosts, tmp_path, victim, fate):
    flags = [*TINY, "--steps=1000", "--checkpoint_every=100", "--peer_timeout=15"]
    processes = start_hosts(*flags, f"--workdir={tmp_path}")
    wait_for_checkpoint(tmp_path, processes[0])
    processes[victim].send_signal(fate)
    status, said = ending_of(processes[1 - victim])
    assert status
    assert "error: lost contact with another host" in said or "JAX distributed service" in said
    assert posjax.load(tmp_path)([1, 2, 3]).shape == (3,)


def test_a_run_that_is_on_another_host_is_not_begun_again(finished_run, tmp_path):
    cluster = ["--distributed", f"--coordinator={free_address()}", "--num_processes=2"]
    hosts = [
        start_run(*TINY, *cluster, f"--workdir={workdir}", f"--process_id={index}")
        for index, workdir in enumerate([tmp_path, finished_run])
    ]
    try:
        for process in hosts:  # The refusal of process 0 reaches both.
            assert "holds step 60 on" in finish(process, 2)[1]
    finally:
        for process in hosts:
            process.kill()
    assert not list(tmp_path.iterdir())


ERRORS_ON_HOSTS = """
import sys, time
from posjax.distributed import hosts
address, index, late = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
from posjax.config.process import Cluster
hosts.start(Cluster(
    distributed=True, coordinator=address, num_processes=2, process_id=index, peer_timeout=60
))
hosts._GRACE_SECONDS = 1
with hosts.exit_if_a_host_is_lost(60):
    time.sleep(late * index)
    try:
        hosts.on_process_zero(open, ".")
    except Exception as error:
        print("caught", type(error).__name__, error, file=sys.stderr, flush=True)
    if index == int(sys.argv[4]):
        raise hosts.InputError("no dataset here")
    hosts.json_from_process_zero(0)
"""


@pytest.mark.parametrize(
    ("late", "failing"), [(0, 1), pytest.param(35, 0, marks=pytest.mark.slow, id="35 s late")]
)
def test_an_error_on_one_host_ends_the_other(late, failing):
    address = free_address()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", ERRORS_ON_HOSTS, *map(str, (address, index, late, failing))],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in (0, 1)
    ]
    statuses, said = zip(*map(ending_of, processes), strict=True)
    assert all(statuses)
    assert "caught IsADirectoryError [Errno" in said[0]
    assert "caught RunError IsADirectoryError: [Errno" in said[1]
    assert "no dataset here" in said[failing]


@pytest.mark.slow
def test_check_passes_on_two_hosts(start_hosts, tmp_path):
    first, other = start_hosts(f"--workdir={tmp_path}", "--expect_devices=4", command="check")
    assert finish(first)[0].count("ok    ") == 4
    assert "ok" not in finish(other)[0].split()


def test_hosts_that_were_given_different_runs_do_not_train_one(tmp_path):
    cluster = ["--distributed", f"--coordinator={free_address()}", "--num_processes=2"]
    flags = [*TINY, *cluster, "--cpu_devices=1", f"--workdir={tmp_path}"]
    hosts = [
        start_run(*flags, f"--task={task}", f"--process_id={index}")
        for index, task in enumerate(["cumsum", "cummin"])
    ]
    try:
        for process in hosts:
            assert "task is cumsum on host 0 and cummin on host 1" in finish(process, 2)[1]
    finally:
        for process in hosts:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_a_missing_peer_ends_in_a_clear_time_out(start_hosts, tmp_path):
    (first,) = start_hosts(*TINY, "--peer_timeout=2", f"--workdir={tmp_path}", ids=[0])
    assert "error: timed out after --peer_timeout=2 s waiting for all hosts" in finish(first, 1)[1]


FIT_ON_A_HOST = """
import json, sys
import flax.linen as nn, jax
address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import posjax
p = posjax.fit("cumsum", model=nn.Dense(3), n=3, steps=20, train_samples=64, optimizer="adam")
print(json.dumps([p([3, 1, 2]).tolist(), p.history, p.results["metrics"]]))
"""


def test_fit_gives_every_host_the_same_predictor():
    address = free_address()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        printed = pool.map(lambda index: run_python(FIT_ON_A_HOST, address, index)[0], (0, 1))
        first, other = (json.loads(text.splitlines()[-1]) for text in printed)
    assert first == other
    assert first[1][-1]["step"] == 20
