"""The position of a quantile in a sorted list, and how to infer that position from examples.

A position is an index counted from 0. A fractional position interpolates between two items.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.tasks.lists.prefixes import Prefixes

LINEAR = "linear"
# The methods of `np.quantile` for a position p that lies between two items. Each is given as source
# code, and as a function of p.
ROUNDINGS: dict[str, tuple[str, Callable[[Fraction], Fraction | int]]] = {
    LINEAR: ("p", lambda p: p),
    "lower": ("floor(p)", math.floor),
    "higher": ("ceil(p)", math.ceil),
    "midpoint": ("(floor(p) + ceil(p)) / 2", lambda p: Fraction(math.floor(p) + math.ceil(p), 2)),
    "nearest": ("round(p)", round),
}
_DENOMINATORS = (*range(2, 21), 100, 1000)
# The rounding error allowed in a float32 target, as a fraction of the largest item.
_ROUNDING = 1e-6

# For each length, the lowest and the highest position that the examples allow.
PositionBounds = Mapping[int, tuple[float, float]]


class QuantilePosition(NamedTuple):
    """The position of the answer in a sorted list, as a function of the list's length n.

    The position is `quantile * (n - 1) + offset`, counted from 0. It is clipped to the list, and
    then rounded by the method that `rounding` names in `ROUNDINGS`.
    """

    quantile: Fraction
    offset: Fraction = Fraction(0)
    rounding: str = LINEAR

    def __call__(self, n: int) -> Fraction:
        position = min(max(self.quantile * (n - 1) + self.offset, Fraction(0)), Fraction(n - 1))
        return Fraction(ROUNDINGS[self.rounding][1](position))

    def is_within(self, bounds: PositionBounds) -> bool:
        return all(low <= self(n) <= high for n, (low, high) in reversed(list(bounds.items())))


def position_bounds(prefixes: Prefixes) -> PositionBounds | None:
    """For each length, finds the range of positions in the sorted list that fit the targets.

    Returns None if, at some length, no single position gives the targets of all the examples. That
    quickly rules out any function that depends on the order of the items.
    """
    bounds = {}
    for n, is_scored in enumerate(prefixes.scored.T, start=1):
        if not is_scored.any():
            continue
        items = np.sort(np.float64(prefixes.inputs[is_scored, :n]), axis=1)
        targets = np.float64(prefixes.targets[is_scored, n - 1])
        noise = _ROUNDING * np.abs(items).max(axis=1) + np.finfo(float).tiny
        if ((targets + noise < items[:, 0]) | (targets - noise > items[:, -1])).any():
            return None
        low, high = (
            _position_of(items, targets - noise).max(),
            _position_of(items, targets + noise).min(),
        )
        if not low <= high:
            return None
        bounds[n] = float(low), float(high)
    return bounds


def interpolating_positions(bounds: PositionBounds) -> Iterator[QuantilePosition]:
    """Yields the interpolated positions that fit `bounds`, simplest fractions first.

    Such a position is an affine function of the length. Its slope and offset are estimated from the
    shortest and the longest length at which the answer is not the minimum or the maximum.
    """
    inside = [
        (n, (low + high) / 2) for n, (low, high) in bounds.items() if low > 0 and high < n - 1
    ]
    if len(inside) < 2:
        return
    (first, start), (last, end) = inside[0], inside[-1]
    for quantile in _simplest_near((end - start) / (last - first)):
        for offset in (Fraction(0), *_simplest_near(end - quantile * (last - 1))):
            if 0 < quantile < 1 and QuantilePosition(quantile, offset).is_within(bounds):
                yield QuantilePosition(quantile, offset)


def rounding_positions(bounds: PositionBounds) -> Iterator[QuantilePosition]:
    """Yields the positions that fit `bounds`, trying each rounding method in `ROUNDINGS`.

    Many of these agree on short lists, so `bounds` must come from a long list.
    """
    longest = max(bounds)
    for denominator in _DENOMINATORS:
        for quantile in (Fraction(numerator, denominator) for numerator in range(1, denominator)):
            if abs(quantile * (longest - 1) - bounds[longest][0]) > 2:
                continue
            # Common definitions put quantile q at position q (n - 1), or at q n minus 0, 1/2, 1 or
            # 3/2.
            offsets = Fraction(0), *(quantile - Fraction(halves, 2) for halves in range(4))
            for offset, rounding in itertools.product(offsets, ROUNDINGS):
                if (position := QuantilePosition(quantile, offset, rounding)).is_within(bounds):
                    yield position


def _position_of(items: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the fractional index at which each value lies in its row of sorted `items`."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        shares = (values[:, None] - items[:, :-1]) / np.diff(items, axis=1)
    return np.clip(np.nan_to_num(shares), 0, 1).sum(axis=1)


def _simplest_near(value: float) -> list[Fraction]:
    near = [Fraction(value).limit_denominator(most) for most in (20, 100, 1000)]
    return [*near, *(as_fraction(round(value, digits)) for digits in (4, 5, 7))]
