"""Features: simple functions of one item, such as x * y, 1 / x, or x where x > 2."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from posjax.algorithms.symbolic import functions
from posjax.protocols.terms import choose
from posjax.types import Json

POWER, ABOVE, AT_LEAST, EQUAL_TO = "power", "above", "at_least", "equal_to"
EXCEEDS, MATCHES = "exceeds", "matches"  # These compare two numbers of a vector.

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "reciprocal": functions.reciprocal,
    "log": functions.log,
    "exp": functions.exp,
    "sqrt": functions.sqrt,
    "sigmoid": lambda x: functions.reciprocal(1 + functions.exp(-x)),
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ABOVE: lambda a, b: a > b,
    AT_LEAST: lambda a, b: a >= b,
    EQUAL_TO: lambda a, b: a == b,
}


class Factor(NamedTuple):
    """A function of the number at one `place` in an item. A comparison gives 0 or 1.

    Attributes:
        argument: the exponent, the threshold, or the place of the number to compare with.
    """

    operation: str
    place: int
    argument: float = 0

    def of(self, item: Sequence[Any]) -> Any:
        """`item` holds a term, a symbol or an array for each place."""
        number = item[self.place]
        if self.operation == POWER:
            return math.prod([number] * int(self.argument))
        if self.operation in (EXCEEDS, MATCHES):
            compare = _COMPARISONS[ABOVE if self.operation == EXCEEDS else EQUAL_TO]
            return compare(number, item[int(self.argument)])
        if self.operation in _COMPARISONS:
            return _COMPARISONS[self.operation](number, self.argument)
        return FUNCTIONS[self.operation](number)


Feature: TypeAlias = tuple[Factor, ...]  # A product of factors. The empty product is 1.


def feature_of(feature: Feature, item: Sequence[Any]) -> Any:
    return math.prod(factor.of(item) for factor in feature)


def weighted_sum(weights: Sequence[Any], features: Sequence[Feature], item: Sequence[Any]) -> Any:
    """Returns the weighted sum of an item's features, with one `if` for each condition."""
    pairs = zip(weights, features, strict=True)
    total: Any = 0
    for condition, terms in itertools.groupby(pairs, key=lambda pair: _condition_of(pair[1])):
        part = sum(w * feature_of(feature[len(condition) :], item) for w, feature in terms if w)
        total += choose(condition[0].of(item), part, 0) if condition else part
    return total


def _condition_of(feature: Feature) -> Feature:
    """Returns its comparison, if it has one. That is always its first factor."""
    return feature[:1] if feature and feature[0].operation not in (POWER, *FUNCTIONS) else ()


def feature_values(features: Sequence[Feature], items: np.ndarray) -> np.ndarray:
    """Maps items [..., width] to [..., features]."""
    numbers, ones = list(np.moveaxis(items, -1, 0)), np.ones(items.shape[:-1])
    with np.errstate(all="ignore"):
        return np.stack([ones * feature_of(feature, numbers) for feature in features], axis=-1)


def exponents(width: int, degree: int) -> list[tuple[int, ...]]:
    """Lists the exponents of each monomial in `width` variables, those of lowest degree first."""
    return [
        tuple(places.count(place) for place in range(width))
        for total in range(degree + 1)
        for places in itertools.combinations_with_replacement(range(width), total)
    ]


def monomials(width: int, degree: int) -> list[Feature]:
    return [
        tuple(Factor(POWER, place, power) for place, power in enumerate(powers) if power)
        for powers in exponents(width, degree)
    ]


def highest_degree(width: int, most_monomials: int, at_most: int) -> int:
    """Returns the highest degree up to which there are few enough monomials."""
    return max(d for d in range(at_most + 1) if math.comb(width + d, d) <= most_monomials)


def one_hot(num_symbols: int) -> list[Feature]:
    return [(Factor(EQUAL_TO, 0, symbol),) for symbol in range(num_symbols)]


def features_as_json(features: Sequence[Feature]) -> list[Json]:
    return [{"factors": [list(factor) for factor in feature]} for feature in features]


def features_from_json(stored: Sequence[Json]) -> list[Feature]:
    return [tuple(Factor(*factor) for factor in feature["factors"]) for feature in stored]
