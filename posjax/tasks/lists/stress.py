"""Stress tests: lists that random sampling hardly ever draws, to expose nearly right algorithms.

For example, an algorithm that wrongly caps a sum at 500 fails only on a long run of large items.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from posjax.errors import InputError
from posjax.tasks.examples import Examples
from posjax.tasks.lists.item_limits import ItemLimits

# A function from lists [count, n, ...] to their targets. It raises InputError if the task is
# undefined on any of the lists.
Targets = Callable[[np.ndarray], np.ndarray]

POOLED_LISTS = 256  # Stress tests are built from the items of this many sampled lists.
_SHORT_BATCH, _SHORT_LENGTH = 32, 256
_BEYOND_BATCH, _BEYOND_LENGTH = 12, 32
_LONG_BATCH, _LONG_LENGTH = 8, 2**14
_LARGE_FACTORS = (8, 1024, 64)
_FIRST_LENGTH = 8
# The seconds of processor time allowed for computing the targets of one batch, depending on whether
# the task's function appears to run in linear time.
_SECONDS_IF_LINEAR, _SECONDS_OTHERWISE = 20.0, 2.0
# The function counts as quadratic if doubling the length multiplies its running time by this much.
# The ratio would be 2 for a linear function, and 4 for a quadratic one.
_QUADRATIC_GROWTH = 3.2
_MOST_FEATURES_VARIED = 16
# How far outside a sampler's range the stress tests place values, in multiples of that range's
# width.
_DISTANCES = (0.5, 1, 10, 1000)


def short_lists(rng: np.random.Generator, drawn: np.ndarray, any_scale: bool) -> list[np.ndarray]:
    """Returns one or two batches of constant, sorted and other patterned lists.

    `_patterned_lists` describes the patterns.

    Args:
        rng: the source of randomness.
        drawn: lists from the task's sampler, whose items are rearranged.
        any_scale: whether the task is meant for numbers of any size. If so, a second batch has the
            same lists multiplied by large numbers.
    """
    patterned = _patterned_lists(rng, drawn, _SHORT_BATCH // 4, _SHORT_LENGTH)
    if not any_scale:
        return [patterned]
    factors = np.resize(_LARGE_FACTORS, (len(patterned), 1)).astype(np.float32)
    return [patterned, factors * patterned]


def lists_outside(
    rng: np.random.Generator, drawn: np.ndarray, limits: ItemLimits
) -> Iterator[np.ndarray]:
    """Yields batches of lists made from the items of `drawn`, with some moved outside `limits`."""
    items = drawn.reshape(-1, *drawn.shape[2:])
    return _lists_beyond(rng, rng.choice(items, (_BEYOND_BATCH, _BEYOND_LENGTH)), limits)


def long_lists(rng: np.random.Generator, drawn: np.ndarray) -> np.ndarray:
    return _patterned_lists(rng, drawn, _LONG_BATCH // 4, _LONG_LENGTH)


def as_tests(
    targets_of: Targets, batches: Iterable[np.ndarray], per_example: bool
) -> Iterator[Examples]:
    """Yields each batch with its targets, padded so that few shapes have to be compiled."""
    for lists in batches:
        if examples := _answered(targets_of, lists):
            longest = max(example.inputs.shape[1] for example in examples)
            length = _SHORT_LENGTH if longest <= _SHORT_LENGTH else lists.shape[1]
            padded = [example.padded(length, per_example) for example in examples]
            yield jax.tree.map(lambda *rows: np.concatenate(rows), *padded)


def _patterned_lists(
    rng: np.random.Generator, drawn: np.ndarray, count: int, length: int
) -> np.ndarray:
    """Arranges the items of the `drawn` lists in `count` lists of each of four patterns.

    The patterns are constant lists, long runs, lists of two values, and sorted lists. A list that
    rises and then falls, or the reverse, counts as sorted.
    """
    values = np.unique(drawn.reshape(-1, *drawn.shape[2:]), axis=0)  # In rising order.

    def constant(index: int) -> np.ndarray:
        # The first two lists repeat the largest value and the smallest value.
        if len(values) <= count or index < 2:
            return np.full(length, (index - 1) % len(values))
        return np.full(length, rng.integers(len(values)))

    def runs(index: int) -> np.ndarray:
        mean_run = length ** ((index + 1) / (count + 1))
        run_numbers = np.cumsum(rng.random(length) < 1 / mean_run)
        return rng.integers(len(values), size=length + 1)[run_numbers]

    def two_values(index: int) -> np.ndarray:
        pair = rng.integers(len(values), size=2) if index else np.array([0, len(values) - 1])
        return pair[(rng.random(length) < rng.uniform(0.05, 0.95)).astype(int)]

    def in_order(index: int) -> np.ndarray:
        rising = np.sort(rng.integers(len(values), size=length))
        falling = rising[::-1]
        valley, hill = (np.r_[order[::2], order[1::2][::-1]] for order in (falling, rising))
        return (valley, hill, rising, falling)[index % 4]

    patterns = constant, runs, two_values, in_order
    return values[np.array([pattern(index) for pattern in patterns for index in range(count)])]


def _lists_beyond(
    rng: np.random.Generator, lists: np.ndarray, limits: ItemLimits
) -> Iterator[np.ndarray]:
    """Yields batches that break the limits. Each list breaks just one limit of one feature."""
    count, length = lists.shape[:2]
    items = lists.reshape(count, length, -1)
    shares = np.resize([0.03, 0.3, 1.0], (count, 1))
    distances = np.resize(_DISTANCES, (count, 1))

    def with_values(feature: int, values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        changed = items.astype(dtype)
        chosen = rng.random((count, length)) < shares
        changed[..., feature] = np.where(chosen, values, items[..., feature])
        return changed.reshape(lists.shape)

    wide = np.int64 if lists.dtype.kind in "iu" else np.float32
    features = zip(limits.low, limits.high, limits.whole, strict=True)
    for feature, (low, high, whole) in enumerate(list(features)[:_MOST_FEATURES_VARIED]):
        excess = (high - low or 1) * distances * rng.random((count, length))
        excess = np.ceil(excess) if whole else excess
        yield with_values(feature, high + excess, wide)
        yield with_values(feature, low - excess, wide)
        if whole:
            yield with_values(feature, rng.uniform(low, high, (count, length)), np.float32)


def _answered(targets_of: Targets, lists: np.ndarray) -> list[Examples]:
    """Returns each list as an example, truncated to a length that the task's function can handle.

    Starting from a short prefix, the length is doubled for as long as the function returns targets,
    and does so quickly enough. A list is left out if the function fails even on its shortest
    prefix.
    """
    found: dict[int, Examples] = {}
    growing, length = list(range(len(lists))), min(_FIRST_LENGTH, lists.shape[1])
    costs: list[float] = []
    while growing:
        before = time.process_time()
        rows = zip(growing, _each_answered(targets_of, lists[growing, :length]), strict=True)
        growing = []
        for row, example in rows:
            if example is not None:
                growing.append(row)
                found[row] = example
        costs.append(time.process_time() - before)
        if length == lists.shape[1] or _is_too_slow(costs):
            break
        length = min(2 * length, lists.shape[1])
    return list(found.values())


def _is_too_slow(costs: Sequence[float]) -> bool:
    """Returns whether to stop doubling the length, given the seconds that each length took.

    A function that runs in linear time gets a far larger time budget, so that the load on the
    machine does not change which lists are tested.
    """
    growth = math.sqrt(costs[-1] / max(costs[-3], 1e-6)) if len(costs) > 2 else 2
    allowed = _SECONDS_IF_LINEAR if growth < _QUADRATIC_GROWTH else _SECONDS_OTHERWISE
    return sum(costs) + costs[-1] * min(max(growth, 2), 8) > allowed


def _each_answered(targets_of: Targets, lists: np.ndarray) -> list[Examples | None]:
    try:
        targets = targets_of(lists)
    except InputError:
        if len(lists) == 1:
            return [None]
        halves = np.array_split(lists, 2)
        return [example for half in halves for example in _each_answered(targets_of, half)]
    length = np.array([lists.shape[1]], np.int32)
    return [Examples(x[None], y[None], length) for x, y in zip(lists, targets, strict=True)]
