"""Fitting a maximum of minima to examples of a step."""

import itertools

import numpy as np
import pytest

from posjax.algorithms.steps.max_min import MaxMin
from posjax.algorithms.steps.regression import fit_max_min, fits

NEIGHBOURS = ["up", "left", "diagonal"]


def table_rows(step, border, a, b):
    """Fills a table for each pair of sequences. A row is a cell's inputs, and then the cell."""
    (count, n), rows = a.shape, []
    table = np.zeros((n + 1, n + 1, count))
    table[1:, 0] = table[0, 1:] = border(np.arange(1, n + 1))[:, None]
    for i, j in itertools.product(range(n), repeat=2):
        inputs = table[i, j + 1], table[i + 1, j], table[i, j], a[:, i], b[:, j]
        table[i + 1, j + 1] = step(*inputs)
        rows.append(np.column_stack([*inputs, table[i + 1, j + 1]]))
    rows = np.float32(np.concatenate(rows))
    return rows[np.isfinite(rows).all(axis=1)]


def smallest(*values):
    return np.min(values, axis=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("step", "written"),
    [
        (lambda s, x: s + x, "s + x"),
        (lambda s, x: np.maximum(s + x - 0.25, 0), "max(s + x - 1/4, 0)"),
        (lambda s, x: np.clip(s + x, -1, 2), "max(min(s + x, 2), -1)"),
        (lambda s, x: np.clip(0.9 * s + x / 3, 0, 1.5), "max(min(9/10 * s + 1/3 * x, 3/2), 0)"),
        (lambda s, x: np.clip(s, x - 1, x + 1), "max(x - 1, min(s, x + 1))"),
    ],
)
def test_a_step_of_a_state_and_an_item_is_found_with_simple_weights(step, written, seed):
    operands = np.random.default_rng(seed).uniform(-3, 3, (2000, 2))
    found = fit_max_min(np.float32(operands), np.float32(step(*operands.T)), seed=seed)
    assert str(found.expression(["s", "x"])) == written


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("step", "written"),
    [
        (
            lambda u, v, w, a, b: abs(a - b) + smallest(u, v, w),
            "max(a - b, b - a) + min(min(up, left), diagonal)",
        ),
        (
            lambda u, v, w, a, b: np.maximum(abs(a - b), smallest(u, v, w)),
            "max(max(a - b, b - a), min(min(up, left), diagonal))",
        ),
    ],
    ids=["time warping", "Frechet distance"],
)
def test_the_steps_of_tables_on_numbers_are_found(step, written, seed):
    a, b = np.float32(np.random.default_rng(seed).uniform(-2, 2, (2, 100, 8)))
    rows = table_rows(step, lambda i: np.inf * i, a, b)
    found = fit_max_min(rows[:, :-1], rows[:, -1], seed=seed)
    assert str(found.expression([*NEIGHBOURS, "a", "b"])) == written


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("pick", "gap", "scores", "written"),
    [
        (np.min, 1, 1 - np.eye(4), "min(min(up + 1, left + 1), diagonal + score)"),
        (np.max, 0, np.eye(4), "max(max(up, left), diagonal + score)"),
        (
            np.max,
            -2.5,
            np.random.default_rng(0).integers(-30, 60, (10, 10)) / 10,
            "max(max(up - 5/2, left - 5/2), diagonal + score)",
        ),
    ],
    ids=["edit distance", "common subsequence", "substitution table"],
)
def test_a_constant_may_depend_on_a_pair_of_symbols(pick, gap, scores, written, seed):
    def step(up, left, diagonal, a, b):
        return pick([up + gap, left + gap, diagonal + scores[a, b]], axis=0)

    a, b = np.random.default_rng(seed).integers(len(scores), size=(2, 200, 8))
    rows = table_rows(step, lambda i: gap * i, a, b)
    cases = np.int32(len(scores) * rows[:, 3] + rows[:, 4])
    found = fit_max_min(rows[:, :3], rows[:, -1], cases, seed)
    assert str(found.expression(NEIGHBOURS, lambda constants: "score")) == written
    (table,) = (form.constants for form in found.forms if len(form.constants) > 1)
    assert [float(score) for score in table] == scores.ravel().tolist()
    assert MaxMin.from_stored(*found.stored()) == found
    np.testing.assert_allclose(found(rows[:, :3], cases), rows[:, -1], atol=1e-5)


def test_a_limit_that_was_reached_once_is_found():
    operands = np.r_[np.random.default_rng(0).uniform(-3, 3, (1000, 2)), [[899.5, 2]]]
    targets = np.clip(operands.sum(axis=1), -1, 900)
    found = fit_max_min(operands, targets)
    assert str(found.expression(["s", "x"])) == "max(min(s + x, 900), -1)"
    assert fits(found, np.array([[900, 1], [900, 1]]), np.array([900, 901])).tolist() == [1, 0]


def test_decimals_that_are_no_simple_fractions_are_found_as_they_were_written():
    rng = np.random.default_rng(0)
    operands = np.float32(rng.uniform(-1, 1, (2000, 2)) * 10 ** rng.uniform(0, 5, (2000, 1)))
    targets = np.clip(operands @ [0.9999, 1] - 0.0001, -9000.1, 1234.56)
    weights = {
        float(weight)
        for form in fit_max_min(operands, np.float32(targets)).forms
        for weight in (*form.factors, *form.constants)
    }
    assert weights == {0, 0.9999, 1, -0.0001, -9000.1, 1234.56}


@pytest.mark.parametrize(
    "step", [np.multiply, np.hypot, lambda s, x: s + (x > 0), lambda s, x: (s + x) % 2]
)
def test_a_step_that_is_curved_or_jumps_is_not_fitted(step):
    operands = np.random.default_rng(0).uniform(-3, 3, (2000, 2))
    assert fit_max_min(operands, step(*operands.T)) is None
