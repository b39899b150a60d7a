"""Summaries: a few running numbers that describe a list, whatever the order of its items.

A summary's first number is always the count of items. A summary can be updated with one more item
(`with_item`), or merged with the summary of a later part of the list (`merged`).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from posjax.algorithms.probing.features import (
    Feature,
    exponents,
    feature_values,
    features_as_json,
    features_from_json,
    weighted_sum,
)
from posjax.protocols.terms import if_less
from posjax.types import Json

_Powers: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Sums:
    """Running sums over the items.

    Each row of `weights` defines one sum, and has a coefficient for each of the `features` (simple
    functions of an item). Each item adds the weighted sum of its features to that sum. For example,
    with the features 1, x and x^2, the row [0, 0, 1] defines the sum of squares.
    """

    features: Sequence[Feature]
    weights: Sequence[Sequence[float]]

    @classmethod
    def of_each(cls, features: Sequence[Feature]) -> Self:
        """Returns a summary with one sum for each feature.

        The first feature's sum is replaced by the count. This loses nothing, since that feature is
        either the constant 1, or a one-hot feature that the count and the others determine.
        """
        return cls([(), *features[1:]], np.eye(len(features)).tolist())

    @property
    def names(self) -> list[str]:
        totals = len(self.weights) - 1
        return ["count", *(["total"] if totals == 1 else (f"total{k}" for k in range(totals)))]

    def of_lists(self, lists: np.ndarray, is_item: np.ndarray) -> np.ndarray:
        """Returns the summaries [count, size] of padded lists [count, n, width].

        `is_item` [count, n] is False on the padding.
        """
        values = np.where(is_item[..., None], feature_values(self.features, lists), 0)
        return values.sum(axis=1) @ np.transpose(self.weights)

    def of_item(self, item: Sequence[Any]) -> list[Any]:
        return [weighted_sum(row, self.features, item) for row in self.weights]

    def merged(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        return [a + b for a, b in zip(earlier, later, strict=True)]

    def with_item(self, state: Sequence[Any], item: Sequence[Any]) -> list[Any]:
        return self.merged(state, self.of_item(item))

    def as_json(self) -> Json:
        return {"features": features_as_json(self.features), "weights": self.weights}


@dataclasses.dataclass(frozen=True)
class Moments:
    """A summary that holds the count, the means and the central moments of the items.

    A central moment is stored as a sum of products of deviations from the means, and is not divided
    by the count.

    `width` is how many numbers an item has, and `order` is the highest degree of a product. The
    moments are updated by Welford's method (1962) and merged by that of Chan et al. (1979), both
    generalised to any order (Pébay, 2008). Plain sums of powers would lose the variance of values
    that lie far from zero to rounding error.
    """

    width: int
    order: int

    @functools.cached_property
    def powers(self) -> list[_Powers]:
        """For each entry of the summary, the exponent of each of the item's numbers.

        For example, with items (x, y), the exponents (1, 1) stand for the sum of
        `(x - mean_x) * (y - mean_y)`. The entry whose exponents are all 0 is the count, and an
        entry whose exponents add up to 1 is a mean.
        """
        return exponents(self.width, self.order)

    @property
    def names(self) -> list[str]:
        if self.width == 1:
            return ["count", "mean", *(f"m{power}" for power in range(2, self.order + 1))]
        places = ["".join(str(at) * power for at, power in enumerate(p)) for p in self.powers[1:]]
        return ["count", *(f"mean{each}" if len(each) == 1 else f"m{each}" for each in places)]

    def of_lists(self, lists: np.ndarray, is_item: np.ndarray) -> np.ndarray:
        weights, counts = is_item[..., None], is_item.sum(axis=1, keepdims=True)
        from_first = (lists - lists[:, :1]) * weights  # A constant list must give exactly 0.
        offsets = from_first.sum(axis=1) / counts
        products = ((from_first - offsets[:, None])[:, :, None] ** self.powers).prod(axis=-1)
        summary = (products * weights).sum(axis=1)
        summary[:, 1 : 1 + self.width] = lists[:, 0] + offsets
        return summary

    def of_item(self, item: Sequence[Any]) -> list[Any]:
        return [1, *item, *[0] * (len(self.powers) - 1 - self.width)]

    def merged(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        count, places = earlier[0] + later[0], range(1, 1 + self.width)
        gaps = [later[at] - earlier[at] for at in places]
        moves = [gap * later[0] / count for gap in gaps]
        means = [earlier[at] + move for at, move in zip(places, moves, strict=True)]
        before = self._about(earlier, [-move for move in moves])
        after = self._about(later, [gap - move for gap, move in zip(gaps, moves, strict=True)])
        return [count, *means, *(a + b for a, b in zip(before, after, strict=True))]

    def with_item(self, state: Sequence[Any], item: Sequence[Any]) -> list[Any]:
        merged = self.merged(state, self.of_item(item))
        # For the second moments, Welford's update gives the same result with fewer operations.
        for at, powers in enumerate(self.powers):
            if sum(powers) == 2:
                i, j = np.repeat(range(self.width), powers).tolist()
                merged[at] = state[at] + (item[i] - state[1 + i]) * (item[j] - merged[1 + j])
        return merged

    def as_json(self) -> Json:
        return {"width": self.width, "order": self.order}

    def _about(self, summary: Sequence[Any], shifts: Sequence[Any]) -> list[Any]:
        """Returns the moments of order 2 and above after `shifts` is added to every deviation.

        They follow from the unshifted moments by the binomial theorem.
        """
        moments = dict(zip(self.powers, summary, strict=True))

        def term(powers: _Powers, kept: _Powers) -> Any:
            lost = [s for s, p, k in zip(shifts, powers, kept, strict=True) for _ in range(p - k)]
            return math.prod(map(math.comb, powers, kept)) * math.prod(lost) * moments[kept]

        def shifted(powers: _Powers) -> Any:
            lower = itertools.product(*(range(power + 1) for power in powers))
            # Skip the terms of degree 1, since deviations from the mean sum to 0.
            return sum(term(powers, kept) for kept in lower if sum(kept) != 1)

        return [shifted(powers) for powers in self.powers[1 + self.width :]]


@dataclasses.dataclass(frozen=True)
class ShiftedMoments:
    """The moments of the items after the list's first item is subtracted from each.

    The first item, called the origin, is kept in the last entries of the summary.

    Float32 cannot hold the mean of values near 1e6 precisely enough to compute a variance near 1,
    but it holds the differences between such values exactly. The price is a larger error if the
    first item is an outlier.
    """

    moments: Moments

    @property
    def names(self) -> list[str]:
        width = self.moments.width
        return [*self.moments.names, *(f"origin{at if width > 1 else ''}" for at in range(width))]

    def of_item(self, item: Sequence[Any]) -> list[Any]:
        return [*self.moments.of_item([0] * len(item)), *item]

    def merged(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        (before, _), (after, its_origin) = self._parts(earlier), self._parts(later)
        origin = self._origin(earlier, its_origin)
        shifts = [theirs - ours for theirs, ours in zip(its_origin, origin, strict=True)]
        return [*self.moments.merged(before, _with_means_moved(after, shifts)), *origin]

    def with_item(self, state: Sequence[Any], item: Sequence[Any]) -> list[Any]:
        origin = self._origin(state, item)
        shifted = [number - base for number, base in zip(item, origin, strict=True)]
        return [*self.moments.with_item(self._parts(state)[0], shifted), *origin]

    def unshifted(self, state: Sequence[Any]) -> list[Any]:
        return _with_means_moved(*self._parts(state))

    def as_json(self) -> Json:
        return {"shifted": self.moments.as_json()}

    def _parts(self, state: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return state[: -self.moments.width], state[-self.moments.width :]

    def _origin(self, state: Sequence[Any], if_empty: Sequence[Any]) -> list[Any]:
        pairs = zip(self._parts(state)[1], if_empty, strict=True)
        return [if_less(0, state[0], kept, new) for kept, new in pairs]


def _with_means_moved(moments: Sequence[Any], shifts: Sequence[Any]) -> list[Any]:
    means = (mean + shift for mean, shift in zip(moments[1:], shifts, strict=False))
    return [moments[0], *means, *moments[1 + len(shifts) :]]


Summary: TypeAlias = Sums | Moments


def summary_from_json(stored: Json) -> Summary | ShiftedMoments:
    if "shifted" in stored:
        return ShiftedMoments(Moments(**stored["shifted"]))
    if "features" in stored:
        return Sums(features_from_json(stored["features"]), stored["weights"])
    return Moments(**stored)
