"""Lists whose values are not uniformly distributed, for training and for tests.

A "shape" here is the shape of a list's distribution, not of an array. A model with scale and shift
symmetries normalises each list. After that normalisation, all of the paper's lists, at any scale,
look like samples from the same uniform distribution. Only a different shape is out of distribution
for such a model: heavy tails, ties, an outlier or sorted order.

A `Shape` function maps a batch of the paper's lists [count, n] to a batch of new lists of the same
size. The new values stay within the training range, so these tests change only the distribution's
shape and not its scale, even for a model with no symmetry.
"""

import contextlib
import functools
import logging
from collections.abc import Callable

import jax
import numpy as np

from posjax.errors import InputError
from posjax.tasks.examples import TEST, Examples, SplitPlan
from posjax.tasks.lists.sampling import TRAINING_BOUND, sample_lists
from posjax.tasks.lists.stress import Targets

Shape = Callable[[np.random.Generator, np.ndarray], np.ndarray]

# A non-uniform list is used in training only if its targets are at most this many times the largest
# target of the paper's lists. With heavy-tailed values, a target such as the ratio of two values
# can be far larger, and a few such targets would dominate the loss.
_MOST_GROWTH = 10

_logger = logging.getLogger(__name__)


def _zero_mean(rng: np.random.Generator, lists: np.ndarray) -> np.ndarray:
    return rng.uniform(-TRAINING_BOUND, TRAINING_BOUND, lists.shape)


def _lognormal(rng: np.random.Generator, lists: np.ndarray) -> np.ndarray:
    return _as_large_as(lists, rng.lognormal(0, 2, lists.shape))


def _cauchy(rng: np.random.Generator, lists: np.ndarray) -> np.ndarray:
    return _as_large_as(lists, rng.standard_cauchy(lists.shape))


def _signed_lognormal(rng: np.random.Generator, lists: np.ndarray) -> np.ndarray:
    """Draws lists whose magnitudes are lognormal.

    A quarter of the lists are positive, a quarter negative, and the rest have mixed signs.
    """
    for_each_list = len(lists), 1
    is_positive = rng.random(lists.shape) < rng.choice([0, 1, 0.5, 0.5], for_each_list)
    magnitudes = rng.lognormal(0, rng.uniform(0.5, 2.5, for_each_list), lists.shape)
    return _as_large_as(lists, np.where(is_positive, magnitudes, -magnitudes))


def _with_outlier(
    rng: np.random.Generator, lists: np.ndarray, decades: tuple[float, float]
) -> np.ndarray:
    """Replaces one value of each list with an outlier, about 10^d times the other values.

    The exponent d is drawn uniformly from the range `decades`.
    """
    count, length = lists.shape
    values = lists / _magnitudes(lists)
    outliers = rng.choice([-1, 1], count) * 10 ** rng.uniform(*decades, count)
    values[np.arange(count), rng.integers(length, size=count)] = outliers
    return _as_large_as(lists, values)


def _with_ties(rng: np.random.Generator, lists: np.ndarray, levels: tuple[int, int]) -> np.ndarray:
    """Fills each list with copies of a few random values.

    `levels` gives the fewest and the most values that a list draws from.
    """
    fewest, most = levels
    values = rng.uniform(-TRAINING_BOUND, TRAINING_BOUND, (len(lists), most))
    used = rng.integers(fewest, most, (len(lists), 1), endpoint=True)
    return np.take_along_axis(values, rng.integers(used, size=lists.shape), axis=1)


def _nearly_sorted(rng: np.random.Generator, lists: np.ndarray) -> np.ndarray:
    """Sorts each list, and then moves each value by about one place. Half are then reversed."""
    order = np.argsort(np.arange(lists.shape[1]) + rng.normal(size=lists.shape), axis=1)
    values = np.take_along_axis(np.sort(lists, axis=1), order, axis=1)
    values[::2] = values[::2, ::-1]
    return values


def _as_large_as(lists: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values * (_magnitudes(lists) / _magnitudes(values))


def _magnitudes(lists: np.ndarray) -> np.ndarray:
    return np.abs(lists).max(axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)


# The share of the training lists that has each shape. The rest stay as the paper draws them.
# Small shares are enough for the unusual shapes, and larger ones cost accuracy on uniform lists.
TRAINING_SHAPES: list[tuple[Shape, float]] = [
    # Most of the paper's lists are narrow or of one sign, so a model learns less from them than
    # from zero-mean lists.
    (_zero_mean, 20 / 32),
    (_signed_lognormal, 3 / 32),
    (functools.partial(_with_outlier, decades=(0.5, 5)), 2 / 32),
    (functools.partial(_with_ties, levels=(2, 5)), 1 / 32),
    (_nearly_sorted, 1 / 32),
]
TEST_SHAPES: dict[str, Shape] = {
    "lognormal": _lognormal,
    "cauchy": _cauchy,
    "ties": functools.partial(_with_ties, levels=(3, 3)),
    "outlier": functools.partial(_with_outlier, decades=(2, 2)),
    "nearly_sorted": _nearly_sorted,
}


def mixed_examples(targets_of: Targets, rng: np.random.Generator, lists: np.ndarray) -> Examples:
    """Replaces most of the paper's lists with lists of other shapes, and computes their targets.

    `TRAINING_SHAPES` gives the share of each shape. A list keeps its original values if the task's
    function is undefined on the replacement, as when the function divides by the difference of two
    tied values. It also keeps them if the new target would be too large (see `_MOST_GROWTH`).
    """
    shapes, shares = zip(*TRAINING_SHAPES, strict=True)
    kinds = np.searchsorted(np.cumsum(shares), rng.random(len(lists)))
    # Keep at least one list unchanged, to measure the usual size of the targets.
    kinds[0] = len(shapes)
    unchanged = lists[kinds == len(shapes)]
    usual = Examples(unchanged, targets_of(unchanged))
    are_classes = usual.targets.dtype.kind in "iu"
    limit = np.inf if are_classes else _MOST_GROWTH * float(np.abs(usual.targets).max()) or np.inf

    def bounded_targets(batch: np.ndarray) -> np.ndarray:
        if np.abs(targets := targets_of(batch)).max() > limit:
            raise InputError("a target is far larger than the others")
        return targets

    def reshaped(shape: Shape, originals: np.ndarray) -> Examples:
        batch = shape(rng, originals).astype(np.float32)
        with contextlib.suppress(InputError):
            return Examples(batch, bounded_targets(batch))
        batch = np.where(_has_targets(bounded_targets, batch)[:, None], batch, originals)
        return Examples(batch, targets_of(batch))

    groups = [reshaped(shapes[kind], lists[kinds == kind]) for kind in np.unique(kinds)[:-1]]
    by_kind = jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups, usual)
    return by_kind.rows(kinds.argsort(kind="stable").argsort())


def shape_tests(targets_of: Targets, plan: SplitPlan) -> dict[str, Examples]:
    """Returns a test set of length n for each of `TEST_SHAPES`, keyed like "shape/ties".

    Lists on which the task's function is undefined are left out, with a warning.
    """
    tests = {}
    for name, shape in TEST_SHAPES.items():
        rng = plan.rng(TEST, 1, "shape", name)
        lists = shape(rng, sample_lists(rng, plan.eval_samples, plan.n)).astype(np.float32)
        try:
            targets = targets_of(lists)
        except InputError:
            lists = lists[_has_targets(targets_of, lists)]
            text = "the test %r leaves out %d of %d lists, on which the function has no value"
            _logger.warning(text, name, plan.eval_samples - len(lists), plan.eval_samples)
            if not len(lists):
                continue
            targets = targets_of(lists)
        tests[f"shape/{name}"] = Examples(lists, targets, np.full(len(lists), plan.n, np.int32))
    return tests


def _has_targets(targets_of: Targets, lists: np.ndarray) -> np.ndarray:
    found = np.zeros(len(lists), bool)
    for index, values in enumerate(lists):
        with contextlib.suppress(InputError):
            targets_of(values[None])
            found[index] = True
    return found
