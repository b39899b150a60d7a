"""Tasks from five further suites, each defined only by a Python function and an input sampler.

This is how a user would define a task. The sources are AutoLifter's single-pass and longest-segment
sets (Ji et al., 2024), Synduce, Parsynt, SuFu and Opera. From a list of 45 of their tasks, this
file has every second one. We chose the tasks' constants, and also the input ranges of the tasks
that are not AutoLifter's. The target is the answer for every prefix of the list.

The prover cannot read a plain Python function. So a task counts as learned if the model is exact on
the run's own tests, and is also right on fresh lists of 700 items, or of 12 for the two tasks on
running products.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from posjax.benchmarks.suites.problems import SuiteTask
from posjax.tasks.custom import Task

PUBLISHED = "together with 22 similar tasks, their sources' systems solve 40, given the program"
_CHECKED_LENGTH, _CHECKED_PRODUCTS = 700, 12


def _listed(generate: Callable[[list[Any]], Iterator[Any]]) -> Callable[[np.ndarray], list[Any]]:
    """Decorates a generator that yields the answer for each prefix of a Python list.

    The decorated function takes an array and returns all the answers, as a task's function must.
    """
    return functools.wraps(generate)(lambda x: list(generate(x.tolist())))


@_listed
def best_no_neighbours(items: list[int]) -> Iterator[int]:
    before = best = 0
    for x in items:
        before, best = best, max(best, before + x)
        yield best


@_listed
def best_signs(items: list[int]) -> Iterator[int]:
    minus = zero = plus = 0
    for x in items:
        minus, zero, plus = max(zero, plus) - x, max(minus, plus), max(minus, zero) + x
        yield max(minus, zero, plus)


@_listed
def longest_first_is_least(items: list[int]) -> Iterator[int]:
    start = best = 0
    for at, x in enumerate(items):
        start = at if x < items[start] else start
        yield (best := max(best, at + 1 - start))


@_listed
def longest_sum_at_most_10(items: list[int]) -> Iterator[int]:
    peaks, best = [0], 0  # The greatest prefix sum so far, at each position.
    for at, total in enumerate(itertools.accumulate(items), start=1):
        peaks.append(max(peaks[-1], total))
        yield (best := max(best, at - bisect.bisect_left(peaks, total - 10)))


@_listed
def longest_least_to_greatest(items: list[int]) -> Iterator[int]:
    starts: list[int] = []  # The positions of items that are at most every later item so far.
    peaks: list[int] = []  # The positions of items that are greater than every later item so far.
    best = 0
    for at, x in enumerate(items):
        while starts and items[starts[-1]] > x:
            starts.pop()
        while peaks and items[peaks[-1]] <= x:
            peaks.pop()
        starts.append(at)
        start = starts[bisect.bisect(starts, peaks[-1] if peaks else -1)]
        peaks.append(at)
        yield (best := max(best, at + 1 - start))


@_listed
def longest_extremes_above_length(items: list[int]) -> Iterator[int]:
    best, bound = 0, 2 * max(items)
    for end, x in enumerate(items):
        low = high = x
        for length in range(1, end + 2):
            low, high = min(low, items[end + 1 - length]), max(high, items[end + 1 - length])
            if low + bound / 2 <= length:  # No longer segment can qualify.
                break
            best = max(best, length) if low + high > length else best
        yield best


def hamming(pairs: np.ndarray) -> np.ndarray:
    return np.cumsum(pairs[:, 0] != pairs[:, 1])


@_listed
def count_of_minimum(items: list[int]) -> Iterator[int]:
    least, count = items[0], 0
    for x in items:
        least, count = (x, 1) if x < least else (least, count + (x == least))
        yield count


def product(x: np.ndarray) -> np.ndarray:
    return np.cumprod(x, dtype=float)


def sum_until_negative(x: np.ndarray) -> np.ndarray:
    return np.cumsum(x * np.cumprod(x >= 0))


def sum_of_evens(x: np.ndarray) -> np.ndarray:
    return np.cumsum(x * (x % 2 == 0))


def sum_above(x: np.ndarray) -> np.ndarray:
    return np.cumsum(x * (x > 2))


def last_index_of(x: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(np.arange(len(x)) * (x == 2))


def run_length_sum(pairs: np.ndarray) -> np.ndarray:
    return np.cumsum(pairs[:, 0] * pairs[:, 1])


@_listed
def longest_1_2_3(symbols: list[int]) -> Iterator[int]:
    # `after_1` is the length of the match of the regex `1 0*` that ends at this item, and `after_2`
    # is the same for `1 0* 2 0*`. Each is 0 if there is no such match.
    after_1 = after_2 = best = 0
    for x in symbols:
        longer_1, longer_2 = after_1 and after_1 + 1, after_2 and after_2 + 1
        after_1, after_2 = [(longer_1, longer_2), (1, 0), (0, longer_1), (0, 0)][x]
        yield (best := max(best, longer_2 * (x == 3)))


@_listed
def longest_gap_after_one(bits: list[int]) -> Iterator[int]:
    has_one = gap = best = 0
    for bit in bits:
        has_one, gap = (1, 0) if bit else (has_one, gap + has_one)
        yield (best := max(best, gap))


@_listed
def intervals_meet(pairs: list[list[int]]) -> Iterator[bool]:
    seen: set[tuple[int, int]] = set()
    meet = False
    for start, width in pairs:
        interval = start, start + width
        if not meet:
            others = seen - {interval}
            meet = any(low <= start + width and start <= high for low, high in others)
            seen.add(interval)
        yield meet


def sum_of_products(x: np.ndarray) -> np.ndarray:
    return 1 + np.cumsum(product(x))


def _central_moment(x: np.ndarray, order: int) -> np.ndarray:
    """Returns the second or fourth central moment of each prefix.

    It is computed from raw moments about the first item, which is accurate enough in float64.
    """
    from_first, counts = x - x[0], np.arange(1, len(x) + 1)
    mean, square, cube, fourth = (np.cumsum(from_first**k) / counts for k in (1, 2, 3, 4))
    if order == 2:
        return square - mean**2
    return fourth - 4 * mean * cube + 6 * mean**2 * square - 3 * mean**4


def variance(x: np.ndarray) -> np.ndarray:
    return _central_moment(x, 2)


def kurtosis(x: np.ndarray) -> np.ndarray:
    second = variance(x)
    return np.where(second > 0, _central_moment(x, 4) / second**2 - 3, 0)


def harmonic_mean(x: np.ndarray) -> np.ndarray:
    return np.arange(1, len(x) + 1) / np.cumsum(1 / x)


def spread(x: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(x) - np.minimum.accumulate(x)


def trimmed_mean(x: np.ndarray) -> np.ndarray:
    is_kept = (x >= 25) & (x <= 75)
    return np.cumsum(x * is_kept) / (1 + np.cumsum(is_kept))


def _whole(low: Any, high: Any) -> dict[str, Any]:
    def sampler(rng: np.random.Generator, count: int, n: int) -> np.ndarray:
        return rng.integers(low, high, (count, n, *np.shape(low)), endpoint=True)

    return {"sampler": sampler}


def _real(low: float, high: float) -> dict[str, Any]:
    return {"sampler": lambda rng, count, n: rng.uniform(low, high, (count, n))}


_ITEMS: dict[Callable[[np.ndarray], Any], dict[str, Any]] = {
    best_no_neighbours: _whole(-5, 5),
    best_signs: _whole(-5, 5),
    longest_first_is_least: _whole(-5, 5),
    longest_sum_at_most_10: _whole(0, 5),
    longest_least_to_greatest: _whole(-10, 10),
    longest_extremes_above_length: _whole(-10, 10),
    hamming: _whole((0, 0), (3, 3)),
    count_of_minimum: _whole(-5, 5),
    product: _whole(-3, 3),
    sum_until_negative: _whole(-5, 5),
    sum_of_evens: _whole(-5, 5),
    sum_above: _whole(-5, 5),
    last_index_of: _whole(-5, 5),
    run_length_sum: _whole((0, -5), (5, 5)),
    longest_1_2_3: {"num_symbols": 4},
    longest_gap_after_one: {"num_symbols": 2},
    intervals_meet: _whole((0, 0), (200, 5)),
    sum_of_products: _whole(-3, 3),
    variance: _real(-5, 5),
    kurtosis: _real(-5, 5),
    harmonic_mean: _real(1, 10),
    spread: _real(0, 10),
    trimmed_mean: _real(0, 100),
}


def problems() -> dict[str, SuiteTask]:
    products = product, sum_of_products
    return {
        function.__name__: SuiteTask(
            Task.from_function(function, **items),
            checked_length=_CHECKED_PRODUCTS if function in products else _CHECKED_LENGTH,
        )
        for function, items in _ITEMS.items()
    }
