"""A user's own attention layer inside the public blocks and networks, in Linen and in NNX."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import posjax
from support import random_normal, random_variables

# Enough nodes that the network would be folded.
X, P = random_normal(0, 40, 5, 3), np.eye(5, dtype=np.float32)
SIZES = {"num_layers": 2, "features": 8}
DISTANCES = np.abs(np.arange(5) - np.arange(5)[:, None])


class Nearby(posjax.PositionalAttention):
    slope: float = 0.0

    def __call__(self, values, positions, mask=None, *, bias=None, **options):
        return super().__call__(values, positions, mask, bias=-self.slope * DISTANCES, **options)


class NearbyInNnx(nnx.Module):
    def __init__(self, *sizes, slope, **settings):
        self.slope, self.inner = slope, posjax.nnx.PositionalAttention(*sizes, **settings)

    def __call__(self, x, p, mask=None, *, bias=None, **options):
        return self.inner(x, p, mask, bias=-self.slope * DISTANCES, **options)


def test_a_linen_network_calls_the_variant_and_does_not_fold_it_away():
    built_in = posjax.PositionalTransformer(**SIZES)
    variant = built_in.clone(attention=functools.partial(Nearby, slope=2.0))
    variables = random_variables(built_in, X, P)
    outputs = jax.jit(variant.apply)(variables, X, P)
    expected = jax.jit(built_in.apply)(variables, X, P, bias=-2.0 * DISTANCES)
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_an_nnx_network_calls_the_variant():
    build = functools.partial(posjax.nnx.PositionalTransformer, 3, 5, **SIZES)
    variant = build(attention=functools.partial(NearbyInNnx, slope=2.0), rngs=nnx.Rngs(0))
    expected = nnx.jit(lambda model: model(X, P, bias=-2.0 * DISTANCES))(build(rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(nnx.jit(lambda model: model(X, P))(variant), expected, atol=1e-5)


def test_a_field_that_a_partial_fixes_wins_over_the_blocks():
    block = posjax.TransformerBlock(1, attention=functools.partial(Nearby, use_bias=False))
    params = jax.eval_shape(block.init, jax.random.key(0), X, P)["params"]
    assert params["attention"]["value"].keys() == {"kernel"}
    assert params["out"].keys() == {"kernel", "bias"}


@pytest.mark.parametrize(
    ("attention", "message"),
    [
        (Nearby(num_heads=1), r"attention=Nearby\(...\) .* not an instance"),
        ("nearby", "must be one of positional"),
        (functools.partial(Nearby, out_features=7), r"must return the shape of x, \(40, 5, 3\)"),
    ],
)
def test_a_bad_variant_is_refused(attention, message):
    block = posjax.TransformerBlock(1, attention=attention)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(block.init, jax.random.key(0), X, P)
