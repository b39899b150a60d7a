"""Where a quantile lies in a sorted list, and finding that out from examples."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.tasks.lists.prefixes import Prefixes

LINEAR = "linear"
# NumPy's ways to treat a position p that lies between two items: as code, and as a function.
ROUNDINGS: dict[str, tuple[str, Callable[[Fraction], Fraction | int]]] = {
    LINEAR: ("p", lambda p: p),
    "lower": ("floor(p)", math.floor),
    "higher": ("ceil(p)", math.ceil),
    "midpoint": ("(floor(p) + ceil(p)) / 2", lambda p: Fraction(math.floor(p) + math.ceil(p), 2)),
    "nearest": ("round(p)", round),
}
_DENOMINATORS = (*range(2, 21), 100, 1000)
_ROUNDING = 1e-6  # Of a target, as a share of the largest item. It allows for float32.

# For each length, the lowest and the highest position that the examples allow.
PositionBounds = Mapping[int, tuple[float, float]]


class QuantilePosition(NamedTuple):
    """In a sorted list of n, the answer is at `quantile * (n - 1) + offset`, counted from 0."""

    quantile: Fraction
    offset: Fraction = Fraction(0)
    rounding: str = LINEAR

    def __call__(self, n: int) -> Fraction:
        position = min(max(self.quantile * (n - 1) + self.offset, Fraction(0)), Fraction(n - 1))
        return Fraction(ROUNDINGS[self.rounding][1](position))

    def is_within(self, bounds: PositionBounds) -> bool:
        return all(low <= self(n) <= high for n, (low, high) in reversed(list(bounds.items())))


def position_bounds(prefixes: Prefixes) -> PositionBounds | None:
    """Returns the range of sorted positions that the answers allow at each length, or None.

    It is None if no single position explains all answers of one length. That quickly rules out any
    function that depends on the order of the items.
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
    """Yields the lines through the observed positions, those with the simplest numbers first."""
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
    """Yields the rules that pick an item or a midpoint. Only long lists can tell these apart."""
    longest = max(bounds)
    for denominator in _DENOMINATORS:
        for quantile in (Fraction(numerator, denominator) for numerator in range(1, denominator)):
            if abs(quantile * (longest - 1) - bounds[longest][0]) > 2:
                continue
            # Besides q (n - 1), common definitions use q n, counted from 0, from 1 or from 1/2.
            offsets = Fraction(0), *(quantile - Fraction(halves, 2) for halves in range(4))
            for offset, rounding in itertools.product(offsets, ROUNDINGS):
                if (position := QuantilePosition(quantile, offset, rounding)).is_within(bounds):
                    yield position


def _position_of(items: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolates each value's position among its row of sorted items."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        shares = (values[:, None] - items[:, :-1]) / np.diff(items, axis=1)
    return np.clip(np.nan_to_num(shares), 0, 1).sum(axis=1)


def _simplest_near(value: float) -> list[Fraction]:
    near = [Fraction(value).limit_denominator(most) for most in (20, 100, 1000)]
    return [*near, *(as_fraction(round(value, digits)) for digits in (4, 5, 7))]
