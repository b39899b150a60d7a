"""The public looped modules, against plain loops."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import posjax
from support import random_normal, random_variables


def plain_loop(params, items, semiring):
    """`items` are features [n, features], in which the weights are linear."""
    total, times, one = (np.max, np.add, 0) if semiring == "max_plus" else (np.sum, np.multiply, 1)
    states = [total(params["first"] @ items[0], axis=1)]
    for item in items[1:]:
        states.append(total(times(params["step"] @ item, np.r_[states[-1], one, one]), axis=1))
    return np.array(states) @ params["readout"][:-1] + params["readout"][-1]


@pytest.mark.parametrize(("semiring", "num_symbols"), [("max_plus", None), ("plus_times", 3)])
def test_a_semiring_scan_is_its_recurrence(semiring, num_symbols):
    scan, x = posjax.SemiringScan(3, 2, semiring, num_symbols), random_normal(0, 2, 11, 2)
    items = np.concatenate([x, np.ones((2, 11, 1))], axis=-1)
    if num_symbols:
        items = np.eye(3)[x := items.argmax(axis=-1)]
    variables = jax.device_get(random_variables(scan, x))
    expected = [plain_loop(variables["params"], row, semiring) for row in items]
    np.testing.assert_allclose(jax.jit(scan.apply)(variables, x), expected, rtol=1e-4, atol=1e-5)


def test_an_automaton_scan_follows_its_table_and_gives_nan_from_an_unknown_symbol_on():
    transitions = np.random.default_rng(0).integers(5, size=(5, 3))
    variables = {"params": {"transitions": transitions, "outputs": np.arange(5.0)[:, None]}}
    string, states = [2, 0, 1, 1, 0, 2, 2, 3, 0], [0]
    for symbol in string[:-2]:
        states.append(transitions[states[-1], symbol])
    outputs = jax.jit(posjax.AutomatonScan(5, 3).apply)(variables, np.array(string))
    np.testing.assert_array_equal(outputs[:, 0], [*states[1:], np.nan, np.nan])


def test_a_partner_transformers_soft_attention_trains_its_tables_and_hardens():
    model, x = posjax.PartnerTransformer(inner_loop=True), random_normal(0, 2, 4, 1)
    variables = random_variables(model, x)
    soft = jax.jit(jax.value_and_grad(lambda v, sharpness: model.apply(v, x, sharpness).sum()))
    assert np.abs(soft(variables, 1.0)[1]["params"]["network"]["tables"]).max() > 1e-4
    hard = jax.jit(model.apply)(variables, x).sum()
    np.testing.assert_allclose(soft(variables, 1e4)[0], hard, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "x", "cause"),
    [
        (posjax.SemiringScan(2), np.ones(3), r"shape \[..., n, features\]"),
        (posjax.SemiringScan(2, semiring="min"), np.ones((3, 1)), "must be one of"),
        (posjax.AutomatonScan(2, 2), np.ones(0, int), "n at least 1"),
        (posjax.PartnerTransformer(), np.ones(3), r"shape \[..., n, features\]"),
    ],
)
def test_bad_input_is_named(module, x, cause):
    with pytest.raises(ValueError, match=cause):
        module.init(jax.random.key(0), x)


@pytest.mark.parametrize(
    ("name", "sizes", "twins_sizes", "options", "x"),
    [
        ("SemiringScan", [2], [2], {"semiring": "plus_times"}, random_normal(0, 2, 5, 1)),
        ("AutomatonScan", [1, 3], [1, 3], {"out_features": 2}, np.array([2, 0, 1])),
        ("PartnerTransformer", [], [2], {"mlp_features": [3]}, random_normal(0, 3, 2)),
    ],
)
def test_an_nnx_twin_takes_the_same_weights_and_can_be_trained(
    name, sizes, twins_sizes, options, x
):
    module = getattr(posjax, name)(*sizes, **options)
    twin = getattr(posjax.nnx, name)(*twins_sizes, **options, rngs=nnx.Rngs(0))
    posjax.nnx.load_linen_variables(twin, variables := random_variables(module, x))
    theirs = jax.jit(jax.value_and_grad(lambda v: (module.apply(v, x) ** 2).sum()))(variables)
    ours = nnx.jit(nnx.value_and_grad(lambda twin: (twin(x) ** 2).sum()))(twin)
    assert ours[0] > 0
    chex.assert_trees_all_close((ours[0], {"params": nnx.to_pure_dict(ours[1])}), theirs, rtol=1e-5)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_on_an_accelerator_a_recurrence_is_as_accurate_as_its_loop(factor, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    step = np.float32([[[0, factor], [1, 0], [0, 0]]])
    params = {"first": step[:, 1:], "step": step, "readout": np.float32([[1], [0]])}
    x = np.float32([1] + [1 - factor] * 99)[:, None]
    outputs = jax.jit(posjax.SemiringScan(1, semiring="plus_times").apply)({"params": params}, x)
    np.testing.assert_allclose(outputs, 1, rtol=1e-6)
