import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import posjax
from posjax.benchmarks.timing import matmul_flops
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 8, 4, 4), random_normal(1, 4, 3)
MASK = random_normal(2, 8, 1, 1, 4) > -1
SMALL = {"num_layers": 1, "features": 4}


def twins(name, sizes, settings):
    """Returns a Linen module, its variables, and the NNX module loaded with those variables."""
    linen = getattr(posjax, name)(**settings)
    variables = random_variables(linen, *(X, P)[: len(sizes)])
    module = nnx.eval_shape(lambda: getattr(posjax.nnx, name)(*sizes, **settings, rngs=nnx.Rngs(0)))
    posjax.nnx.load_linen_variables(module, variables)
    return linen, variables, module


@pytest.mark.parametrize(
    ("name", "sizes", "settings", "keywords"),
    [
        ("PositionalAttention", (4, 3), {"num_heads": 2}, {"mask": MASK, "p_query": P[:2]}),
        (
            "TransformerBlock",
            (4, 3),
            {"attention": "rope", "mlp_features": [3]},
            {"is_causal": True},
        ),
        ("PositionalTransformer", (4, 3), SMALL | {"use_bias": False}, {}),
        ("PositionalTransformer", (4, 3), SMALL | {"folded": False}, {"bias": P[:, 0]}),
        ("LoopedTransformer", (4,), {"mlp_features": 3, "num_heads": 1}, {"lengths": 2}),
        ("BitwiseAttention", (4,), {"num_heads": 2}, {"level": 0}),
        ("LearnedPositions", (), {"num_nodes": 4, "features": 3}, {}),
    ],
)
def test_the_twins_agree_and_weights_move_both_ways(name, sizes, settings, keywords):
    linen, variables, module = twins(name, sizes, settings)
    inputs = (X, P)[: len(sizes)]

    @nnx.jit
    def both(module):
        moved = posjax.nnx.linen_variables(module)
        return module(*inputs, **keywords), linen.apply(moved, *inputs, **keywords)

    assert relative_distance(*both(module)) < 1e-6
    jax.tree.map(np.testing.assert_array_equal, posjax.nnx.linen_variables(module), variables)


def test_gradients_reach_the_parameters_of_a_network_that_folds_itself():
    linen, variables, module = twins("PositionalTransformer", (4, 3), SMALL)
    actual = nnx.jit(nnx.grad(lambda module: module(X, P).sum()))(module)
    plain = linen.clone(folded=False)
    expected = jax.jit(jax.grad(lambda variables: plain.apply(variables, X, P).sum()))(variables)
    assert relative_distance(nnx.to_pure_dict(actual), expected["params"]) < 1e-5
    assert matmul_flops(module, X, P) == matmul_flops(linen.apply, variables, X, P)


def test_a_swapped_layer_is_not_folded_away():
    class Silent(nnx.Linear):
        def __call__(self, x):
            return 0 * super().__call__(x)

    _, variables, module = twins("PositionalTransformer", (4, 3), SMALL)
    module.decoder = nnx.eval_shape(lambda: Silent(4, 1, rngs=nnx.Rngs(0)))
    posjax.nnx.load_linen_variables(module, variables)
    assert not jax.jit(lambda: module(X, P))().any()


def test_train_eval_and_decoding():
    build = posjax.nnx.PositionalTransformer
    model = nnx.jit(lambda: build(4, 3, **SMALL, dropout_rate=0.5, rngs=nnx.Rngs(0)))()
    run = nnx.jit(lambda model, x: model(x, P, is_causal=True))
    with pytest.raises(ValueError, match="needs `deterministic`"):
        run(model, X)
    model.train()
    assert not np.allclose(run(model, X), run(model, X))
    model.eval()
    expected = run(model, X)
    model = nnx.view(model, decode=True)
    with pytest.raises(ValueError, match="init_cache"):
        run(model, X[:, :1])
    model.init_cache(X.shape)
    decoded = np.hstack([run(model, nodes) for nodes in np.split(X, [2, 3], axis=1)])
    np.testing.assert_allclose(decoded, expected, atol=1e-5)


def test_weights_are_sown_on_request():
    *_, module = twins("TransformerBlock", (4, 3), {})
    run = nnx.capture(lambda module: module(X, P, sow_weights=True), nnx.Intermediate)
    (weights,) = jax.tree.leaves(nnx.jit(run)(module)[1])
    np.testing.assert_allclose(np.sum(weights, axis=-1), np.ones((2, 4)), atol=1e-6)


def test_modules_built_alike_are_the_same_tree():
    def build():
        init = nn.initializers.normal()
        return posjax.nnx.TransformerBlock(4, 3, kernel_init=init, rngs=nnx.Rngs(0))

    assert nnx.graphdef(nnx.eval_shape(build)) == nnx.graphdef(nnx.eval_shape(build))


def test_what_does_not_fit_is_named():
    linen, _, module = twins("PositionalAttention", (4, 3), {"num_heads": 2})
    with pytest.raises(ValueError, match=r"key/bias is \(6,\) in the module, but \(4,\)"):
        posjax.nnx.load_linen_variables(module, random_variables(linen, X, P[:, :2]))
    with pytest.raises(ValueError, match="p with 3 features"):
        module(X, P[:, :2])
