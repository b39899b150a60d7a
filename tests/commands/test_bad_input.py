import json
import re
import shutil

import pytest

import posjax
from support import TINY, contents_of


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task=cumin", "--task=cumin: unknown task (nearest: cummin)"),
        ("--task=nowhere:f", "No module named 'nowhere'"),
        ("--model=lstm", "--model=lstm: must be one of positional, standard"),
        ("--n=0", "--n=0: must be from 1 to 16,384"),
        ("--n=100000", "--n=100000: must be from 1 to 16,384"),
        ("--n=eight", "--n=eight: must be a whole number"),
        ("--steps=-1", "--steps=-1: must be from 0 to"),
        ("--checkpoint_every=0", "--checkpoint_every=0: must be from 1 to"),
        ("--num_heads=3", "--num_heads=3: must divide --width=16"),
        ("--learning_rate=nan", "--learning_rate=nan: must be from 0 to"),
        ("--scales=1,0.5", "--scales: 0.5 lies inside the training range"),
        ("--scales=1.0000001 --strict_ood", "--scales: 1.0000001 must be 1, or from 1.05"),
        ("--scales=inf", "--scales: inf must be 1, or from"),
        ("--scales=", "--scales: got 0, must be 1 to 100"),
        ("--task=k-hop", "nearest: khop"),
        ("--model=gpt2", "--model=gpt2: for --task=cummin, must be one of positional"),
        ("--task=khop --model=looped", "must be one of positional, standard, rope, hybrid"),
        ("--task=khop --n=1", "--n=1: must be from 2 to 256"),
        ("--task=khop --scales=1,2", "--scales=1,2: does not apply to --task=khop"),
        ("--task=mixed_min --n=9", "--n=9: does not apply to --task=mixed_min"),
        ("--layout=characters", "--layout=characters: does not apply to --task=cummin"),
        ("--model=looped --preset=paper", "has no recipe for --model=looped"),
        ("--task=khop --preset=quick", "has no recipe for --model=positional on --task=khop"),
        ("--model=looped --lengths=2000000", "takes 1 to 1,048,576"),
        ("--model=looped --lengths=1.5", "must be whole numbers"),
        (
            "--lengths=64",
            "--lengths=64: got a list of 64 values, but this model takes exactly 8",
        ),
        ("--train_samples=100000000", "--train_samples=100000000"),
        ("--width=4096 --mlp_width=16384", "the limit is --max_memory_gb=8.0"),
        ("--step=5", "--step: unknown flag (nearest: --steps)"),
        ("cummin", "cummin: unexpected argument"),
        ("--workdir=", "--workdir is empty"),
        ("--input_feature=x", "must be given with --dataset"),
        ("--process_id=1", "must be given all together"),
        ("--distributed --coordinator=127.0.0.1 --num_processes=2 --process_id=0", "HOST:PORT"),
        ("--distributed --coordinator=127.0.0.1:1 --num_processes=2 --process_id=2", "be below"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(
    flags, message, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("run", "--task=cummin", *flags.split())
    assert not list(tmp_path.iterdir())


def test_build_dataset_needs_no_memory_for_training_and_names_only_its_own_flags(refusal):
    line = refusal(
        "build_dataset", "--task=sort", "--max_memory_gb=0", "--train_samples=1", "--n=256"
    )
    assert re.findall(r"--(\w+)", line) == ["train_samples", "eval_samples", "n", "max_memory_gb"]


def test_what_is_missing_is_named(refusal, tmp_path):
    assert "--task is required" in refusal("run")
    assert "--workdir is required" in refusal("predict", "--values=1")
    assert "must be one of run, predict" in refusal("train")
    assert "holds no config.json" in refusal("predict", f"--workdir={tmp_path}", "--values=1")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "--values=1,2,3,4",
            "--values=1,2,3,4: got a list of 4 values, but this model takes 1 to 3",
        ),
        ("--values=1,nan,3", "must be finite"),
        ("--values=1,1e39,3", "must be finite"),
        ("--values=1,,3", "must be numbers with commas between"),
        ("--prompt=CatA", "--values is required by this model, which takes no --prompt"),
        ("--seed=1", "--seed=1: this run has seeds 0 to 0"),
    ],
)
def test_predict_refuses_what_the_model_cannot_take(flag, message, finished_run, refusal):
    assert message in refusal("predict", f"--workdir={finished_run}", "--values=1,2,3", flag)


@pytest.mark.parametrize("values", [[[1, 2, 3], [1]], ["1", "2", "3"], [1j, 2, 3], 5])
def test_a_predictor_refuses_what_is_not_lists_of_numbers(values, finished_run):
    with pytest.raises(ValueError, match=r"real numbers|a list of values"):
        posjax.load(finished_run)(values)


def test_a_workdir_with_another_config_is_left_untouched(finished_run, refusal):
    before = contents_of(finished_run)
    line = refusal("run", *TINY, "--task=sort", "--seed=2", f"--workdir={finished_run}")
    assert "task is cummin there and sort here; seed is 0 there and 2 here" in line
    assert contents_of(finished_run) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"port": 80}', "posjax did not write it"),
        ("config.json", '{"format_vers', "config.json is damaged"),
        ("results.json", "{}", "holds results.json but no config.json"),
    ],
)
def test_files_that_are_not_ours_are_left_untouched(name, text, message, refusal, tmp_path):
    (tmp_path / name).write_text(text)
    before = contents_of(tmp_path)
    assert message in refusal("run", *TINY, f"--workdir={tmp_path}")
    assert "must be a folder" in refusal("run", *TINY, f"--workdir={tmp_path / name}")
    assert contents_of(tmp_path) == before


def test_a_newer_format_is_refused(finished_run, refusal, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / "config.json").write_text(json.dumps({"format_version": 4}))
    assert "format version 4" in refusal("run", *TINY, f"--workdir={workdir}")
    with pytest.raises(ValueError, match="upgrade posjax"):
        posjax.load(workdir)
