"""Dropout, decoding and the other arguments that come from Flax's attention."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from support import ROOT, random_normal, random_variables

X, P = random_normal(0, 8, 5, 4), random_normal(1, 5, 3)
KEY = jax.random.key


def test_the_docs_have_every_argument_of_flaxs_layer():
    flax = nn.MultiHeadDotProductAttention
    names = {field.name for field in dataclasses.fields(flax)}
    names |= set(inspect.signature(flax.__call__).parameters)
    page = (ROOT / "docs" / "layers.md").read_text()
    first_column = " ".join(line.split("|")[1] for line in page.splitlines() if line[:1] == "|")
    assert {name for name in names if f"`{name}`" not in first_column} == {"self"}


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_zeroes_its_share_of_the_weights_and_scales_the_rest(broadcast):
    query, value = np.zeros((40, 2, 1)), np.broadcast_to(np.eye(40)[:, None], (3, 40, 2, 40))
    settings = {"dropout_rate": 0.25, "dropout_rng": KEY(0), "broadcast_dropout": broadcast}
    weights = np.asarray(posjax.positional_attention(query, query, value, **settings))
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 30], rtol=1e-6)
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (weights == weights[:1, :, :1]).all() == broadcast
    assert not (weights[:, 0] == weights[:, 1]).all()


def test_the_network_hands_dropout_down():
    model = posjax.PositionalTransformer(num_layers=1, features=4)
    variables = random_variables(model, X, P)
    dropping = model.clone(dropout_rate=0.5)

    @jax.jit
    def outputs(rng):
        trained = dropping.apply(variables, X, P, deterministic=False, rngs={"dropout": rng})
        return trained, dropping.apply(variables, X, P, deterministic=True)

    (first, evaluated), (second, _) = outputs(KEY(0)), outputs(KEY(1))
    np.testing.assert_allclose(evaluated, jax.jit(model.apply)(variables, X, P), atol=1e-6)
    assert not np.allclose(first, second)
    with pytest.raises(ValueError, match="deterministic"):
        jax.eval_shape(dropping.apply, variables, X, P)


@pytest.mark.parametrize(
    ("module", "p"),
    [
        (posjax.PositionalAttention(2, key_features=5), P),
        (posjax.PositionalTransformer(num_layers=2, features=4), random_normal(2, 8, 5, 3)),
    ],
)
def test_a_prompt_and_then_single_nodes_give_the_causal_outputs_also_after_nan_padding(module, p):
    real = np.arange(5) >= np.arange(8)[:, None] % 3
    x, mask = np.where(real[..., None], X, np.nan), real[:, None, None]
    decoder = module.clone(decode=True)
    variables = random_variables(module, X, P)
    cache = jax.jit(lambda: decoder.init(KEY(0), x, p)["cache"])()

    @jax.jit
    def step(cache, node):
        return decoder.apply(variables | {"cache": cache}, node, p, mask, mutable="cache")

    expected = jax.jit(lambda: module.apply(variables, X, p, mask, is_causal=True))()
    for nodes in slice(0, 3), slice(3, 4), slice(4, 5):
        output, updated = step(cache, x[:, nodes])
        cache, rows = updated["cache"], real[:, nodes]
        np.testing.assert_allclose(
            np.asarray(output)[rows], np.asarray(expected)[:, nodes][rows], atol=1e-5
        )
    assert np.isnan(step(cache, X[:, :1])[0]).all()  # The cache is full.


def test_the_cache_holds_values_only_and_names_its_misuse():
    layer = posjax.PositionalAttention(2, decode=True)
    variables = jax.jit(layer.init)(KEY(0), X, P)
    assert jax.tree.map(jnp.shape, variables["cache"]) == {
        "cached_value": (8, 5, 2, 2),
        "cache_index": (),
    }
    full = variables | {"cache": variables["cache"] | {"cache_index": np.int32(4)}}
    for given, x, p, message in [
        (variables, X[:2], P, "this cache takes"),
        (variables, X[:, :1], P[:1], "all 5 rows of p"),
        ({"params": variables["params"]}, X[:, :1], P, "no cache yet"),
        (full, X[:, :2], P, "no room for 2 more"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda a=(given, x, p): layer.apply(*a, mutable="cache")[0])


def test_each_initialiser_reaches_its_parameters():
    names = "kernel_init", "out_kernel_init", "bias_init", "out_bias_init"
    inits = {name: nn.initializers.constant(number) for number, name in enumerate(names, 1)}
    model = posjax.PositionalTransformer(num_layers=1, features=4, **inits)
    block = jax.jit(model.init)(KEY(0), X, P)["params"]["layer_0"]
    block = jax.tree.map(lambda array: np.unique(array).item(), block)
    assert block["attention"]["out"] == {"kernel": 2, "bias": 4}
    assert block["attention"]["key"] == block["out"] == {"kernel": 1, "bias": 3}
