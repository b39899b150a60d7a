import runpy

import pytest

from support import ROOT


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


@pytest.mark.parametrize("attention", ["positional", pytest.param("flax", marks=pytest.mark.slow)])
def test_the_decoder_learns_and_generates(attention):
    assert main_of("decoder.py")([f"--attention={attention}", "--steps=60"]) > 0.5


def test_the_graph_model_learns_from_each_graphs_own_p():
    error, with_another_p = main_of("graph.py")(["--steps=100"])
    assert error < 0.5 * with_another_p
