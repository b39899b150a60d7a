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


@pytest.mark.slow
def test_the_attention_variant_is_swept_against_the_built_in_layer(tmp_path):
    tiny = ["--n=3", "--num_layers=1", "--steps=20", "--optimizer=adam", "--seeds=0"]
    errors = main_of("attention_variant.py")([*tiny, "--slopes=2", f"--workdir={tmp_path}"])
    assert errors["slope 2.0"] != pytest.approx(errors["built in"], rel=1e-3)
    page = (tmp_path / "report.html").read_text()
    assert "<td>DistanceBias attention, slope 2.0</td>" in page
    assert "<td>positional attention</td>" in page
