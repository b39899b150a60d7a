"""Finding where a function of one number jumps or bends, by bisection."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from posjax.algorithms.probing.features import ABOVE, AT_LEAST, EQUAL_TO

MOST_THRESHOLDS = 4
_POINTS, _DEGREE = 9, 6
_DEEPEST, _MOST_INTERVALS = 30, 32
# A smooth function looks polynomial after fewer bisections than this.
_SHALLOWEST_THRESHOLD = 9
_NUDGE, _JUMP = 1e-7, 1e-4  # Relative to the interval, and to the function's values.

_GRID = np.linspace(0, 1, _POINTS)
_POLYNOMIALS = np.polynomial.chebyshev.chebvander(2 * _GRID - 1, _DEGREE)
_RESIDUAL = np.eye(_POINTS) - _POLYNOMIALS @ np.linalg.pinv(_POLYNOMIALS)

# Maps numbers [count] to values [count, several], which are NaN where it has none.
Curve = Callable[[np.ndarray], np.ndarray]


def find_thresholds(
    curve: Curve, edges: Sequence[float], suspects: np.ndarray, tolerance: float
) -> list[tuple[str, float]] | None:
    """Returns the thresholds at which the function is not smooth, or None if there are too many.

    Args:
        curve: the function.
        edges: cut the range into intervals, each of which is searched at its own scale.
        suspects: points at which it may have an isolated value, which bisection would miss.
        tolerance: the relative error of its values.
    """
    if (rough := _rough_intervals(curve, edges, tolerance)) is None:
        return None
    bends = {_simplest_between(low, high) for low, high in rough}
    places = np.array(sorted(bends | set(suspects.tolist())))
    if not places.size:
        return []
    nudge = _NUDGE * np.diff(edges).min()
    below, at, above = np.split(curve(np.concatenate([places - nudge, places, places + nudge])), 3)
    least_jump = _JUMP * np.abs(np.nan_to_num([below, at, above])).max(axis=0) + 100 * nudge

    def differ(a: np.ndarray, b: np.ndarray) -> list[bool]:
        return (np.abs(a - b) > least_jump).any(axis=1).tolist()

    comparisons = []
    jumps = differ(below, at), differ(at, above), differ(below, above)
    for place, before, after, across in zip(places.tolist(), *jumps, strict=True):
        if before and after:
            comparisons += [(EQUAL_TO, place), *([(ABOVE, place)] if across else [])]
        elif before or after or place in bends:
            comparisons.append((AT_LEAST if before else ABOVE, place))
    return comparisons if len(comparisons) <= MOST_THRESHOLDS else None


def _rough_intervals(
    curve: Curve, edges: Sequence[float], tolerance: float
) -> list[tuple[float, float]] | None:
    """Halves each interval on which no polynomial fits, and returns the smallest such ones."""
    intervals = np.array(list(itertools.pairwise(edges)))
    parents, found = intervals[:0], []
    known: dict[float, np.ndarray] = {}
    for depth in range(_DEEPEST + 1):
        points = intervals[:, :1] + _GRID * np.diff(intervals)
        if new := sorted(set(points.flat) - known.keys()):
            known |= zip(new, curve(np.array(new)), strict=True)
        values = np.array([[known[point] for point in row] for row in points.tolist()])
        if not depth:
            scales = np.abs(np.nan_to_num(values)).max(axis=1)
        is_rough = (np.abs(_RESIDUAL @ values).max(axis=1) > tolerance * scales / 10).any(axis=1)
        # At this depth a kink is lost in rounding error, but a jump is not.
        if depth > _SHALLOWEST_THRESHOLD:
            found += parents[~is_rough.reshape(-1, 2).any(axis=1)].tolist()
        parents, scales = intervals[is_rough], scales[is_rough].repeat(2, axis=0)
        most = _MOST_INTERVALS if depth < _SHALLOWEST_THRESHOLD else 2 * MOST_THRESHOLDS
        if len(parents) > most:
            return None
        if not len(parents):
            break
        middles = parents.mean(axis=1)
        intervals = np.c_[parents[:, 0], middles, middles, parents[:, 1]].reshape(-1, 2)
    return [*found, *parents.tolist()]


def _simplest_between(low: float, high: float) -> float:
    """Returns a number with few digits, or a simple fraction, in the interval or just beside it."""
    middle, width = (low + high) / 2, high - low
    for digits in range(-15, 16):
        fraction = Fraction(middle).limit_denominator(10 ** min(max(digits, 0), 2))
        for simple in round(middle, digits), float(fraction):
            if abs(simple - middle) <= width:
                return simple + 0.0  # Never -0.0.
    return middle
