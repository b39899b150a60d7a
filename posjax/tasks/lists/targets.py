"""The paper's five list tasks. Each maps [..., n] to [..., n] along the last axis."""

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
    return np.stack([np.median(x[..., : end + 1], axis=-1) for end in range(x.shape[-1])], axis=-1)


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
