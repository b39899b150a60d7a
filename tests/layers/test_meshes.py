"""Partitioned parameters and sharded inputs give the same results as a single device."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import posjax
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 8, 4, 4), random_normal(1, 4, 2)
LENGTHS = np.array([1, 2, 3, 4, 4, 3, 2, 1])
MASK = np.arange(4) < LENGTHS.reshape(8, 1, 1, 1)
AXES = ("data", "model")
BOXED = {"kernel_init": nn.with_partitioning(nn.initializers.lecun_normal(), AXES)}
NETWORK = posjax.PositionalTransformer(num_layers=1, features=4, out_features=2, **BOXED)
CASES = {
    "layer": (posjax.PositionalAttention(2, qkv_features=2, **BOXED), {"p": P, "mask": MASK}),
    "block": (posjax.TransformerBlock(attention="hybrid", residual=True, **BOXED), {"p": X}),
    "folded network": (NETWORK, {"p": P}),
    "looped": (posjax.LoopedTransformer(2, 2, 1, 2, **BOXED), {"lengths": LENGTHS}),
    "bitwise": (posjax.BitwiseAttention(2, **BOXED), {"lengths": LENGTHS}),
}
both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(kind):
    return jax.set_mesh(jax.make_mesh((2, 2), AXES, axis_types=(kind, kind)))


def by_example(tree):
    return jax.tree.map(lambda a: jax.device_put(a, jax.P("data" if len(a) == 8 else None)), tree)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("folded network", AxisType.Auto), *((name, AxisType.Explicit) for name in CASES)],
    ids=str,
)
def test_outputs_and_gradients(name, kind):
    module, keywords = CASES[name]
    shapes = jax.eval_shape(module.init, jax.random.key(0), X, **keywords)
    variables = jax.tree.map(lambda leaf: random_normal(leaf.size, *leaf.shape) / 2, shapes)

    @jax.jit
    def run(variables, x, keywords):
        outputs, pull_back = jax.vjp(lambda v: module.apply(v, x, **keywords), variables)
        return outputs, pull_back(outputs)

    expected = run(nn.unbox(variables), X, keywords)
    with mesh_of(kind):
        variables = jax.device_put(variables, nn.get_partition_spec(variables))
        actual = run(variables, *by_example((X, keywords)))
    assert relative_distance(jax.device_get(actual), expected) < 1e-5
    assert kind == AxisType.Auto or actual[0].sharding.spec[0] == "data"


@both_kinds
def test_parameters_start_partitioned(kind):
    positions = posjax.LearnedPositions(4, 2, embedding_init=BOXED["kernel_init"])
    init = nnx.with_partitioning(nn.initializers.ones, AXES)
    with mesh_of(kind):
        table = jax.jit(positions.init)(jax.random.key(0))["params"]["table"]
        table = jax.jit(nn.unbox)(table)
        layer = posjax.nnx.PositionalAttention(4, 2, 2, kernel_init=init, rngs=nnx.Rngs(0))
        output = nnx.jit(lambda layer, x, p: layer(x, p))(layer, by_example(X), table)
        assert table.sharding.spec == layer.value.kernel[...].sharding.spec == jax.P(*AXES)
    assert np.isfinite(output).all()


def test_decoding_on_an_explicit_mesh():
    layer = posjax.PositionalAttention(2, decode=True)
    variables = random_variables(layer.clone(decode=False), X, P)

    @jax.jit
    def decode(x, p, mask):
        def step(cache, node):
            return layer.apply(variables | cache, node[:, None], p, mask, mutable="cache")[::-1]

        cache = layer.apply(variables, x, p, mutable="cache")[1]
        return jax.lax.scan(step, cache, x.swapaxes(0, 1))[1]

    inputs = X, X[..., :2], MASK
    with mesh_of(AxisType.Explicit):
        actual = decode(*by_example(inputs))
    np.testing.assert_allclose(actual, decode(*inputs), atol=1e-5)


def test_the_looped_models_methods_take_partitioned_parameters():
    model, _ = CASES["looped"]
    boxed = random_variables(model, X)
    weights = jax.jit(lambda variables: model.apply(variables, 2, method="attention_weights"))
    with mesh_of(AxisType.Explicit):
        actual = weights(jax.device_put(boxed, nn.get_partition_spec(boxed)))
    np.testing.assert_allclose(actual, weights(nn.unbox(boxed)), rtol=1e-6)


def test_rope_runs_within_shard_map():
    model = posjax.PositionalTransformer(num_layers=1, features=8, attention="rope")
    x, p = random_normal(0, 8, 5, 2), np.eye(5, dtype=np.float32)
    apply = functools.partial(model.apply, random_variables(model, x, p), p=p)
    expected = jax.jit(apply)(x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        mapped = jax.shard_map(apply, in_specs=jax.P("data"), out_specs=jax.P("data"))
        outputs = jax.jit(mapped)(jax.device_put(x, jax.P("data")))
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
