import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from support import config_of, tiny_fit

EQUIVARIANT, INVARIANT = "equivariant", "invariant"
running_maximum = np.maximum.accumulate


def built_in(task, **choices):
    few = {} if isinstance(task, tuple) else {"train_samples": 300}
    return config_of(task, **few | choices).model.built_in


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


def digits(rng, count, n):
    return rng.integers(10, size=(count, n))


def latitudes(rng, count, n):
    return rng.uniform(48.845, 48.855, (count, n))


def amounts_and_rates(rng, count, n):
    return rng.uniform(0, [1000, 0.2], (count, n, 2))


def heavy_tails(rng, count, n):
    return rng.lognormal(0, 4, (count, n))


def on_a_log_scale(outputs, targets):
    return (jnp.exp(outputs) - targets) ** 2


@pytest.mark.parametrize(
    ("function", "options", "scale", "shift"),
    [
        (np.max, {"sampler": digits, "num_classes": 10}, None, None),
        (np.max, {"sampler": digits}, EQUIVARIANT, EQUIVARIANT),
        (np.max, {"sampler": digits, "loss": on_a_log_scale}, None, None),
        (np.ptp, {"sampler": latitudes}, EQUIVARIANT, INVARIANT),
        (lambda x: min(np.ptp(x), 100), {"sampler": latitudes}, None, INVARIANT),
        (lambda x: x[:, 0] * x[:, 1], {"sampler": amounts_and_rates}, None, None),
        (np.min, {"sampler": heavy_tails}, EQUIVARIANT, None),
        (lambda x: 1e9 + np.tanh(x), {}, None, None),
        (lambda x: [1e9 * x.sum(), np.tanh(x[0])], {"per_example": True}, None, None),
        (lambda x: x.max() > 1e12, {"num_classes": 2}, None, None),
    ],
)
def test_only_what_the_model_can_represent_is_built_in(function, options, scale, shift):
    assert built_in(posjax.Task.from_function(function, **options)) == (scale, shift)


def test_a_rare_event_in_the_training_lists_counts():
    def sorted_unless_rare(values):
        return np.sort(values) * (values.sum() != 15)

    for task in (
        posjax.Task.from_function(lambda x: x.sum() == 15, sampler=digits, num_classes=2),
        posjax.Task.from_function(sorted_unless_rare, sampler=digits),
    ):
        assert built_in(task, train_samples=5000) == (None, None)


@dataclasses.dataclass
class RandomSampler:
    """Has a random offset, unit, distribution and mix of columns."""

    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.features = () if rng.random() < 0.6 else (2,)
        columns = [(), self.features, (4, *self.features)][rng.integers(3)]
        self.unit = 10 ** rng.uniform(-6, 6, columns)
        self.offset = rng.choice([0, 1, -1]) * 10 ** rng.uniform(0, 7, columns) * self.unit
        self.distribution = rng.integers(4)

    def __call__(self, rng, count, n):
        shape = count, n, *self.features
        draws = rng.random(shape), rng.normal(size=shape), rng.lognormal(0, 4, shape)
        return self.offset + self.unit * [*draws, rng.integers(10, size=shape)][self.distribution]


def functions_with_known_laws(lists):
    """Returns (function, options, scale, shift), with constants that suit these lists."""
    rare, spread = np.quantile(lists.max(axis=1), 0.99), np.median(np.ptp(lists, axis=1))
    return [
        (np.min, {}, EQUIVARIANT, EQUIVARIANT),
        (np.ptp, {}, EQUIVARIANT, INVARIANT),
        (np.sum, {}, EQUIVARIANT, None),
        (np.var, {}, None, INVARIANT),
        (lambda x: x.max() + spread, {}, None, EQUIVARIANT),
        (lambda x: x.flat[0] * x.flat[-1], {}, None, None),
        (lambda x: min(np.ptp(x), 1000 * spread), {}, None, INVARIANT),
        (lambda x: [x.sum(), np.ptp(x) > spread], {"per_example": True}, None, None),
        (np.argmax, {"num_classes": 8}, INVARIANT, INVARIANT),
        (lambda x: x.max() >= rare, {"num_classes": 2}, None, None),
        (lambda x: np.ptp(x) > spread, {"num_classes": 2}, None, INVARIANT),
    ]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))]
)
def test_no_sampler_shows_a_law_that_the_function_lacks(seed):
    sampler, kept = RandomSampler(seed), set()
    lists = sampler(np.random.default_rng(seed), 500, 4).reshape(500, -1)
    for index, (function, options, *laws) in enumerate(functions_with_known_laws(lists)):
        task = posjax.Task.from_function(function, sampler=sampler, **options)
        found = task.with_settings(task.facts({"n": 4}) | {"n": 4, "train_samples": 300})
        for law, true in zip(found.find_symmetries(), laws, strict=True):
            assert law in (None, true), index
            kept.add(law)
    assert EQUIVARIANT in kept  # It does not pass by finding nothing.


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
