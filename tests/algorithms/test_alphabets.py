"""Tests items with few values as symbols, and the longest segment with some property."""

import jax
import numpy as np
import pytest
from one_stage import assert_computes, first_algorithm, first_candidate, real, task_of, whole

import posjax
from posjax import theory
from posjax.algorithms.alphabets.alphabet import find_alphabet
from posjax.algorithms.judging.refuting import Refuter
from posjax.algorithms.search import AlgorithmSearch

SUM_OF_EVENS = theory.Fold(lambda total, x: total + x * (x % 2 == 0), start=0)
GAPPY = {"sampler": lambda rng, count, n: rng.choice([-3, 0, 2, 7, 10], (count, n))}


def longest_run(extends, offset=0):
    def step(state, x):
        run = state[1] + 1 if extends(state[0], x) else 1
        return x, run, max(state[2], run - offset)

    return theory.Fold(step, start=lambda x: (x, 1, 1 - offset), output=lambda state: state[2])


@pytest.mark.parametrize(
    ("items", "size"),
    [
        (whole(-5, 5), 11),
        (whole((0, 0), (3, 1)), 8),
        (whole(0, 1000), None),
        (real(0, 1), None),
        ({"sampler": lambda rng, count, n: rng.integers(n, size=(count, n))}, None),
        ({"sampler": lambda rng, count, n: rng.poisson(2, (count, n))}, None),
    ],
)
def test_an_alphabet_is_all_that_the_sampler_draws(items, size):
    alphabet = find_alphabet(task_of(lambda x: x.sum(), **items))
    assert (alphabet and len(alphabet)) == size


@pytest.mark.parametrize(
    ("function", "items", "stage"),
    [
        (lambda x: np.cumsum(x[:, 0] ^ x[:, 1]) % 3, whole((0, 0), (3, 2)), "automaton"),
        (lambda x: np.cumsum(x == np.minimum.accumulate(x)), whole(1, 4), "weighted"),
        (longest_run(lambda a, b: a == b), GAPPY, "segments"),
        (longest_run(lambda a, b: a < b, offset=1), whole(-2, 2), "segments"),
    ],
)
def test_the_stages_on_symbols_learn_it(function, items, stage):
    task = task_of(function, **items)
    assert_computes(first_algorithm("alphabets", task, stage_name=f"{stage}_on_symbols"), task)


@pytest.mark.parametrize("function", [np.cumsum, lambda x: np.cumprod(x).cumsum()])
def test_a_count_or_a_first_run_is_no_longest_segment(function):
    task = task_of(function, num_symbols=2)
    assert first_algorithm("recurrences", task, stage_name="segments") is None


def test_a_vector_that_was_never_seen_gives_nan():
    task = task_of(lambda x: np.cumsum(x[:, 0] ^ x[:, 1]), **whole((0, 0), (3, 2)))
    algorithm = first_algorithm("alphabets", task, stage_name="weighted_on_symbols")
    answers = algorithm(jax.numpy.array([[3, 1], [2, 3], [1, 0]]))
    np.testing.assert_array_equal(answers, [2, np.nan, np.nan])


@pytest.mark.slow
def test_it_is_proved_on_its_items_and_refuses_others(tmp_path, monkeypatch):
    every_stage = AlgorithmSearch.stages.func
    without_descents = property(lambda search: [s for s in every_stage(search) if not s.descent])
    monkeypatch.setattr(AlgorithmSearch, "stages", without_descents)
    sizes = {"train_samples": 300, "eval_samples": 16, "lengths": (), "progress": False}
    posjax.fit(task_of(SUM_OF_EVENS, **GAPPY), model="looped", workdir=tmp_path, **sizes)
    predictor = posjax.load(tmp_path)
    assert predictor.results["exact"]
    assert predictor.results["families"] == {"0": "alphabets"}

    algorithm = theory.extract(predictor)
    for function in predictor, algorithm:
        assert [row.tolist() for row in function([[2, 7, 10], [-3]])] == [[2, 2, 12], [0]]
        with pytest.raises(ValueError, match=r"item 4\.0, but .* only the 5 items -3, 0, 2, 7, 10"):
            function([2, 4, 2])
        np.testing.assert_array_equal(jax.jit(function)(np.array([2, 4, 2])), [2, np.nan, np.nan])
    verdict = theory.prove(algorithm, SUM_OF_EVENS)
    assert verdict.every_length
    assert "the 5 items" in verdict.text
    assert theory.prove(algorithm, "cumsum").counterexample.tolist() in ([-3], [7])


@pytest.mark.slow
def test_a_counterexample_between_its_items_does_not_refute_it():
    task = task_of(lambda x: SUM_OF_EVENS(x), **GAPPY)  # No proof cuts the tests short.
    candidate, evidence = first_candidate("alphabets", task)
    between = task.example_of(np.array([2.0, 4.0]))
    assert Refuter(evidence)(candidate, [between]).refutation is None


@pytest.mark.slow
def test_a_descent_trains_on_the_symbols(monkeypatch):
    def step(state, x):
        current = state[0] + x if x % 2 else 0
        return current, max(state[1], current)

    best_odd_run = theory.Fold(step, start=(0, 0), output=lambda state: state[1])
    every_stage = AlgorithmSearch.stages.func
    on_symbols = property(lambda search: [s for s in every_stage(search) if s.rank == 3])
    monkeypatch.setattr(AlgorithmSearch, "stages", on_symbols)
    task = posjax.Task.from_function(best_odd_run, **whole(1, 4))
    predictor = posjax.fit(task, model="looped", train_samples=2000, lengths=(), progress=False)
    assert predictor.results["exact"]
    assert predictor([3, 1, 2, 3, 3]).tolist() == [3, 4, 4, 4, 6]
