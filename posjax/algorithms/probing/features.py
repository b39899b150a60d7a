"""Features: simple functions of one item, such as x * y, 1 / x, or x * (x > 2).

An item is treated as a vector of `width` numbers, and a "place" is an index into that vector. A
feature is a product of `Factor`s.
"""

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
    """One factor of a feature: a power, function or comparison of the item's number at `place`.

    A comparison gives 0 or 1.

    Attributes:
        argument: the exponent of a power, or the threshold of a comparison. For `EXCEEDS` and
            `MATCHES`, it is the place of the other number in the comparison.
    """

    operation: str
    place: int
    argument: float = 0

    def of(self, item: Sequence[Any]) -> Any:
        """Evaluates the factor. Each entry of `item` is a symbolic term, a symbol or an array."""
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
    """Returns the weighted sum of an item's features.

    If consecutive features are multiplied by the same comparison, such as `x > 2`, their terms are
    grouped so that the printed code tests that comparison in a single `if`.
    """
    pairs = zip(weights, features, strict=True)
    total: Any = 0
    for condition, terms in itertools.groupby(pairs, key=lambda pair: _condition_of(pair[1])):
        part = sum(w * feature_of(feature[len(condition) :], item) for w, feature in terms if w)
        total += choose(condition[0].of(item), part, 0) if condition else part
    return total


def _condition_of(feature: Feature) -> Feature:
    """Returns a tuple that holds only the feature's comparison, or () if it has none.

    A comparison is always the first factor of its feature.
    """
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
    """Returns the highest polynomial degree, up to `at_most`, that has few enough monomials.

    A polynomial of that degree in `width` variables has at most `most_monomials` terms.
    """
    return max(d for d in range(at_most + 1) if math.comb(width + d, d) <= most_monomials)


def one_hot(num_symbols: int) -> list[Feature]:
    return [(Factor(EQUAL_TO, 0, symbol),) for symbol in range(num_symbols)]


def features_as_json(features: Sequence[Feature]) -> list[Json]:
    return [{"factors": [list(factor) for factor in feature]} for feature in features]


def features_from_json(stored: Sequence[Json]) -> list[Feature]:
    return [tuple(Factor(*factor) for factor in feature["factors"]) for feature in stored]
