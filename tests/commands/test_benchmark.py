import re

import pytest

from posjax.benchmarks import models, timing, whole_runs
from posjax.cli.main import main


def test_contenders_take_turns_and_warm_up_is_not_counted(monkeypatch):
    clock, order = [0.0], []

    def contender(name, durations):
        def call():
            order.append(name)
            clock[0] += durations.pop(0)

        return call

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    contenders = {"a": contender("a", [99, 99, 1, 9, 2]), "b": contender("b", [99, 99, 5, 4, 3])}
    assert timing.median_seconds(contenders, rounds=3) == {"a": 2, "b": 4}
    assert order == ["a", "b"] * 5


def test_a_tiny_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(models, "HAS_TORCH", False)  # torch.compile takes minutes.
    for part in ("step", "inference", "layer"):
        flags = ["--n=1", "--batch_size=8", "--rounds=1", "--max_nodes=64", f"--only={part}"]
        assert main(["benchmark", *flags]) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"posjax, unfolded +\d+\.\d+", printed)) == 4
    our_megabytes, *rivals = map(float, printed.split()[-3:])
    assert our_megabytes < min(rivals)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "row"), [("decode", "64"), ("network", "folded"), ("long", "batch 8, padded")]
)
def test_the_layers_other_tables(part, row, capsys):
    flags = ["--batch_size=64", "--rounds=1", "--max_nodes=64", "--long_nodes=64"]
    assert main(["benchmark", *flags, f"--only={part}"]) == 0
    assert re.search(rf"{row}( +[\d.]+){{2,3}}\n", capsys.readouterr().out)


@pytest.mark.slow
def test_seeds_are_timed_against_one_seed_on_one_device(capsys):
    assert main(["benchmark", "--only=seeds", "--rounds=1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[:2] for row in rows] == [["1", "1"], ["1", "4"], ["4", "4"]]
    assert float(rows[2][3]) == pytest.approx(float(rows[2][2]) / float(rows[0][2]), abs=0.02)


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
    """Its command succeeds at anything."""
    (tmp_path / "posjax" / "cli").mkdir(parents=True)
    (tmp_path / "posjax" / "__init__.py").touch()
    (tmp_path / "posjax" / "cli" / "main.py").write_text(OTHER_CHECKOUT)
    return tmp_path


def test_a_whole_run_is_of_the_checkouts_own_code(other_checkout):
    rows = whole_runs.time_runs([other_checkout])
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
