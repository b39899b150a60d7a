"""Datasets in a bucket, through gcsfs and a server on loopback."""

import io
import tempfile

import jax
import numpy as np
import pytest

from posjax.cli.main import main
from posjax.errors import InputError, RunError
from posjax.tasks.io.opening import dataset_task
from support import random_normal, run_of

CHOICES = {"task": "cummin", "n": 3, "train_samples": 20, "eval_samples": 5, "scales": 10}
BUILD = ["build_dataset", *(f"--{k}={v}" for k, v in CHOICES.items()), "--data_dir=gs://bucket/a"]
NPZ, TFDS = "gs://bucket/lists.npz", "gs://bucket/a"
X = random_normal(0, 30, 3)


def read(url, max_memory_gb=1):
    return dataset_task({"dataset": url}, max_memory_gb).stored.read()


def name_with(bucket, part):
    (name,) = (name for name in bucket.objects if part in name)
    return name


@pytest.fixture
def with_npz(bucket):
    np.savez(file := io.BytesIO(), x=X, y=2 * X, x_val=X[:4], y_val=X[:4])
    bucket.objects["lists.npz"] = file.getvalue()
    return bucket


@pytest.fixture
def with_tfds(with_npz, monkeypatch, tmp_path):
    """Also checks that no download is left behind."""
    pytest.importorskip("array_record")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(BUILD) == 0
    yield with_npz
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_npz_file_is_read_unless_it_is_too_large(with_npz):
    np.testing.assert_array_equal(read(NPZ).train.targets, 2 * X)
    with_npz.objects["lists.npz"] = bytes(10**6)
    with pytest.raises(InputError, match="GB to be read"):
        read(NPZ, max_memory_gb=1e-3)
    with pytest.raises(InputError, match=r"cannot be read as an \.npz file"):
        read(NPZ)


@pytest.mark.parametrize("url", [NPZ, TFDS, "gs://no-such-bucket/a"])
def test_what_is_not_there_is_said_to_be_missing(url, bucket):
    with pytest.raises(InputError, match="does not exist; must be"):
        read(url)


def test_a_built_dataset_is_the_samplers_and_is_downloaded_once_for_all_seeds(with_tfds, capsys):
    with_tfds.requests.clear()
    assert main(BUILD) == 0
    assert "create" not in dict(with_tfds.requests)
    url = capsys.readouterr().out.splitlines()[-1]
    assert url == "gs://bucket/" + name_with(with_tfds, "dataset_info").rpartition("/")[0]
    (sampled,) = run_of(
        **CHOICES | {"scales": (10,), "mixed_shapes": False, "shape_tests": False}
    ).data
    for splits in run_of(None, dataset=url, num_seeds=2).data:
        jax.tree.map(np.testing.assert_array_equal, splits, sampled)
    assert with_tfds.requests.count(("get", name_with(with_tfds, "-train."))) == 1


def test_an_upload_that_fails_leaves_no_dataset(with_tfds, capsys):
    with_tfds.objects.clear()
    with_tfds.fails = lambda verb, name: verb == "create" and "-validation." in name
    assert main(BUILD) == 1
    assert "503: could not write gs://bucket/a/posjax_cummin" in capsys.readouterr().err
    with pytest.raises(InputError, match="must be the folder of a fully built TFDS dataset"):
        read(TFDS)
    with_tfds.fails = lambda verb, name: False
    assert main(BUILD) == 0
    assert len(read(TFDS).validation.inputs) == 5


def test_a_failed_or_refused_read_is_not_damage(with_tfds):
    for url, part in (NPZ, ".npz"), (TFDS, "features.json"), (TFDS, "-scale_10."):
        with_tfds.fails = lambda verb, name, part=part: part in name
        with pytest.raises(RunError, match="503: could not read gs://bucket/"):
            read(url)
    with_tfds.fails = lambda verb, name: False
    for url, permissions in (NPZ, {"list"}), (NPZ, set()), (TFDS, {"list"}), (TFDS, {"get"}):
        with_tfds.permissions = permissions
        with pytest.raises(RunError, match=r"does not have storage\.objects\..* could not read"):
            read(url)


def test_a_shard_that_is_cut_short_or_lost_is_damage(with_tfds):
    shard = name_with(with_tfds, "-scale_10.")
    with_tfds.objects[shard] = with_tfds.objects[shard][:100]
    with pytest.raises(InputError, match="split 'scale_10' is incomplete or damaged"):
        read(TFDS)
    del with_tfds.objects[shard]
    with pytest.raises(InputError, match="split 'scale_10' is incomplete or damaged"):
        read(TFDS)
