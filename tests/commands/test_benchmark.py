import re

import jax
import numpy as np
import pytest

from posjax.benchmarks import layer, models, timing, whole_runs
from posjax.benchmarks.algorithms import measuring
from posjax.benchmarks.algorithms.cases import CASES
from posjax.cli.main import main
from support import relative_distance


def test_calls_take_turns_and_warm_up_is_not_counted(monkeypatch):
    clock, order = [0.0], []

    def lasting(name, durations):
        def call():
            order.append(name)
            clock[0] += durations.pop(0)

        return call

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    calls = {"a": lasting("a", [99, 99, 1, 9, 2]), "b": lasting("b", [99, 99, 5, 4, 3])}
    assert timing.median_seconds(calls, rounds=3) == {"a": 2, "b": 4}
    assert order == ["a", "b"] * 5


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_tiny_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(models, "HAS_TORCH", False)  # torch.compile takes minutes.
    for part in ("step", "inference"):
        assert main(["benchmark", "--n=1", "--batch_size=8", "--rounds=1", f"--only={part}"]) == 0
    assert len(re.findall(r"posjax, unfolded +\d+\.\d+", capsys.readouterr().out)) == 4


def test_only_long_calls_far_behind_the_fastest_are_outpaced(monkeypatch):
    clock = [0.0]

    def lasting(*durations):
        remaining = list(durations)
        return lambda: clock.__setitem__(0, clock[0] + remaining.pop(0))

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    calls = {"best": lasting(1, 1), "cold": lasting(3, 1.25), "slow": lasting(3, 2)}
    assert timing.outpaced(calls | {"hopeless": lasting(5)}) == {"slow": 2, "hopeless": 5}
    assert timing.outpaced({"best": lasting(0.01, 0.01), "short": lasting(0.1, 0.1)}) == {}


@pytest.mark.parametrize("is_causal", [False, True])
def test_both_pytorch_layers_compute_our_gradient(is_causal, monkeypatch):
    pytest.importorskip("torch")
    from posjax.benchmarks import torch_baselines

    monkeypatch.setitem(torch_baselines._STRIP_HEIGHTS, "cpu", 2)
    x, p = layer._inputs(2, 5)
    ours = layer._gradient(layer.PositionalAttention(**layer._SETTINGS), x, p, is_causal=is_causal)
    forms = torch_baselines.layer_gradients(ours.variables["params"], layer.HEADS, x, p, is_causal)
    for name in ("fused", "shared"):
        theirs = list(map(np.asarray, forms[name]()))
        assert relative_distance(theirs, jax.tree.leaves(ours.call())) < 1e-5


def test_the_operations_counted_are_those_of_the_plain_formula():
    module, (x, p) = layer.PositionalAttention(**layer._SETTINGS), layer._inputs(2, 5)
    variables = jax.eval_shape(module.init, jax.random.key(0), x, p)
    gradient = jax.grad(lambda variables, x: module.apply(variables, x, p).sum(), argnums=(0, 1))
    assert layer.gradient_flops(2, 5, False) == timing.matmul_flops(gradient, variables, x)
    assert layer.gradient_flops(2, 1, True) == layer.gradient_flops(2, 1, False)
    assert layer.gradient_flops(1, 8192, True) / layer.gradient_flops(1, 8192, False) < 0.51


def test_each_row_of_the_layers_table_is_printed_before_the_next_is_measured(monkeypatch, capsys):
    printed = []

    def time_gradients(batch, num_nodes, is_causal, rounds):
        printed.append(capsys.readouterr().out)
        ours = layer.gradient_flops(batch, num_nodes, is_causal) / 50e9
        return {"ours": ours, "shared": ours * (8 if is_causal else 2)}, 1, {"fused": 99}

    monkeypatch.setattr(layer, "HAS_TORCH", True)
    monkeypatch.setattr(layer, "_time_gradients", time_gradients)
    monkeypatch.setattr(layer, "matmul_probe", lambda: (None, 200e9))
    monkeypatch.setattr(layer, "median_seconds", lambda *_: {"probe": 1})
    assert main(["benchmark", "--only=layer"]) == 0
    assert [text.count("\n") for text in printed[1:]] == [1] * 7
    assert re.fullmatch(r" *64, 128, none +[\d.]+ +1.0 +25% +~99000 +[\d.]+ +2.00\n", printed[1])
    assert capsys.readouterr().out.split()[-4:] == ["geometric", "mean", "25%", "4.00"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("layer", "8, 64, causal"),
        ("flax", "64"),
        ("decode", "64"),
        ("network", "folded"),
        ("long", "and is_causal"),
    ],
)
@pytest.mark.exhaustive
def test_the_layers_tables(part, row, capsys):
    flags = ["--batch_size=64", "--rounds=1", "--max_nodes=64", "--long_nodes=64"]
    assert main(["benchmark", *flags, f"--only={part}"]) == 0
    assert re.search(rf"{row}( +[\d.%~]+){{2,6}}\n", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_seeds_are_timed_against_one_seed_on_one_device(capsys):
    assert main(["benchmark", "--only=seeds", "--rounds=1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[:2] for row in rows] == [["1", "1"], ["1", "4"], ["4", "4"]]
    assert float(rows[2][3]) == pytest.approx(float(rows[2][2]) / float(rows[0][2]), abs=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_looped_models_memory_is_far_from_quadratic(capsys):
    assert main(["benchmark", "--only=looped", "--rounds=1"]) == 0
    short, long = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert short < long < 40 * short


OTHER_CHECKOUT = """
import json, pathlib, sys
def main():
    if sys.argv[-1].startswith("--workdir="):
        ballast = b"x" * 200_000_000
        results = {"metrics": {"scale": {"10": {"mse": 0.25}}}}
        pathlib.Path(sys.argv[-1].split("=")[1], "results.json").write_text(json.dumps(results))
"""


@pytest.fixture
def other_checkout(tmp_path):
    """A fake checkout of posjax, whose command always succeeds."""
    (tmp_path / "posjax" / "cli").mkdir(parents=True)
    (tmp_path / "posjax" / "__init__.py").touch()
    (tmp_path / "posjax" / "cli" / "main.py").write_text(OTHER_CHECKOUT)
    return tmp_path


def test_a_whole_run_is_of_the_checkouts_own_code(other_checkout):
    rows = whole_runs.time_runs([other_checkout], seeds=1)
    assert [row[3] for row in rows] == ["2.5e-01"] * 5
    assert all(int(row[2].replace(",", "")) >= 200 for row in rows)


def test_an_answer_is_timed_only_if_it_is_the_right_one(other_checkout, capsys):
    assert main(["benchmark", "--only=answers", "--rounds=1"]) == 0
    assert re.search(r"posjax --help +\d+\.\d+", capsys.readouterr().out)
    assert main(["benchmark", "--only=answers", "--rounds=1", f"--rival={other_checkout}"]) == 1
    assert "--no_such_flag failed" in capsys.readouterr().err


def test_a_rival_must_be_a_checkout_and_have_a_use(tmp_path, refusal):
    assert "must be a checkout" in refusal("benchmark", "--only=runs", f"--rival={tmp_path}")
    assert "--only=runs" in refusal("benchmark", f"--rival={tmp_path}")


@pytest.mark.parametrize("topology", ["v5e", "2x2"])
def test_a_malformed_topology_is_refused(topology, refusal):
    assert "VERSION:SHAPE" in refusal("compile_for_tpu", "--task=sort", f"--topology={topology}")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_hand_written_forms_compute_the_task(name):
    case = CASES[name]()
    x = case.draw(np.random.default_rng(0), 3, 9)
    with jax.enable_x64(True):
        for form in (case.sequential, case.parallel):
            np.testing.assert_allclose(jax.jit(form)(x), case.task.function(x), atol=1e-6)


@pytest.mark.slow
def test_a_learned_algorithm_is_compared_with_them(monkeypatch, capsys):
    monkeypatch.setattr(measuring, "CASES", {"moving average": CASES["moving average"]})
    monkeypatch.setattr(measuring, "SHAPES", [(1, 20)])
    assert main(["benchmark", "--only=algorithms", "--rounds=1"]) == 0
    *_, loop_error, parallel_error, _, memory = capsys.readouterr().out.split()
    assert max(float(loop_error), float(parallel_error), float(memory)) <= 12
