import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import posjax
from posjax.layers.looped.bitwise import Tables, attend_by_bits, dense_weights
from support import random_normal, random_variables

SMALL = {"features": 4, "num_heads": 2, "mlp_features": (8,)}


def random_tables():
    return Tables(*(np.asarray(jax.nn.softmax(random_normal(k, 2, 2, k))) for k in (3, 2)))


def weights_by_definition(tables, level, num_nodes):
    weights = np.zeros((2, num_nodes, num_nodes))
    for i, j in itertools.product(range(num_nodes), repeat=2):
        if i >> level + 1 == j >> level + 1:
            weights[:, i, j] = tables.at_level[:, i >> level & 1, j >> level & 1]
            for bit in range(level):
                weights[:, i, j] *= tables.below[:, i >> bit & 1, j >> bit & 1]
    return weights


@pytest.mark.parametrize("num_bits", [1, 3, 6])
def test_the_product_form_is_the_dense_matrix(num_bits):
    tables, x = random_tables(), random_normal(0, 2**num_bits, 3)
    product, dense = jax.jit(attend_by_bits), jax.jit(dense_weights, static_argnums=2)
    for level in range(num_bits):
        expected = weights_by_definition(tables, level, len(x))
        np.testing.assert_allclose(product(tables, level, x), expected @ x, atol=1e-5)
        with_scratch = np.asarray(dense(tables, level, len(x)))
        np.testing.assert_allclose(with_scratch[:, :-1, :-1], expected, atol=1e-6)
        np.testing.assert_allclose(with_scratch[:, 0, -1], tables.at_level[:, 0, 2], atol=1e-6)


def test_no_parameter_depends_on_the_length_and_nothing_is_n_by_n():
    model = posjax.LoopedTransformer(**SMALL, inner_loop=True)
    one, long = (jax.ShapeDtypeStruct((n, 1), jnp.float32) for n in (1, 4096))
    variables = jax.eval_shape(model.init, jax.random.key(0), one)
    assert variables == jax.eval_shape(model.init, jax.random.key(0), long)
    memory = jax.jit(model.apply).lower(variables, long).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 4096 * 4096 / 4


@pytest.mark.parametrize("inner_loop", [False, True])
def test_each_level_gives_the_outputs_of_shorter_lists(inner_loop):
    model = posjax.LoopedTransformer(**SMALL, inner_loop=inner_loop)
    x = random_normal(0, 3, 8, 1)
    variables = random_variables(model, x)
    apply = jax.jit(model.apply, static_argnames="every_level")
    by_level = apply(variables, x, every_level=True)
    for level in range(4):
        alone = apply(variables, x.reshape(3, -1, 2**level, 1))
        np.testing.assert_allclose(by_level[:, level], alone.reshape(x.shape), atol=1e-4)


def test_it_takes_any_batch_and_length_and_is_scale_equivariant():
    model = posjax.LoopedTransformer(**SMALL, use_bias=False, out_features=2)
    x = random_normal(0, 5, 3)
    variables, apply = random_variables(model, x), jax.jit(model.apply)
    batched = apply(variables, np.stack([x, 1000 * x])[None])
    assert batched.shape == (1, 2, 5, 2)
    np.testing.assert_allclose(batched[0, 1] / 1000, apply(variables, x), atol=1e-4)
    assert jax.eval_shape(apply, variables, x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="at least one node"):
        apply(variables, x[:0])


@pytest.mark.parametrize("inner_loop", [False, True])
def test_with_lengths_each_list_gets_what_it_gets_alone(inner_loop):
    model = posjax.LoopedTransformer(**SMALL, inner_loop=inner_loop)
    x, lengths = random_normal(0, 4, 5, 1), np.array([0, 1, 3, 5])
    variables, apply = random_variables(model, x), jax.jit(model.apply)
    padded = np.where(np.arange(5)[:, None] < lengths[:, None, None], x, np.nan)
    outputs = np.asarray(apply(variables, padded, lengths=lengths))
    for nodes, output, length in zip(x, outputs, lengths, strict=True):
        assert not output[length:].any()
        if length:
            np.testing.assert_allclose(output[:length], apply(variables, nodes[:length]), atol=1e-5)
    assert np.isnan(apply(variables, x, lengths=lengths + 1)).all()
    for wrong, message in [(lengths + 1, "between 0 and 5"), (lengths / 2, "must be integers")]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda wrong=wrong: model.apply(variables, x, lengths=wrong))


@pytest.mark.parametrize(
    "model", [posjax.LoopedTransformer(mlp_features=np.int64(8)), posjax.BitwiseAttention(1)]
)
@pytest.mark.parametrize("nodes", [4, 40])
def test_an_empty_batch_and_numpys_integers(model, nodes):
    x = np.ones((0, nodes, 1), np.float32)
    assert jax.eval_shape(model.init_with_output, jax.random.key(0), x)[0].shape == x.shape


def test_the_attention_as_a_layer_of_its_own():
    layer, x, lengths = posjax.BitwiseAttention(2), random_normal(0, 2, 20, 4), np.array([20, 13])
    variables = random_variables(layer, x)
    params = variables["params"]
    scores = (np.exp(4 * params[name].reshape(2, 2, -1)) for name in Tables._fields)
    tables = Tables(*(score / score.sum(axis=-1, keepdims=True) for score in scores))
    real = np.arange(20)[:, None] < lengths[:, None, None]
    values = (real * reference.dense(params["value"], x)).reshape(2, 20, 2, 2)
    padded, apply = np.where(real, x, np.nan), jax.jit(layer.apply)
    for level, bit in [(0, 0), (3, 3), (None, 4)]:
        mixed = np.einsum("hij,bjhd->bihd", weights_by_definition(tables, bit, 20), values)
        expected = reference.dense(params["out"], mixed.reshape(x.shape))
        np.testing.assert_allclose(
            apply(variables, padded, level, lengths=lengths), expected, atol=1e-5
        )
    assert np.isnan(apply(variables, padded, 5, lengths=lengths)).all()
    with pytest.raises(ValueError, match="from 0 to 4"):
        jax.eval_shape(lambda: layer.apply(variables, x, 5))
