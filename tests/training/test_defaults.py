"""A keyword changes only itself, and a stored run keeps the defaults that it began with."""

import json

import flax.linen as nn
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.config import presets
from posjax.config.run import run_flags
from posjax.config.schema import GROUPS
from support import TINY, TINY_CHOICES, config_of, contents_of

ARRAYS = tuple(np.random.default_rng(0).normal(size=(2, 40, 5)))
RUNS = {
    "built in": {"task": "cummin"},
    "function": {"task": np.square, "n": 4},
    "arrays": {"task": ARRAYS},
    "automaton": {"task": "parity"},
    "baseline": {"task": "sort", "model": "normalized"},
    "paper": {"task": "sort", "preset": "paper", "variable_length": True},
    "looped": {"task": "sort", "model": "looped"},
    "graphs": {"task": "reachability", "model": "looped"},
    "module": {"task": "sort", "model": nn.Dense(8)},
    "khop": {"task": "khop", "model": "standard"},
    "prompts": {"task": "mixed_min"},
    "gpt2": {"task": "mixed_min", "model": "gpt2"},
}


@pytest.mark.slow
@pytest.mark.parametrize("choices", RUNS.values(), ids=RUNS)
def test_giving_a_setting_its_default_changes_nothing(choices):
    default = config_of(**choices)
    for name in default.values.keys() & run_flags().keys() - choices.keys():
        assert config_of(**choices, **{name: default.values[name]}) == default, name


def test_those_runs_have_every_setting_between_them():
    assert {name for each in RUNS.values() for name in config_of(**each).values} >= {*run_flags()}


@pytest.mark.parametrize(
    "choice",
    [{"steps": 9}, {"num_layers": 2}, {"width": 32}, {"batch_size": 8}, {"learning_rate": 0.5}],
)
@pytest.mark.parametrize("run", ["built in", "function", "arrays", "baseline", "prompts"])
def test_a_keyword_changes_only_itself(run, choice):
    assert config_of(**RUNS[run], **choice).values == config_of(**RUNS[run]).values | choice


def test_the_preset_depends_on_the_task_and_the_model_alone():
    quick = {name for name, each in RUNS.items() if config_of(**each).run.preset == "quick"}
    assert quick == {"built in", "function", "arrays", "automaton"}


def test_a_run_stores_its_choices_beside_its_own_settings(finished_run):
    stored = json.loads((finished_run / "config.json").read_text())
    assert stored["chosen"] == TINY_CHOICES | {"scales": [1, 10]}
    assert stored.keys() >= {*GROUPS}
    assert stored["recipe"]["schedule"] == "eased"
    assert not {"gate_layers", "block", "pretrained"} & stored["model"].keys()


@pytest.mark.slow
def test_the_same_choices_resume_a_run_whatever_the_defaults_have_become(
    tmp_path, monkeypatch, capsys, refusal
):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *TINY]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    before, row = posjax.load(folder), presets.LISTS["quick"]
    monkeypatch.setitem(presets.LISTS, "quick", lambda problem: row(problem) | {"num_heads": 2})

    (folder / "results.json").unlink()
    assert main(["run", *TINY]) == 0
    assert "keeps the defaults that it began with (num_heads is 4" in capsys.readouterr().err
    assert list((tmp_path / "runs").iterdir()) == [folder]
    assert posjax.load(folder).results["metrics"] == before.results["metrics"]

    contents = contents_of(folder)
    assert "num_heads is 4" in refusal("run", *TINY, "--num_heads=2", f"--workdir={folder}")
    assert contents_of(folder) == contents
