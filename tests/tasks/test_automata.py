import flax.linen as nn
import jax
import numpy as np
import pytest

import posjax
from posjax import Task
from posjax.tasks.lists.pieces import cut_into_pieces
from posjax.tasks.regular import PERMUTATIONS, REGULAR_TASKS
from support import objective_of


def arithmetic(symbols):
    text = "".join("01234+-*"[symbol] for symbol in symbols)
    return eval(text.rstrip("+-*")) % 5


def product(symbols):
    cards = list(range(5))
    for symbol in symbols:
        cards = [cards[place] for place in PERMUTATIONS[symbol]]
    return PERMUTATIONS.index(tuple(cards))


DEFINITIONS = {
    "parity": lambda bits: bits.sum() % 2,
    "even_pairs": lambda bits: np.count_nonzero(np.diff(bits)) % 2,
    "cycle_navigation": lambda moves: (moves - 1).sum() % 5,
    "modular_arithmetic": arithmetic,
    "s5": product,
}


@pytest.mark.parametrize("name", REGULAR_TASKS)
def test_each_target_is_the_definitions_answer_for_its_prefix(name):
    task = REGULAR_TASKS[name]
    strings = task.draw(np.random.default_rng(0), 100, 15)
    assert set(strings.ravel()) == set(range(task.transitions.shape[1]))
    expected = [[DEFINITIONS[name](row[: end + 1]) for end in range(15)] for row in strings]
    np.testing.assert_array_equal(task.targets(strings), expected)


def test_a_piece_has_the_targets_that_it_has_alone_unless_it_is_forbidden():
    choices = {"n": 6, "train_samples": 12, "eval_samples": 1, "variable_length": True}
    task = objective_of("modular_arithmetic", **choices).task
    examples = task.splits(0).train
    pieces = cut_into_pieces(task, examples)
    for row, level, node in np.ndindex(pieces.scored.shape):
        piece = examples.inputs[row, node - node % 2**level : node + 1]
        wanted = node < examples.lengths[row] and piece[0] < 5
        assert pieces.scored[row, level, node] == wanted
        assert not wanted or pieces.targets[row, level, node] == arithmetic(piece)


def test_with_the_final_answer_alone_only_the_ends_of_pieces_are_scored():
    task = objective_of("parity", n=6, train_samples=4, eval_samples=1, per_example=True).task
    examples = task.splits(0).train
    pieces = cut_into_pieces(task, examples)
    assert [np.flatnonzero(row).tolist() for row in pieces.scored[0, 1:]] == [
        [1, 3, 5],
        [3, 5],
        [5],
    ]
    np.testing.assert_array_equal(pieces.targets[:, 2, 5], examples.inputs[:, 4:].sum(axis=1) % 2)
    np.testing.assert_array_equal(examples.targets, examples.inputs.sum(axis=1) % 2)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, symbols):
        return nn.Dense(2)(nn.RNN(nn.GRUCell(8))(nn.Embed(2, 4)(symbols)))


@pytest.mark.parametrize(
    "model",
    [
        {"model": Recurrent()},
        {"model": "standard", "num_layers": 1, "encoding": "sinusoidal", "lengths": (5,)},
    ],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_other_models_learn_a_users_automaton_and_refuse_unknown_symbols(model):
    has_a_one = Task.from_automaton([[0, 1], [2, 2], [2, 2]], outputs=[0, 1, 1])
    sizes = {"n": 3, "steps": 150, "warmup_steps": 0, "batch_size": 16, "train_samples": 64}
    predictor = posjax.fit(has_a_one, optimizer="adam", eval_samples=16, **sizes, **model)
    assert predictor([0, 1, 0]).argmax(axis=-1).tolist() == [0, 1, 1]
    assert predictor.results["metrics"]["validation"]["accuracy_at_the_end"] == 1
    for bad in (2, -1, 0.5):
        with pytest.raises(ValueError, match=f"whole numbers from 0 to 1, got {bad}"):
            predictor([0, bad, 0])
    assert np.isnan(jax.jit(predictor)(np.array([0, 0.5, 0]))[-1]).all()


@pytest.mark.parametrize(
    ("transitions", "outputs", "message"),
    [
        ([0, 1], None, r"shape \[states, symbols\]"),
        ([[0, 2], [1, 0]], None, r"transitions\[0, 1\] is 2; must be a state from 0 to 1"),
        ([[0, 0.5], [1, 0]], None, "whole numbers, got 0.5"),
        ([[0, 1], [-1, -1]], None, "no symbol in state 1"),
        ([[0, 1], [1, 0]], [0], "each of the 2 states a class"),
        ([[0, 1], [1, 0]], [0, 0], "not 0 to all"),
        (np.zeros((5000, 2)), None, "the limits are 4,096 and 256"),
    ],
)
def test_a_bad_automaton_is_refused(transitions, outputs, message):
    with pytest.raises(ValueError, match=message):
        Task.from_automaton(transitions, outputs=outputs)


REMAINDER_BY_3 = Task.from_automaton([[0, 1], [2, 0], [1, 2]])


def test_a_users_automaton_can_be_named_in_a_flag():
    by_name = objective_of(f"{__name__}:REMAINDER_BY_3")
    assert by_name.task.targets(np.int32([[1, 0, 1]])).tolist() == [[1, 2, 2]]
