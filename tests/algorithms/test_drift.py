import numpy as np
import pytest
from test_jax_functions import TANK, described

from posjax.algorithms.judging.drift import drift_of
from posjax.protocols.terms import largest

RNG = np.random.default_rng(0)
REALS, WHOLE = RNG.uniform(-2, 2, (64, 16)), RNG.integers(-3, 4, (64, 16))


def unbounded_tank(state, x):
    """The difference of the two is the sum clipped to [0, 5]."""
    a, b = state
    return largest(a + x, b), largest(b, a + x - 5)


@pytest.mark.parametrize("inputs", [REALS, WHOLE])
def test_a_difference_of_growing_registers_drifts_and_the_clipped_loop_does_not(inputs):
    difference = described([0, 0], unbounded_tank, lambda state: [state[0] - state[1]])
    np.testing.assert_allclose(difference(inputs), TANK(inputs), atol=1e-12)
    assert "drifts in float32" in drift_of(difference, inputs, may_be_fractions=True)
    assert drift_of(TANK, inputs, may_be_fractions=True) is None


def test_a_sum_and_a_mean_round_no_worse_than_any_loop():
    total = described([0], lambda s, x: [s[0] + x])
    mean = described([0, 0], lambda s, x: [s[0] + x, s[1] + 1], lambda s: [s[0] / s[1]])
    assert drift_of(total, REALS, True) is drift_of(mean, REALS, True) is None
