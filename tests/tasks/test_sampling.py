import dataclasses

import jax
import numpy as np
import pytest

from posjax.tasks.examples import SplitSpec, sample_splits
from posjax.tasks.list_tasks import TASKS
from posjax.tasks.sampling import MIN_OOD_SCALE, sample_lists

SPEC = SplitSpec(
    n=4,
    variable_length=False,
    train_samples=40,
    eval_samples=40,
    scales=(1, 3),
    strict_ood=False,
    seed=0,
)


def draw(*args, **kwargs):
    return sample_lists(np.random.default_rng(0), *args, **kwargs)


def test_training_lists_have_the_papers_moments():
    lists = draw(200_000, 2)
    assert np.abs(lists).max() <= 2
    # With ends of variance 4/3: E x^2 = 2/3 of that, and E x y = 1/2 of it.
    np.testing.assert_allclose(
        lists.T @ lists / len(lists), [[8 / 9, 2 / 3], [2 / 3, 8 / 9]], rtol=0.01
    )


@pytest.mark.parametrize(("scale", "share"), [(2, 0.11), (3, 0.04)])
def test_only_the_interval_is_rejected_unless_strict(scale, share):
    largest = np.abs(draw(50_000, 8, scale)).max(axis=1)
    assert 1.99 * scale < largest.max() <= 2 * scale
    assert (largest <= 2).mean() == pytest.approx(share, abs=0.008)
    assert (np.abs(draw(5000, 8, scale, strict=True)).max(axis=1) > 2).all()


def test_the_rarest_allowed_range_can_be_sampled():
    assert (np.abs(draw(1000, 1, MIN_OOD_SCALE, strict=True)) > 2).all()


def test_splits_are_seeded_and_independent():
    def splits(**changes):
        return sample_splits(TASKS["sort"], dataclasses.replace(SPEC, **changes))

    first = splits()
    jax.tree.map(np.testing.assert_array_equal, first, splits())
    np.testing.assert_array_equal(
        first.tests[3].inputs, splits(scales=(3,), train_samples=5).tests[3].inputs
    )
    others = [first.validation, first.tests[1], splits(seed=1).train]
    assert not any(np.isin(first.train.inputs, other.inputs).any() for other in others)


def test_variable_lengths_come_in_equal_shares_with_their_own_targets():
    train = sample_splits(TASKS["sort"], dataclasses.replace(SPEC, variable_length=True)).train
    assert np.bincount(train.lengths).tolist() == [0, 10, 10, 10, 10]
    for inputs, targets, length in zip(*train, strict=True):
        assert targets[:length].tolist() == sorted(inputs[:length])
        assert not inputs[length:].any()
