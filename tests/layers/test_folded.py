import jax
import numpy as np
import pytest
from flax.errors import ScopeParamNotFoundError

from posjax import PositionalTransformer
from posjax.benchmarks.timing import matmul_flops
from posjax.layers.fast.folded import apply_folded, fold
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 6, 5, 1), random_normal(1, 5, 3)
VISIBLE = np.arange(5) < np.array([1, 2, 3, 4, 5, 5])[:, None]
KINDS = ["positional", "standard", "rope", "hybrid"]
SETTINGS = [
    ({"num_layers": 7, "residual": True}, None),
    ({"residual": True, "mlp_features": (6, 10), "qkv_features": 6}, VISIBLE),
    ({}, None),
    ({"use_bias": False, "residual": True}, None),
]


@pytest.mark.parametrize(
    ("attention", "settings", "visible"),
    [
        # The default suite covers each kind and each setting once, and the slow suite covers every
        # pair.
        pytest.param(kind, *case, marks=[] if row in (0, column) else [pytest.mark.slow])
        for row, kind in enumerate(KINDS)
        for column, case in enumerate(SETTINGS)
    ],
)
def test_folded_equals_plain_in_outputs_and_gradients(attention, settings, visible):
    model = PositionalTransformer(features=8, attention=attention, **{"num_layers": 2} | settings)
    params = random_variables(model, X, P)["params"]
    mask = None if visible is None else visible[:, None, None, :]

    def outputs_and_gradients(function):
        outputs, pull_back = jax.vjp(function, params, X, P)
        return outputs, *pull_back(random_normal(2, 6, 5, 1))

    def plain(params, x, p):
        return model.apply({"params": params}, x, p, mask)

    def folded(params, x, p):
        return apply_folded(fold(model, params, p), x, visible)

    actual, expected = jax.jit(lambda: [outputs_and_gradients(f) for f in (folded, plain)])()
    assert relative_distance(actual[0], expected[0]) < 1e-5
    assert relative_distance(actual[1], expected[1]) < 1e-5
    assert relative_distance(actual[2:], expected[2:]) < 1e-5


@pytest.mark.parametrize(("nodes", "layers"), [(5, 1), (40, 3)])
def test_few_nodes_and_many_are_mixed_alike(nodes, layers):
    model = PositionalTransformer(num_layers=layers, features=8, num_heads=4, folded=False)
    x, p = random_normal(0, 3, nodes, 2), random_normal(1, nodes, 3)
    variables = random_variables(model, x, p)
    folded = jax.jit(lambda v: apply_folded(fold(model, v["params"], p), x))(variables)
    assert relative_distance(folded, jax.jit(model.apply)(variables, x, p)) < 1e-5


def test_folding_halves_the_paper_models_arithmetic():
    model, x, p = PositionalTransformer(), np.ones((1000, 9, 1), np.float32), np.eye(9)
    variables = jax.eval_shape(model.init, jax.random.key(0), x, p)
    plain = matmul_flops(model.clone(folded=False).apply, variables, x, p)
    folded = matmul_flops(lambda v: apply_folded(fold(model, v["params"], p), x), variables)
    assert plain == pytest.approx(2 * 9000 * 4 * (5 * 64 * 64 + 9 * 64), rel=0.01)
    assert folded < 0.5 * plain
    assert matmul_flops(model.apply, variables, x, p) == folded


@pytest.mark.parametrize(
    ("settings", "lists"),
    [
        ({}, 1),
        ({"mlp_features": 512}, 100),
        ({"mlp_features": ()}, 100),
        ({"num_layers": 0}, 100),
        ({"attention": "standard", "num_heads": 8, "qkv_features": 64}, 100),
    ],
)
def test_the_public_network_never_folds_into_more_arithmetic(settings, lists):
    model = PositionalTransformer(**{"num_layers": 2} | settings)
    x = np.ones((lists, 5, 1), np.float32).repeat(2, axis=0)
    variables = jax.eval_shape(model.init, jax.random.key(0), x, P)
    plain = model.clone(folded=False)
    assert matmul_flops(model.apply, variables, x, P) <= matmul_flops(plain.apply, variables, x, P)


MANY = random_normal(3, 8, 5, 1)
SMALL = PositionalTransformer(num_layers=1, features=4)


def test_the_folded_network_takes_jacfwd():
    variables = random_variables(SMALL, MANY, P)
    folded, plain = (
        jax.jit(jax.jacfwd(model.apply))(variables, MANY, P)
        for model in (SMALL, SMALL.clone(folded=False))
    )
    assert relative_distance(folded, plain) < 1e-5


@pytest.mark.parametrize("attention", KINDS)
def test_the_folded_network_keeps_bfloat16_and_its_precision(attention):
    model = SMALL.clone(attention=attention, dtype="bfloat16", precision="high")
    program = jax.make_jaxpr(model.apply)(random_variables(model, MANY, P), MANY, P)
    assert program.out_avals[0].dtype == "bfloat16"
    products = [e for e in program.eqns if e.primitive.name == "dot_general"]
    on_the_stream = [e for e in products if e.invars[0].aval.dtype == "bfloat16"]
    assert {e.params["precision"][0] for e in on_the_stream} == {jax.lax.Precision.HIGH}
    assert len(on_the_stream) < len(products)


def test_a_large_batch_still_sows_and_still_checks_the_parameters():
    variables = random_variables(SMALL, MANY, P)
    _, sown = jax.eval_shape(lambda: SMALL.apply(variables, MANY, P, mutable="intermediates"))
    assert [weights.shape for weights in jax.tree.leaves(sown)] == [(2, 5, 5)]
    with pytest.raises(ScopeParamNotFoundError, match="layer_1"):
        jax.eval_shape(SMALL.clone(num_layers=2).apply, variables, MANY, P)
