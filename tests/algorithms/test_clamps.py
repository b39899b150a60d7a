"""Clamped recurrences: learned from examples, printed, run in both forms, and proved."""

import jax
import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.algorithms.clamps.family import ClampedRecurrences
from posjax.algorithms.family import Evidence, SearchProblem
from posjax.theory import Fold
from support import objective_of

FEW = {
    "model": "looped",
    "train_samples": 300,
    "eval_samples": 16,
    "lengths": (),
    "scales": (1,),
    "progress": False,
}


def clip(value, low, high):
    return min(max(value, low), high)


TANK = Fold(lambda level, x: clip(level + x, -40, 900), start=0)


def learned(task, **choices):
    predictor = posjax.fit(task, **FEW | choices)
    assert predictor.results["exact"]
    assert predictor.results["families"] == {"0": "clamps"}
    return predictor


def with_traced_weights(predictor, x):
    return jax.jit(predictor.model.apply)(predictor.variables, x)


def lists_for(fold, count=3, n=200):
    rng = np.random.default_rng(0)
    if fold.num_symbols:
        return rng.integers(fold.num_symbols, size=(count, n))
    shape = (count, n, fold.in_features) if fold.in_features else (count, n)
    return np.float32((rng.normal(0.1, 1, shape).T * np.geomspace(1, 300, count)).T)


@pytest.fixture(scope="module")
def tank():
    return learned(TANK)


def test_limits_that_no_training_list_reaches_are_found_and_proved(tank):
    algorithm = theory.extract(tank)
    assert "state = max(min(state + x, 900), -40)" in str(algorithm)
    assert theory.prove(algorithm, TANK).every_length
    wider = Fold(lambda level, x: clip(level + x, -40, 901), start=0)
    assert theory.prove(algorithm, wider).counterexample is not None


def test_a_saved_tank_gives_the_same_answers(tank, tmp_path):
    tank.save(tmp_path / "tank")
    assert posjax.load(tmp_path / "tank")([-50, 1, 2000, -1]).tolist() == [-40, -39, 900, 899]


@pytest.mark.parametrize("parallel", [False, True])
def test_neither_form_drifts_or_passes_a_limit(tank, parallel):
    x = np.float32(np.random.default_rng(0).normal(0, 30, 20_000))
    algorithm = theory.extract(tank)
    levels = jax.jit(lambda x: algorithm.scan(x, parallel=parallel)[0])(x)
    np.testing.assert_allclose(levels, TANK(x), atol=2e-3)
    assert (levels.min(), levels.max()) == (-40, 900)


def test_an_answer_has_a_gradient_in_the_limit_that_it_last_met(tank):
    x = np.float32([-50, 1000, -3])
    gradient = jax.grad(lambda variables: tank.model.apply(variables, x)[-1])(tank.variables)
    pairs = zip(
        *(each["params"]["constants"][:, 0] for each in (tank.variables, gradient)), strict=True
    )
    assert {float(constant): float(slope) for constant, slope in pairs} == {-40: 0, 0: 1, 900: 1}


def test_the_protocol_computes_the_same(tank):
    x = lists_for(TANK, n=11)
    protocol = theory.extract(tank).protocol(11)
    np.testing.assert_allclose(theory.interpret(protocol, x), TANK(x), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fold", "composes"),
    [
        (Fold(lambda s, x: clip(0.97 * s + x, 0, 100), start=50), True),
        (Fold(lambda s, x: clip(s + clip(min(0.8 * x, x / 0.8), -5, 3), 0, 13.5), start=6), True),
        (Fold(lambda s, x: max(min(s + 0.5, 10) - x, 0), start=10), True),
        (Fold(lambda s, x: clip(s, x - 0.5, x + 0.5), start=0), True),
        (Fold(min), True),
        (Fold(lambda s, x: max(0.9 * s, x), over="suffix"), True),
        (Fold(lambda s, x: max(min(s + x[0], 50) - x[1], 0), start=0, in_features=2), True),
        (
            Fold(lambda s, x: clip((s + 1.5, 0.5 * s - 1, 0)[x], -1, 20), start=0, num_symbols=3),
            True,
        ),
        (Fold(lambda s, x: s + clip(x - s, -0.25, 0.1), start=0), False),
        (Fold(lambda s, x: (clip(s[0] + x, 0, 3), max(s[1] + s[0] - 1, 0)), start=(0, 0)), False),
    ],
    ids=[
        *("leaky tank", "battery", "token bucket", "backlash", "minimum", "decaying peak"),
        *("vectors", "symbols", "slew limit", "two tanks"),
    ],
)
def test_it_is_learned_and_proved_and_its_forms_agree(fold, composes):
    predictor, x = learned(fold), lists_for(fold)
    algorithm = theory.extract(predictor)
    assert theory.prove(algorithm, fold).every_length
    assert algorithm.has_parallel_form == composes
    answers, _ = algorithm.scan(x, parallel=composes)
    for given in (answers, with_traced_weights(predictor, x)):
        np.testing.assert_allclose(given, fold(x), rtol=1e-4, atol=1e-3)
    if composes and not fold.num_symbols:
        features = np.unstack(np.atleast_3d(x[:, :11]), axis=-1)
        outputs = theory.interpret(algorithm.protocol(11), *features)
        np.testing.assert_allclose(outputs, fold(x[:, :11]), rtol=1e-4, atol=1e-3)
    else:  # These symbols have different slopes, and a protocol cannot multiply two words.
        with pytest.raises(ValueError, match=r"no parallel form|linear"):
            algorithm.protocol(11)


def test_a_limit_on_the_answer_alone_is_learned_with_a_hidden_total():
    predictor = learned(lambda x: np.minimum(np.cumsum(x), 500))
    x = np.float32([400, 400, -200, -200])
    assert predictor(x).tolist() == [400, 500, 500, 400]
    assert with_traced_weights(predictor, x).tolist() == [400, 500, 500, 400]


@pytest.mark.slow
def test_a_step_may_read_the_previous_item():
    predictor = learned(lambda x: np.maximum.accumulate(np.diff(x, prepend=x[0])))
    assert predictor([5, 3, 7, 8]).tolist() == [0, 0, 4, 4]
    assert with_traced_weights(predictor, np.float32([5, 3, 7, 8])).tolist() == [0, 0, 4, 4]
    assert theory.extract(predictor).has_parallel_form


def test_hidden_registers_with_no_parallel_form_wait_until_after_the_descents():
    task = posjax.Task.from_function(lambda x: np.abs(np.diff(x, prepend=x[0])).cumsum())
    objective = objective_of(task, model="looped", train_samples=300, eval_samples=8, lengths=())
    task, family = objective.task, ClampedRecurrences()
    evidence = Evidence(0, *task.sample(task.split_plan(0))[:2], task)
    early, late = family.stages(SearchProblem(task, objective.settings, objective.recipe))
    assert not list(early.candidates(evidence, ()))
    ((_, sizes, params),) = late.candidates(evidence, ())
    assert family.algorithm(sizes, params, task.spec)([5, 3, 7, 7]).tolist() == [0, 2, 6, 6]


@pytest.mark.slow
def test_a_cap_that_only_a_long_run_reaches_is_learned_from_a_counterexample():
    task = posjax.Task.from_function(lambda bits: np.minimum(bits.cumsum(), 5000), num_symbols=2)
    predictor = learned(task)
    capped = Fold(lambda count, bit: min(count + bit, 5000), start=0, num_symbols=2)
    assert predictor(np.ones(6000, int))[[4998, 5999]].tolist() == [4999, 5000]
    assert theory.prove(theory.extract(predictor), capped).every_length


@pytest.mark.slow
def test_one_answer_for_a_whole_list_is_enough():
    def last_level(x):
        level = 0
        for flow in x:
            level = clip(level + flow, 0, 100)
        return level

    assert learned(last_level)([-3, 150, -1]) == 99


def test_logged_data_gives_a_limit_that_one_list_reaches():
    x = np.float32(np.random.default_rng(0).uniform(-2, 2, (400, 16)))
    x[300] = np.linspace(40, 70, 16)
    y = Fold(lambda level, x: clip(level + x, 0, 500), start=0)(x)
    predictor = posjax.fit(
        posjax.Task.from_arrays(x, y, validation=(x[:32], y[:32])), model="looped", progress=False
    )
    assert predictor([7, -9, 600]).tolist() == [7, 0, 500]
