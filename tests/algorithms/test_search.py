import json
import shutil
import warnings

import jax
import numpy as np
import pytest

import posjax
from posjax.algorithms.judging.judge import Judge, Judgement
from posjax.algorithms.judging.refuting import Refuter, Scrutiny
from posjax.algorithms.networks.model import PartnerModel
from posjax.cli.main import main
from posjax.kinds import read_config
from posjax.tasks.lists.sampling import FAMILIES
from posjax.tasks.regular import REGULAR_TASKS
from posjax.trees import checksum
from support import config_of, objective_of

FEW = {"model": "looped", "train_samples": 300, "eval_samples": 64, "scales": (1,)}


def largest_from_here_on(values):
    return np.maximum.accumulate(values[::-1])[::-1]


@pytest.mark.slow
def test_a_users_function_that_looks_ahead_is_learned_for_any_length(tmp_path, capsys, caplog):
    task = f"--task={__name__}:largest_from_here_on"
    flags = [task, "--model=looped", "--n=8", "--train_samples=300", "--eval_samples=64"]
    flags += ["--scales=1", "--lengths=27", "--optimizer=adam", "--nosemirings"]
    flags += [f"--workdir={tmp_path}"]
    assert main(["run", *flags]) == 0
    assert "3,334 steps" in capsys.readouterr().out  # It stopped after the smallest network.
    assert {"length.png", "attention.png"} < {path.name for path in tmp_path.iterdir()}

    caplog.clear()
    predictor, values = posjax.load(tmp_path), np.random.default_rng(0).normal(size=1001) - 5
    assert not caplog.records
    assert predictor.results["metrics"]["length"]["27"]["walk"]["relative_error"] < 1e-2
    np.testing.assert_allclose(predictor(values), largest_from_here_on(values), atol=0.02)
    for same in (jax.jit(predictor), lambda x: predictor.model.apply(predictor.variables, x)):
        np.testing.assert_allclose(same(np.float32([1, 3, 2])), [3, 3, 2], atol=0.01)
    # At the last level for 5 values, nodes 0 to 3 read node 4, the first of the upper half, and
    # node 4 reads node 0.
    assert predictor.attention(values[:5])[-1, 0].argmax(axis=-1).tolist() == [4, 4, 4, 4, 0, 5]

    further = posjax.fit(largest_from_here_on, init_from=predictor, steps=0, lengths=(), **FEW)
    np.testing.assert_array_equal(further(values), predictor(values))


def test_each_seed_keeps_its_best_candidate_and_stops_when_exact_even_across_a_resume(
    tmp_path, monkeypatch, caplog
):
    # Seed 0 is exact after its second stage. Seed 1 is never exact, and its first stage is its
    # best.
    errors = {(0, "small"): 0.5, (0, "nested"): 1e-3}
    errors |= {(1, "small"): 0.1, (1, "nested"): 0.2, (1, "large"): 0.3}
    judged = {}

    def judge(self, model, params):
        network = model.network
        name = "large" if network.features > 1 else "nested" if network.inner_loop else "small"
        judged.setdefault(
            (self._seed, name), checksum(params)
        )  # Among equally good restarts, the first wins.
        return Judgement(errors[self._seed, name], exact=(self._seed, name) == (0, "nested"))

    def check():
        for seed, name in [(0, "nested"), (1, "small")]:
            predictor = posjax.load(tmp_path, seed)
            assert checksum(predictor.variables["params"]) == judged[seed, name]
            with warnings.catch_warnings(action="ignore"):
                assert len(predictor.attention([1, 2, 3, 4])) == 2 + (seed == 0)
        return json.loads((tmp_path / "results.json").read_text())["seeds"], predictor.history

    monkeypatch.setattr(Judge, "__call__", judge)
    monkeypatch.setattr(Refuter, "__call__", lambda *_: Scrutiny())
    monkeypatch.setattr("posjax.algorithms.search.judgement_on", lambda *_: Judgement(0, True))
    choices = FEW | {"n": 2, "lengths": (), "steps": 9, "checkpoint_every": 2, "candidates": 2}
    choices |= {"num_seeds": 2, "optimizer": "sgd", "num_layers": 1, "workdir": tmp_path}
    results = posjax.fit("sort", **choices).results
    assert judged.keys() == errors.keys()
    assert "seed 1: no network was exact. The search tried a small partner network;" in caplog.text
    assert "seed 0: no network" not in caplog.text
    unbroken = check()
    assert (results["exact"], results["inexact_seeds"]) == (False, [1])
    with warnings.catch_warnings(action="error"):
        posjax.load(tmp_path, 0)([1, 2, 3])
        posjax.load(tmp_path, 1)([1, 2])
    with pytest.warns(UserWarning, match="not exact, and was tested on sizes up to 2; at 3"):
        posjax.load(tmp_path, 1)([1, 2, 3])

    for step in ("9", "8"):  # Rewind to the middle of the last stage, and then to its start.
        shutil.rmtree(tmp_path / "checkpoints" / "9", ignore_errors=True)
        shutil.rmtree(tmp_path / "checkpoints" / step, ignore_errors=True)
        posjax.fit("sort", **choices)
        assert check() == unbroken


def test_a_network_that_is_wrong_only_on_a_short_string_is_not_exact(monkeypatch):
    objective = objective_of("parity", model="looped", eval_samples=8)

    def predict(_model, wrong_at, strings, lengths):
        parities = np.cumsum(strings, axis=1) + (lengths[:, None] == wrong_at)
        return 20 * np.eye(2)[parities % 2]

    monkeypatch.setattr(PartnerModel, "predict", predict)
    right, wrong = (Judge(objective.task, 0)(objective.model, at) for at in (None, 3))
    assert (right.exact, wrong.exact) == (True, False)
    assert (right.error, wrong.error) == pytest.approx((0, 1), abs=1e-6)


def test_the_recipe_does_not_know_the_task():
    def recipe(task):
        return config_of(task, model="looped").values | {"task": None}

    assert recipe("sort") == recipe("maxsubarray") == recipe(f"{__name__}:largest_from_here_on")
    sizes = {"num_classes": None, "num_symbols": None}
    assert recipe("parity") | sizes == recipe("s5") | sizes


@pytest.mark.parametrize(
    ("task", "choices"),
    [("sort", {}), ("sort", {"candidates": 1}), ("parity", {}), ("parity", {"per_example": True})],
)
def test_its_stored_settings_are_read_back(task, choices):
    config = config_of(task, model="looped", **choices)
    assert read_config(json.loads(json.dumps(config.stored)))[0] == config


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"num_heads": 2}, "num_heads=2: does not apply"),
        ({"trials": 2}, "has restarts of its own"),
        ({"block": "heads"}, "not trained any more"),
    ],
)
def test_the_heads_block_and_its_settings_are_refused(choice, cause):
    with pytest.raises(ValueError, match=cause):
        posjax.fit("cummin", model="looped", **choice)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["cummin", "cumsum", "cummedian", "maxsubarray"])
def test_trained_on_16_values_it_is_right_on_4096(task):
    """The paper's fifth task, sort, is in test_headlines.py."""
    by_length = posjax.fit(task, model="looped").results["metrics"]["length"]
    for family in FAMILIES:
        assert by_length["4096"][family]["relative_error"] ** 2 < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", REGULAR_TASKS)
def test_trained_on_40_symbols_it_is_right_on_longer_strings(name):
    predictor, task = posjax.fit(name, model="looped"), REGULAR_TASKS[name]
    for length in (*range(41, 501, 17), 4096):
        strings = task.draw(np.random.default_rng(length), 16, length)
        np.testing.assert_array_equal(predictor(strings).argmax(axis=-1), task.targets(strings))
