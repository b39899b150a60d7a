import numpy as np
import pytest

import posjax
from posjax.layers.encodings import rotate_by_position
from support import random_normal


@pytest.mark.parametrize(("nodes", "bits"), [(1, 1), (2, 1), (8, 3), (9, 4)])
def test_binary_rows_spell_their_index(nodes, bits):
    rows = np.asarray(posjax.binary_positions(nodes))
    assert rows.shape == (nodes, bits)
    assert ((rows + 1) / 2 @ 2 ** np.arange(bits)[::-1]).tolist() == list(range(nodes))


def test_sinusoids():
    slow = 3 * 10_000 ** (-2 / 3)
    row = posjax.sinusoidal_positions(5, features=3)[3]
    np.testing.assert_allclose(row, [np.sin(3), np.cos(3), np.sin(slow)], atol=1e-6)


@pytest.mark.parametrize("features", [8, 5])
def test_rotated_products_depend_on_distance_alone(features):
    query, key = (
        np.asarray(rotate_by_position(np.tile(random_normal(seed, 1, 1, features), (6, 1, 1))))[
            :, 0
        ]
        for seed in (0, 1)
    )
    products = query @ key.T
    np.testing.assert_allclose(products[1:, 1:], products[:-1, :-1], atol=1e-5)
    assert np.ptp(products[0]) > 0.1
