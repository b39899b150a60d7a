import runpy

import nbclient
import nbformat
import pytest

from support import ROOT

CHECKS = """
assert errors[0] < errors[1] / 100, errors
np.testing.assert_allclose(again([100, -300, 700, 200]), [100, 100, 700, 700], atol=10)
assert classifier.results["metrics"]["validation"]["accuracy"] > 0.95
"""


@pytest.mark.slow
def test_the_notebook_runs_and_shows_what_its_text_says(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(ROOT / "examples" / "tutorial.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "The same for another list: True" in printed
    assert "100%|" in printed  # The progress bar.
    assert "Warning" not in printed


@pytest.mark.slow
def test_the_default_call_holds_its_own_on_the_diabetes_data():
    main = runpy.run_path(str(ROOT / "examples" / "real_data.py"))["main"]
    rmse = main(["--sets", "diabetes", "--num_seeds=1"])["diabetes"]
    assert rmse["positional"] < 1.05 * min(rmse["linear"], rmse["MLP"]) < rmse["constant"]
