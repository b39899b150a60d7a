import os
import shutil
import socket
import sys

import jax
import numpy as np
import pytest

from posjax.cli.main import main
from posjax.tasks.lists.shapes import TEST_SHAPES
from posjax.tasks.specs import ArraySpec
from support import TINY, assert_same_run, random_normal, results_of, run_of

tfds = pytest.importorskip("tensorflow_datasets")
pytest.importorskip("array_record")

DATA_FLAGS = ["--n=3", "--train_samples=200", "--eval_samples=37", "--scales=1,10"]
MODEL_FLAGS = [flag for flag in TINY if flag not in [*DATA_FLAGS, "--task=cummin"]]
AS_A_DEFAULT_RUN = ["--mixed_shapes", "--shape_tests"]
FEATURES = ["--input_feature=x", "--target_feature=y"]


@pytest.fixture(autouse=True)
def no_connections(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("no network in this test")

    for owner, name in [
        (socket.socket, "connect"),
        (socket.socket, "connect_ex"),
        (socket, "getaddrinfo"),
    ]:
        monkeypatch.setattr(owner, name, refuse)
    yield
    assert attempts == []
    assert "tensorflow" not in sys.modules


@pytest.fixture
def build(tmp_path, capsys):
    def run(*flags):
        assert (
            main(
                [
                    "build_dataset",
                    "--task=cummin",
                    *DATA_FLAGS,
                    *flags,
                    f"--data_dir={tmp_path / 'data'}",
                ]
            )
            == 0
        )
        return tmp_path / capsys.readouterr().out.strip()

    return run


def build_own(folder, lists):
    """A dataset such as a user would write: other names, float64, only a train split."""

    class Own(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            values = tfds.features.Tensor(shape=(None,), dtype=np.float64, encoding="bytes")
            features = tfds.features.FeaturesDict(
                {"x": values, "y": values, "note": tfds.features.Text()}
            )
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for index, values in enumerate(map(np.float64, lists)):
                yield index, {"x": values, "y": values + 1, "note": "text"}

    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    builder = Own(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return f"--dataset={folder}"


def test_training_from_a_built_dataset_equals_training_from_the_sampler(
    build, finished_run, tmp_path
):
    folder = build(*AS_A_DEFAULT_RUN)
    assert folder.name == "1.0.0"
    assert set(tfds.builder_from_directory(folder).info.splits) == {
        "train",
        "validation",
        "scale_1",
        "scale_10",
        *(f"shape_{name}" for name in TEST_SHAPES),
    }
    assert main(["run", *MODEL_FLAGS, f"--dataset={folder}", f"--workdir={tmp_path / 'run'}"]) == 0
    assert_same_run(tmp_path / "run", finished_run)


def test_lengths_and_odd_scales_survive(build):
    folder = build("--task=sort", "--variable_length", "--scales=2.5,1e6", "--seed=3")
    choices = {"task": "sort", "n": 3, "train_samples": 200, "eval_samples": 37, "seed": 3}
    choices |= {"mixed_shapes": False, "shape_tests": False}
    sampled = run_of(**choices, variable_length=True, scales=(2.5, 1e6))
    read = run_of(None, dataset=folder)
    assert read.config.task.variable_length
    jax.tree.map(np.testing.assert_array_equal, read.data, sampled.data)


def test_a_users_dataset_trains_with_biases_and_a_held_out_tenth(tmp_path, refusal):
    run = ["run", *MODEL_FLAGS, *FEATURES, f"--workdir={tmp_path / 'run'}"]
    assert main([*run, build_own(tmp_path / "own", random_normal(0, 100, 3))]) == 0
    results = results_of(tmp_path / "run")
    config = results["config"]
    assert (config["n"], config["train_samples"], config["eval_samples"], config["use_bias"]) == (
        3,
        90,
        10,
        True,
    )
    assert results["metrics"]["validation"]["relative_error"] < 0.3
    assert main([*run, f"--dataset={shutil.move(tmp_path / 'own', tmp_path / 'moved')}"]) == 0
    assert "dataset_checksum" in refusal(
        *run, build_own(tmp_path / "new", random_normal(1, 100, 3))
    )


@pytest.mark.parametrize(
    ("last", "flags", "message"),
    [
        (
            [1, 2],
            [],
            "--input_feature=inputs: the dataset has no such feature; must be one of note, x, y",
        ),
        ([1, 2], [*FEATURES, "--target_feature=note"], "'note' must be real numbers"),
        ([1, 2], [*FEATURES, "--n=5"], "--n=5: the data fixes it at 2"),
        ([1, 2.5], [*FEATURES, "--num_classes=2"], "must be whole numbers from 0 to 1, got 2"),
        ([1, 2], [*FEATURES, "--max_memory_gb=1e-9"], "GB to be read"),
        ([1, np.nan], FEATURES, "'x' must be finite, but has nan in train example 9"),
    ],
)
def test_faults_are_named_before_training(last, flags, message, refusal, tmp_path):
    dataset = build_own(tmp_path / "own", [*[[0, 1]] * 9, last])
    assert message in refusal("run", dataset, *flags, f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_half_built_dataset_is_never_taken_for_a_whole_one(build, refusal, tmp_path):
    folder = build()
    run = ["run", f"--dataset={tmp_path / 'data'}", f"--workdir={tmp_path / 'run'}"]
    (shard,) = folder.glob("*-scale_10.array_record*")
    os.truncate(shard, shard.stat().st_size // 3)
    assert "split 'scale_10' is incomplete or damaged" in refusal(*run)
    shard.unlink()
    assert "split 'scale_10' is incomplete or damaged" in refusal(*run)
    folder.rename(folder.with_name("incomplete.ABC123_1.0.0"))
    assert "must be the folder of a fully built TFDS dataset" in refusal(*run)
    assert build() == folder


def test_a_folder_of_several_datasets_is_ambiguous(build, refusal, tmp_path):
    assert build() != build("--seed=1")
    assert "holds several" in refusal("run", f"--dataset={tmp_path / 'data'}")


@pytest.mark.parametrize("task", ["khop", "mixed_minmax"])
def test_a_token_task_reads_back_as_it_was_sampled(task, tmp_path, capsys):
    choices = {"task": task, "train_samples": 20, "eval_samples": 5}
    flags = [f"--{name}={value}" for name, value in choices.items()]
    assert main(["build_dataset", *flags, f"--data_dir={tmp_path}"]) == 0
    read = run_of(None, dataset=capsys.readouterr().out.strip())
    assert read.config.run.task == task
    jax.tree.map(
        lambda *pair: np.testing.assert_array_equal(*pair, strict=True),
        read.data,
        run_of(**choices).data,
    )


def test_a_users_dataset_may_be_ragged_with_features_and_a_label(tmp_path):
    class Shapes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            x = tfds.features.Tensor(shape=(None, 2), dtype=np.float32)
            features = {"x": x, "y": tfds.features.ClassLabel(num_classes=3)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"x": random_normal(i, 1 + i % 4, 2), "y": i % 3}) for i in range(20))

    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Shapes(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=offline
    )
    run = run_of(None, dataset=tmp_path, input_feature="x", target_feature="y")
    (splits,), spec = run.data, run.objective.model.spec
    assert spec == ArraySpec(
        4, True, in_features=2, num_classes=3, per_example=True, labels=(), columns=()
    )
    read = [pair for part in splits[:2] for pair in zip(part.lengths, part.targets, strict=True)]
    assert sorted(read) == sorted((1 + i % 4, i % 3) for i in range(20))
    assert len(splits.validation.targets) == 2
    np.testing.assert_array_equal(
        run.objective.task.stored.read().train.inputs[1], [*random_normal(1, 2, 2), [0, 0], [0, 0]]
    )


def test_a_function_that_gives_one_number_survives_being_built(build):
    run = run_of(None, dataset=build("--task=numpy:max"))
    (splits,) = run.data
    assert run.config.task.per_example
    np.testing.assert_array_equal(splits.train.targets, splits.train.inputs.max(axis=1))
