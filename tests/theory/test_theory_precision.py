"""Numbers of very different sizes: the right answer, or a warning."""

import pathlib
import shutil
import warnings

import jax
import numpy as np
import pytest
from random_protocols import random_protocol

import posjax
from posjax.cli.main import main
from posjax.tasks.lists.targets import maxsubarray
from posjax.tasks.lists.task import LIST_TASKS
from posjax.theory import Protocol, compile_protocol, exact_model, interpret, minimum

FIRST_FORMAT = pathlib.Path(__file__).parent / "compiled_v1"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wide_lists(rng, shape):
    return rng.choice([-1, 1], shape) * 10 ** rng.uniform(-6, 12, shape)


def agrees_or_else_warns(predictor, inputs, expected):
    """Whether it agreed. It must warn if it is wrong, and may only if it is off."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = predictor(*inputs)
    if caught:
        assert "went wrong" in str(caught[0].message)
        assert not np.allclose(outputs, expected, rtol=1e-6, atol=0)
    else:
        np.testing.assert_allclose(outputs, expected, rtol=2e-5, atol=1e-12)
    return not caught


@pytest.mark.parametrize(
    ("task", "values", "expected"),
    [
        ("sort", [1, 2, 3, 1e9], [1, 2, 3, 1e9]),
        ("cummin", [1e9, 1, 2, 3], [1e9, 1, 1, 1]),
    ],
)
def test_attention_saturates_so_that_nothing_leaks(task, values, expected):
    exact = exact_model(task, 4)
    assert exact(values).tolist() == expected
    assert jax.jit(exact)(np.array(values)).tolist() == expected
    assert set(np.unique(exact.attention(values))) == {0, 1}
    assert exact(values[::-1]).tolist() == LIST_TASKS[task].function(values[::-1]).tolist()


def test_a_shortest_path_may_start_from_a_stand_in_for_infinity():
    protocol = Protocol(2)
    d = protocol.input("d")
    (m,) = protocol.round((d, [(0, 0), (0, 1)]))
    protocol.output(minimum(m + 1, d), minimum(d, m + 1))
    compiled = compile_protocol(protocol)
    assert np.array(compiled([0, 1e9])).tolist() == [[0, 1], [0, 1]]
    assert compiled.error == 0
    with pytest.warns(UserWarning, match=r"gives 0 for 1, .* from 1 to 1e\+30") as caught:
        compiled([0, 1e30])
    assert caught[0].filename == __file__


def test_float64_gives_what_float32_cannot_hold():
    cummin = exact_model("cummin", 2)
    with pytest.warns(UserWarning, match=r"float32 cannot hold it; .*jax.enable_x64"):
        assert cummin([2e-50, 1e-50]).dtype == np.float32
    with jax.enable_x64(True):
        assert cummin([2e-50, 1e-50]).tolist() == [2e-50, 1e-50]
        assert cummin([1e9 + 2, 1e9 + 1]).tolist() == [1e9 + 2, 1e9 + 1]
        assert jax.jit(cummin)(np.array([1, 1e9])).tolist() == [1, 1]
    assert jax.jit(lambda: cummin([1, 1e9]))().tolist() == [1, 1]


def test_a_stored_exact_model_keeps_its_warning(tmp_path, capsys):
    exact_model("cummin", 2).save(tmp_path / "saved")
    assert main(["compile", "--task=cummin", "--n=2", f"--workdir={tmp_path / 'compiled'}"]) == 0
    for name in ("saved", "compiled"):
        loaded = posjax.load(tmp_path / name)
        assert loaded([1, 1e9]).tolist() == [1, 1]
        with pytest.warns(UserWarning, match="even in float64"):
            loaded([1, 1e30])


def test_a_released_soft_model_warns_only_where_its_leak_shows(tmp_path):
    released = posjax.load(FIRST_FORMAT)
    released(np.random.default_rng(0).uniform(-1000, 1000, (2000, 3)))
    with pytest.warns(UserWarning, match="soft attention mixes numbers from 1 to 1e"):
        released([1, 2, 1e9])
    workdir = shutil.copytree(FIRST_FORMAT, tmp_path / "run")
    flags = ["--task=maxsubarray", "--n=3", "--error=1e-7", f"--workdir={workdir}"]
    assert main(["compile", *flags]) == 0
    values = np.array([1, 2, 1e9])
    np.testing.assert_allclose(posjax.load(workdir)(values), maxsubarray(values), rtol=1e-7)


@pytest.mark.parametrize(
    "seeds", [[3], pytest.param(range(50), marks=pytest.mark.slow)], ids=["some", "more"]
)
def test_random_protocols_agree_element_by_element_or_warn(seeds):
    agreed = []
    for rng in map(np.random.default_rng, seeds):
        protocol = random_protocol(rng, bound=1e12)
        compiled, shape = compile_protocol(protocol), (20, protocol.machines)
        for inputs in zip(wide_lists(rng, shape), rng.integers(-5, 6, shape), strict=True):
            agreed.append(agrees_or_else_warns(compiled, inputs, interpret(protocol, *inputs)))
    print(f"\n{sum(agreed)} agreed, and {len(agreed) - sum(agreed)} warned")
    assert np.mean(agreed) > 0.8


@pytest.mark.parametrize("task", LIST_TASKS)
def test_exact_models_agree_element_by_element_or_warn(task):
    exact, lists = exact_model(task, 4), wide_lists(np.random.default_rng(0), (100, 4))
    agreed = [agrees_or_else_warns(exact, [x], LIST_TASKS[task].function(x)) for x in lists]
    print(f"\n{task}: {sum(agreed)} agreed, and {len(agreed) - sum(agreed)} warned")
    assert np.mean(agreed) > 0.5
