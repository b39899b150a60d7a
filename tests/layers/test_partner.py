import jax
import numpy as np
import pytest

from posjax.layers.looped.partner import PartnerNetwork
from support import random_normal

FIRST, SAME, MIRROR, LAST = (0, 0), (0, 1), (1, 0), (1, 1)


def with_wiring(params, *wiring):
    return params | {"tables": np.eye(2, dtype=np.float32)[np.ravel(wiring)].ravel()}


def comparators(lower, upper):
    """Returns weights with which each half adds `factor * relu(sign * (partner - own))`."""
    params = {name: {"kernel": np.ones((1, 1), np.float32)} for name in ("encoder", "decoder")}
    for half, (factor, sign) in {"lower": lower, "upper": upper}.items():
        params[f"{half}_0"] = {"kernel": np.float32([[-sign], [sign]])}
        params[f"{half}_out"] = {"kernel": np.float32([[0], [0], [factor]])}
    return params


KEEP, MINIMUM, MAXIMUM = (0, 1), (-1, -1), (1, 1)


@pytest.mark.parametrize(
    ("halves", "wiring", "oracle"),
    [
        ((MINIMUM, MAXIMUM), (MIRROR, SAME), np.sort),
        ((KEEP, MINIMUM), (LAST,), np.minimum.accumulate),
        ((MAXIMUM, KEEP), (FIRST,), lambda x: np.maximum.accumulate(x[::-1])[::-1]),
    ],
)
def test_known_algorithms_are_right_at_every_length_whatever_the_padding(halves, wiring, oracle):
    network = PartnerNetwork(1, 1, 1, (1,), inner_loop=len(wiring) == 2)
    params = with_wiring(comparators(*halves), *wiring)
    lengths, lists = np.arange(1, 38), random_normal(0, 37, 37)
    lists[np.arange(37) >= lengths[:, None]] = np.nan
    outputs = jax.jit(network.apply)(params, lists[..., None], lengths)[..., 0]
    for row, output, n in zip(lists, outputs, lengths, strict=True):
        np.testing.assert_allclose(output[:n], oracle(row[:n]), atol=1e-5)


def test_each_level_of_training_is_the_hard_network_on_that_levels_pieces():
    network = PartnerNetwork(2, 3, 2, (4, 4), inner_loop=True, use_bias=True, discrete=True)
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: 0.4 * random_normal(leaf.size, *leaf.shape), shapes)
    params, x, lengths = with_wiring(params, MIRROR, LAST), random_normal(1, 2, 7, 2), [7, 3]
    options = {"levels": 3, "sharpness": 100.0, "jitter": 0.0}
    by_level = jax.jit(network.every_level)(params, x, np.array(lengths), **options)
    apply = jax.jit(network.apply)
    for row, length in enumerate(lengths):
        for level in range(4):
            for start in range(0, length, 2**level):
                size = min(2**level, length - start)
                alone = apply(params, np.roll(x[row], -start, axis=0)[None], np.array([size]))
                ours = by_level[row, level, start : start + size]
                np.testing.assert_allclose(ours, alone[0, :size], atol=1e-4)
