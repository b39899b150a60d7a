"""What every layer and function does with integers, complex numbers and lists."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import posjax
from support import random_normal, random_variables

X, P = random_normal(0, 3, 4, 2), random_normal(1, 4, 2)
LARGE = np.arange(24).reshape(X.shape) * 2**31 + 2**40
TABLE = np.full((2, 2, 2), 0.5, np.float32)
MODULES = {
    "PositionalAttention": {"num_heads": 2},
    "TransformerBlock": {},
    "PositionalTransformer": {"num_layers": 1, "features": 2},
    "BitwiseAttention": {"num_heads": 2},
    "LoopedTransformer": {"mlp_features": 2},
}


def linen(name):
    module, p = getattr(posjax, name)(**MODULES[name]), [P] * takes_p(name)
    return lambda x: module.apply(random_variables(module, X, *p), x, *p)


def in_nnx(name):
    build, p = getattr(posjax.nnx, name), [P] * takes_p(name)
    return lambda x: build(*[2] * (1 + len(p)), **MODULES[name], rngs=nnx.Rngs(0))(x, *p)


def takes_p(name):
    return name not in ("BitwiseAttention", "LoopedTransformer")


CALLS = {name: linen(name) for name in MODULES} | {f"nnx.{name}": in_nnx(name) for name in MODULES}
CALLS |= {
    "value": lambda x: posjax.positional_attention(P[..., None], P[..., None], x[..., None]),
    "query": lambda x: posjax.positional_attention_weights(x[..., None], P[..., None]),
    "bias": lambda x: posjax.positional_attention_weights(P[:, None], P[:2, None], bias=x[0]),
    "bitwise": lambda x: posjax.bitwise_attention(TABLE, TABLE, x[..., None]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_integers_past_32_bits_reach_the_program_as_their_floats(call):
    program = jax.make_jaxpr(lambda: call(LARGE))()
    large = [array for array in map(np.asarray, program.consts) if np.abs(array).max() > 1e6]
    assert len(large) == 1
    np.testing.assert_array_equal(large[0].ravel(), np.float32(LARGE).ravel()[: large[0].size])


@every_call
def test_complex_numbers_are_refused(call):
    with pytest.raises(ValueError, match="must hold real numbers, got complex64"):
        jax.eval_shape(call, X + 1j)


def test_lists_and_large_integers_give_the_arrays_answer():
    layer, mask = posjax.PositionalAttention(2), np.tri(4, dtype=bool)
    apply = functools.partial(layer.apply, random_variables(layer, X, P))

    @jax.jit
    def answers():
        from_lists = apply(LARGE.tolist(), P.tolist(), mask.tolist(), bias=[0, 0, 0, 0])
        return apply(np.float32(LARGE), P, mask), from_lists, apply(LARGE, P, mask * 2**32)

    expected, *others = answers()
    np.testing.assert_allclose(others, [expected, expected], rtol=1e-5)
    with pytest.raises(ValueError, match="mask cannot be read as an array"):
        apply(X, P, [[True], [True, False]])
    with pytest.raises(ValueError, match="p must hold real numbers"):
        apply(X, P + 1j)
