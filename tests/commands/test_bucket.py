"""A `gs://` workdir, in memory. No request leaves the process."""

import itertools
import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend, gpath

import posjax
from bucket import Bucket
from posjax.cli.main import main
from support import TINY, results_of

RUN, URL = "bucket/a run", "gs://bucket/a run"
COMMAND = ["run", *TINY, f"--workdir={URL}"]


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    store, manager = Bucket(), ocp.CheckpointManager

    def on_a_disk(directory, **options):
        assert "://" not in str(directory)  # Orbax has clients of its own.
        return manager(directory, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store)
    monkeypatch.setattr(ocp, "CheckpointManager", on_a_disk)
    yield store
    assert not list(tmp_path.iterdir())


@pytest.fixture
def filled(bucket, finished_run):
    """With a finished run as Orbax itself writes one, placeholders and all."""
    for path in finished_run.rglob("*"):
        name = f"{RUN}/{path.relative_to(finished_run).as_posix()}"
        bucket.objects |= {name: path.read_bytes()} if path.is_file() else {f"{name}/": b""}
    return bucket


def steps_in(bucket, folder="checkpoints"):
    return {name.split("/")[3] for name in bucket.under(f"{RUN}/{folder}/")} - {""}


def tear(bucket, step):
    for name, data in bucket.under(f"{RUN}/checkpoints/{step}/params/").items():
        bucket.objects[name] = data[: len(data) // 2]


def assert_whole(bucket, reference):
    bucket.fails = lambda verb, path: False
    ours, theirs = posjax.load(URL), posjax.load(reference)
    jax.tree.map(np.testing.assert_array_equal, ours.variables, theirs.variables)
    assert bucket.objects[f"{RUN}/metrics.jsonl"] == (reference / "metrics.jsonl").read_bytes()
    results = json.loads(bucket.objects[f"{RUN}/results.json"])
    assert results["metrics"] == results_of(reference)["metrics"]


def once(verb, ending):
    matches = itertools.count()
    return lambda its_verb, path: its_verb == verb and path.endswith(ending) and not next(matches)


def fails_in_one_line(capsys):
    capsys.readouterr()
    assert main(COMMAND) == 1
    *before, line = capsys.readouterr().err.splitlines()
    assert line.startswith("error: HttpError: Service Unavailable, 503: could not")
    return "\n".join(before)


def test_a_whole_run_with_damage_and_passing_errors(bucket, finished_run, capsys):
    bucket.fails = once("write", "40/record/metadata")
    fails_in_one_line(capsys)
    assert steps_in(bucket) == {"20", "40"}
    assert main(COMMAND) == 0
    said = capsys.readouterr().err
    assert "resuming from step 20" in said
    assert "warning" not in said
    assert_whole(bucket, finished_run)

    tear(bucket, 60)
    torn = bucket.under(f"{RUN}/checkpoints/60/")
    bucket.fails = once("delete", "60/record/metadata")  # As it is moved aside.
    assert "checkpoint 60 is damaged" in fails_in_one_line(capsys)
    assert main(COMMAND) == 0
    assert "resuming from step 40" in capsys.readouterr().err
    shelved = bucket.under(f"{RUN}/damaged_checkpoints/60.0/")
    assert sorted(shelved.values()) == sorted(torn.values())
    assert_whole(bucket, finished_run)
    assert f"{RUN}/loss.png" in bucket.objects


@pytest.mark.parametrize(
    ("verb", "ending"),
    [
        ("info", "config.json"),
        ("read", "config.json"),
        ("list", "checkpoints"),
        ("info", "60/commit_success.txt"),
        ("list", "60/params/d"),
        ("read", "60/params/manifest.ocdbt"),
        ("read", "metrics.jsonl"),
        ("read", "results.json"),
    ],
)
def test_a_read_that_fails_is_not_damage(verb, ending, filled, capsys):
    before, filled.fails = dict(filled.objects), once(verb, ending)
    assert not fails_in_one_line(capsys)
    assert filled.objects == before


@pytest.mark.slow
def test_errors_at_random_never_lose_a_run(bucket, finished_run, capsys):
    rng = np.random.default_rng(0)
    bucket.fails = lambda verb, path: rng.random() < 0.006
    statuses = [main(COMMAND)]
    while statuses[-1]:
        assert len(statuses) < 200
        statuses.append(main(COMMAND))
    assert len(statuses) > 1
    assert "warning" not in capsys.readouterr().err
    assert_whole(bucket, finished_run)


def test_three_checkpoints_are_kept_and_no_unfinished_one(bucket):
    bucket.fails = once("write", "10/commit_success.txt")
    assert main([*COMMAND, "--checkpoint_every=10"]) == 1
    assert main([*COMMAND, "--checkpoint_every=15"]) == 0
    assert steps_in(bucket) == {"30", "45", "60"}


def test_a_saved_predictor_is_not_damaged_by_a_failed_read(filled):
    predictor = posjax.load(URL)
    predictor.save("gs://bucket/saved")
    filled.fails = once("read", "weights.npz")
    with pytest.raises(RuntimeError, match="503: could not read"):
        posjax.load("gs://bucket/saved")
    np.testing.assert_array_equal(posjax.load("gs://bucket/saved")([3, 1, 2]), predictor([3, 1, 2]))
