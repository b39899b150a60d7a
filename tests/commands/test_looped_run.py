import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from support import results_of

SIZES = ["--train_samples=2000", "--eval_samples=20", "--scales=1", "--batch_size=32"]


def test_trained_on_8_values_it_sums_100(tmp_path, capsys, refusal):
    network = ["--model=looped", "--n=8", "--num_layers=1", "--mlp_width=16", "--width=4"]
    recipe = ["--steps=1500", "--learning_rate=0.02", "--lengths=3,100"]
    assert main(["run", "--task=cumsum", *network, *recipe, *SIZES, f"--workdir={tmp_path}"]) == 0
    assert "walk x 1,000" in capsys.readouterr().out
    assert {"length.png", "attention.png"} < {path.name for path in tmp_path.iterdir()}
    metrics = results_of(tmp_path)["metrics"]
    for family in ("paper", "zero_mean", "walk"):
        assert metrics["length_times_1000"]["100"][family]["relative_error"] < 0.1

    predictor = posjax.load(tmp_path)
    np.testing.assert_allclose(predictor([3, -1, 2]), [3, 2, 4], atol=0.1)
    np.testing.assert_allclose(predictor([[5]]), [[5]], atol=0.1)
    with pytest.raises(ValueError, match="takes 1 to 1,048,576"):
        predictor(np.zeros(2**20 + 1))
    assert "must hold one of the paper's" in refusal("bound", f"--workdir={tmp_path}")


@pytest.mark.parametrize("rival", ["--model=rope", "--encoding=sinusoidal"])
def test_the_rivals_are_tested_at_other_lengths(rival, tmp_path):
    flags = ["--n=4", "--num_layers=1", "--variable_length", "--families", "--lengths=2,4,9"]
    flags += ["--steps=0", f"--workdir={tmp_path}"]
    assert main(["run", "--task=cummin", rival, *flags, *SIZES]) == 0
    by_length = results_of(tmp_path)["metrics"]["length"]
    assert sorted(by_length) == ["2", "4", "9"]
    assert by_length["9"]["walk"]["mse"] > 0
