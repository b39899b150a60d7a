"""The docs' headline claims, on default runs of the real commands. `.ci/run` checks them."""

import os
import re
import subprocess
import sys

import pytest

from posjax.tasks.lists.shapes import TEST_SHAPES
from support import ROOT, results_of

pytestmark = pytest.mark.slow


def command(name, *flags):
    script = ROOT / "experiments" / f"{name}.py"
    as_a_user = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return subprocess.run(
        [sys.executable, script, *flags],
        env=as_a_user,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout


def promised(page, pattern):
    return float(re.search(pattern, (ROOT / page).read_text("utf-8"), re.MULTILINE)[1])


def test_the_default_run_has_the_readmes_error_within_tenfold_and_takes_any_shape(tmp_path):
    command("run", "--task=cummin", f"--workdir={tmp_path}")
    metrics = results_of(tmp_path)["metrics"]
    assert metrics["scale"]["10"]["mse"] < 10 * promised("README.md", r"^\| cummin \| (\S+) \|")
    # The second column of the table of shapes is cummin's.
    for shape, scores in metrics["shape"].items():
        row = rf"^\| `{shape}` \| \S+ \| (\S+) \|"
        assert scores["relative_error"] ** 2 < 10 * promised("docs/results.md", row), shape
    assert metrics["shape"].keys() == TEST_SHAPES.keys()


def test_trained_on_16_values_it_sorts_4096_within_tenfold_of_the_docs(tmp_path):
    command("run", "--task=sort", "--model=looped", f"--workdir={tmp_path}")
    metrics = results_of(tmp_path)["metrics"]
    tests = [*metrics["length"]["4096"].values(), *metrics["length_times_1000"]["4096"].values()]
    worst = max(test["relative_error"] for test in tests) ** 2
    assert worst < 10 * promised("docs/length.md", r"^\| sort \|.* (\S+) \|$")
    assert "Proved for every length" in command("explain", f"--workdir={tmp_path}")


def test_the_readmes_two_commands_print_its_algorithm_and_its_proof(tmp_path):
    command("run", "--task=maxsubarray", "--model=looped", f"--workdir={tmp_path}")
    printed, readme = (
        command("explain", f"--workdir={tmp_path}"),
        (ROOT / "README.md").read_text("utf-8"),
    )
    assert re.search(r"^Proved for every length.*$", readme, re.MULTILINE)[0] in printed
    loop = printed.partition("for x in items:\n")[2].partition("\n\n")[0]
    assert [line.count("max(") for line in loop.splitlines()] == [1, 1, 0]
