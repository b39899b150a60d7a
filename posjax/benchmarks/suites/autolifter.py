"""AutoLifter's 36 divide-and-conquer tasks (Ji et al., 2024, arXiv:2202.12193), restated as folds.

Most come from Parsynt (Farzan and Nicolet, 2017). A fold is a loop that updates a state with each
item of a list. Here the target at each position is the fold's output on the prefix that ends there.

The items are discrete symbols if the task tests, compares or multiplies them, and are otherwise
numbers. A task with a Boolean target is treated as classification. Where a fold would start from
infinity, as for the k-th smallest item, it starts from 5, the largest value that its items take.
"""

from collections.abc import Callable
from typing import Any

from posjax.benchmarks.suites.problems import Step, SuiteTask, last, on_numbers, on_symbols

PUBLISHED = "AutoLifter solves 29, given a grammar, and checks them at length 6"
_TOP = 5

State = tuple[Any, ...]


def _signed(step: Step, **fold: Any) -> SuiteTask:
    return on_numbers(-_TOP, _TOP, step, **fold)


def _signed_symbols(step: Step, classes: int | None = None, **fold: Any) -> SuiteTask:
    return on_symbols(2 * _TOP + 1, lambda state, x: step(state, x - _TOP), classes, **fold)


def _kth_smallest(k: int) -> SuiteTask:
    def insert(smallest: State, x: Any) -> list[Any]:
        later = (min(smallest[at], max(smallest[at - 1], x)) for at in range(1, k))
        return [min(smallest[0], x), *later]

    return _signed(insert, start=(_TOP,) * k, output=last)


def _greatest(step: Step) -> dict[str, Any]:
    """Returns the keywords of a fold that outputs the running maximum of a value.

    The value starts at 0, and `step(value, item)` updates it.
    """

    def both(state: State, x: Any) -> State:
        current = step(state[0], x)
        return current, max(state[1], current)

    return {"step": both, "start": (0, 0), "output": last}


def _matches(opens: int, stays: int, closes: int) -> dict[str, Any]:
    """Returns the keywords of a fold that counts matches of the regex `opens stays* closes`."""

    def step(state: State, x: int) -> State:
        is_open, count = state
        return x == opens or (x == stays and is_open), count + (x == closes and is_open)

    return {"step": step, "start": (False, 0), "output": last}


def _balanced(state: State, x: int) -> State:
    total = state[0] + x - 1
    return total, state[1] and total >= 0


def _best_prefix_end(state: State, x: Any) -> State:
    at, total, best, end = state
    if total + x > best:
        return at + 1, total + x, total + x, at
    return at + 1, total + x, best, end


def _best_suffix_start(state: State, x: Any) -> State:
    at, total, before = state
    return (at + 1, 0, at) if total + x < 0 else (at + 1, total + x, before)


def _rises(state: State, x: int) -> State:
    previous, run, best = state
    run = run + 1 if x > previous else 0
    return x, run, max(best, run)


def _longest_ones_start(state: State, bit: int) -> State:
    at, run, best, start = state
    run = run + 1 if bit else 0
    return (at + 1, run, run, at + 1 - run) if run > best else (at + 1, run, best, start)


def _longest_match(state: State, x: int) -> State:
    """Updates the longest match of the regex `1 0* 2` with one more item.

    The state holds the length of the current unfinished match, which is 0 if there is none, and the
    length of the longest complete match.
    """
    length, best = state
    longer = length + 1 if length > 0 else 0
    return [(longer, best), (1, best), (0, max(best, longer))][x]


def _longest_even_zeros(state: State, bit: int) -> State:
    is_odd, pairs, best = state
    if bit:
        return 0, 0, best
    return 1 - is_odd, pairs + is_odd, max(best, 2 * (pairs + is_odd))


def _odd_repeats(state: State, bit: int) -> State:
    after_zero, is_odd, count, best = state
    if not bit:
        return True, is_odd, count, best
    if not after_zero:
        return False, False, 0, best
    return False, not is_odd, count + 1, best if is_odd else max(best, count + 1)


def _products(step: Step, output: Callable[[State], Any] = last) -> SuiteTask:
    """Returns a task on products, whose seven symbols stand for the numbers -3 to 3."""
    return on_symbols(7, lambda s, x: step(s, x - 3), start=lambda x: (x - 3,) * 3, output=output)


def _suffix_products(state: State, x: Any) -> State:
    """Updates the products of the list's segments with one more item.

    The state holds the least and the greatest product of a segment that ends at this item, and the
    greatest product of any segment so far.
    """
    products = x, state[0] * x, state[1] * x
    return min(products), max(products), max(state[2], max(products))


def problems() -> dict[str, SuiteTask]:
    longest_ones = on_symbols(2, **_greatest(lambda run, bit: run + 1 if bit else 0))
    return {
        "sum": _signed(lambda total, x: total + x),
        "min": _signed(min),
        "max": _signed(max),
        "length": _signed(lambda count, _: count + 1, start=0),
        "2nd-min": _kth_smallest(2),
        "3rd-min": _kth_smallest(3),
        "mps": _signed(**_greatest(lambda total, x: total + x)),
        "mts": _signed(lambda total, x: max(total + x, 0), start=0),
        "mss": _signed(**_greatest(lambda total, x: max(total + x, 0))),
        "is_sorted": _signed_symbols(
            lambda s, x: (x, s[1] and s[0] < x), 2, start=(-_TOP - 1, True), output=last
        ),
        "balanced": on_symbols(3, _balanced, 2, start=(0, True), output=last),
        "line_sight": _signed_symbols(
            lambda s, x: (max(s[0], x), x >= s[0]), 2, start=(0, True), output=last
        ),
        "average": on_numbers(
            0, 20, lambda s, x: (s[0] + x, s[1] + 1), start=(0, 0), output=lambda s: s[0] // s[1]
        ),
        "0s1s": on_symbols(
            2, lambda s, x: (s[0] or not x, s[1] and not (s[0] and x)), 2, start=(0, 1), output=last
        ),
        "0after1": on_symbols(
            2, lambda s, x: (s[0] or x, s[1] or (s[0] and not x)), 2, start=(0, 0), output=last
        ),
        "cnt_1s": on_symbols(
            2, lambda s, x: (x, s[1] + (x and not s[0])), start=(0, 0), output=last
        ),
        "count10p": on_symbols(
            2, lambda s, x: (x, s[1] + (s[0] and not x)), start=(0, 0), output=last
        ),
        "count10s2": on_symbols(6, **_matches(1, 0, 2)),
        # Symbols 0 to 2 stand for the items 1 to 3.
        "count1s2s3s": on_symbols(3, **_matches(0, 1, 2)),
        "dropwhile": on_symbols(
            2,
            lambda s, x: (1, s[1] + 1) if s[0] and not x else (0, s[1]),
            start=(1, 0),
            output=last,
        ),
        "max_len_1s": longest_ones,
        "longest1s": longest_ones,
        "max_dist_between_zeros": longest_ones,
        "max_sum_between_ones": on_symbols(4, **_greatest(lambda s, x: 0 if x == 1 else s + x)),
        "largest_peak": _signed_symbols(**_greatest(lambda total, x: total + x if x > 0 else 0)),
        "mps_p": _signed_symbols(_best_prefix_end, start=(0, 0, 0, 0), output=last),
        "mts_p": _signed_symbols(_best_suffix_start, start=(0, 0, -1), output=last),
        "lis": _signed_symbols(_rises, start=(_TOP, 0, 0), output=last),
        "max_1s_p": on_symbols(2, _longest_ones_start, start=(0, 0, 0, 0), output=last),
        "longest10s2": on_symbols(3, _longest_match, start=(0, 0), output=last),
        "longest00s": on_symbols(2, _longest_even_zeros, start=(0, 0, 0), output=last),
        "longest_odd10s": on_symbols(2, _odd_repeats, start=(0, 0, 0, 0), output=last),
        "atoi": on_numbers(0, 9, lambda number, digit: 10 * number + digit),
        "mpp": _products(lambda s, x: (s[0] * x, 0, max(s[2], s[0] * x))),
        "mtp": _products(_suffix_products, output=lambda state: state[1]),
        "msp": _products(_suffix_products),
    }
