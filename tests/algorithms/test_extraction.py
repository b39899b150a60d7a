"""Reading weights back as algorithms, and running those."""

import numpy as np
import pytest
from built_by_hand import (
    MAX,
    RIGHT,
    SUM,
    arithmetic,
    on_numbers,
    untrained,
    with_weights,
)

from posjax import theory
from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.networks.model import PartnerModel
from posjax.algorithms.symbolic.expressions import linear
from posjax.algorithms.wiring import FIRST, LAST, MIRROR, SAME
from posjax.tasks.registry import TASKS
from support import random_normal

KEEP, ADD, SMALLER, LARGER = (0, 0, 0), (0, 1, 0), (0, 0, -1), (-1, 1, 1)


@pytest.mark.parametrize("offset", [0, 0.4])
@pytest.mark.parametrize(
    ("wiring", "steps", "texts"),
    [
        ([LAST], (KEEP, SMALLER), ["state", "min(state, partner)"]),
        ([FIRST], (ADD, KEEP), ["state + partner", "state"]),
        (
            [SAME],
            ((-1 / 2, 1 / 3, 0), (0, 0, -1 / 2)),
            ["1/2 * state + 1/3 * partner", "min(state, 1/2 * state + 1/2 * partner)"],
        ),
    ],
)
def test_scales_duplicates_mirror_images_and_noise_fold_away(wiring, steps, texts, offset):
    algorithm = theory.extract(on_numbers(wiring, *steps, offset=offset))
    assert (list(algorithm.wiring), algorithm.start) == (wiring, X)
    assert list(map(str, algorithm.steps)) == texts


def test_sort_prints_as_pseudo_code_and_has_the_networks_wiring_at_any_length():
    predictor = on_numbers([MIRROR, SAME], SMALLER, LARGER)
    algorithm, x = theory.extract(predictor), random_normal(0, 5, 11)
    assert [line.partition("  #")[0] for line in str(algorithm).splitlines()] == [
        "state = x",
        "for top in 2, 4, 8, ...:",
        "    for size in top, top / 2, ..., 2:",
        "        if size == top: partner = the state of the other half's mirror image",
        "        else: partner = the state of the other half's same place",
        "        lower half: state = min(state, partner)",
        "        upper half: state = max(state, partner)",
        "return state",
    ]
    np.testing.assert_allclose(algorithm(x), predictor(x), atol=0.05)


def test_a_step_with_two_relus_keeps_both():
    predictor = on_numbers([LAST], KEEP, SMALLER, scale=1)
    weights = predictor.variables["params"]
    weights["upper_0"]["kernel"] = weights["upper_0"]["kernel"].at[:, 3].set([0, 2])
    weights["upper_out"]["kernel"] = weights["upper_out"]["kernel"].at[5].set(0.25)
    step = theory.extract(with_weights(predictor, weights)).steps[1]
    assert str(step) == "state - max(state - partner, 0) + 1/2 * max(partner, 0)"


@pytest.mark.parametrize("per_example", [False, True])
def test_a_partner_network_on_symbols_is_read_from_its_answers(per_example, monkeypatch):
    def predict(_model, _weights, strings, lengths=None):
        logits = np.eye(2)[np.cumsum(strings, axis=1) % 2]
        ends = strings.shape[1] if lengths is None else lengths
        return logits[np.arange(len(strings)), ends - 1] if per_example else logits

    monkeypatch.setattr(PartnerModel, "predict", predict)
    algorithm = theory.extract(untrained("parity", n=8, per_example=per_example))
    assert algorithm.transitions.tolist() == [[0, 1], [1, 0]]
    assert ("the last output" in theory.prove(algorithm, "parity").text) == per_example


@pytest.mark.parametrize(
    ("predictor", "cause"),
    [
        (lambda: on_numbers([LAST], KEEP, (0, 0.95, 0)), "upper half's step would not round"),
        (lambda: on_numbers([LAST], (0, 0, -0.05), ADD), "lower half's step would not round"),
        (lambda: on_numbers([LAST], KEEP, (np.nan, 0, 0)), "weights are not finite"),
        (
            lambda: untrained("maxsubarray", is_large=True, n=4),
            r"would not round.* state of \d+ numbers",
        ),
        (lambda: theory.exact_model("cumsum", 2), "only from one of"),
        (lambda: untrained("cummin").variables, "must be from fit or load"),
    ],
)
def test_what_is_no_clean_algorithm_is_refused_with_the_cause(predictor, cause):
    with pytest.raises(ValueError, match=cause):
        theory.extract(predictor())


@pytest.mark.parametrize(
    ("task", "seeds"), [("cummin", 10), pytest.param("parity", 1, marks=pytest.mark.slow)]
)
def test_an_untrained_model_is_never_proved(task, seeds):
    def outcome(seed):
        try:
            algorithm = theory.extract(untrained(task, seed))
        except ValueError as refusal:
            return str(refusal)
        return str(theory.prove(algorithm, task))

    for text in map(outcome, range(seeds)):
        assert text.startswith(("no algorithm can be read", "Refuted"))


def test_a_step_need_round_only_on_the_inputs_that_are_given():
    predictor = on_numbers([LAST], KEEP, (0, 1, 0.05))
    with pytest.raises(ValueError, match="would not round"):
        theory.extract(predictor)
    falling = -np.sort(-random_normal(0, 100, 2))
    assert theory.extract(predictor, falling).steps == (STATE, SUM)
    with pytest.raises(ValueError, match="2 values or more"):
        theory.extract(predictor, [[1.0]])


@pytest.mark.parametrize("task", RIGHT)
@pytest.mark.parametrize("n", [1, 2, 13, 1000])
def test_an_algorithm_runs_at_any_length(task, n):
    x = TASKS[task].draw(np.random.default_rng(n), 3, n)
    np.testing.assert_allclose(RIGHT[task](np.float64(x)), TASKS[task].evaluate(x), atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("task", ["cummin", "sort"])
def test_a_comparison_returns_one_of_its_inputs_bit_for_bit(task, dtype):
    rng = np.random.default_rng(0)
    x = dtype(rng.normal(size=777) * 10.0 ** rng.integers(-30, 30, 777))
    assert RIGHT[task](x).tobytes() == TASKS[task].function(x).tobytes()


@pytest.mark.parametrize(
    ("task", "values", "cause"),
    [
        ("sort", [], "at least one value"),
        ("sort", 3, "at least one value"),
        ("sort", [1, np.nan], "must be finite"),
        ("sort", ["a"], "real numbers"),
        ("sort", [2**53 + 1], "too large"),
        ("parity", [0, 2], "from 0 to 1, got 2"),
        ("parity", [0, -1], "got -1"),
        ("parity", [0.5], "got 0.5"),
    ],
)
def test_an_algorithm_refuses_what_it_cannot_take(task, values, cause):
    with pytest.raises(ValueError, match=cause):
        RIGHT[task](values)


WITH_CONSTANTS = arithmetic(
    [FIRST], linear((2, PARTNER), constant=3), linear(constant=-1), linear((-1, X), constant=1)
)


@pytest.mark.parametrize(
    "algorithm",
    [*RIGHT.values(), WITH_CONSTANTS, arithmetic([FIRST], MAX, MAX)],
    ids=[*RIGHT, "constants", "maximum"],
)
@pytest.mark.parametrize("n", [1, 6, 8])
def test_the_protocol_is_the_algorithm(algorithm, n):
    x = np.random.default_rng(n).integers(2, size=(20, n))
    x = x if algorithm.num_symbols else np.float64(random_normal(n, 20, n))
    np.testing.assert_allclose(theory.interpret(algorithm.protocol(n), x), algorithm(x), atol=1e-12)


@pytest.mark.parametrize(
    ("task", "x"), [("sort", [1e9, -2]), ("cycle_navigation", [0, 0]), ("maxsubarray", [-3, -2])]
)
def test_the_protocol_compiles_back_to_exact_weights(task, x):
    compiled = theory.compile_protocol(RIGHT[task].protocol(2))
    assert compiled(x).tolist() == TASKS[task].evaluate(np.array([x]))[0].tolist()
