"""The paper's five list tasks. Each maps [..., n] to [..., n] along the last axis."""

import bisect
from collections.abc import Iterator

import numpy as np


def cumsum(x: np.ndarray) -> np.ndarray:
    """The sum of each prefix.

    >>> cumsum(np.array([3.0, -1.0, 2.0])).tolist()
    [3.0, 2.0, 4.0]
    """
    return np.cumsum(x, axis=-1)


def cummin(x: np.ndarray) -> np.ndarray:
    """The minimum of each prefix.

    >>> cummin(np.array([3.0, 1.0, 2.0])).tolist()
    [3.0, 1.0, 1.0]
    """
    return np.minimum.accumulate(x, axis=-1)


def cummedian(x: np.ndarray) -> np.ndarray:
    """The median of each prefix; the midpoint of the middle two for an even count.

    >>> cummedian(np.array([3.0, 1.0, 8.0])).tolist()
    [3.0, 2.0, 3.0]
    """
    medians = [list(_running_median(items)) for items in x.reshape(-1, x.shape[-1]).tolist()]
    return np.array(medians, x.dtype if x.dtype.kind in "fO" else float).reshape(x.shape)


def _running_median(items: list[float]) -> Iterator[float]:
    """Yields the median of each prefix, by inserting each item into a sorted list.

    On long lists, this is far faster than computing each median from scratch.
    """
    ordered: list[float] = []
    for count, item in enumerate(items, start=1):
        bisect.insort(ordered, item)
        middle = count // 2
        yield ordered[middle] if count % 2 else (ordered[middle - 1] + ordered[middle]) / 2


def sort(x: np.ndarray) -> np.ndarray:
    """The values in ascending order.

    >>> sort(np.array([3.0, 1.0, 2.0])).tolist()
    [1.0, 2.0, 3.0]
    """
    return np.sort(x, axis=-1)


def maxsubarray(x: np.ndarray) -> np.ndarray:
    """The largest sum of a non-empty contiguous run within each prefix.

    >>> maxsubarray(np.array([-2.0, 3.0, -1.0, 2.0])).tolist()
    [-2.0, 3.0, 3.0, 4.0]
    """
    # Use Kadane's recurrence. A difference of prefix sums would lose small values to cancellation.
    best_ending_here = np.array(x)
    for end in range(1, x.shape[-1]):
        best_ending_here[..., end] += np.maximum(best_ending_here[..., end - 1], 0)
    return np.maximum.accumulate(best_ending_here, axis=-1)
