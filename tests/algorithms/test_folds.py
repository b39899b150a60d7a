"""A fold computes the same as its plain Python function, on floats and on fractions."""

import collections
import functools
import itertools
import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest

from posjax import Task
from posjax.theory import Fold, maximum, minimum
from support import config_of, request_of

Ends = collections.namedtuple("Ends", ["low", "high"])

STEPS = {
    "builtins": lambda s, x: min(max(s + x, -3), abs(x) + 2),
    "branches": lambda s, x: s + 1 if x > s else (0 if x == s or not x else s - x),
    "chains": lambda s, x: (-1 < x <= s) + (x != 2) + 2 * (s >= 1),
    "remainders": lambda s, x: (3 * s + x) % 7 + s // 2 + divmod(x, 3)[0] + math.floor(s / 4),
    "products": lambda s, x: (s * x + 1) % 5 / 2,
    "guarded division": lambda s, x: x / s % 4 if s else 1 - x,
    "ours": lambda s, x: maximum(minimum(s, x, 2), x - 3),
    "a table of symbols": lambda s, x: s + x if x < 2 else 2 - s,
}


@pytest.mark.parametrize("num_symbols", [None, 5])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_it_gives_what_a_loop_over_its_step_gives(step, num_symbols):
    lists = np.random.default_rng(0).integers(0 if num_symbols else -4, 5, (20, 6))
    fold = Fold(step, start=Fraction(2), num_symbols=num_symbols)
    expected = [
        list(itertools.accumulate(row, lambda s, x: Fraction(step(s, x)), initial=Fraction(2)))[1:]
        for row in lists.tolist()
    ]
    assert fold(np.frompyfunc(Fraction, 1, 1)(lists.astype(object))).tolist() == expected
    # A remainder is discontinuous, so float rounding can change it a lot.
    if step is not STEPS["guarded division"]:
        np.testing.assert_allclose(fold(lists), np.array(expected, float))


def test_a_symbol_is_a_plain_int():
    fold = Fold(lambda total, x: total + {0: 5, 1: -1, 2: 0.5}[x], start=0, num_symbols=3)
    assert fold([[0, 2], [1, 1]]).tolist() == [[5, 5.5], [-1, -2]]


def test_states_items_and_targets_may_be_tuples():
    fold = Fold(
        lambda ends, x: Ends(min(ends.low, *x), max(ends.high, *x)),
        start=lambda x: Ends(min(x), max(x)),
        over="suffix",
        in_features=2,
    )
    assert fold([[0, 9], [1, 2], [4, 3]]).tolist() == [[0, 9], [1, 4], [3, 4]]
    config = config_of(fold, model="looped")
    assert (config.task.in_features, config.task.out_features) == (2, 2)


def test_a_function_of_symbols_gets_whole_numbers_and_long_runs():
    request = request_of(Task.from_function(np.cumsum, num_symbols=3), train_samples=200, n=16)
    strings = request.task.with_settings(request.resolve().values).splits(0).train.inputs
    assert (strings.dtype, set(strings.flat)) == (np.int32, {0, 1, 2})
    assert (strings == strings[:, :1]).all(axis=1).any()


def matches_true(s, x):
    match s >= 5000:
        case True:
            return 0
        case _:
            return s + x


def matches_a_class(s, x):
    match s:
        case float() if s > 5000:
            return 0
    return s + x


def catches(s, x):
    try:
        return s + x + 0 / (x - 5000)
    except ZeroDivisionError:
        return 0


def is_a_float(value, test=isinstance):
    return test(value, float)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (matches_true, "`case True`"),
        (matches_a_class, "a class as a `case`"),
        (catches, "`try`"),
        (lambda s, x: 0 if (s > 5000) is True else s + x, "`is`"),
        (lambda s, x: 0 if operator.is_(s > 5000, True) else s + x, "`is_`"),
        (lambda s, x: 0 if s > 5000 and isinstance(s, float) else s + x, "`isinstance`"),
        (lambda s, x: 0 if s > 5000 and is_a_float(s) else s + x, "is_a_float uses `isinstance`"),
        (lambda s, x: 0 if float in map(type, (s, x)) else s + x, "`type`"),
        (lambda s, x: 0 if hasattr(s, "real") else s + x, "`hasattr`"),
        (lambda s, x: 0 if np.isscalar(s) else s + x, "`isscalar`"),
        (lambda s, x: 0 if str(s) == "5000" else s + x, "cannot be text"),
        (lambda s, x: 0 if f"{(s, x)}" == "(5000, 1)" else s + x, "cannot be text"),
        (lambda s, x: 0 if random.random() < 1e-9 else s + x, "`random`"),
    ],
)
def test_python_that_could_tell_a_term_from_a_number_is_refused(step, cause):
    with pytest.raises(ValueError, match=cause):
        Fold(step)


def test_hidden_state_is_refused_even_if_it_shows_only_after_many_calls():
    calls, seen, counter, rng = 0, [], itertools.count(), np.random.default_rng(0)

    def counts(s, x):
        nonlocal calls
        calls += 1
        return s + x * (calls < 5000)

    class Counts:
        calls = 0

        def __call__(self, s, x):
            self.calls += 1
            return s + x * (self.calls < 5000)

    for step in (
        counts,
        Counts(),
        lambda s, x: seen.append(x) or s + x * (len(seen) < 5000),
        lambda s, x: s + x * (next(counter) < 5000),
        lambda s, x: s + x * (rng.uniform() > 1e-9),
    ):
        with pytest.raises(ValueError, match="arguments alone"):
            Fold(step)


def test_ordinary_helpers_caches_and_lists_are_not_refused():
    @functools.cache
    def weight(symbol):
        return int(str(symbol) * 2) if isinstance(symbol, int) else 0

    def step(state, x):
        state[1] += Fraction(1, 2) * (state == [0, 0])
        state[0] = np.max([state[0], weight(x)])
        return state

    fold = Fold(step, start=[0, 0], num_symbols=3)
    assert fold([0, 2, 1]).tolist() == [[0, 0.5], [22, 0.5], [22, 0.5]]


@pytest.mark.parametrize("num_symbols", [None, 2])
@pytest.mark.parametrize(
    "step",
    [
        lambda s, x: (s * 1103515245 + 12345 + x) % 2**31,
        lambda s, x: (s * 6364136223846793005 + x + 1) % 2**64,
        lambda s, x: (s + 2**60 + x) - 2**60,
        lambda s, x: (s * s + 10**9 + x) // 3 % 10**12,
        lambda s, x: s + (2**63 + 1 if x else -1),
        lambda s, x: 10**100 * s + x,
    ],
)
def test_whole_numbers_are_as_exact_as_in_python(step, num_symbols):
    lists = [[1, 0, 1, 1, 0, 1], [0] * 6]
    expected = [list(itertools.accumulate(row, step, initial=0))[1:] for row in lists]
    assert Fold(step, start=0, num_symbols=num_symbols)(lists).tolist() == expected


def test_the_targets_for_training_come_from_exact_states():
    fold = Fold(
        lambda s, x: (s * 1103515245 + 12345 + (x > 0)) % 2**31, start=0, output=lambda s: s % 1000
    )
    request = request_of(fold, n=4)
    task = request.task.with_settings(request.resolve().values)
    assert task.targets(np.array([[0.5, -1, 2, 3]]))[0, 2:].tolist() == [393, 831]


def endless(state, x):
    while state > x:
        state -= 1
    return state


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Fold(min, over="left"), "over='left'"),
        (lambda: Fold(lambda a, x: (a, x)), "step must give 1 numbers, not 2"),
        (lambda: Fold(lambda a, x: (a, x) if x else a), "1 numbers in some cases, and 2"),
        (lambda: Fold(lambda a, x: (a, x) if x else a, num_symbols=2), "1 numbers in some cases"),
        (lambda: Fold(lambda a, x: [1, 0][a], num_symbols=2), "cannot be an index"),
        (lambda: Fold(lambda a, x: math.exp(a)), "cannot be an index, or be given"),
        (lambda: Fold(lambda a, x: a in {1, 2}), "unhashable"),
        (lambda: Fold(max, start=-math.inf), "expected a finite number"),
        (lambda: Fold(lambda a, x: a / 0), "division by zero"),
        (lambda: Fold(lambda a, x: min(a, 1 / x))([1, 0]), r"divides by zero on \[1, 0\]"),
        (lambda: Fold(lambda a, x: a * a)([3] * 40), "whole number of over"),
        (lambda: Fold(endless), "a loop that depends on a number"),
        (lambda: Fold(max, num_symbols=257), "at most 256"),
        (lambda: Fold(max, num_symbols=2, in_features=2), "one or the other"),
        (lambda: Fold(min)([]), "at least one value"),
        (lambda: Fold(min, num_symbols=2)([0, 2]), "from 0 to 1, got 2"),
        (lambda: Fold(lambda _, x: x, in_features=2)([1, 2]), r"shape \[..., n, 2\]"),
        (lambda: Task.from_function(sum, num_symbols=0), "must be from 1 to 256"),
        (lambda: Task.from_function(Fold(min), num_symbols=2), "a fold has its own"),
        (
            lambda: config_of(
                Task.from_function(sum, num_symbols=2, sampler=lambda _, *shape: np.full(shape, 2))
            ),
            "from 0 to 1, got 2",
        ),
    ],
)
def test_what_it_cannot_take_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
