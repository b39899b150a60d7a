"""What a task on numbers means, in terms that a solver can read."""

import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError, named, users_code
from posjax.tasks.lists import targets
from posjax.tasks.numbers import real_numbers
from posjax.theory.extraction.expressions import FLOATS, Domain, Expression, expression_of, value_of
from posjax.theory.protocols.operations import maximum, minimum
from posjax.theory.protocols.protocol import Protocol
from posjax.theory.protocols.words import Word

# From lists [..., n] in a domain, to their targets.
Meaning: TypeAlias = Callable[[np.ndarray, Domain], np.ndarray]

_RANGES = ("prefix", "suffix", "all")


class Fold:
    """A task's meaning, for `prove`: a state that is carried along the list, a value at a time.

    Its functions are given words, so they may use +, -, abs, * and / by a number, `minimum` and
    `maximum`. A fold is also a function of a list, so `fit` can learn it.

    Args:
        step: `step(state, x)` gives the next state, which is a word or a tuple of words.
        start: `start(x)` gives the state after the first value; by default that value.
        output: `output(state)` gives the target; by default the state.
        over: what the target at position i folds. "prefix" is values 0 to i, "suffix" is the
            last value back to value i, and "all" is the whole list.

    Example:
        >>> from posjax.theory import maximum
        >>> Fold(maximum)([1, 3, 2]).tolist()
        [1.0, 3.0, 3.0]
        >>> Fold(lambda total, x: total + x, over="suffix")([1, 3, 2]).tolist()
        [6.0, 5.0, 2.0]
    """

    def __init__(
        self,
        step: Callable[[Any, Word], Any],
        *,
        start: Callable[[Word], Any] | None = None,
        output: Callable[[Any], Word] | None = None,
        over: str = "prefix",
    ) -> None:
        if over not in _RANGES:
            raise InputError(f"{named('over', over)}: must be one of {', '.join(_RANGES)}")
        self.over, protocol = over, Protocol(1)
        x = protocol.input("x")
        with users_code("the fold's start failed on a word"):
            first: Any = x if start is None else start(x)
            are_several = isinstance(first, tuple | list)
            parts = [protocol.input(str(i)) for i in range(len(first) if are_several else 1)]
        names: dict[Word, str] = {word: word.name for word in protocol.trace.inputs}
        state = tuple(parts) if are_several else parts[0]

        def traced(name: str, count: int, call: Callable[[], Any]) -> list[Expression]:
            with users_code(f"the fold's {name} failed on words"):
                result = call()
                words = result if isinstance(result, tuple | list) else [result]
                expressions = [expression_of(protocol.trace.word(word), names) for word in words]
            if len(words) != count:
                raise InputError(f"the fold's {name} must give {count} words, not {len(words)}")
            return expressions

        self._start = traced("start", len(parts), lambda: first)
        self._step = traced("step", len(parts), lambda: step(state, x))
        (self._output,) = traced("output", 1, lambda: state if output is None else output(state))
        self.size = len(parts)

    def __call__(self, values: ArrayLike) -> np.ndarray:
        x = real_numbers(values).astype(np.float64)
        if not x.ndim or not x.shape[-1]:
            raise InputError(f"expected a list of at least one value, got shape {x.shape}")
        return self.outputs(x, FLOATS)

    def first(self, x: Any, domain: Domain) -> list[Any]:
        return [value_of(part, {"x": x}, domain) for part in self._start]

    def next(self, state: Sequence[Any], x: Any, domain: Domain) -> list[Any]:
        return [value_of(part, _by_name(state) | {"x": x}, domain) for part in self._step]

    def last(self, state: Sequence[Any], domain: Domain) -> Any:
        return value_of(self._output, _by_name(state), domain)

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        order = slice(None, None, -1 if self.over == "suffix" else 1)
        first, *rest = np.split(x, x.shape[-1], axis=-1)[order]
        step = functools.partial(self.next, domain=domain)
        states = itertools.accumulate(rest, step, initial=self.first(first, domain))
        results = [self.last(state, domain) for state in states][order]
        return np.concatenate(results[-1:] * len(results) if self.over == "all" else results, -1)


def _by_name(state: Sequence[Any]) -> dict[str, Any]:
    return {str(index): part for index, part in enumerate(state)}


def _sorted_prefixes(x: np.ndarray, domain: Domain) -> list[list[np.ndarray]]:
    """By insertion."""
    prefixes: list[list[np.ndarray]] = [[]]
    for new in np.split(x, x.shape[-1], axis=-1):
        smaller = []
        for old in prefixes[-1]:
            smaller.append(domain.min(old, new))
            new = domain.max(old, new)
        prefixes.append([*smaller, new])
    return prefixes[1:]


def in_order(x: np.ndarray, domain: Domain) -> np.ndarray:
    return np.concatenate(_sorted_prefixes(x, domain)[-1], axis=-1)


def _medians(x: np.ndarray, domain: Domain) -> np.ndarray:
    middles = [s[len(s) // 2] + s[~(len(s) // 2)] for s in _sorted_prefixes(x, domain)]
    return np.concatenate(middles, axis=-1) * domain.number(Fraction(1, 2))


def _kadane(state: tuple[Word, Word], x: Word) -> tuple[Word, Word]:
    best_ending_here = maximum(state[0], 0) + x
    return best_ending_here, maximum(state[1], best_ending_here)


# By the function that gives the task's targets.
BUILT_IN: dict[Callable[..., Any], Fold | Meaning] = {
    targets.cumsum: Fold(lambda total, x: total + x),
    targets.cummin: Fold(minimum),
    targets.cummedian: _medians,
    targets.sort: in_order,
    targets.maxsubarray: Fold(_kadane, start=lambda x: (x, x), output=lambda state: state[1]),
}
