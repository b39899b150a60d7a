import sys

import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from support import TINY, objective_of, results_of

MODULE = """
import itertools
import jax
import numpy as np
import posjax

def plain_python(values): return list(itertools.accumulate(values, max))
def with_jax(values): return jax.lax.cummax(values)
def in_place(values):
    values[:] = np.maximum.accumulate(values)
    return values
declared = posjax.scale_equivariant(np.maximum.accumulate)

def too_few(values): return values[1:]
def exits(values): raise SystemExit(0)
def raises(values): return {}[0]
def not_finite(values): return np.log(values)
@posjax.scale_equivariant
def falsely_declared(values): return values + 1
"""


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_tasks.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_tasks", None)


@pytest.mark.parametrize("name", ["plain_python", "with_jax", "in_place", "declared"])
def test_any_function_from_list_to_list_will_do(name):
    lists = np.float32([[1, 3, 2], [0, -1, 5]])
    assert objective_of(f"own_tasks:{name}").task.targets(lists).tolist() == [[1, 3, 3], [0, 0, 5]]
    assert lists[0].tolist() == [1, 3, 2]


@pytest.mark.slow
def test_it_trains_and_then_loads_without_its_module(tmp_path):
    flags = ["--task=own_tasks:plain_python", "--num_layers=2", "--steps=400", "--log_every=200"]
    assert main(["run", *TINY, *flags, "--checkpoint_every=400", "--workdir=relative path"]) == 0
    assert results_of(tmp_path / "relative path")["metrics"]["validation"]["relative_error"] < 0.02
    (tmp_path / "own_tasks.py").unlink()
    del sys.modules["own_tasks"]
    predictor = posjax.load("relative path")
    np.testing.assert_allclose(predictor([[1, 3, 2]]), [[1, 3, 3]], atol=0.05)
    # For a user's task, no padding is known to be safe.
    with pytest.raises(ValueError, match="takes exactly 3"):
        predictor([1, 3])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "no attribute 'missing'"),
        ("too_few", "one value per input"),
        ("exits", "SystemExit: 0"),
        ("raises", "KeyError"),
        ("not_finite", "must be finite"),
        ("falsely_declared", "remove the declaration"),
    ],
)
def test_a_faulty_task_is_named_before_training(name, cause, refusal, tmp_path):
    assert cause in refusal("run", *TINY, f"--task=own_tasks:{name}")
    assert not (tmp_path / "runs").exists()
