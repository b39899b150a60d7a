"""Turning a recurrence's weights into the loop that a person would write."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csgraph

from posjax.algorithms.scans.loop import Loop, Numbers
from posjax.layers.looped.scans import FRESH_TERMS, Semiring
from posjax.protocols.domains import as_written
from posjax.protocols.terms import if_less, largest, smallest

_MOST_STARTS = 1000

_Weight: TypeAlias = tuple[Fraction, ...]


class _Term(NamedTuple):
    """One term of a register's update, such as `h + 2 * x - 1` in `max(h + 2 * x - 1, 0)`.

    `register` is the index of the register (one number of the state) that the term reads. It is
    None for a "fresh" term, which depends on the item alone. `weight` is an affine function of the
    item, stored as its coefficients followed by its constant. In this module, a "row" is the set of
    all the terms in one register's update.
    """

    register: int | None
    weight: _Weight
    # Whether the term reads the register's updated value instead of its previous value.
    is_new: bool = False


_Row: TypeAlias = frozenset[_Term]


class Describer:
    """Builds a recurrence's `Loop`.

    A (max, +) recurrence can compute a minimum only as a negated maximum, so some of its registers
    hold negated quantities. The loop stores such a quantity without the negation, and uses `min` in
    place of `max`.
    """

    def __init__(self, ring: Semiring, reads: str, first: np.ndarray, step: np.ndarray) -> None:
        self._ring, self._reads, self._size = ring, reads, len(step)
        features = list(range(step.shape[-1]))
        cases = [[symbol] for symbol in features] if reads == "symbol" else [features]
        self._firsts, self._steps = ([self._rows(w[..., c]) for c in cases] for w in (first, step))
        # The semiring's multiplicative identity, as a weight. It leaves a register unchanged.
        self._one = *[Fraction(0)] * (len(cases[0]) - 1), Fraction(ring.one)
        self._signs = [1] * self._size if ring.multiplies else _signs(step, reads == "symbol")

    def loop(self, readout: np.ndarray) -> Loop:
        start: list[Any] | None = None
        if (values := next(self._starts(), None)) is not None:
            pairs = zip(values, self._signs, strict=True)
            start = [sign * (-math.inf if value is None else value) for value, sign in pairs]
        return Loop(
            start,
            step=functools.partial(self._next, list(map(self._with_new_values, self._steps))),
            output=functools.partial(self._outputs, readout),
            first=functools.partial(self._next, self._firsts, ()) if start is None else None,
            num_symbols=len(self._steps) if self._reads == "symbol" else None,
            in_features=len(self._one) - 1 if self._reads == "vector" else None,
        )

    def _next(self, cases: list[list[_Row]], state: Numbers, x: Any) -> list[Any]:
        rows = cases[x if self._reads == "symbol" else 0]
        numbers = {"symbol": (), "vector": x, "number": [x]}[self._reads]

        def read(term: _Term) -> Any:
            assert term.register is not None
            register = new(term.register) if term.is_new else state[term.register]
            if not self._ring.multiplies:
                return register
            # A term that reads a register at -inf must be -inf, even if its coefficient is 0.
            if self._ring.maximises and not any(term.weight):
                return if_less(-math.inf, register, 0, -math.inf)
            return register * _plus(0, term.weight, numbers)

        @functools.cache
        def new(at: int) -> Any:
            # Put the term that reads this same register first, and the fresh terms last.
            terms = sorted(
                rows[at] - _fresh(rows[at]), key=lambda term: (term.register != at, term)
            )
            reads = [read(term) for term in terms]
            fresh = sorted(_fresh(rows[at]), key=lambda term: term.weight, reverse=True)
            added = [self._added(term) for term in (*terms, *fresh)]
            return self._total(reads + [0] * len(fresh), added, numbers, self._signs[at])

        return [new(at) for at in range(self._size)]

    def _total(self, reads: list[Any], added: list[_Weight], numbers: Numbers, sign: int) -> Any:
        """Returns the sum, maximum or minimum of the terms `reads[i] + added[i]`.

        If `added` has a coefficient or a constant that is the same in every term, that part is
        moved outside the maximum or minimum. So `max(h + x, x)` becomes `max(h, 0) + x`.
        """

        def plus(value: Any, weight: Sequence[Any]) -> Any:
            return _plus(value, [sign * factor for factor in weight], numbers)

        if not self._ring.maximises:
            return plus(sum(reads), [*map(sum, zip(*added, strict=True))]) if reads else 0
        if not reads:
            return -sign * math.inf
        shared = [column[0] if len(set(column)) == 1 else 0 for column in zip(*added, strict=True)]
        rests = ([*map(operator.sub, weight, shared)] for weight in added)
        return plus((largest if sign > 0 else smallest)(*map(plus, reads, rests)), shared)

    def _outputs(self, readout: np.ndarray, state: Numbers) -> list[Any]:
        """Returns the readout. An infinite register contributes nothing."""
        finite = [
            if_less(-math.inf, value, value, 0) if sign > 0 else if_less(value, math.inf, value, 0)
            for value, sign in zip(state, self._signs, strict=True)
        ]
        registers, outputs = finite if self._ring.maximises else state, []
        for *factors, offset in readout.T.tolist():
            signed = map(operator.mul, factors, self._signs)
            read = sorted(zip(signed, registers, strict=True), key=lambda pair: pair[0] < 0)
            outputs.append(sum(register * factor for factor, register in read) + offset)
        return outputs

    def _rows(self, weights: np.ndarray) -> list[_Row]:
        registers = [*range(weights.shape[1] - FRESH_TERMS), *[None] * FRESH_TERMS]
        return [
            self._simplest(
                _Term(register, tuple(map(as_written, weight)))
                for register, weight in zip(registers, row, strict=True)
                if weight[-1] > -np.inf
            )
            for row in weights.tolist()
        ]

    def _simplest(self, terms: Iterator[_Term]) -> _Row:
        """Drops each term that is zero, or that another term always dominates."""
        if not self._ring.maximises:
            return frozenset(term for term in terms if any(term.weight))
        by_size = sorted(terms, key=lambda term: term.weight[-1])
        return frozenset({(term.register, term.weight[:-1]): term for term in by_size}.values())

    def _starts(self) -> Iterator[Sequence[Fraction | None]]:
        """Yields the start states that make a special rule for the first item unnecessary.

        A start state qualifies if an ordinary step from it gives the same registers as the special
        weights for the first item (`first`) do. In a start state, None stands for -inf.
        """
        if not self._ring.maximises:
            fresh = [[_fresh(row) for row in rows] for rows in self._steps]
            yield from [[Fraction(0)] * self._size] if fresh == self._firsts else []
            return
        options = [dict.fromkeys([None, Fraction(self._ring.one)]) for _ in range(self._size)]
        firsts, steps = itertools.chain(*self._firsts), itertools.chain(*self._steps)
        for first, step in zip(firsts, steps, strict=True):
            for wanted, term in itertools.product(first, step):
                if term.register is not None:
                    options[term.register][wanted.weight[-1] - term.weight[-1]] = None
        possible = ([v for v in each if self._may_start(at, v)] for at, each in enumerate(options))
        for start in itertools.islice(itertools.product(*possible), _MOST_STARTS):
            if [[self._from(start, row) for row in rows] for rows in self._steps] == self._firsts:
                yield start

    def _may_start(self, register: int, value: Fraction | None) -> bool:
        """Returns whether `register` can start at `value`, whatever the others start at.

        With that start value, each term that reads the register becomes a term of the first step.
        The value is ruled out unless the special weights for the first item (`first`) already
        contain each such term, or contain a term that is always at least as large.
        """
        start = [value if at == register else None for at in range(self._size)]
        pairs = zip(itertools.chain(*self._firsts), itertools.chain(*self._steps), strict=True)
        return all(self._simplest(iter(f | self._from(start, s))) == f for f, s in pairs)

    def _from(self, start: Sequence[Fraction | None], row: _Row) -> _Row:
        times = operator.mul if self._ring.multiplies else operator.add
        values = ((t, self._ring.one if t.register is None else start[t.register]) for t in row)
        return self._simplest(
            _Term(None, (*term.weight[:-1], times(term.weight[-1], value)))
            for term, value in values
            if value is not None
        )

    def _with_new_values(self, rows: list[_Row]) -> list[_Row]:
        """Shortens each register's update that contains all the terms of another's update.

        Those terms are replaced by the other register's updated value. For example, after `a =
        max(a + x, x)`, the update `b = max(b, old_a + x, x)` becomes `b = max(b, a)`.
        """
        shortened = list(rows)
        by_length = sorted(range(self._size), key=lambda at: -len(rows[at]))
        for at, other in itertools.combinations(by_length, 2):
            reads = [term for term in rows[other] if term.register is not None]
            is_a_copy = [term.weight for term in rows[other]] == [self._one]
            if reads and not is_a_copy and rows[other] <= shortened[at]:
                shortened[at] = shortened[at] - rows[other] | {_Term(other, self._one, is_new=True)}
        return shortened

    def _added(self, term: _Term) -> _Weight:
        is_a_factor = self._ring.multiplies and term.register is not None
        return (Fraction(0),) * len(term.weight) if is_a_factor else term.weight


def _plus(value: Any, weight: Sequence[Any], numbers: Numbers) -> Any:
    """Returns `value` plus the affine function `weight` of the item's `numbers`."""
    pairs = zip(weight, [*numbers, 1], strict=True)
    return sum((number * factor for factor, number in pairs if factor), value)


def _fresh(row: _Row) -> _Row:
    return frozenset(term for term in row if term.register is None)


def _signs(step: np.ndarray, of_symbols: bool) -> list[int]:
    """Returns -1 for each register that is best shown negated, and 1 for the others.

    Registers are in the same group if one reads the other, directly or indirectly, and all the
    registers of a group get the same sign. The sign is -1 if the item's coefficients in the group's
    terms have a negative sum. If the items are symbols, the symbols' weights are summed instead.
    """
    is_there = np.isfinite(step).any(axis=-1) if of_symbols else np.isfinite(step[..., -1])
    _, groups = csgraph.connected_components(is_there[:, : len(step)])
    added = np.nan_to_num(step if of_symbols else step[..., :-1], neginf=0).sum(axis=(1, 2))
    return [-1 if added[groups == group].sum() < 0 else 1 for group in groups]
