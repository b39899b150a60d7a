import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from posjax import PositionalAttention, PositionalTransformer, TransformerBlock
from posjax.layers.attention import ATTENTION_TYPES
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 3, 5, 8), random_normal(1, 5, 4)
CAUSAL = np.tril(np.ones((5, 5), bool))
every_attention = pytest.mark.parametrize("attention", ATTENTION_TYPES)


def run_layer(attention, x, mask=None):
    """Returns the output and the sown weights. Every call uses the same parameters."""
    layer = ATTENTION_TYPES[attention](num_heads=2)
    apply = jax.jit(layer.apply, static_argnames="mutable")
    output, state = apply(random_variables(layer, X, P), x, P, mask, mutable="intermediates")
    return output, state["intermediates"]["attention_weights"][0]


def test_the_layer_is_the_papers_formula():
    layer = PositionalAttention(num_heads=2)
    variables = random_variables(layer, X, P)

    def dense(name, inputs):
        return inputs @ variables["params"][name]["kernel"] + variables["params"][name]["bias"]

    heads = []
    for columns in (slice(0, 4), slice(4, 8)):
        scores = np.exp(dense("query", P)[:, columns] @ dense("key", P)[:, columns].T / 2)
        heads.append(scores / scores.sum(axis=1, keepdims=True) @ dense("value", X)[..., columns])
    expected = dense("out", np.concatenate(heads, axis=-1))
    np.testing.assert_allclose(layer.apply(variables, X, P), expected, atol=1e-5)


def test_positional_weights_do_not_change_with_x_and_are_shared_by_the_batch():
    _, weights = run_layer("positional", X)
    assert weights.shape == (2, 5, 5)
    np.testing.assert_array_equal(run_layer("positional", 100 * X + 3)[1], weights)


@pytest.mark.parametrize("attention", ["standard", "rope", "hybrid"])
def test_baseline_weights_do_change_with_x(attention):
    assert np.abs(run_layer(attention, X)[1] - run_layer(attention, 2 * X)[1]).max() > 0.05


def test_rope_changes_the_output():
    assert relative_distance(run_layer("rope", X)[0], run_layer("standard", X)[0]) > 0.05


@every_attention
def test_any_batch_dimensions_none_included(attention):
    batched, _ = run_layer(attention, X)
    np.testing.assert_allclose(run_layer(attention, X[1])[0], batched[1], atol=1e-5)
    np.testing.assert_allclose(run_layer(attention, X[:, None])[0], batched[:, None], atol=1e-5)


@every_attention
def test_a_causal_mask_hides_the_future(attention):
    changed = X.copy()
    changed[:, 3:] += 5
    before, after = (run_layer(attention, x, CAUSAL)[0] for x in (X, changed))
    np.testing.assert_array_equal(before[:, :3], after[:, :3])
    assert not np.allclose(before[:, 3:], after[:, 3:])


def test_a_padding_mask_equals_a_shorter_input():
    layer = PositionalAttention(num_heads=2)
    variables = random_variables(layer, X, P)
    lengths = np.array([2, 5, 3])
    padded = layer.apply(variables, X, P, (np.arange(5) < lengths[:, None])[:, None, None, :])
    for x, output, length in zip(X, padded, lengths, strict=True):
        alone = layer.apply(variables, x[:length], P[:length])
        np.testing.assert_allclose(output[:length], alone, atol=1e-5)


@pytest.mark.parametrize("attention", ["positional", "hybrid"])
def test_a_fully_masked_row_has_zero_weights_and_finite_gradients(attention):
    mask = np.tril(CAUSAL, -1)
    _, weights = run_layer(attention, X, mask)
    assert not weights[..., 0, :].any()
    np.testing.assert_allclose(weights[..., 1:, :].sum(axis=-1), 1, atol=1e-6)
    layer = ATTENTION_TYPES[attention](num_heads=2)
    gradient = jax.jit(jax.grad(lambda *args: layer.apply(*args, mask).sum(), argnums=(0, 1, 2)))
    leaves = jax.tree.leaves(gradient(random_variables(layer, X, P), X, P))
    assert all(np.isfinite(leaf).all() for leaf in leaves)


@every_attention
def test_bfloat16_in_and_out_with_a_float32_softmax(attention):
    output, weights = run_layer(attention, jnp.bfloat16(X))
    assert (output.dtype, weights.dtype) == (jnp.bfloat16, jnp.float32)
    assert relative_distance(np.float32(output), run_layer(attention, X)[0]) < 0.03


@pytest.mark.parametrize(
    ("settings", "x"), [({"dtype": jnp.bfloat16}, X), ({}, X.astype(jnp.bfloat16))]
)
def test_the_whole_model_gives_bfloat16_from_float32_parameters(settings, x):
    model = PositionalTransformer(num_layers=2, features=8, residual=True, **settings)
    output, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x, P)
    assert output.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("float32")}


@every_attention
def test_precision_reaches_every_product(attention):
    model = PositionalTransformer(
        num_layers=1, features=8, attention=attention, precision="highest"
    )
    gradient = jax.jit(jax.grad(lambda variables: model.apply(variables, X, P).sum()))
    lines = gradient.lower(random_variables(model, X, P)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 20
    assert all("HIGHEST, HIGHEST" in line for line in products)


def test_flax_argument_names_size_the_parameters():
    layer = PositionalAttention(
        2, qkv_features=6, out_features=7, use_bias=False, kernel_init=nn.initializers.ones
    )
    params = layer.init(jax.random.key(0), X, P)["params"]
    assert jax.tree.map(lambda kernel: (kernel.shape, kernel.min().item()), params) == {
        "query": {"kernel": ((4, 6), 1)},
        "key": {"kernel": ((4, 6), 1)},
        "value": {"kernel": ((8, 6), 1)},
        "out": {"kernel": ((6, 7), 1)},
    }


def test_jit_and_vmap():
    block = TransformerBlock()
    variables = random_variables(block, X, P)
    mapped = jax.jit(jax.vmap(lambda x: block.apply(variables, x, P)))(X)
    np.testing.assert_allclose(mapped, block.apply(variables, X, P), atol=1e-5)


def test_scan_over_remat_equals_a_loop():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, p):
            return nn.remat(TransformerBlock)(name="block")(x, p, CAUSAL), None

    scanned = nn.scan(
        Step,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=3,
    )()
    variables = random_variables(scanned, X, P)

    def by_loop(variables):
        x = X
        for index in range(3):
            params = jax.tree.map(lambda leaf, i=index: leaf[i], variables["params"]["block"])
            x = TransformerBlock().apply({"params": params}, x, P, CAUSAL)
        return x.sum()

    by_scan = jax.jit(jax.grad(lambda variables: scanned.apply(variables, X, P)[0].sum()))
    assert relative_distance(by_scan(variables), jax.jit(jax.grad(by_loop))(variables)) < 1e-5


def test_nnx_bridge_gives_the_same_gradients():
    layer = PositionalAttention(num_heads=2)
    bridged = nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0)).lazy_init(X, P)
    params = nnx.to_pure_dict(nnx.state(bridged, nnx.Param))
    gradient = nnx.to_pure_dict(
        nnx.jit(nnx.grad(lambda module: (module(X, P) ** 2).sum()))(bridged)
    )
    expected = jax.jit(jax.grad(lambda p: (layer.apply({"params": p}, X, P) ** 2).sum()))(params)
    assert relative_distance(gradient, expected) < 1e-6


@pytest.mark.parametrize(
    ("settings", "equivariant"),
    [
        ({"use_bias": False}, True),
        ({"use_bias": False, "residual": True}, True),
        ({"use_bias": True}, False),
        ({"use_bias": False, "attention": "standard"}, False),
    ],
)
def test_only_the_bias_free_positional_model_is_scale_equivariant(settings, equivariant):
    model = PositionalTransformer(num_layers=2, features=8, **settings)
    variables, apply = random_variables(model, X, P), jax.jit(model.apply)
    expected = apply(variables, X, P)
    worst = max(relative_distance(apply(variables, c * X, P) / c, expected) for c in (1e-3, 7, 1e6))
    assert worst < 1e-5 if equivariant else worst > 1e-3


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (PositionalAttention(3), (X, P), "num_heads=3 must divide"),
        (PositionalAttention(0), (X, P), "at least 1"),
        (PositionalAttention(2), (X, P[:4]), "same N"),
        (PositionalAttention(2), (X, P, np.ones((3, 5), bool)), "does not broadcast"),
        (PositionalTransformer(attention="linear"), (X, P), "must be one of positional"),
    ],
)
def test_misuse_is_named(module, inputs, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(module.init, jax.random.key(0), *inputs)
