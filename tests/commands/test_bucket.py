"""A `gs://` workdir, through gcsfs and a server on loopback."""

import contextlib
import importlib.machinery
import json
import sys
import threading
import types

import jax
import numpy as np
import pytest
from etils import epath
from shortcuts import shortcuts  # noqa: F401

import posjax
from posjax.benchmarks import bucket as benchmark
from posjax.cli.commands import check
from posjax.cli.main import main
from posjax.paths import as_path
from posjax.storage.store import Store
from posjax.training.dispatch import Dispatcher
from posjax.training.run import Run
from support import TINY, TINY_CHOICES, results_of

RUN, URL = "a [run]", "gs://bucket/a [run]"
COMMAND = ["run", *TINY, f"--workdir={URL}"]


@pytest.fixture
def filled(bucket, finished_run):
    """A bucket with a finished run as Orbax would write it, including folder placeholders."""
    for path in finished_run.rglob("*"):
        name = f"{RUN}/{path.relative_to(finished_run).as_posix()}"
        bucket.objects |= {name: path.read_bytes()} if path.is_file() else {f"{name}/": b""}
    return bucket


@pytest.fixture
def tensorflow(monkeypatch):
    """Simulates an installed TensorFlow that etils has already detected."""

    def refuse(path):
        raise LookupError("TensorFlow's file system was used")

    module = types.ModuleType("tensorflow")
    module.__spec__ = importlib.machinery.ModuleSpec("tensorflow", None)
    module.io = types.SimpleNamespace(gfile=types.SimpleNamespace(exists=refuse))
    monkeypatch.setitem(sys.modules, "tensorflow", module)
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: True)
    # The real function would query Google.
    monkeypatch.setattr(epath.gpath, "_is_zonal_gcs_bucket", lambda name: False)
    yield
    with pytest.raises(LookupError):  # The calling program's own etils paths are unaffected.
        epath.Path(URL).exists()


def under(bucket, prefix):
    return {name: data for name, data in bucket.objects.items() if name.startswith(prefix)}


def steps_in(bucket):
    return {name.split("/")[2] for name in under(bucket, f"{RUN}/checkpoints/")} - {""}


def truncate(bucket, step):
    for name, data in under(bucket, f"{RUN}/checkpoints/{step}/params/").items():
        bucket.objects[name] = data[: len(data) // 2]


def assert_whole(bucket, reference):
    bucket.fails = lambda verb, path: False
    ours, theirs = posjax.load(URL), posjax.load(reference)
    jax.tree.map(np.testing.assert_array_equal, ours.variables, theirs.variables)
    assert bucket.objects[f"{RUN}/metrics.jsonl"] == (reference / "metrics.jsonl").read_bytes()
    results = json.loads(bucket.objects[f"{RUN}/results.json"])
    assert results["metrics"] == results_of(reference)["metrics"]


@contextlib.contextmanager
def failing(bucket, verb, ending):
    bucket.fails = lambda its_verb, name: its_verb == verb and name.endswith(ending)
    yield
    bucket.fails = lambda verb, name: False


def fails_in_one_line(bucket, verb, ending, capsys):
    """Asserts that a failing request gives a one-line error. Returns the lines before it."""
    capsys.readouterr()
    with failing(bucket, verb, ending):
        assert main(COMMAND) == 1
    *before, line = capsys.readouterr().err.splitlines()
    assert line.startswith("error: HttpError: Service Unavailable, 503: could not")
    return "\n".join(before)


def test_a_whole_run_with_damage_and_passing_errors(bucket, tensorflow, finished_run, capsys):
    bucket.page_size = 7
    fails_in_one_line(bucket, "create", "40/record/metadata", capsys)
    assert steps_in(bucket) == {"20", "40"}
    assert main(COMMAND) == 0
    said = capsys.readouterr().err
    assert "resuming from step 20" in said
    assert "warning" not in said
    assert_whole(bucket, finished_run)

    truncate(bucket, 60)
    corrupt = under(bucket, f"{RUN}/checkpoints/60/")
    # The delete fails while the checkpoint is being quarantined.
    said = fails_in_one_line(bucket, "delete", "60/record/metadata", capsys)
    assert "checkpoint 60 is damaged" in said
    assert main(COMMAND) == 0
    assert "resuming from step 40" in capsys.readouterr().err
    kept = under(bucket, f"{RUN}/damaged_checkpoints/60.0/")
    assert sorted(kept.values()) == sorted(corrupt.values())
    assert_whole(bucket, finished_run)


@pytest.mark.parametrize(
    ("verb", "ending"),
    [
        ("get", "config.json"),
        ("list", "checkpoints/"),
        ("list", "60/"),
        ("get", "60/params/manifest.ocdbt"),
        ("get", "metrics.jsonl"),
        ("get", "results.json"),
    ],
)
def test_a_read_that_fails_is_not_damage(verb, ending, filled, capsys):
    before = dict(filled.objects)
    assert "warning" not in fails_in_one_line(filled, verb, ending, capsys)
    assert filled.objects == before


def test_errors_that_pass_within_a_few_tries_go_unnoticed(bucket, finished_run, capsys):
    rng = np.random.default_rng(0)
    bucket.latency, bucket.fails = 0.002, lambda verb, name: rng.random() < 0.05
    assert main([*COMMAND, "--tensorboard", "--profile"]) == 0
    assert "warning" not in capsys.readouterr().err
    assert_whole(bucket, finished_run)
    (events,) = under(bucket, f"{RUN}/tensorboard/").values()
    assert events.count(b"validation_mse") == 6
    assert any(name.endswith(".xplane.pb") for name in under(bucket, f"{RUN}/profile/"))


@pytest.mark.slow
def test_a_group_writes_side_by_side_and_is_scored_while_the_next_trains(bucket, monkeypatch):
    """Each step below waits for another, so the sweep fails unless they run concurrently."""
    answer, advance, finish = bucket.answer, Dispatcher.advance, Run.score
    together, first_steps = threading.Barrier(4, timeout=60), []
    next_trains, scored = threading.Event(), threading.Event()

    def answer_four_at_once(method, url, body):
        if b'/config.json"' in body or b'/60/commit_success.txt"' in body:
            together.wait()
        if b'/60/commit_success.txt"' in body:
            assert next_trains.wait(60)
        return answer(method, url, body)

    def advancing(dispatcher, steps, count):
        first_steps.append(steps[0])
        if first_steps.count(0) == 2:
            next_trains.set()
            assert scored.wait(60)
        return advance(dispatcher, steps, count)

    def finishing(run):
        assert next_trains.wait(60)
        finish(run)
        scored.set()

    monkeypatch.setattr(bucket, "answer", answer_four_at_once)
    monkeypatch.setattr(Dispatcher, "advance", advancing)
    monkeypatch.setattr(Run, "score", finishing)
    choices = TINY_CHOICES | {"scales": [1], "optimizer": "sgd"}
    runs = posjax.sweep(grid={}, seeds=range(8), workdir="gs://bucket/sweep", **choices)
    assert len({run["metrics"]["validation"]["mse"] for run in runs}) == 8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmark_sweeps_to_a_folder_and_to_its_own_server(monkeypatch, capsys):
    for name, value in {"RUNS": 1, "STEPS": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(benchmark, name, value)
    assert main(["benchmark", "--only=bucket"]) == 0
    local, remote = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert float(remote[2]) == pytest.approx(float(remote[1]) / float(local[2]), abs=0.03)
    assert int(remote[3]) > 20


def test_three_checkpoints_are_kept_and_no_unfinished_one(bucket):
    with failing(bucket, "create", "10/commit_success.txt"):
        assert main([*COMMAND, "--checkpoint_every=10"]) == 1
    assert main([*COMMAND, "--checkpoint_every=15"]) == 0
    assert steps_in(bucket) == {"30", "45", "60"}


def test_a_saved_predictor_is_not_damaged_by_a_failed_read(filled):
    predictor = posjax.load(URL)
    predictor.save("gs://bucket/saved")
    with (
        failing(filled, "get", "weights.npz"),
        pytest.raises(RuntimeError, match="503: could not read"),
    ):
        posjax.load("gs://bucket/saved")
    np.testing.assert_array_equal(posjax.load("gs://bucket/saved")([3, 1, 2]), predictor([3, 1, 2]))


def test_a_write_and_a_read_take_one_request_each(bucket):
    content = bytes(range(256)) + b"\n\n--\r\n"
    Store(URL).write("deep/file", content)
    assert Store(URL).read("deep/file") == content
    assert bucket.requests == [("create", f"{RUN}/deep/file"), ("get", f"{RUN}/deep/file")]


def test_a_disk_and_a_bucket_list_alike(bucket, tmp_path_factory):
    for place in (URL, str(tmp_path_factory.mktemp("disk") / RUN)):
        store = Store(place)
        assert store.glob("*") == store.path.files() == []
        for name in ("a/config.json", "a/b/config.json", "ab/config.json", "config.json"):
            store.write(name, b"")
        assert store.glob("*/config.json") == ["a/config.json", "ab/config.json"]
        (store.path / "a").rmtree()
        store.remove("config.json")
        assert store.path.files() == ["ab/config.json"]


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://"])
def test_any_other_url_is_refused(url):
    with pytest.raises(ValueError, match="must be a local path, or start with gs://BUCKET"):
        as_path(url)


@pytest.mark.slow
@pytest.mark.parametrize("lacking", [None, "list", "get", "create", "delete"])
def test_check_needs_just_the_permissions_that_a_run_does(lacking, bucket, monkeypatch, capsys):
    monkeypatch.setattr(check, "_training", lambda: "left out")
    bucket.permissions -= {lacking}
    assert main(["check", "--workdir=gs://bucket"]) == bool(lacking)
    line = capsys.readouterr().out.splitlines()[-1]
    if lacking:
        assert f"does not have storage.objects.{lacking} access" in line
    else:
        assert not bucket.objects
