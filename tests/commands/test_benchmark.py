import re

import pytest

from posjax.cli.main import main
from posjax.performance import models, timing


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


@pytest.mark.parametrize("topology", ["v5e", "2x2"])
def test_a_malformed_topology_is_refused(topology, refusal):
    assert "VERSION:SHAPE" in refusal("compile_for_tpu", "--task=sort", f"--topology={topology}")
