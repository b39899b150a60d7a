"""A recurrence's network, printed Python, protocol and proof all describe the same function."""

import dataclasses
import textwrap

import numpy as np
import pytest
from built_by_hand import ITEM, KADANE, KEPT, NEVER, automaton, max_plus, plus_times, with_scan

from posjax import Task, theory
from posjax.protocols.domains import as_fractions
from posjax.theory import Fold

NEGATED = (-1, 0)
LONGEST_MATCH = max_plus(  # The longest match of the pattern 1 0* 2.
    [{"u": [NEVER, 1, NEVER]}, {"u": [0, 0, 0]}],
    [{0: [1, NEVER, NEVER], "u": [NEVER, 1, NEVER]}, {0: [NEVER, NEVER, 1], 1: [0, 0, 0]}],
    [0, 1, 0],
    symbols=3,
)


def longest_match(state, x):
    longer = state[0] + 1 if state[0] else 0
    return [(longer, state[1]), (1, state[1]), (0, max(state[1], longer))][x]


def suffix_products(state, x):
    products = [(-2, 3)[x] * before for before in (1, *state)]
    return min(products), max(products)


def second(state):
    return state[1]


# Each case pairs a recurrence with the fold that a person would write for it.
CASES = {
    "kadane": (
        KADANE,
        Fold(
            lambda s, x: (max(s[0] + x, 0), max(s[1], s[0] + x)),
            start=lambda x: (max(x, 0), x),
            output=second,
        ),
    ),
    "range": (
        max_plus(
            [{"u": ITEM}, {"u": NEGATED}],
            [{0: KEPT, "u": ITEM}, {1: KEPT, "u": NEGATED}],
            [1, 1, 0],
            over="suffix",
        ),
        Fold(
            lambda s, x: (min(s[0], x), max(s[1], x)),
            start=lambda x: (x, x),
            output=lambda s: s[1] - s[0],
            over="suffix",
        ),
    ),
    "largest rise or 0": (
        max_plus(
            [{"u": NEGATED}, {}, {"u": KEPT}],
            [{"u": NEGATED}, {0: ITEM}, {1: KEPT, 2: KEPT}],
            [0, 0, 1, 0],
            over="all",
        ),
        Fold(
            lambda s, x: (x, x - s[0], max(s[1:])),
            start=lambda x: (x, 0, 0),
            output=lambda s: s[2],
            over="all",
        ),
    ),
    "longest match": (
        LONGEST_MATCH,
        Fold(longest_match, start=(0, 0), output=second, num_symbols=3),
    ),
    "majority": (
        max_plus([{"u": [-1, 1]}], [{0: [-1, 1]}], [[0, 1], [0, -0.5]], classes=True, symbols=2),
        Fold(
            lambda s, x: (s[0] + x, s[1] + 1),
            start=(0, 0),
            output=lambda s: 2 * s[0] > s[1],
            num_symbols=2,
        ),
    ),
    "greatest product": (  # The greatest product of a suffix. The symbols stand for -2 and 3.
        dataclasses.replace(
            max_plus(
                [{"u": [-2, 3]}, {"u": [2, -3]}],
                [
                    {0: [NEVER, 3], 1: [2, NEVER], "u": [-2, 3]},
                    {0: [2, NEVER], 1: [NEVER, 3], "u": [NEVER, -3], "v": [2, NEVER]},
                ],
                [1, 0, 0],
                symbols=2,
            ),
            semiring="max_times",
        ),
        Fold(suffix_products, start=(1, 1), output=second, num_symbols=2),
    ),
    "free body": (
        plus_times([[1, 1], [0, 1]], [1, 1], [1, 0, 0]),
        Fold(lambda s, x: (s[0] + x, s[1] + s[0] + x), start=(0, 0), output=second),
    ),
    "smoothing": (plus_times([[0.9]], [0.1], [1, 0]), Fold(lambda s, x: s + (x - s) / 10, start=0)),
    "even pairs": (
        automaton("even_pairs"),
        Fold(
            lambda s, x: (x, s[1] + (x != s[0])),
            start=lambda x: (x, 0),
            output=lambda s: s[1] % 2,
            num_symbols=2,
        ),
    ),
}
RECURRENCES = [name for name in CASES if name not in ("even pairs", "greatest product")]


def inputs(algorithm, n):
    rng = np.random.default_rng(n)
    if algorithm.num_symbols:
        return rng.integers(algorithm.num_symbols, size=(30, n))
    return rng.integers(-20, 20, (30, n)) / 4


def as_python(algorithm):
    source = "def loop(items):\n" + textwrap.indent(str(algorithm).partition("\n\n")[0], "    ")
    exec(source, names := {"inf": np.inf, "argmax": np.argmax})
    return names["loop"]


@pytest.mark.parametrize("name", CASES)
def test_the_printed_loop_and_the_protocol_give_the_folds_answers(name):
    algorithm, fold = CASES[name]
    for n in (1, 2, 3, 6, 9):
        x, loop = inputs(algorithm, n), as_python(algorithm)
        np.testing.assert_allclose(algorithm(x), fold(x), atol=1e-12)
        printed = [[loop(row)] * n if algorithm.over == "all" else list(loop(row)) for row in x]
        order = slice(None, None, -1 if algorithm.over == "suffix" else 1)
        np.testing.assert_allclose(np.array(printed)[:, order], fold(x), atol=1e-12)
        if name == "greatest product":
            with pytest.raises(ValueError, match="not piecewise linear"):
                algorithm.protocol(n)
            continue
        outputs = theory.interpret(algorithm.protocol(n), x)
        outputs = np.argmax(outputs, axis=0) if isinstance(outputs, tuple) else outputs
        np.testing.assert_allclose(outputs, fold(x), atol=1e-12)


def test_kadane_prints_in_three_lines_and_then_in_parallel():
    assert [line.partition("  #")[0] for line in str(KADANE).splitlines()] == [
        "a = b = -inf",
        "for x in items:",
        "    a = max(a, 0) + x",
        "    b = max(b, a)",
        "    yield b",
        "",
        "In parallel: each item is a matrix over (max, +), and a scan merges them.",
    ]
    assert "b = min(b, x)" in str(CASES["range"][0])


@pytest.mark.parametrize("name", CASES)
def test_it_is_proved_though_its_registers_are_not_the_folds(name):
    assert theory.prove(*CASES[name], seconds=600).every_length


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_changed_coefficient_is_refuted_by_a_list_that_fails(name):
    right, fold = CASES[name]
    refuted = 0
    for part in ("step", "readout"):
        for at in np.argwhere(np.isfinite(weights := getattr(right, part)) & (weights != 0)):
            changed = weights.copy()
            changed[*at] -= 2
            wrong = dataclasses.replace(right, **{part: changed})
            x = as_fractions(theory.prove(wrong, fold, seconds=600).counterexample.astype(object))
            refuted += np.any(wrong(x) != fold(x))
    assert refuted == sum(
        np.count_nonzero(np.isfinite(w) & (w != 0)) for w in (right.step, right.readout)
    )


def test_a_fault_that_no_sample_shows_is_not_proved_away():
    capped = Fold(lambda s, x: min(s + x, 500), start=0, num_symbols=2)
    counter = max_plus([{"u": [0, 1]}], [{0: [0, 1]}], [1, 0], symbols=2)
    assert theory.prove(counter, capped, seconds=600).counterexample.sum() == 501


def test_a_proof_may_be_of_a_range():
    largest = max_plus([{"u": ITEM}], [{0: KEPT, "u": ITEM}], [1, 0])
    from_zero = Fold(max, start=0)
    assert "from 0 to 9.5" in theory.prove(largest, from_zero, between=(0, 9.5)).text
    x = theory.prove(largest, from_zero, between=(-0.001, 9)).counterexample
    assert -0.001 <= x[0] < 0


@pytest.mark.parametrize(
    "name",
    ["range", "largest rise or 0", "longest match", "majority", "greatest product", "free body"],
)
def test_a_stored_scan_answers_as_its_algorithm_and_is_read_back_unchanged(name):
    algorithm, fold = CASES[name]
    task = Task.from_function(fold, num_classes=2 if algorithm.gives_classes else None)
    predictor = with_scan(task, algorithm, variable_length=True)
    ragged = [inputs(algorithm, n)[0] for n in (1, 2, 7, 11)]
    for ours, x in zip(predictor.predict(ragged), ragged, strict=True):
        np.testing.assert_allclose(ours, fold(x), atol=1e-5)
    assert str(theory.extract(predictor)) == str(algorithm)
    senders = predictor.attention(ragged[2][:3]).argmax(axis=-1)[:, 0, :3].tolist()
    assert senders == (
        [[3, 2, 3], [1, 3, 3]] if algorithm.over == "suffix" else [[3, 0, 3], [3, 3, 1]]
    )


def test_only_an_exact_scan_is_sure_of_its_classes():
    algorithm, fold = CASES["majority"]
    task = Task.from_function(fold, num_classes=2)
    exact, inexact = (with_scan(task, algorithm, snapped=flag) for flag in (True, False))
    assert exact.predict_proba([1])[0, 1] == 1
    assert inexact.predict_proba([1])[0, 1] == pytest.approx(1 / (1 + np.exp(-0.5)))
    with pytest.raises(ValueError, match="would not snap"):
        theory.extract(inexact)
