"""How the looped model finds its scans."""

import numpy as np
import pytest

import posjax
from posjax import Task, theory
from posjax.algorithms.automata.state_merging import fit_automaton
from posjax.algorithms.judging.refuting import Refuter, Scrutiny
from posjax.algorithms.recurrences.linear import fit_linear
from posjax.algorithms.recurrences.pruning import Sample, exact_weights
from posjax.algorithms.scans.model import item_features
from posjax.algorithms.snapping import as_fraction, snapped
from posjax.tasks.lists.prefixes import find_range, prefixes_of
from posjax.theory import Fold
from support import request_of

FEW = {"model": "looped", "train_samples": 300, "eval_samples": 32, "lengths": (), "scales": (1,)}


def settled(task, **choices):
    request = request_of(task, **FEW | choices)
    return request.task.with_settings(request.resolve().values)


def examples(task, **choices):
    task = settled(task, **choices)
    prefixes = prefixes_of(task, task.splits(0).train, find_range(task))
    return item_features(task.spec, prefixes.inputs), prefixes


@pytest.mark.parametrize(
    ("task", "over"),
    [
        ("cummedian", "prefix"),
        (np.abs, "prefix"),
        (Fold(max, over="suffix"), "suffix"),
        (Fold(max, over="all"), "all"),
        (np.max, "all"),
        ("sort", None),
        (lambda x: x - x.mean(), None),
    ],
)
def test_the_examples_say_which_way_a_scan_runs(task, over):
    assert find_range(settled(task)) == over


def test_snapping_spends_what_is_free_on_simple_numbers_and_keeps_what_is_not():
    design = np.array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    wanted = [2, 1 / 3, 0.31415926]

    def linearize(weights):
        return design @ weights - wanted, design

    simple = snapped(linearize, np.array([1.7, 0.35, 0.3, 0.3]), np.ones(4, bool))
    assert simple[:3].tolist() == [2, 0, 1 / 3]
    assert simple[3] == pytest.approx(wanted[2], abs=3e-6)
    assert snapped(linearize, np.zeros(4), np.arange(4) > 1) is None
    assert [str(as_fraction(np.float32(w))) for w in (1 / 3, 2.54, 1e-7)] == [
        "1/3",
        "127/50",
        "1/10000000",
    ]


def test_a_linear_recurrence_gets_registers_that_do_not_cancel():
    found = fit_linear(*examples(lambda x: x.cumsum().cumsum()))
    assert found["step"][:, :2, -1].tolist() == [[1, 1], [0, 1]]
    window = fit_linear(*examples(lambda x: np.convolve(x, [1, 1, 1])[: len(x)]))
    assert not np.linalg.matrix_power(window["step"][:, :3, -1], 3).any()
    assert fit_linear(*examples("cummin")) is None


@pytest.mark.parametrize("choices", [{}, {"per_example": True}, {"variable_length": True}])
def test_state_merging_finds_the_minimal_automaton(choices):
    counter = Task.from_automaton([[0, 1], [1, 2], [2, 3], [3, 4], [4, 3]], outputs=[0, 1, 2, 3, 3])
    table = fit_automaton(examples(counter, **choices)[1], 2)
    assert table.transitions.tolist() == [[0, 1], [1, 2], [2, 3], [3, 3]]
    assert table.outputs.tolist() == [0, 1, 2, 3]


def test_nearly_right_weights_in_any_unit_snap_to_kadanes():
    rng, scale = np.random.default_rng(0), 1.7
    step, first = np.tile([0.0, -40], (3, 5, 1)), np.tile([scale, 0], (3, 2, 1))
    step[0, [0, 3]] = step[1, [0, 3]] = scale, 0
    step[1, 1] = step[2, 2] = 0
    params = {"first": first, "step": step, "readout": np.array([[0], [1 / scale], [0], [0]])}
    params = {name: array + 0.01 * rng.normal(size=array.shape) for name, array in params.items()}
    exact = exact_weights(params, Sample(*examples("maxsubarray"), False, False))
    assert exact["readout"].tolist() == [[0], [1], [0]]
    assert exact["step"][np.isfinite(exact["step"][..., 1])].tolist() == [
        [1, 0],
        [1, 0],
        [1, 0],
        [0, 0],
        [1, 0],
    ]
    assert exact_weights(params, Sample(*examples("cummedian"), False, False)) is None


def test_a_fold_on_symbols_is_learned_stored_and_proved_with_no_steps(tmp_path):
    fold = Fold(lambda count, x: min(count + 1, 3) if x == 2 else count, start=0, num_symbols=3)
    results = posjax.fit(fold, workdir=tmp_path, **FEW).results
    assert (results["exact"], results["steps"]) == (True, 0)
    predictor = posjax.load(tmp_path)
    assert predictor([2, 0, 2, 2, 1, 2]).tolist() == [1, 1, 2, 3, 3, 3]
    assert theory.prove(theory.extract(predictor), fold).every_length


def test_a_fault_that_only_a_test_shows_is_not_called_exact(monkeypatch):
    monkeypatch.setattr(Refuter, "__call__", lambda *_: Scrutiny())
    capped = Fold(lambda count, x: min(count + x, 20), start=0, num_symbols=2)
    predictor = posjax.fit(capped, **FEW | {"n": 4, "lengths": (32,)})
    assert predictor.results["metrics"]["validation"]["mse"] == 0
    assert not predictor.results["exact"]
    with pytest.warns(UserWarning, match="tested on sizes up to 32; at 33"):
        predictor([1] * 33)


def test_a_length_at_which_the_targets_overflow_is_not_tested(caplog):
    task = settled(Fold(lambda number, x: 10 * number + x), lengths=(20, 64))
    of_length = (path for path in task.splits(0).others if path.startswith("length"))
    assert {path.split("/")[1] for path in of_length} == {"20"}
    assert "lists of 64 are not tested" in caplog.text


PAIRINGS = {
    "numbers to numbers, backwards": Task.from_function(Fold(min, over="suffix")),
    "large numbers to small ones": Task.from_function(
        Fold(lambda total, x: max(total + x / 1e10, 0), start=0),
        sampler=lambda rng, *shape: 1e6 * rng.normal(size=shape),
    ),
    "numbers to a class": Task.from_function(
        Fold(max, output=lambda top: top > 2.5),
        sampler=lambda rng, *shape: rng.integers(-5, 5, shape),
        num_classes=2,
    ),
    "vectors to vectors": Task.from_function(
        Fold(lambda s, x: (max(s[0], x[0] - x[1]), s[1] + x[1]), start=(0, 0), in_features=2)
    ),
    "symbols to one number": Task.from_function(
        Fold(
            lambda s, x: (s[0] + 1, max(s[1], s[0] + 1)) if x else (0, s[1]),
            start=(0, 0),
            output=lambda s: s[1],
            num_symbols=2,
        ),
        per_example=True,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", PAIRINGS.values(), ids=PAIRINGS)
def test_a_dynamic_program_is_learned_for_any_types(task):
    predictor = posjax.fit(task, model="looped", lengths=())
    assert predictor.results["exact"]
    x = task.draw(np.random.default_rng(0), 2, 3001)
    wanted = task.function(x)[:, -1] if task.declared["per_example"] else task.function(x)
    np.testing.assert_allclose(
        predictor.predict(x), wanted, rtol=1e-3, atol=1e-4 * np.abs(wanted).max()
    )
    np.testing.assert_allclose(theory.extract(predictor)(x), wanted, atol=1e-9)
