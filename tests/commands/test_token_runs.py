import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.tasks.tokens import mixed
from posjax.tasks.tokens.prompt_text import EXAMPLE
from support import results_of

RECIPE = ["--train_samples=2000", "--eval_samples=100", "--batch_size=32", "--warmup_steps=20"]


@pytest.mark.slow
def test_khop_trains_and_predicts(tmp_path, capsys, refusal):
    network = ["--n=6", "--num_layers=1", "--width=12", "--mlp_width=24"]
    flags = [*network, *RECIPE, "--steps=300", "--learning_rate=0.02", f"--workdir={tmp_path}"]
    assert main(["run", "--task=khop", *flags]) == 0
    assert "unseen letters" in capsys.readouterr().out
    metrics = results_of(tmp_path)["metrics"]
    assert metrics["test"]["accuracy_by_hops"]["0"] > 0.95
    assert metrics["ood"]["three_letters"]["accuracy_by_hops"]["0"] > 0.95
    assert metrics["ood"]["unseen_letters"]["accuracy_by_hops"]["0"] > 0.95
    assert {path.name for path in tmp_path.glob("*.png")} == {"loss.png", "attention.png"}

    assert posjax.load(tmp_path)([[0, 4, 5, 4, 5, 4]] * 2).shape == (2, 6, 16)
    predict = ["predict", f"--workdir={tmp_path}"]
    assert main([*predict, "--values=0,4,7,5"]) == 0
    assert capsys.readouterr().out == "15,4,7,5\n"
    assert "from 4 to 13, got 16" in refusal(*predict, "--values=0,16")
    assert "from 4 to 13, got 4.5" in refusal(*predict, "--values=0,4.5")
    assert "takes 1 to 6" in refusal(*predict, "--values=0,4,5,4,5,4,5")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_mixed_learns_to_read_the_query_and_answers_a_prompt(
    tmp_path, capsys, refusal, monkeypatch
):
    # With fixed names and widely spread values, the query dominates the loss and is learned in
    # seconds.
    subsets = mixed._subsets

    def fixed_but_for_the_query(rng, count, population, size):
        drawn = subsets(rng, count, population, size)
        return drawn if size == mixed.QUERIED else np.tile(np.arange(size), (count, 1))

    monkeypatch.setattr(mixed, "_subsets", fixed_but_for_the_query)
    monkeypatch.setattr(mixed, "_sample_values", lambda rng, k, c: c * rng.random((k, 8)) ** 3)
    network = [
        "--num_layers=1",
        "--gate_layers=1",
        "--width=8",
        "--mlp_width=16",
        "--norandom_codes",
    ]
    flags = [*network, *RECIPE, "--steps=1200", "--learning_rate=0.01", "--scales=1,10"]
    assert main(["run", "--task=mixed_sum", *flags, f"--workdir={tmp_path}"]) == 0
    table = capsys.readouterr().out
    assert all(words in table for words in ("query-blind floor", "unseen names, c = 10"))
    seen = results_of(tmp_path)["metrics"]["scale"]["10"]
    assert seen["mse"] < seen["floor_mse"] / 10

    predict, prompt = ["predict", f"--workdir={tmp_path}"], EXAMPLE.replace("min", "sum")
    assert main([*predict, f"--prompt={prompt}"]) == 0
    assert float(capsys.readouterr().out) == pytest.approx(
        posjax.load(tmp_path)([prompt, prompt])[1], rel=1e-5
    )
    assert "finds the sum, not the min" in refusal(*predict, f"--prompt={EXAMPLE}")
    assert "--prompt is required" in refusal(*predict, "--values=1,2")
