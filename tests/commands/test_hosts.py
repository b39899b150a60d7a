"""Multi-host training, in real processes that are connected over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from on_a_host import PIECE_BYTES, SEEDS, SGD, WIDTH

import posjax
from posjax.distributed.agreement import bytes_from_all
from posjax.trees import unstack
from support import (
    ROOT,
    TINY,
    assert_same_run,
    dispatcher_of,
    finish,
    relative_distance,
    results_of,
    run_of,
    start_run,
    wait_for_checkpoint,
)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start_hosts():
    """Starts some or all of the two processes of a cluster, with 2 CPU devices each."""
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


def on_two_hosts(scenario, folder, caches=None):
    """Runs a function of `on_a_host.py` on two hosts, and returns each host's result."""
    address = free_address()
    caches = caches or [jax.config.values["jax_compilation_cache_dir"]] * 2
    script = ROOT / "tests" / "commands" / "on_a_host.py"
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    processes = [
        subprocess.Popen(
            [sys.executable, script, address, host, cache, scenario, folder],
            env=os.environ
            | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for host, cache in zip("01", caches, strict=True)
    ]
    try:
        return [json.loads(finish(process)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pod")


@pytest.fixture(scope="module")
def pod(folder):
    first, other = on_two_hosts("plain", folder)
    return {name: (first[name], other[name]) for name in first}


@pytest.mark.slow
def test_two_hosts_match_one_device_over_20_sgd_steps(pod, folder):
    first, other = pod["one seed"]
    assert first == other
    environment = results_of(folder / "one")["environment"]
    assert (environment["processes"], environment["devices"]) == (2, 4)
    run = run_of(**SGD)
    alone = dispatcher_of(run, 20, devices=1)
    alone.advance(0, 20)
    ends = posjax.load(folder / "one").variables["params"], unstack(alone.collect().params, 0)
    # Compare the weight updates, which is a stricter test than comparing the weights.
    start = unstack(run.initial_state().params, 0)
    assert relative_distance(*(jax.tree.map(np.subtract, end, start) for end in ends)) < 1e-5


def test_between_checkpoints_only_the_losses_leave_a_device_or_a_host(pod):
    for _, touched, sent in pod["traffic"]:
        # A dispatch is 10 steps, so these are the checkpoint at step 40 and the end.
        assert touched == [4, 6]
        between = [sent[dispatch] for dispatch in (1, 2, 3, 5)]
        assert max(between) < 2048 < 16_384 < sent[4]


@pytest.mark.slow
def test_no_device_holds_more_than_its_own_seeds_and_a_piece(tmp_path):
    state_bytes = 3 * 4 * (WIDTH**2 + 8 * WIDTH)  # The weights and Adam's two moments, in float32.
    for host in on_two_hosts("memory", tmp_path):
        print({case: np.round(np.divide(peaks, state_bytes), 2) for case, peaks in host.items()})
        assert max(map(max, host.values())) < 2 * state_bytes + PIECE_BYTES
        assert min(host["run"]) > 2 * state_bytes  # The measurement does see its own two seeds.


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="CPU hosts then use no cache at all")
def test_a_compilation_cache_that_the_hosts_share_is_used(pod):
    assert set(pod["cache"]) == {jax.config.values["jax_compilation_cache_dir"]}


@pytest.mark.slow
def test_a_compilation_cache_on_each_hosts_own_disk_is_not_used(tmp_path):
    """Only process 0 would write to it, so after a restart the others alone would compile."""
    folders = on_two_hosts("cache", tmp_path, [tmp_path / "0", tmp_path / "1"])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert folders == [None, None]


def test_a_dispatch_takes_over_the_buffers_of_the_state():
    dispatcher = dispatcher_of(run_of(**SGD), 20, devices=1)
    before = jax.tree.leaves(dispatcher._states)
    dispatcher.advance(0, 1)
    assert all(leaf.is_deleted() for leaf in before)


def test_sigterm_to_one_host_stops_both_and_they_resume_bit_identical(pod, folder):
    for (stopped, resumed), (unbroken, *_) in zip(pod["stopped"], pod["traffic"], strict=True):
        assert stopped.startswith("Interrupted: stopped and saved at step 30")
        assert resumed == unbroken
    posjax.fit(**SEEDS, workdir=folder / "moved", progress=False)  # One host, with 4 devices.
    assert_same_run(folder / "moved", folder / "seeds")
    seeds = results_of(folder / "seeds")["seeds"].values()
    assert len({scores["validation"]["mse"] for scores in seeds}) == 3


def test_a_failed_write_on_process_0_fails_the_run_on_both(pod):
    assert all("Is a directory" in error for error in pod["failed write"])


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("other tasks", "task is cumsum on host 0 and cummin on host 1"),
        ("other disks", "holds step 20 on"),
    ],
)
def test_hosts_that_mean_different_runs_do_not_train_one(case, refusal, pod, folder):
    assert all(error.startswith("InputError") and refusal in error for error in pod[case])
    assert not (folder / "no").exists()


@pytest.mark.slow
def test_a_search_on_two_hosts_ends_as_on_one(tmp_path):
    choices = {"task": "maxsubarray", "model": "looped", "n": 4, "steps": 3000, "lengths": []}
    choices |= {"train_samples": 64, "eval_samples": 16, "scales": [1], "checkpoint_every": 200}
    (tmp_path / "choices.json").write_text(json.dumps(choices))
    first, other = on_two_hosts("search", tmp_path)
    assert first == other
    posjax.fit(**choices, workdir=tmp_path / "one", progress=False)
    assert_same_run(tmp_path / "pod", tmp_path / "one")


@pytest.mark.slow
def test_commands_run_on_two_hosts_and_process_0_alone_prints(tmp_path):
    first, other = on_two_hosts("commands", tmp_path)
    assert other == {"run": [0, ""], "check": [0, ""], "sweep": [1, ""]}
    assert "relative error" in first["run"][1]
    assert first["check"][1].count("ok    ") == 4
    # Only the runs with the huge learning rate fail.
    runs = [path.parent for path in tmp_path.glob("sweep/*/config.json")]
    rates = [posjax.load(run).results["config"]["learning_rate"] for run in runs if finished(run)]
    assert (len(runs), rates) == (10, [0.01] * 5)


def finished(run):
    return (run / "results.json").exists()


@pytest.mark.parametrize(
    "size", [0, 256, 257, pytest.param(2**31 + 1, marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_a_message_of_any_size_arrives_whole(size):
    message = bytes(size - size // 2) + b"\n" * (size // 2)
    assert bytes_from_all(message) == [message]


def ending_of(process):
    """Returns a process's exit status and output, which may be JAX's own stack trace."""
    try:
        said = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    return process.returncode, said


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.exhaustive
def test_a_lost_host_ends_the_other(start_hosts, tmp_path, victim, fate):
    flags = [*TINY, "--steps=1000", "--checkpoint_every=100", "--peer_timeout=15"]
    processes = start_hosts(*flags, f"--workdir={tmp_path}")
    wait_for_checkpoint(tmp_path, processes[0])
    processes[victim].send_signal(fate)
    status, said = ending_of(processes[1 - victim])
    assert status
    assert "error: lost contact with another host" in said or "JAX distributed service" in said
    assert posjax.load(tmp_path)([1, 2, 3]).shape == (3,)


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


def test_a_missing_peer_ends_in_a_clear_time_out(start_hosts, tmp_path):
    (first,) = start_hosts(*TINY, "--peer_timeout=2", f"--workdir={tmp_path}", ids=[0])
    assert "error: timed out after --peer_timeout=2 s waiting for all hosts" in finish(first, 1)[1]
