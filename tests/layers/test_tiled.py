"""Tiled attention against the plain formula, with tiles so small that 40 nodes need nine."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AxisType

import posjax
from posjax.layers.fast import tiled
from posjax.layers.formula import plain_attention
from posjax.layers.inputs import read_rules
from support import random_normal, random_variables, relative_distance

N = 40
QUERY, KEY, VALUE = (
    random_normal(0, N, 2, 3),
    random_normal(1, N, 2, 3),
    random_normal(2, 4, N, 2, 4),
)
REAL = np.arange(N) >= np.array([0, 9, 17, N])[:, None]
PADDING = REAL[:, None, None]
PAIRS = random_normal(3, 4, 1, N, N) > 0
FLAX_PADDING, FLAX_CAUSAL = nn.make_attention_mask(REAL, REAL), nn.make_causal_mask(REAL)
ON_PADDING = np.float32(np.arange(N) < 9)
CASES = {
    "padding": {"mask": PADDING, "is_causal": True, "bias": 0 * ON_PADDING},
    "padding with most weight": {"mask": PADDING, "is_causal": True, "bias": 20 * ON_PADDING},
    "padding with all weight": {"mask": PADDING, "is_causal": True, "bias": 500 * ON_PADDING},
    "Flax's masks": {"mask": FLAX_PADDING * FLAX_CAUSAL},
    "any pairs": {"mask": PAIRS},
}
RARER = {
    "causal, with a bias": {"is_causal": True, "bias": random_normal(4, 2, N, N)},
    "a bias that swamps the logits": {"bias": np.where(PAIRS[0] & REAL[1, :, None], 0, -1e9)},
    "fewer queries for each example": {"query": random_normal(5, 4, 30, 2, 3), "mask": PADDING},
    "dropout": {"mask": PADDING, "dropout": 0.5},
    "dropout for each example": {"dropout": 0.5, "broadcast": False},
}
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(tiled._TILE_SIZES, "cpu", tiled.TileSize(1, 16))


def rules_of(query=QUERY, mask=None, bias=None, is_causal=False, dropout=0.0, broadcast=True):
    rules = read_rules((4, 2, query.shape[-3], N), mask, bias, is_causal)
    return rules.with_dropout(dropout, jax.random.key(0), (4, 2), broadcast)


@functools.partial(jax.jit, static_argnums=0)
def outputs_and_gradients(function, query, key, value, rules):
    def attend(query, key, value, bias):
        return function(query, key, value, rules.replace(bias=bias), None)

    outputs, pull_back = jax.vjp(attend, query, key, value, rules.bias)
    return outputs, *pull_back(jnp.cos(outputs))


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=SLOW) for name in RARER)])
def test_outputs_and_gradients_are_the_plain_formulas(name):
    case = (CASES | RARER)[name]
    arguments = case.get("query", QUERY), KEY, VALUE, rules_of(**case)
    actual = outputs_and_gradients(tiled.tiled_attention, *arguments)
    expected = outputs_and_gradients(plain_attention, *arguments)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert relative_distance(*pair) < 2e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_sharp_attention_is_numpys(dtype, tolerance):
    arrays = [
        array.astype(jnp.dtype(dtype)) for array in (30 * QUERY[:, :, :1], KEY[:, :, :1], VALUE)
    ]
    actual = posjax.positional_attention(*arrays, is_causal=True)
    assert actual.dtype == dtype
    expected = reference.attention(*arrays, is_causal=True)
    np.testing.assert_allclose(np.float64(actual), expected, atol=tolerance)


@SLOW
def test_forward_mode_and_second_derivatives():
    def derivatives(function):
        def loss(scales):
            query, key, value = scales[0] * QUERY, scales[1] * KEY, scales[2] * VALUE
            return (function(query, key, value, rules_of(), None) ** 2).sum()

        return jax.jit(lambda at: (jax.jacfwd(loss)(at), jax.hessian(loss)(at)))(np.ones(3, "f4"))

    actual, expected = derivatives(tiled.tiled_attention), derivatives(plain_attention)
    assert max(map(relative_distance, actual, expected)) < 1e-5


def test_a_long_prompt_after_earlier_nodes_is_decoded_in_tiles():
    layer, x, p = posjax.PositionalAttention(2, decode=True), VALUE[:, :, 0], KEY[:, 0]
    variables = random_variables(layer.clone(decode=False), x, p)

    @jax.jit
    def decode():
        cache = layer.apply(variables, x, p, mutable="cache")[1]
        cache = layer.apply(variables | cache, x[:, :3], p, mutable="cache")[1]
        return layer.apply(variables | cache, x[:, 3:], p, mutable="cache")[0]

    expected = reference.layer(variables["params"], 2, x, p, is_causal=True)
    np.testing.assert_allclose(decode(), expected[:, 3:], atol=1e-5)


@pytest.mark.parametrize("mask", [FLAX_PADDING, FLAX_CAUSAL, FLAX_PADDING * FLAX_CAUSAL, PAIRS])
def test_flaxs_masks_are_known_for_padding_and_causality(mask):
    shared, keys, queries, is_padding = rules_of(mask=mask).split_off_padding()
    assert shared.mask.shape == (1, 1, N, N)
    assert is_padding == (mask is not PAIRS) == np.array_equal(shared.mask & keys & queries, mask)


@pytest.mark.parametrize("causality", [{"is_causal": True}, {"mask": FLAX_CAUSAL[:1]}])
def test_tiles_above_the_diagonal_are_left_out(causality):
    # NaN would spread even through a weight of 0.
    value = np.where(np.arange(N)[:, None, None] < 32, VALUE, np.nan)
    mixed = posjax.positional_attention(QUERY, KEY, value, **causality)
    assert np.isfinite(mixed[:, :32]).all()


@pytest.mark.parametrize(
    "way",
    ["shard_map", *(pytest.param(way, marks=SLOW) for way in ("explicit mesh", "vmap", "export"))],
)
def test_the_gradient_under_a_transformation(way):
    def gradient(value):
        return jax.grad(lambda v: (posjax.positional_attention(QUERY, KEY, v) ** 2).sum())(value)

    by_example = jax.P("data")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))):
        sharded = jax.device_put(VALUE, by_example)
        if way == "explicit mesh":
            actual = jax.jit(gradient)(sharded)
        elif way == "shard_map":
            actual = jax.jit(jax.shard_map(gradient, out_specs=by_example))(sharded)
    if way == "vmap":
        actual = jax.jit(jax.vmap(gradient))(VALUE)
    elif way == "export":
        actual = jax.export.export(jax.jit(gradient), platforms=["cpu", "tpu"])(VALUE).call(VALUE)
    weights = reference.weights(QUERY, KEY)
    expected = 2 * np.einsum("hij,hik,bkhd->bjhd", weights, weights, VALUE)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@SLOW
def test_a_long_gradient_takes_little_memory(monkeypatch):
    monkeypatch.undo()
    layer, nodes = posjax.PositionalAttention(4, qkv_features=64), 32_768
    x, p = (jax.ShapeDtypeStruct((*size, nodes, 64), jnp.float32) for size in ([2], []))
    mask = jax.ShapeDtypeStruct((2, 1, 1, nodes), bool)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x, p)
    gradient = jax.jit(jax.grad(lambda *args: layer.apply(*args, is_causal=True).sum()))
    memory = gradient.lower(variables, x, p, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < nodes**2 / 2  # Less than half of one boolean matrix.
