"""Random shapes, masks and dtypes, through every fast path, against the NumPy formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import posjax
from posjax.layers.fast.chunked import fast_attention
from posjax.layers.formula import plain_attention
from posjax.layers.inputs import read_rules
from support import random_normal, random_variables, relative_distance

TOLERANCES = {"float32": 1e-5, "bfloat16": 0.05, "float16": 0.01}
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    yield
    jax.clear_caches()


@st.composite
def calls(draw, batch, heads, queries, nodes):
    """The keyword arguments of a layer with P of 3 features."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shapes = st.sampled_from(
        [
            None,
            (*batch, 1, 1, nodes),
            (queries, nodes),
            (*batch, heads, queries, nodes),
            (*batch, 1, queries, 1),
            (*batch, 1, 1, 1),
            (nodes,),
        ]
    )

    def positions(rows):
        return rng.normal(size=(*draw(st.sampled_from([(), batch])), rows, 3)).astype("f4")

    call = {"p": positions(nodes), "is_causal": draw(st.booleans())}
    if queries != nodes or draw(st.booleans()):
        call["p_query"] = positions(queries)
    if shape := draw(shapes):
        call["mask"] = (rng.random(shape) < 0.6).astype(draw(st.sampled_from(["?", "f4", "i4"])))
    if shape := draw(shapes):
        call["bias"] = np.where(rng.random(shape) < 0.8, rng.normal(size=shape), -np.inf)
    return call


def assert_agrees(module, x, call, formula):
    variables = random_variables(module, x, call["p"])
    arrays = {name: value for name, value in call.items() if name != "is_causal"}
    apply = jax.jit(module.apply, static_argnames="is_causal")
    actual = apply(variables, x, **arrays, is_causal=call["is_causal"])
    expected = formula(variables["params"])
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    atol = TOLERANCES[x.dtype.name] * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(np.float64(actual), expected, atol=atol)


@settings(seeded, max_examples=20)
@given(st.data(), st.sampled_from([(3,), (), (2, 3), (0,)]), st.sampled_from(list(TOLERANCES)))
def test_the_layer(data, batch, dtype):
    heads, nodes = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([7, 1]))
    call = data.draw(calls(batch, heads, data.draw(st.sampled_from([nodes, 1, 8])), nodes))
    x = random_normal(0, *batch, nodes, 4).astype(jnp.dtype(dtype))
    layer = posjax.PositionalAttention(heads, use_bias=data.draw(st.booleans()))
    assert_agrees(layer, x, call, lambda params: reference.layer(params, heads, x, **call))


@settings(seeded, max_examples=10)
@given(st.data(), st.sampled_from([(8,), (3, 4)]), st.sampled_from(list(TOLERANCES)))
def test_the_network_where_it_folds_itself(data, batch, dtype):
    simple = st.just({"p": random_normal(1, 5, 3), "is_causal": False})
    call = data.draw(calls(batch, 2, 5, 5) | simple)
    model = posjax.PositionalTransformer(
        num_layers=2,
        features=4,
        mlp_features=data.draw(st.sampled_from([4, 16, (3, 5)])),
        residual=data.draw(st.booleans()),
        use_bias=data.draw(st.booleans()),
    )
    x = random_normal(0, *batch, 5, 1).astype(jnp.dtype(dtype))
    assert_agrees(model, x, call, lambda params: reference.network(params, model, x, **call))


@settings(seeded, max_examples=5)
@given(calls((3,), 2, 70, 70), st.sampled_from([1.0, 10.0]))
def test_blocks_of_rows(call, scale):
    query, key = (
        scale * np.stack([p, -p], axis=-2) for p in (call.get("p_query", call["p"]), call["p"])
    )
    value, rules = random_normal(0, 3, 70, 2, 4), {n: call.get(n) for n in ("mask", "bias")}
    rules["is_causal"] = call["is_causal"]
    actual = fast_attention(query, key, value, read_rules((3, 2, 70, 70), **rules), None, 1)
    np.testing.assert_allclose(actual, reference.attention(query, key, value, **rules), atol=1e-3)


@pytest.mark.parametrize(("gap", "rate"), [(0, 0.0), (0, 0.5), (20, 0.0), (60, 0.0), (500, 0.5)])
def test_shared_weights_under_padding_even_where_all_visible_ones_underflow(gap, rate):
    query, key, value = (
        random_normal(k, *batch, 70, 2, 4) for k, batch in enumerate([(), (), (3,)])
    )
    mask = np.arange(70) >= np.array([0, 9, 70]).reshape(3, 1, 1, 1)
    bias = np.float32(gap * (np.arange(70) < 9))  # Nearly all the weight goes to padding.
    rules = read_rules((3, 2, 70, 70), mask, bias, is_causal=True)
    rules = rules.with_dropout(rate, jax.random.key(0), (3, 2), broadcast=True)
    actual, expected = _outputs_and_gradients(query, key, value, rules)
    for pair in zip(actual, expected, strict=True):
        assert relative_distance(*pair) < 1e-5
    if not rate:
        formula = reference.attention(query, key, value, mask=mask, bias=bias, is_causal=True)
        np.testing.assert_allclose(actual[0], formula, atol=1e-4)


@jax.jit
def _outputs_and_gradients(query, key, value, rules):
    def both(function, *settings):
        outputs, pull_back = jax.vjp(
            lambda *qkv: function(*qkv, rules, *settings), query, key, value
        )
        return outputs, *pull_back(random_normal(3, *value.shape))

    return both(fast_attention, None, 1), both(plain_attention, None)


@pytest.mark.parametrize(("batch", "nodes", "limit"), [(8, 4096, 1.5), (1, 32_768, 1)])
def test_long_gradients_take_little_memory(batch, nodes, limit):
    layer = posjax.PositionalAttention(4, qkv_features=64)
    x, p = (jax.ShapeDtypeStruct((*size, nodes, 64), jnp.float32) for size in ([batch], []))
    mask = jax.ShapeDtypeStruct((batch, 1, 1, nodes), bool)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x, p)
    gradient = jax.jit(jax.grad(lambda *args: layer.apply(*args, is_causal=True).sum()))
    lowered = gradient.lower(variables, x, p, mask)
    assert f"{nodes}x{nodes}" not in lowered.as_text()
    assert lowered.compile().memory_analysis().temp_size_in_bytes < limit * 2**30


def test_the_public_functions():
    query, key, value = (
        random_normal(0, 4, 2, 3),
        random_normal(1, 6, 2, 3),
        random_normal(2, 3, 6, 2, 2),
    )
    rules = {"mask": random_normal(3, 3, 1, 1, 6) > 0, "bias": random_normal(4, 4, 6)}
    expected = reference.attention(query, key, value, **rules)
    value[~rules["mask"][:, 0, 0]] = np.nan
    actual = jax.jit(posjax.positional_attention)(query, key, value, **rules)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    actual = jax.jit(posjax.positional_attention_weights)(query, key, **rules)
    np.testing.assert_allclose(actual, reference.weights(query, key, **rules), atol=1e-6)
    with pytest.raises(ValueError, match="needs dropout_rng"):
        posjax.positional_attention(query, key, value, dropout_rate=0.1)
    with pytest.raises(ValueError, match="expected query"):
        posjax.positional_attention(query[:, :1], key, value)
