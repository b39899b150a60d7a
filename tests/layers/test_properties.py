"""Random shapes, masks and dtypes, through every fast path, against the NumPy formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import posjax
from support import random_normal, random_variables

TOLERANCES = {"float32": 1e-5, "bfloat16": 0.05, "float16": 0.01}
seeded = settings(derandomize=True, database=None, deadline=None)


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


@settings(seeded, max_examples=12)
@given(st.data(), st.sampled_from([(3,), (), (2, 3), (0,)]), st.sampled_from(list(TOLERANCES)))
def test_the_layer(data, batch, dtype):
    heads, nodes = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([7, 1]))
    call = data.draw(calls(batch, heads, data.draw(st.sampled_from([nodes, 1, 8])), nodes))
    x = random_normal(0, *batch, nodes, 4).astype(jnp.dtype(dtype))
    layer = posjax.PositionalAttention(heads, use_bias=data.draw(st.booleans()))
    assert_agrees(layer, x, call, lambda params: reference.layer(params, heads, x, **call))


@settings(seeded, max_examples=6)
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
