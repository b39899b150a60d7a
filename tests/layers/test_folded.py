import jax
import numpy as np
import pytest

from posjax import PositionalTransformer
from posjax.layers.folded import apply_folded, fold
from posjax.performance.timing import matmul_flops
from support import random_normal, random_variables, relative_distance

X, P = random_normal(0, 6, 5, 1), random_normal(1, 5, 3)
VISIBLE = np.arange(5) < np.array([1, 2, 3, 4, 5, 5])[:, None]


@pytest.mark.parametrize("attention", ["positional", "standard", "rope", "hybrid"])
@pytest.mark.parametrize(
    ("settings", "visible"),
    [
        ({}, None),
        ({"use_bias": False, "residual": True}, None),
        ({"residual": True, "mlp_features": (6, 10), "qkv_features": 6}, VISIBLE),
    ],
)
def test_folded_equals_plain_in_outputs_and_gradients(attention, settings, visible):
    model = PositionalTransformer(num_layers=2, features=8, attention=attention, **settings)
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


def test_folding_halves_the_paper_models_arithmetic():
    model, x, p = PositionalTransformer(), np.ones((1000, 9, 1), np.float32), np.eye(9)
    variables = jax.eval_shape(model.init, jax.random.key(0), x, p)
    plain = matmul_flops(model.clone(folded=False).apply, variables, x, p)
    folded = matmul_flops(lambda v: apply_folded(fold(model, v["params"], p), x), variables)
    assert plain == pytest.approx(2 * 9000 * 4 * (5 * 64 * 64 + 9 * 64), rel=0.01)
    assert folded < 0.5 * plain
