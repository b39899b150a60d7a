import shutil

import jax
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.models.objective import Objective
from posjax.tasks.examples import SplitPlan
from posjax.tasks.lists.splits import length_tests
from posjax.tasks.lists.task import LIST_TASKS
from posjax.trees import checksum
from support import results_of, training_of

SIZES = ["--train_samples=2000", "--eval_samples=20", "--scales=1", "--batch_size=32"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_trained_on_8_values_it_sums_100(tmp_path, capsys, refusal):
    flags = ["--task=cumsum", "--model=looped", "--n=8", "--lengths=3,100", *SIZES]
    assert main(["run", *flags, f"--workdir={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in (" 0 steps", "walk x 1,000", "It is exact"))
    assert {"length.png", "attention.png"} < {path.name for path in tmp_path.iterdir()}
    metrics = results_of(tmp_path)["metrics"]
    for family in ("paper", "zero_mean", "walk"):
        assert metrics["length_times_1000"]["100"][family]["relative_error"] < 1e-6

    predictor = posjax.load(tmp_path)
    np.testing.assert_allclose(predictor([3, -1, 2]), [3, 2, 4], atol=0.1)
    np.testing.assert_allclose(predictor([[5]]), [[5]], atol=0.1)
    with pytest.raises(ValueError, match="takes 1 to 1,048,576"):
        predictor(np.zeros(2**20 + 1))
    assert "must hold one of the paper's" in refusal("bound", f"--workdir={tmp_path}")


@pytest.mark.parametrize("baseline", ["--model=rope", "--encoding=sinusoidal"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_baselines_are_tested_at_other_lengths(baseline, tmp_path):
    flags = ["--n=4", "--num_layers=1", "--variable_length", "--families", "--lengths=2,4,9"]
    flags += ["--steps=0", f"--workdir={tmp_path}"]
    assert main(["run", "--task=cummin", baseline, "--nosymmetries", *flags, *SIZES]) == 0
    by_length = results_of(tmp_path)["metrics"]["length"]
    assert sorted(by_length) == ["2", "4", "9"]

    # The bare network gives the same scores, given a P as wide as in training and a final scratch
    # node.
    predictor = posjax.load(tmp_path)
    network, params = predictor.model.network, predictor.variables["params"]["network"]
    plan = SplitPlan(train_samples=1, eval_samples=20, seed=0)
    for length, nodes in [(2, 5), (9, 10)]:
        lists = length_tests(LIST_TASKS["cummin"].targets, plan, [length])[
            f"length/{length}/walk"
        ].inputs
        x = np.pad(lists, ((0, 0), (0, nodes - length)))[..., None]
        mask = np.isin(np.arange(nodes), [*range(length), nodes - 1])[None, None, None]
        p = posjax.sinusoidal_positions(nodes, 5)
        outputs = jax.jit(network.apply)({"params": params}, x, p, mask)[:, :length, 0]
        expected = np.mean((outputs - np.minimum.accumulate(lists, axis=1)) ** 2)
        assert by_length[str(length)]["walk"]["mse"] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
def test_the_best_trial_is_the_one_trained_on_even_across_a_resume(tmp_path, monkeypatch):
    errors, judged, score = [3.0, 1.0, 2.0], [], Objective.score

    def judge(objective, params, examples):
        if len(judged) == len(errors):  # The trials are over, and the run is being scored.
            return score(objective, params, examples)
        judged.append(params)
        return {"mse": errors[len(judged) - 1]}

    monkeypatch.setattr(Objective, "score", judge)
    # With a learning rate of zero, each trial ends with its initial weights.
    flags = [
        "run",
        "--task=cummin",
        "--n=2",
        "--num_layers=1",
        *SIZES,
    ]
    flags += ["--trials=3", "--steps=10", "--learning_rate=0", "--checkpoint_every=3"]
    assert main([*flags, f"--workdir={tmp_path}"]) == 0
    assert len(set(map(checksum, judged))) == 3
    jax.tree.map(
        np.testing.assert_array_equal, posjax.load(tmp_path).variables["params"], judged[1]
    )

    (tmp_path / "results.json").unlink()
    for step in ("9", "10"):  # Rewind to the end of the last trial.
        shutil.rmtree(tmp_path / "checkpoints" / step)
    assert main([*flags, f"--workdir={tmp_path}"]) == 0
    jax.tree.map(
        np.testing.assert_array_equal, posjax.load(tmp_path).variables["params"], judged[1]
    )


def test_each_trial_has_a_whole_schedule_and_the_best_goes_on_more_slowly():
    descents = training_of("cummin", trials=2, steps=10, learning_rate=1)[1].descents
    recipes = [descent.objective.recipe for descent in descents]
    assert [(each.steps, each.learning_rate) for each in recipes] == [(3, 1), (3, 1), (4, 0.3)]
