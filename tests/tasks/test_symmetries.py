import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from support import config_of, tiny_fit

EQUIVARIANT, INVARIANT = "equivariant", "invariant"
running_maximum = np.maximum.accumulate


def built_in(task, **choices):
    return config_of(task, **choices).model.built_in


def clipped_sum(values):
    return np.clip(values.cumsum(), -1, 0.5)


def second_largest_or_zero(values):
    return np.sort(values)[-2] if len(values) > 1 else 0


def whole_numbers(rng, count, n):
    return rng.integers(5, size=(count, n))


@pytest.mark.parametrize(
    ("task", "scale", "shift"),
    [
        ("sort", EQUIVARIANT, EQUIVARIANT),
        ("cummin", EQUIVARIANT, EQUIVARIANT),
        ("cummedian", EQUIVARIANT, EQUIVARIANT),
        ("cumsum", EQUIVARIANT, None),
        ("maxsubarray", EQUIVARIANT, None),
        ("parity", None, None),
        (running_maximum, EQUIVARIANT, EQUIVARIANT),
        (jnp.sort, EQUIVARIANT, EQUIVARIANT),
        (np.std, EQUIVARIANT, INVARIANT),
        (np.argsort, INVARIANT, INVARIANT),
        (np.sign, INVARIANT, None),
        (lambda x: x + 1, None, EQUIVARIANT),
        (clipped_sum, None, None),
        (np.square, None, None),
        (lambda x: np.minimum(running_maximum(x), 1e6), None, None),
        (lambda x: np.where(np.ptp(x) < 1e-6, x, np.sort(x)), None, EQUIVARIANT),
        (
            lambda x: x * (np.floor(np.log2(np.abs(x).max())) > np.log2(np.abs(x).max()) - 0.5),
            None,
            None,
        ),
        (posjax.Task.from_function(np.argmax, num_classes=8), INVARIANT, INVARIANT),
        (posjax.Task.from_function(lambda x: np.arange(5)[x], sampler=whole_numbers), None, None),
        ((np.ones((20, 8)), np.ones((20, 8))), None, None),
    ],
)
def test_what_holds_at_every_size_is_found(task, scale, shift):
    assert built_in(task) == (scale, shift)


def test_the_shortest_lists_count_only_if_the_model_takes_them():
    assert built_in(second_largest_or_zero) == (EQUIVARIANT, EQUIVARIANT)
    assert built_in(second_largest_or_zero, variable_length=True) == (EQUIVARIANT, None)


def test_a_function_with_no_symmetry_never_meets_extreme_values():
    seen = []
    built_in(lambda x: seen.append(np.abs(x).max()) or clipped_sum(x))
    assert 2 < max(seen) < 1e4


def test_a_declaration_stands_where_only_extreme_values_break_it():
    def guarded(values):
        return values**3 / ((values**2).sum() + 1e-12)

    assert built_in(guarded) == (None, None)
    assert built_in(posjax.scale_equivariant(guarded)) == (EQUIVARIANT, None)


def test_who_gets_them():
    assert built_in("sort", model="normalized") == (EQUIVARIANT, EQUIVARIANT)
    assert built_in(running_maximum, model="looped") == (EQUIVARIANT, None)
    assert not config_of(running_maximum, model="looped").model.use_bias
    for plain in ({"model": "standard"}, {"preset": "paper"}, {"symmetries": False}):
        model = config_of(posjax.scale_equivariant(np.sort), **plain).model
        assert model.built_in == (None, None)
        assert model.use_bias


@pytest.mark.parametrize(
    "choices", [{}, {"use_bias": True}, {"model": "normalized"}, {"variable_length": True}]
)
def test_the_model_has_them_exactly(choices):
    predictor = tiny_fit(running_maximum, steps=20, **choices)
    values = np.array([0.5, -1, 2][: 2 if predictor.variable_length else 3])
    answer = predictor(values)
    assert np.ptp(answer) > 1e-3
    np.testing.assert_allclose(predictor(values + 10_000), answer + 10_000, atol=2e-3)
    np.testing.assert_allclose(predictor(values * 1e-20), answer * 1e-20, rtol=1e-4)
    np.testing.assert_array_equal(predictor(np.full_like(values, 7)), 7)
    assert np.isfinite(jax.grad(lambda x: predictor(x).sum())(np.zeros_like(values))).all()


def test_classes_do_not_depend_on_the_unit_and_it_says_so(capsys, tmp_path):
    task = posjax.Task.from_function(np.argmax, num_classes=3)
    tiny_fit(task, steps=300, progress=True, workdir=tmp_path)
    assert "f(c x) = f(x) and f(x + b) = f(x)," in capsys.readouterr().err
    predictor, lists = posjax.load(tmp_path), np.random.default_rng(0).normal(size=(200, 3))
    np.testing.assert_allclose(predictor(1e-5 * (lists + 3)), predictor(lists), atol=1e-3)
    assert (predictor(1e-5 * lists).argmax(axis=1) == lists.argmax(axis=1)).mean() > 0.9


def test_fine_tuning_keeps_only_the_symmetries_that_both_tasks_have():
    def tuned(task, source, **choices):
        config = tiny_fit(task, init_from=source, steps=0, **choices).results["config"]
        return config["scale_symmetry"], config["shift_symmetry"], config["use_bias"]

    of_minima, of_sums = (tiny_fit(task, steps=0) for task in ("cummin", "cumsum"))
    assert tuned("sort", of_minima) == (EQUIVARIANT, EQUIVARIANT, False)
    assert tuned("cumsum", of_minima) == tuned("cummin", of_sums) == (EQUIVARIANT, None, False)
    assert tuned(clipped_sum, of_minima) == (None, None, True)
