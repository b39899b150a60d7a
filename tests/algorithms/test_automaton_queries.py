import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.algorithms.automata.queries import learn_automaton
from posjax.tasks.lists.prefixes import find_range, prefixes_of
from posjax.tasks.specs import visited_states
from posjax.theory import Fold
from support import objective_of

FEW = {"model": "looped", "train_samples": 300, "eval_samples": 32, "lengths": ()}


def learned(task):
    task = objective_of(task, **FEW).task
    over = find_range(task)
    return learn_automaton(task, over, [prefixes_of(task, task.splits(0).train, over)])


@pytest.mark.parametrize("over", ["prefix", "suffix", "all"])
def test_a_counter_is_followed_past_the_trained_length(over):
    machine = learned(Fold(lambda s, bit: (s + bit) % 50, start=0, num_symbols=2, over=over))
    bits = np.random.default_rng(0).integers(2, size=(1, 700))
    outputs = machine.outputs[visited_states(machine.transitions, bits)]
    assert len(machine.outputs) == 50
    np.testing.assert_array_equal(outputs[0], bits.cumsum() % 50)


def test_an_unbounded_counter_is_given_up():
    assert learned(posjax.Task.from_function(np.cumsum, num_symbols=2)) is None


def test_a_carry_that_the_answer_hides_is_found():
    totals = np.arange(30)[:, None] % 15 + np.arange(16)
    dithering = posjax.Task.from_automaton(
        totals % 15 + 15 * (totals >= 15), outputs=np.arange(30) // 15
    )
    assert len(learned(dithering).outputs) == 30


def test_the_prover_supplies_the_words_that_sampling_never_draws():
    table = np.full((6, 26), 5)
    table[:4, :2] = np.arange(1, 5)[:, None]
    task = posjax.Task.from_automaton(table, outputs=[0, 0, 0, 0, 1, 0])
    predictor = posjax.fit(task, **FEW)
    assert predictor.results["exact"]
    assert predictor.predict([0, 1, 1, 0, 1]).tolist() == [0, 0, 0, 1, 0]
    assert theory.prove(theory.extract(predictor), task).every_length


def test_a_function_that_rejects_a_question_is_learned_from_its_examples():
    def parity_without_two_twos(symbols):
        if ((symbols[1:] == 2) & (symbols[:-1] == 2)).any():
            raise ValueError("two twos in a row")
        return symbols.cumsum() % 2

    def sampler(rng, count, n):
        return rng.integers(2 + np.arange(n) % 2, size=(count, n))

    task = posjax.Task.from_function(
        parity_without_two_twos, num_symbols=3, num_classes=2, sampler=sampler
    )
    predictor = posjax.fit(task, **FEW)
    assert predictor.results["exact"]
    assert predictor.predict([1, 2, 1, 1]).tolist() == [1, 1, 0, 1]
