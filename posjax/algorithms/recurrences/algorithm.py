"""A recurrence over a semiring as an extracted algorithm."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.recurrences.printing import Printer
from posjax.algorithms.scans.algorithm import Entries, ScanAlgorithm, looked_up
from posjax.algorithms.symbolic.fold import BuiltFold, Fold
from posjax.errors import InputError
from posjax.layers.looped.scans import FRESH_TERMS, SEMIRINGS, Semiring
from posjax.protocols.terms import choose, if_less, largest
from posjax.protocols.words import Word, maximum


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recurrence(ScanAlgorithm):
    """The weights are those of a `SemiringScan`. A term whose weight is -inf is not there.

    Attributes:
        reads: "number", "vector" or "symbol".
        first: [registers, 2, features], the terms of the first item.
        step: [registers, registers + 2, features], those of each later item.
        readout: [registers + 1, outputs].
    """

    semiring: str
    reads: str
    first: np.ndarray
    step: np.ndarray
    readout: np.ndarray

    @functools.cached_property
    def fold(self) -> Fold:
        """If a register can be at -inf, each has a flag that says whether it is finite."""
        k, features = len(self.step), self.step.shape[-1]
        is_there = [
            np.isfinite(w if self.reads == "symbol" else w[..., -1])
            for w in (self.first, self.step)
        ]
        has_flags = not all(terms.any(axis=1).all() for terms in is_there)

        def advance(weights: np.ndarray, state: Sequence[Any], x: Any) -> list[Any]:
            values = [*state[:k], *[self._ring.one] * FRESH_TERMS]
            flags = [*(state[k:] or [1] * len(state)), *[1] * FRESH_TERMS]
            rows = [
                [self._times(self._weight(w, x), v) for w, v in zip(row, values, strict=True)]
                for row in weights
            ]
            if not has_flags:
                return [self._total(row) for row in rows]
            results = [_largest_finite(row, flags) for row in rows]
            return [value for value, _ in results] + [is_finite for _, is_finite in results]

        def output(state: Sequence[Any]) -> Any:
            scores = self._scores(state[:k])
            return _first_largest(scores) if self.gives_classes else scores

        return BuiltFold(
            lambda state, x: advance(self.step, state, x),
            start=lambda x: advance(self.first, (), x),
            output=output,
            over=self.over,
            num_symbols=features if self.reads == "symbol" else None,
            in_features=features - 1 if self.reads == "vector" else None,
        )

    def _loop(self) -> tuple[list[str], list[str], str]:
        return self._printer.loop(self.readout, self.gives_classes)

    def _merge(self) -> tuple[str, str]:
        if alone := self._printer.merge_of_one_number():
            return alone
        total, times = "max" if self._ring.maximises else "+", "*" if self._ring.multiplies else "+"
        merge = f"{STATE} @ {PARTNER}  # A product over ({total}, {times})."
        return f"the step of {X}, as a matrix", merge

    def _of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        if self._ring.maximises and self._ring.multiplies:
            raise InputError("a product of items is not piecewise linear, so it has no protocol")

        def entry(weights: np.ndarray) -> Any:
            if self.reads != "symbol":
                return self._weight(weights, item if self.reads == "vector" else item[0])
            return (
                looked_up(np.maximum(weights, lowest), *item)
                if np.isfinite(weights).any()
                else None
            )

        # Whether a symbol's term is there depends on the data, so -inf becomes a sure loser.
        lowest = -1 - 2 * n * max(
            np.abs(w[np.isfinite(w)]).max(initial=0) for w in (self.first, self.step)
        )
        k, rows = len(self.step), [list(map(entry, row)) for row in self.step]
        window = [each for row in rows for each in (*row[:k], self._total(row[k:]))]
        return [self._total(map(entry, row)) for row in self.first], window

    def _applied(self, window: Entries, state: Entries, with_fresh: bool = True) -> Entries:
        size = len(state) + 1
        sources = [*state, self._ring.one if with_fresh else None]
        rows = (window[at : at + size] for at in range(0, len(window), size))
        return [self._total(map(self._times, row, sources)) for row in rows]

    def _composed(self, later: Entries, earlier: Entries) -> Entries:
        k = len(self.step)
        columns = [self._applied(later, earlier[j :: k + 1], j == k) for j in range(k + 1)]
        return [column[i] for i in range(k) for column in columns]

    def _output_words(self, state: list[Word]) -> Entries:
        return self._scores(state)

    @functools.cached_property
    def _printer(self) -> Printer:
        return Printer(self._ring, self.reads, self.first, self.step)

    @property
    def _ring(self) -> Semiring:
        return SEMIRINGS[self.semiring]

    def _weight(self, weights: np.ndarray, x: Any) -> Any:
        """Returns a term's weight for the item x, or None if the term is not there."""
        constant = weights[x if self.reads == "symbol" else -1].item()
        if constant == -np.inf:
            return None
        numbers = {"symbol": (), "vector": x, "number": [x]}[self.reads]
        return _affine(weights[: len(numbers)], numbers, constant)

    def _times(self, a: Any, b: Any) -> Any:
        if a is None or b is None:
            return None
        if not self._ring.multiplies:
            return a + b
        if self._ring.maximises:
            return a * b
        return None if any(isinstance(each, int | float) and not each for each in (a, b)) else a * b

    def _total(self, terms: Iterable[Any]) -> Any:
        terms = [term for term in terms if term is not None]
        if self._ring.maximises:
            return maximum(*terms) if terms else None
        return sum(terms)

    def _scores(self, registers: Sequence[Any]) -> list[Any]:
        return [_affine(column[:-1], registers, column[-1].item()) for column in self.readout.T]


def _affine(factors: np.ndarray, values: Sequence[Any], constant: float) -> Any:
    pairs = zip(factors.tolist(), values, strict=True)
    return sum((value * factor for factor, value in pairs if factor), constant)


def _largest_finite(terms: list[Any], flags: list[Any]) -> tuple[Any, Any]:
    """Returns the largest of the terms whose flags are set, or else 0, and whether there is one."""
    best: Any = 0
    found = 0
    for term, flag in zip(terms, flags, strict=True):
        if term is not None:
            best = choose(flag, choose(found, largest(best, term), term), best)
            found = largest(found, flag)
    return best, found


def _first_largest(scores: list[Any]) -> Any:
    best = scores[0]
    number: Any = 0
    for index, score in enumerate(scores[1:], start=1):
        best, number = largest(best, score), if_less(best, score, index, number)
    return number
