"""Chooses the sets of features to try for a task, and the items on which to test each set.

A feature is a simple function of one item (see `features`), and the test items are called probes.
If a sampler draws only a few values, a polynomial of high degree can fit any function on those
values. So the probes also lie between the drawn items and beyond them, wherever the function is
defined. A formula that fits all the probes then describes the function itself, and does not just
interpolate the samples.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from posjax.algorithms.probing.features import (
    EXCEEDS,
    FUNCTIONS,
    MATCHES,
    Factor,
    Feature,
    feature_values,
    highest_degree,
    monomials,
    one_hot,
)
from posjax.algorithms.probing.oracle import Oracle
from posjax.algorithms.probing.thresholds import Curve, find_thresholds
from posjax.tasks.specs import ArraySpec

_WIDEST_ITEM, _MOST_OUTPUTS = 32, 8
# Comparisons, and functions such as log, are tried only if an item has at most this many numbers.
_WIDEST_COMPARED = 4
_MOST_MONOMIALS = 48
_PROBES_PER_FEATURE, _SPARE_PROBES = 2, 12
_POOL = 192
_WIDENING = 4  # Probes reach this many times as far from the middle as the drawn items do.
_MOST_SUSPECTS = 32
_DRAWN_CONTEXTS = 32


class Dictionary(NamedTuple):
    """A set of `features`, with the probe `items` [count, width] on which to fit them.

    There are enough items both to fit a weighted sum of the features and to check the fit.
    """

    features: list[Feature]
    items: np.ndarray


def can_probe(spec: ArraySpec) -> bool:
    """Returns whether probing suits the task.

    An answer must be a few numbers rather than a class, and an item must be a symbol or a few
    numbers.
    """
    is_small = (spec.in_features or 1) <= _WIDEST_ITEM and (spec.out_features or 1) <= _MOST_OUTPUTS
    return is_small and not spec.num_classes


class Probes:
    def __init__(self, oracle: Oracle, contexts: Sequence[tuple[int, int]]) -> None:
        """Prepares to probe the oracle's function.

        A context is a list in which one item is varied while the others stay fixed. Each pair in
        `contexts` gives the numbers of fixed items before and after the varied item.
        """
        self._contexts = contexts
        self._oracle, self._rng, self._width = oracle, oracle.rng, oracle.drawn.shape[-1]
        self._drawn = oracle.drawn.reshape(-1, self._width)
        self._low, self._high = self._drawn.min(axis=0), self._drawn.max(axis=0)
        refuting = [each.inputs[each.scored] for each in oracle.counterexamples]
        self._refuting = np.concatenate([self._drawn[:0], *refuting])

    @functools.cached_property
    def typical(self) -> np.ndarray:
        """Items [count, width] within the sampler's range.

        Drawn items alternate with items that are uniform over that range. If the items are symbols,
        or the function fails on the uniform items, there are only drawn items.
        """
        drawn = self._rng.permutation(self._drawn)[:_POOL]
        if self._oracle.spec.num_symbols:
            return drawn
        between = self._uniform(self._low, self._high, len(drawn))
        is_answered = self._is_answered(between[:8]).all()
        return _interleaved(drawn, between) if is_answered else drawn

    def dictionaries(self) -> Iterator[Dictionary]:
        """Yields each set of features with its probe items, the simplest set first.

        Each set is computed only when it is requested.
        """
        if symbols := self._oracle.spec.num_symbols:
            yield Dictionary(one_hot(symbols), np.arange(symbols, dtype=float)[:, None])
            return
        for features, special in self._features():
            items = np.concatenate([self._pool[: _enough_for(features)], special])
            items = items[np.isfinite(feature_values(features, items)).all(axis=1)]
            is_defined = np.isfinite(feature_values(features, self._drawn)).all()
            if is_defined and len(np.unique(items, axis=0)) >= len(features) + 3:
                yield Dictionary(features, items)
        # The function may behave differently outside the sampler's range, so the last set of
        # features is fitted only on items that the sampler drew. A model that is learned from this
        # set is later restricted to a limited range of items.
        features = monomials(self._width, highest_degree(self._width, _MOST_MONOMIALS, 2))
        if len(items := np.unique(self._drawn[:_POOL], axis=0)) > _POOL / 2:
            yield Dictionary(features, self._rng.permutation(items)[: _enough_for(features)])

    @functools.cached_property
    def comparisons(self) -> list[Factor] | None:
        """A comparison for each threshold at which the answer has a jump or a kink.

        It is None if there are too many thresholds, or if an item has too many numbers.
        """
        if self._width > _WIDEST_COMPARED:
            return None
        found = []
        for place in range(self._width):
            values = np.unique(self._drawn[:, place])
            suspects = values if len(values) <= _MOST_SUSPECTS else values[:0]
            curve, edges = self._curve(place), self._edges(place)
            if (each := find_thresholds(curve, edges, suspects, self._oracle.tolerance)) is None:
                return None
            found += [Factor(operation, place, threshold) for operation, threshold in each]
        return found

    def _features(self) -> Iterator[tuple[list[Feature], np.ndarray]]:
        """Yields each set of features, with any probe items that it needs besides `_pool`."""
        width, none = self._width, self._drawn[:0]
        degrees = sorted({highest_degree(width, _MOST_MONOMIALS, most) for most in (1, 2, 4)})
        for degree in degrees:
            yield monomials(width, degree), none
        if width > _WIDEST_COMPARED:
            return

        def times(factors: list[Factor], degree: int) -> list[Feature]:
            products = itertools.product(factors, monomials(width, degree))
            return monomials(width, 2) + [(factor, *monomial) for factor, monomial in products]

        for name, place in itertools.product(FUNCTIONS, range(width)):
            yield times([Factor(name, place)], 1), none
        for first, second in itertools.combinations(range(width), 2):
            ties = self._rng.permutation(self.typical)[: 4 * width]
            ties[:, first] = ties[:, second]
            pair = [Factor(name, first, second) for name in (MATCHES, EXCEEDS)]
            yield times(pair, 1), self._answered(ties)
        if comparisons := self.comparisons:
            yield times(comparisons, 2 if width <= 2 else 1), self._around(comparisons)

    @functools.cached_property
    def _pool(self) -> np.ndarray:
        """The probes that all feature sets share.

        Two thirds of them are `typical` items. The others are drawn from a wider range.
        """
        wide = self._uniform(*self._wide_range, len(self.typical) // 2)
        if len(extremes := self._extremes):
            low, high = np.fmin(self._low, extremes.min(0)), np.fmax(self._high, extremes.max(0))
            wide[::2] = self._uniform(low, high, len(wide[::2]))
        wide = wide.round() if self._oracle.has_whole_items else wide
        far = _interleaved(wide[: len(extremes)], extremes)
        far = np.concatenate([far, wide[len(extremes) :]])
        return self._answered(_interleaved(self.typical[::2], self.typical[1::2], far))

    @property
    def _extremes(self) -> np.ndarray:
        """The most extreme items in the counterexamples.

        For each of an item's numbers, they include the item in which that number is smallest and
        the item in which it is largest.
        """
        if not len(items := self._refuting):
            return items
        return items[np.unique([items.argmin(axis=0), items.argmax(axis=0)])]

    @functools.cached_property
    def _wide_range(self) -> tuple[np.ndarray, np.ndarray]:
        middle, reach = (self._low + self._high) / 2, _WIDENING * (self._high - self._low) / 2
        low = middle - reach
        # If the sampler's integers are never negative, keep the probes non-negative too. A user's
        # loop over a number's digits may never end on a negative number.
        if self._oracle.has_whole_items:
            low = np.where(self._low >= 0, np.maximum(low, np.minimum(self._low, 1)), low)
        return low, middle + reach

    def _edges(self, place: int) -> list[float]:
        """Returns the edges of the intervals in which to search for thresholds.

        The thresholds are on the number at index `place` of an item.

        One interval covers the sampler's range. The others are wider the further they lie from that
        range.
        """
        low, high = self._low[place], self._high[place]
        ends = [*(end[place] for end in self._wide_range), *self._extremes[:, place]]
        # Offset the edges by an irrational amount, so that a threshold at a simple number never
        # falls exactly on an edge.
        margin = (high - low or 1) / (10 * np.pi)
        edges = [max(low - margin, min(ends) + margin / 100), high + margin / np.e]
        while edges[-1] < max(ends):
            edges.append(edges[-1] + 2 * (edges[-1] - low))
        while edges[0] > min(ends) + margin:
            edges.insert(0, max(edges[0] - 2 * (high - edges[0]), min(ends) + margin / 100))
        return edges

    def _curve(self, place: int) -> Curve:
        """Returns a function that shows how the task's answer depends on one number of an item.

        The function takes values for the number at index `place`. It puts each value into one item
        of a few otherwise fixed lists (the contexts), and returns the task's answers for those
        lists.

        In many contexts the item has no effect on the answer. So this draws many contexts, and
        keeps the few in which the item's effects are largest and least alike.
        """
        before, after = np.resize(self._contexts, (_DRAWN_CONTEXTS, 2)).T
        lists = self._rng.choice(self.typical, (_DRAWN_CONTEXTS, 1 + max(before + after)))

        def answers(chosen: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            varied = np.tile(lists[chosen], (len(numbers), 1, 1, 1))
            varied[:, np.arange(len(chosen)), before[chosen], place] = numbers[:, None]
            lengths = np.tile((before + 1 + after)[chosen], len(numbers))
            return self._oracle(np.concatenate(varied), lengths).reshape(len(numbers), -1)

        numbers = np.quantile(self.typical[:, place], np.linspace(0, 1, 12), method="nearest")
        effects = np.nan_to_num(np.diff(answers(np.arange(_DRAWN_CONTEXTS), numbers), axis=0))
        columns = scipy.linalg.qr(effects, mode="r", pivoting=True)[1][: len(self._contexts)]
        return functools.partial(answers, np.unique(columns * _DRAWN_CONTEXTS // effects.shape[1]))

    def _around(self, comparisons: list[Factor]) -> np.ndarray:
        """Returns items at each threshold, and in each interval that the thresholds bound."""
        items = []
        for place in range(self._width):
            edges = self._edges(place)
            thresholds = sorted({each.argument for each in comparisons if each.place == place})
            pieces = itertools.pairwise(sorted([edges[0], *thresholds, edges[-1]]))
            count = 4 * self._width
            numbers = [np.full(count, threshold) for threshold in thresholds]
            numbers += [self._rng.uniform(*piece, count) for piece in pieces if thresholds]
            for each in numbers:
                items.append(self._rng.choice(self.typical, count))
                items[-1][:, place] = each
        return self._answered(np.concatenate(items))

    def _uniform(self, low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
        return self._rng.uniform(low, high, (count, self._width)).astype(np.float32).astype(float)

    def _is_answered(self, items: np.ndarray) -> np.ndarray:
        return np.isfinite(self._oracle(items[:, None])).all(axis=1)

    def _answered(self, items: np.ndarray) -> np.ndarray:
        return items[self._is_answered(items)]


def _enough_for(features: list[Feature]) -> int:
    return _PROBES_PER_FEATURE * len(features) + _SPARE_PROBES


def _interleaved(*parts: np.ndarray) -> np.ndarray:
    count = min(map(len, parts))
    return np.stack([part[:count] for part in parts], axis=1).reshape(-1, parts[0].shape[-1])
