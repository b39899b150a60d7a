import errno
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from shortcuts import shortcuts  # noqa: F401
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import posjax
from posjax.cli.main import main
from posjax.storage import recorder
from posjax.storage.checkpoints import Checkpoints
from posjax.storage.folder import RunFolder
from posjax.training.dispatch import Dispatcher
from support import TINY, assert_same_run, contents_of, finish, start_run, wait_for_checkpoint

# The plateau schedule has its own state, which a resumed run must restore too.
LONG = [*TINY, "--steps=1500", "--log_every=30", "--checkpoint_every=500", "--schedule=plateau"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert main(["run", *LONG, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def unfinished(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / "results.json").unlink()
    return workdir


def after_step(monkeypatch, step, action):
    """Passes the scores of the dispatch that ends at `step` through `action`."""
    advance = Dispatcher.advance

    def wrapped(self, first_steps, num_steps):
        scores = advance(self, first_steps, num_steps)
        return action(scores) if first_steps[0] + num_steps == step else scores

    monkeypatch.setattr(Dispatcher, "advance", wrapped)


@pytest.mark.parametrize(
    ("number", "status"),
    [pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow), (signal.SIGKILL, -9)],
)
def test_a_stopped_process_finishes_bit_identical(number, status, unbroken, tmp_path, capsys):
    process = start_run(*LONG, "--cpu_devices=4", f"--workdir={tmp_path}")
    wait_for_checkpoint(tmp_path, process)
    process.send_signal(number)
    finish(process, status)
    assert not (tmp_path / "results.json").exists()
    assert main(["run", *LONG, f"--workdir={tmp_path}"]) == 0
    assert "resuming from step" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_twenty_kills_at_random_moments(tmp_path):
    # Checkpoint so often that most kills land in the middle of a save.
    flags = [*LONG, "--steps=15000", "--checkpoint_every=60", "--cpu_devices=1"]
    finish(start_run(*flags, f"--workdir={tmp_path / 'unbroken'}"))
    workdir, rng = tmp_path / "killed", np.random.default_rng(0)
    for kill in range(20):
        process = start_run(*flags, f"--workdir={workdir}")
        if kill % 5:  # Every fifth kill comes during start-up instead.
            next(line for line in process.stderr if line.startswith("step"))
        time.sleep(rng.uniform(0, 1 if kill % 5 else 4))
        process.send_signal(signal.SIGTERM if kill % 3 == 2 else signal.SIGKILL)
        process.communicate(timeout=60)
        assert not (workdir / "results.json").exists()
    assert "resuming from step" in finish(start_run(*flags, f"--workdir={workdir}"))[1]
    assert not (workdir / "damaged_checkpoints").exists()
    assert_same_run(workdir, tmp_path / "unbroken")


def test_ctrl_c_saves_between_checkpoints(finished_run, tmp_path, monkeypatch, capsys):
    def press_ctrl_c(scores):
        signal.raise_signal(signal.SIGINT)
        return scores

    after_step(monkeypatch, 30, press_ctrl_c)
    assert main(["run", *TINY, f"--workdir={tmp_path}"]) == 130
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["20", "30"]
    assert main(["run", *TINY, f"--workdir={tmp_path}"]) == 0
    assert "resuming from step 30" in capsys.readouterr().err
    assert_same_run(tmp_path, finished_run)


def test_a_signal_in_a_sweep_finishes_the_earlier_group_and_saves_this_one(tmp_path, monkeypatch):
    def terminate_the_second_group(scores):
        if next(groups) == 1:
            signal.raise_signal(signal.SIGTERM)
        return scores

    groups, seeds = itertools.count(), ",".join(map(str, range(6)))
    sweep = ["sweep", "--tasks=cummin", f"--seeds={seeds}", *TINY[1:], "--optimizer=sgd"]
    after_step(monkeypatch, 10, terminate_the_second_group)
    assert main([*sweep, f"--workdir={tmp_path}"]) == 143
    steps = [max(os.listdir(folder)) for folder in tmp_path.glob("*/checkpoints")]
    assert sorted(steps) == ["10"] * 2 + ["60"] * 4
    assert len(list(tmp_path.glob("*/results.json"))) == 4


def truncate(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)


def change_checksum(folder):
    record = json.loads((folder / "record" / "metadata").read_text())
    record["checksums"]["params"] += 1
    (folder / "record" / "metadata").write_text(json.dumps(record))


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("tear", [truncate, change_checksum, empty])
def test_a_torn_checkpoint_falls_back_and_is_kept(tear, unfinished, finished_run, capsys):
    tear(unfinished / "checkpoints" / "60")
    assert main(["run", *TINY, f"--workdir={unfinished}"]) == 0
    log = capsys.readouterr().err
    assert "warning: checkpoint 60 is damaged" in log
    assert "resuming from step 40" in log
    assert (unfinished / "damaged_checkpoints" / "60.0").exists()
    assert_same_run(unfinished, finished_run)


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    after_step(monkeypatch, 40, lambda scores: scores._replace(loss=scores.loss * np.inf))
    assert main(["run", *TINY, f"--workdir={tmp_path}"]) == 1
    assert "The last good checkpoint, of step 20, is kept" in capsys.readouterr().err
    assert os.listdir(tmp_path / "checkpoints") == ["20"]
    assert np.isfinite(posjax.load(tmp_path)([1, 2, 3])).all()


def test_a_run_that_diverges_stops(tmp_path, capsys):
    assert main(["run", *TINY, "--learning_rate=1e20", f"--workdir={tmp_path}"]) == 1
    assert "non-finite by step 10" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    ("owner", "name"), [(os, "fsync"), (ocp.JsonCheckpointHandler, "_save_fn")]
)
def test_a_full_disk_keeps_what_was_saved(
    owner, name, unfinished, finished_run, monkeypatch, capsys
):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.rmtree(unfinished / "checkpoints" / "60")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, full)
        assert main(["run", *TINY, f"--workdir={unfinished}"]) == 1
    assert "error: the disk is full: could not write" in capsys.readouterr().err
    assert main(["run", *TINY, f"--workdir={unfinished}"]) == 0
    assert "resuming from step 40" in capsys.readouterr().err
    assert_same_run(unfinished, finished_run)


def test_training_goes_on_while_a_checkpoint_is_written(finished_run, tmp_path, monkeypatch):
    trained_on, save = threading.Event(), Checkpoints.save

    def slow_save(self, checkpoint):
        assert trained_on.wait(60)
        save(self, checkpoint)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    after_step(monkeypatch, 40, lambda scores: trained_on.set() or scores)
    assert main(["run", *TINY, f"--workdir={tmp_path}"]) == 0
    assert_same_run(tmp_path, finished_run)


def test_a_failed_tensorboard_write_is_an_error_and_no_step_is_then_logged_twice(
    tmp_path, monkeypatch, capsys
):
    def fail(self):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    command = ["run", *TINY, "--tensorboard", f"--workdir={tmp_path}"]
    with monkeypatch.context() as patch:
        patch.setattr(recorder.Recorder, "history_grew", lambda self: None)
        after_step(patch, 40, lambda scores: patch.setattr(RecordWriter, "flush", fail) or scores)
        assert main(command) == 1
    assert f"could not write {tmp_path / 'tensorboard'}" in capsys.readouterr().err
    assert main(command) == 0

    shown = []
    for path in sorted((tmp_path / "tensorboard").iterdir()):
        for event in events_in(path.read_bytes()):
            # TensorBoard then discards this step and all later ones.
            if event.HasField("session_log"):
                shown = [(step, loss) for step, loss in shown if step < event.step]
            shown += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    history = posjax.load(tmp_path).history
    assert shown == [(row["step"], np.float32(row["loss"])) for row in history]


def events_in(records):
    """Parses TFRecords.

    Each has an 8-byte length, and a 4-byte checksum on each side of its event.
    """
    while records:
        end = 12 + int.from_bytes(records[:8], "little")
        yield Event.FromString(records[12:end])
        records = records[end + 4 :]


def test_two_runs_cannot_share_a_workdir(unfinished, refusal):
    with RunFolder(unfinished).claim(RunFolder(unfinished).read_config()):
        assert "in use by another run" in refusal("run", *TINY, f"--workdir={unfinished}")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_jobs_lock_refuses_nobody(number, unfinished, monkeypatch, capsys):
    def flock(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    (unfinished / ".lock").write_text("4242\nanother-node\n")
    assert main(["run", *TINY, f"--workdir={unfinished}"]) == 0
    assert "cannot be locked, so start no second run" in capsys.readouterr().err


@pytest.mark.parametrize("lasting", [False, True])
def test_a_disk_that_fails_to_read_condemns_no_checkpoint(lasting, unfinished, monkeypatch):
    real, failures = tensorstore.open, []

    def failing(*args, **kwargs):
        if lasting:
            raise ValueError("UNAVAILABLE: Error reading [os_error_code='5']")
        if not failures:
            failures.append(ValueError("UNAVAILABLE: Error reading"))
            raise failures[0]
        return real(*args, **kwargs)

    monkeypatch.setattr(tensorstore, "open", failing)
    before = contents_of(unfinished / "checkpoints")
    assert main(["run", *TINY, f"--workdir={unfinished}"]) == lasting
    assert lasting or failures
    assert contents_of(unfinished / "checkpoints") == before
