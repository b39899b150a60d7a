"""Masks that are easy to misread, and padding that holds NaN."""

import functools
import warnings

import jax
import numpy as np
import pytest

import posjax
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 8, 4, 4), random_normal(1, 4, 3)
REAL = np.arange(4) < np.array([1, 2, 3, 4, 2, 2, 3, 3])[:, None]
MODULES = {
    # Narrow enough to take the fast path that shares attention weights.
    "layer": posjax.PositionalAttention(2, qkv_features=2),
    "block": posjax.TransformerBlock(attention="hybrid", residual=True),
    "folded network": posjax.PositionalTransformer(num_layers=1, features=4),
    "plain network": posjax.PositionalTransformer(num_layers=1, features=4, folded=False),
}
every_module = pytest.mark.parametrize("module", MODULES.values(), ids=MODULES)


def trace(module, *inputs, **keywords):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, **keywords))


@pytest.mark.parametrize("module", [MODULES["layer"], MODULES["folded network"]])
def test_an_additive_mask_is_an_error_or_else_nan(module):
    variables, apply = random_variables(module, X, P), jax.jit(module.apply)
    for hidden in (-np.inf, -1e9, -10_000):
        with pytest.raises(ValueError, match="`bias`"):
            trace(module, X, P, np.where(np.tri(4), 0, hidden))
    for hidden in (-np.inf, -1e9):
        assert np.isnan(apply(variables, X, P, np.where(np.tri(4), 0, hidden))).all()
    assert np.isfinite(apply(variables, X, P, np.tri(4))).all()


def test_a_bias_of_the_lowest_float_does_not_uncover_masked_nodes():
    bias = np.full(2, np.finfo("f4").min)
    weights = jax.jit(posjax.positional_attention_weights)(
        P[:2, None], P[:2, None], REAL[0, :2], bias=bias
    )
    assert weights.tolist() == [[[1, 0], [1, 0]]]


@every_module
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_three_axes_that_fit_both_heads_and_batch_are_refused(module, name):
    with pytest.raises(ValueError, match=rf"{name} .*\[2, 1, queries, N\].*\[1, 2, queries, N\]"):
        trace(module, X[:2], P, **{name: np.ones((2, 4, 4))})
    trace(module, X[:2], P, **{name: np.ones((1, 2, 4, 4))})


def test_two_axes_are_queries_and_keys_and_three_begin_with_the_heads():
    layer, mask = MODULES["layer"], np.stack([np.tri(4, dtype=bool), np.eye(4, dtype=bool)])
    apply = functools.partial(jax.jit(layer.apply), random_variables(layer, X, P), X[:4], P)
    np.testing.assert_array_equal(apply(mask), apply(mask[None]))
    np.testing.assert_array_equal(apply(mask[0]), apply(mask[0][None, None]))


@pytest.mark.parametrize(
    ("name", "each_has_a_p", "padding"),
    [
        ("plain network", False, {"mask": REAL[:, None, None]}),
        ("layer", True, {"bias": np.where(REAL, 0, -np.inf)[:, None, None]}),
        ("block", True, {"mask": REAL[:, None, None] & REAL[:, None, :, None]}),
        ("folded network", True, {"mask": REAL[:, None, None]}),
        ("layer", False, {"mask": REAL[:, None, None] & np.tri(4, dtype=bool)}),
    ],
)
def test_nan_in_padding_touches_no_real_node_and_no_gradient(name, each_has_a_p, padding):
    module, p = MODULES[name], random_normal(2, 8, 4, 3) if each_has_a_p else P

    def loss(variables, x, p):
        return (module.apply(variables, x, p, **padding)[REAL] ** 2).sum()

    def spoiled(nodes):
        return np.where(REAL[..., None], nodes, np.nan) if nodes.ndim == 3 else nodes

    run = jax.jit(jax.value_and_grad(loss, argnums=(0, 1, 2)))
    variables = random_variables(module, X, P)
    assert relative_distance(run(variables, spoiled(X), spoiled(p)), run(variables, X, p)) < 1e-6


@every_module
def test_a_very_wide_p_gives_a_warning(module):
    module, wide = module.clone(qkv_features=None), jax.ShapeDtypeStruct((4, 4096), "f4")
    with pytest.warns(UserWarning, match=r"features=.*key_features"):
        jax.eval_shape(module.init, jax.random.key(0), X, wide)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(module.clone(key_features=8).init, jax.random.key(0), X, wide)


@every_module
def test_an_empty_batch_and_numpys_integers(module):
    if hasattr(module, "mlp_features"):
        module = module.clone(mlp_features=np.int64(8))
    p = posjax.binary_positions(np.int64(4))
    output, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), X[:0], p)
    assert output.shape[:2] == (0, 4)


@pytest.mark.parametrize(
    ("module", "keywords", "message"),
    [
        (MODULES["layer"], {"bias": np.ones((4, 4), bool)}, "booleans as `mask`"),
        (MODULES["layer"], {"p_query": P[:, :2]}, "expected p_query"),
        (MODULES["layer"].clone(decode=True), {"p_query": P}, "cannot be used in decoding"),
        (MODULES["layer"].clone(dropout_rate=1.0), {"deterministic": True}, "dropout_rate=1.0"),
        (MODULES["block"].clone(decode=True), {}, "need positional attention"),
        (MODULES["block"].clone(mlp_features=2.5), {}, "mlp_features=2.5"),
        (MODULES["folded network"], {"p_query": P[:1]}, "a row for each"),
    ],
)
def test_misuse_is_named(module, keywords, message):
    with pytest.raises(ValueError, match=message):
        trace(module, X, P, **keywords)


@every_module
def test_export_with_any_batch_size(module):
    (batch,) = jax.export.symbolic_shape("batch")
    mask, apply = REAL[:, None, None], jax.jit(module.apply)
    variables = random_variables(module, X, P)
    x_shape, mask_shape = (jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in (X, mask))
    exported = jax.export.export(apply)(variables, x_shape, P, mask_shape)
    assert exported.out_avals[0].shape[:2] == (batch, 4)
