"""Finds the thresholds at which a function of one number has a jump or a kink, by bisection."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from posjax.algorithms.probing.features import ABOVE, AT_LEAST, EQUAL_TO

MOST_THRESHOLDS = 4
_POINTS, _DEGREE = 9, 6
_DEEPEST, _MOST_INTERVALS = 30, 32
# For a smooth function, a polynomial fits each interval after fewer bisections than this. So an
# interval that still has no fit at this depth is taken to hold a threshold.
_SHALLOWEST_THRESHOLD = 9
# To detect a jump at a point, the function is evaluated just below and just above the point. The
# offset is `_NUDGE` times the width of the narrowest interval. Two values count as different if
# they differ by more than `_JUMP` times their magnitude.
_NUDGE, _JUMP = 1e-7, 1e-4

_GRID = np.linspace(0, 1, _POINTS)
_POLYNOMIALS = np.polynomial.chebyshev.chebvander(2 * _GRID - 1, _DEGREE)
_RESIDUAL = np.eye(_POINTS) - _POLYNOMIALS @ np.linalg.pinv(_POLYNOMIALS)

# A function that maps each of some numbers [count] to a vector of values, giving [count, values].
# It gives NaN where it is undefined.
Curve = Callable[[np.ndarray], np.ndarray]


def find_thresholds(
    curve: Curve, edges: Sequence[float], suspects: np.ndarray, tolerance: float
) -> list[tuple[str, float]] | None:
    """Returns the thresholds at which `curve` is not smooth, or None if there are too many.

    Each threshold comes with the comparison that describes it, as in `(ABOVE, 2.0)`.

    Args:
        curve: the function to examine.
        edges: the boundaries of the intervals to search. Each interval is searched at its own
            scale.
        suspects: points to check for an isolated spike, such as the one that `x == 3` has at 3.
            Bisection would miss such a spike.
        tolerance: the relative error of the function's values.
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
    """Returns tiny intervals around the curve's jumps and kinks, or None if there are too many.

    An interval is "rough" if no polynomial fits the curve on it. Rough intervals are halved
    repeatedly, and the smallest rough intervals are returned.
    """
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
        # An interval with a jump stays rough at every depth, but a kink eventually becomes too
        # small to tell from rounding error. So if an interval was still rough after many
        # bisections, record it even though both its halves look smooth.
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
