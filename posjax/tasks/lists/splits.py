"""The seeded splits of a list task."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.lists.sampling import FAMILIES, sample_family, sample_lists

# The metrics' two groups of length tests, and what each multiplies the values by.
LENGTH_GROUPS = {"length": 1, "length_times_1000": 1000}
_FULLY_SAMPLED_LENGTH, _FEWEST_LISTS = 128, 4

Targets = Callable[[np.ndarray], np.ndarray]  # It takes a batch of lists.
Sampler = Callable[[np.random.Generator, int, int, float, bool], np.ndarray]  # As `sample_lists`.


def sample_splits(
    targets_of: Targets, plan: SplitPlan, sample: Sampler = sample_lists, per_example: bool = False
) -> Splits:
    """Draws every split. Only training and validation ever mix in the other families."""

    def draw(split: int, count: int, scale: float = 1) -> Examples:
        rng, groups = plan.rng(split, scale), []
        lengths = np.full(count, plan.n, np.int32)
        if plan.variable_length:
            lengths -= np.arange(count, dtype=np.int32) % plan.n
        for length in map(int, np.unique(lengths)):
            lists = sample(rng, int((lengths == length).sum()), length, scale, plan.strict_ood)
            if plan.families and split != TEST:
                for index, family in enumerate(FAMILIES[1:], start=1):
                    share = lists[index :: len(FAMILIES)]
                    share[:] = sample_family(rng, family, len(share), length)
            group = Examples(np.asarray(lists, np.float32), targets_of(lists))
            groups.append(group.padded(plan.n, per_example))
        by_length = jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups)
        return by_length.rows(lengths.argsort(kind="stable").argsort())._replace(lengths=lengths)

    return Splits(
        train=draw(TRAIN, plan.train_samples),
        validation=draw(VALIDATION, plan.eval_samples),
        tests={scale: draw(TEST, plan.eval_samples, scale) for scale in plan.scales},
        others={},
    )


def length_tests(
    targets_of: Targets, plan: SplitPlan, lengths: Sequence[int]
) -> dict[str, Examples]:
    """Tests each family at each length, as drawn and times 1,000, as in "length/4096/walk"."""
    tests = {}
    for length in lengths:
        count = lists_at_length(plan.eval_samples, length)
        for family in FAMILIES:
            drawn = sample_family(plan.rng(TEST, 1, family, str(length)), family, count, length)
            for group, factor in LENGTH_GROUPS.items():
                lists = factor * drawn
                tests[f"{group}/{length}/{family}"] = Examples(
                    lists, targets_of(lists), np.full(count, length, np.int32)
                )
    return tests


def values_in_length_tests(eval_samples: int, lengths: Sequence[int]) -> int:
    """Counts the input values of all the tests that `length_tests` draws."""
    per_family = sum(lists_at_length(eval_samples, length) * length for length in lengths)
    return per_family * len(FAMILIES) * len(LENGTH_GROUPS)


def lists_at_length(eval_samples: int, length: int) -> int:
    """Counts a test's lists. Longer ones are fewer, so that each test has about as many values."""
    fair_share = eval_samples * _FULLY_SAMPLED_LENGTH // length
    return min(eval_samples, max(_FEWEST_LISTS, fair_share))
