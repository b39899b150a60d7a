import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest

from posjax.config.tasks import MIN_OOD_SCALE
from posjax.tasks.examples import SplitPlan
from posjax.tasks.lists.sampling import sample_family, sample_lists
from posjax.tasks.lists.splits import length_tests, sample_splits
from posjax.tasks.lists.task import LIST_TASKS

SPEC = SplitPlan(
    n=4,
    train_samples=40,
    eval_samples=40,
    scales=(1, 3),
    seed=0,
)


def draw(*args, **kwargs):
    return sample_lists(np.random.default_rng(0), *args, **kwargs)


def test_training_lists_have_the_papers_moments():
    lists = draw(200_000, 2)
    assert np.abs(lists).max() <= 2
    # The interval's ends have variance 4/3. So E[x^2] is 2/3 of that, and E[x y] for two values of
    # a list is 1/2 of it.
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
        return sample_splits(LIST_TASKS["sort"].targets, dataclasses.replace(SPEC, **changes))

    first = splits()
    jax.tree.map(np.testing.assert_array_equal, first, splits())
    np.testing.assert_array_equal(
        first.tests[3].inputs, splits(scales=(3,), train_samples=5).tests[3].inputs
    )
    others = [first.validation, first.tests[1], splits(seed=1).train]
    assert not any(np.isin(first.train.inputs, other.inputs).any() for other in others)


def test_variable_lengths_come_in_equal_shares_with_their_own_targets():
    train = sample_splits(
        LIST_TASKS["sort"].targets, dataclasses.replace(SPEC, variable_length=True)
    ).train
    assert np.bincount(train.lengths).tolist() == [0, 10, 10, 10, 10]
    for inputs, targets, length in zip(*train[:3], strict=True):
        assert targets[:length].tolist() == sorted(inputs[:length])
        assert not inputs[length:].any()


def test_the_other_families_have_their_moments():
    noise, walk = (
        sample_family(np.random.default_rng(0), family, 50_000, 4)
        for family in ("zero_mean", "walk")
    )
    np.testing.assert_allclose(np.cov(noise.T), 4 / 3 * np.eye(4), atol=0.02)
    np.testing.assert_allclose(walk, noise.cumsum(axis=1) / 2, atol=1e-6)


def test_families_change_two_thirds_of_the_training_lists_and_no_test():
    plain, mixed = (
        sample_splits(LIST_TASKS["sort"].targets, dataclasses.replace(SPEC, families=on))
        for on in (False, True)
    )
    same = (plain.train.inputs == mixed.train.inputs).all(axis=1)
    assert same.tolist() == [index % 3 == 0 for index in range(40)]
    np.testing.assert_array_equal(mixed.train.targets, np.sort(mixed.train.inputs))
    jax.tree.map(np.testing.assert_array_equal, plain.tests, mixed.tests)


def test_length_tests_come_as_drawn_and_times_1000():
    tests = length_tests(LIST_TASKS["cummin"].targets, SPEC, [5, 1000])
    assert len(tests) == 2 * 3 * 2
    small, large = tests["length/1000/walk"], tests["length_times_1000/1000/walk"]
    assert (tests["length/5/paper"].inputs.shape, small.inputs.shape) == ((40, 5), (5, 1000))
    np.testing.assert_array_equal(large.targets, 1000 * np.minimum.accumulate(small.inputs, 1))


def test_a_very_long_list_takes_little_more_memory_than_itself():
    tracemalloc.start()
    lists = sample_lists(np.random.default_rng(0), 1, 2**20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * lists.nbytes
