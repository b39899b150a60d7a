"""`posjax explain`, and end-to-end tests from training to a proof."""

import re
import runpy
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from built_by_hand import RIGHT, on_numbers, untrained
from matplotlib.figure import Figure

import posjax
from posjax.algorithms.wiring import LAST
from posjax.cli.main import main
from posjax.layers.attention import ATTENTION_TYPES
from posjax.tasks.registry import TASKS
from posjax.theory.compiler.execution import hardened
from posjax.theory.explanation import ModuleText, attention_layers, explain, without_head
from support import random_normal, random_variables, results_of

RUNNING_MINIMUM = posjax.theory.Fold(posjax.theory.minimum)


@pytest.fixture
def explained(capsys):
    def run(workdir, *flags):
        capsys.readouterr()
        assert main(["explain", f"--workdir={workdir}", *flags]) == 0
        assert (workdir / "network.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def cummin():
    return on_numbers([LAST], (0, 0, 0), (0, 0, -1))


def test_it_prints_the_algorithm_and_the_verdict_on_any_task(cummin, tmp_path, explained):
    cummin.save(tmp_path)
    text = explained(tmp_path)
    assert f"{RIGHT['cummin']}\n\n" in text
    assert "Proved for every length" in text
    assert "Refuted" in explained(tmp_path, "--task=cumsum")
    assert "computes the fold" in explained(tmp_path, f"--task={__name__}:RUNNING_MINIMUM")


def test_the_diagram_has_an_arrow_for_each_message_that_matters(cummin):
    (figure,) = [part for part in explain(cummin, None, 60) if isinstance(part, Figure)]
    _, lower, upper = figure.axes[0].collections
    arrows = {(int(x), y, y + v) for x, y, v in zip(upper.X, upper.Y, upper.V, strict=True)}
    assert lower.N == 0
    assert arrows == {
        (level, (node >> level << level) - 1, node)
        for level in range(4)
        for node in range(16)
        if node >> level & 1
    }


def test_a_looped_model_with_no_algorithm_still_shows_its_senders(tmp_path, explained):
    untrained("cummin").save(tmp_path)
    text = explained(tmp_path)
    assert "No algorithm can be read" in text
    assert re.search(r"level 3 +0( +\d+){17} +1.00", text)
    assert "Proved" not in text


@pytest.mark.slow
def test_a_transformer_gets_a_row_for_each_head(finished_run, tmp_path, explained):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    text, predictor = explained(workdir), posjax.load(workdir)
    rows = re.findall(r"layer 0 +\d((?: +\d){4}) +[\d.]+ +(\S+)", text)
    senders = [list(map(int, row.split())) for row, _ in rows]
    assert senders == predictor.attention([1, 2, 3])[0].argmax(axis=-1).tolist()
    trained, hard = re.search(r"MSE: (\S+) as it is, (\S+) with hard", text).groups()
    assert trained == f"{results_of(workdir)['metrics']['validation']['mse']:.3g}"
    assert len({trained, hard, *(error for _, error in rows)}) > 2
    assert "do not suit this model" in explained(workdir, "--task=parity")


def test_an_exact_model_is_scored_without_each_head():
    text = "".join(map(str, explain(posjax.theory.exact_model("cummin", 2), None, 1)))
    assert float(re.search(r"layer 0 +0 +0 +0 +2 +1.00 +([\d.]+)", text)[1]) > 0.1
    errors = re.search(r"MSE: (\S+) as it is, (\S+) with hard", text).groups()
    assert all(float(error) < 1e-12 for error in errors)


@pytest.mark.parametrize("kind", ["positional", "standard"])
def test_a_head_is_removed_and_attention_made_hard_as_the_formula_says(kind):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return ATTENTION_TYPES[kind](num_heads=2, name="attention")(x, np.eye(5))

    x = random_normal(0, 5, 4)
    params = random_variables(Layer(), x)["params"]
    run = jax.jit(lambda params: Layer().apply({"params": params}, x, mutable="intermediates"))
    weights = np.asarray(jax.tree.leaves(run(params)[1])[0])
    value, out = params["attention"]["value"], params["attention"]["out"]
    values = (x @ value["kernel"] + value["bias"]).reshape(5, 2, 2)

    for edited, mixing in [
        (hardened(params), np.eye(5)[weights.argmax(axis=-1)]),
        (without_head(params, *attention_layers(params), 1, 2), weights * [[[1]], [[0]]]),
    ]:
        mixed = np.einsum("hij,jhd->ihd", mixing, values).reshape(5, 4)
        np.testing.assert_allclose(run(edited)[0], mixed @ out["kernel"] + out["bias"], atol=1e-5)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--seconds=0", "--seconds=0.0: must be a positive number"),
        ("--task=nowhere:fold", "must be an importable module:function"),
        ("--task=srot", "nearest: sort"),
    ],
)
def test_a_bad_flag_is_named(flag, cause, tmp_path, refusal):
    assert cause in refusal("explain", f"--workdir={tmp_path}", flag)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["cummin", "cumsum", "parity", "cycle_navigation", "sort"])
@pytest.mark.exhaustive
def test_a_default_run_ends_in_a_proof(task, seed, tmp_path, explained, capsys):
    flags = [f"--task={task}", "--model=looped", f"--seed={seed}", f"--workdir={tmp_path}"]
    assert main(["run", *flags]) == 0
    reach = re.search(r"Proved for (.*?):", explained(tmp_path))[1]
    with capsys.disabled():
        print(f"\n{task}, seed {seed}: proved for {reach}")
    assert reach == "every length"

    algorithm = posjax.theory.extract(posjax.load(tmp_path))
    rng, shape = np.random.default_rng(seed), (1, 10**5)
    if algorithm.num_symbols:
        x = rng.integers(algorithm.num_symbols, size=shape)
    else:  # The task's own splits would have a thousand lists of this length.
        x = np.float32(rng.uniform(-2, 2, shape))
    expected = TASKS[task].function(x)
    if task == "cumsum":  # Its additions happen in another order, so they round differently.
        np.testing.assert_allclose(algorithm(np.float64(x)), np.cumsum(np.float64(x), 1), atol=1e-6)
    else:
        assert algorithm(x).astype(expected.dtype).tobytes() == expected.tobytes()


def test_a_users_names_are_only_text_in_the_module(cummin, monkeypatch):
    name = 'a"""\nraise SystemExit  # \\'
    monkeypatch.setattr(type(cummin._origin), "task_name", name)
    module = next(part for part in explain(cummin, None, 1) if isinstance(part, ModuleText))
    exec(module.text, defined := {})
    assert defined["TASK"] == name


def test_it_writes_the_module_but_not_over_a_users_file(cummin, tmp_path, explained):
    cummin.save(tmp_path)
    explained(tmp_path)
    module = runpy.run_path(str(tmp_path / "algorithm.py"))
    assert module["run"](np.array([3, 4, 1])).tolist() == [3, 3, 1]
    (tmp_path / "algorithm.py").write_text("mine")
    assert "a file of your own" in explained(tmp_path)
    assert (tmp_path / "algorithm.py").read_text() == "mine"
