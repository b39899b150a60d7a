"""The seeded splits of a list task."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.lists.sampling import FAMILIES, sample_family, sample_lists
from posjax.tasks.lists.shapes import mixed_examples
from posjax.tasks.lists.stress import Targets

# Each length is tested twice: on the lists as drawn, and on the same lists times 1,000. The keys
# here name those two groups of tests in the metrics, and the values are their multipliers.
LENGTH_GROUPS = {"length": 1, "length_times_1000": 1000}
_FULLY_SAMPLED_LENGTH, _FEWEST_LISTS = 128, 4

# A function with the signature of `sample_lists`.
Sampler = Callable[[np.random.Generator, int, int, float, bool], np.ndarray]


def draw_batches(
    targets_of: Targets,
    plan: SplitPlan,
    split: int,
    count: int,
    scale: float = 1,
    sample: Sampler = sample_lists,
) -> Iterator[Examples]:
    """Draws the examples of a split, as one batch for each length, the shortest first.

    If the plan asks for them, zero-mean lists and random walks (`plan.families`) and non-uniform
    lists (`plan.mixed_shapes`) are mixed into the training and validation splits. They are never
    mixed into a test split.
    """
    rng = plan.rng(split, scale)
    lengths, counts = np.unique(_lengths(plan, count), return_counts=True)
    for length, of_this_length in zip(lengths.tolist(), counts.tolist(), strict=True):
        lists = sample(rng, of_this_length, length, scale, plan.strict_ood)
        if plan.families and split != TEST:
            for index, family in enumerate(FAMILIES[1:], start=1):
                share = lists[index :: len(FAMILIES)]
                share[:] = sample_family(rng, family, len(share), length)
        if plan.mixed_shapes and split != TEST:
            yield mixed_examples(targets_of, rng, lists)
        else:
            yield Examples(lists, targets_of(lists))


def joined(batches: Iterable[Examples], plan: SplitPlan, per_example: bool) -> Examples:
    """Joins the batches of `draw_batches` into one split, padded to length n.

    The examples are interleaved, so that consecutive examples cycle through the lengths.
    """
    groups = [batch.padded(plan.n, per_example) for batch in batches]
    by_length = jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups)
    lengths = _lengths(plan, len(by_length.inputs))
    return by_length.rows(lengths.argsort(kind="stable").argsort())._replace(lengths=lengths)


def sample_splits(
    targets_of: Targets, plan: SplitPlan, sample: Sampler = sample_lists, per_example: bool = False
) -> Splits:
    """Draws the training split, the validation split, and a test split for each scale.

    The inputs keep the dtype that the sampler gave them.
    """

    def draw(split: int, count: int, scale: float = 1) -> Examples:
        batches = draw_batches(targets_of, plan, split, count, scale, sample)
        return joined(batches, plan, per_example)

    return Splits(
        train=draw(TRAIN, plan.train_samples),
        validation=draw(VALIDATION, plan.eval_samples),
        tests={scale: draw(TEST, plan.eval_samples, scale) for scale in plan.scales},
        others={},
    )


def length_tests(
    targets_of: Targets, plan: SplitPlan, lengths: Sequence[int]
) -> dict[str, Examples]:
    """Returns test sets of the given lengths, keyed like "length/4096/walk".

    Each length has one test for each combination of `FAMILIES` and `LENGTH_GROUPS`.
    """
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
    """Returns how many lists a test of this length has.

    A test of long lists has fewer than `eval_samples`, to limit its total number of values.
    """
    fair_share = eval_samples * _FULLY_SAMPLED_LENGTH // length
    return min(eval_samples, max(_FEWEST_LISTS, fair_share))


def _lengths(plan: SplitPlan, count: int) -> np.ndarray:
    lengths = np.full(count, plan.n, np.int32)
    return lengths - np.arange(count, dtype=np.int32) % plan.n if plan.variable_length else lengths
