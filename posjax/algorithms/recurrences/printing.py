"""Writing a recurrence's weights as the Python that a person would write."""

import graphlib
import itertools
import operator
import string
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csgraph

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.symbolic.expressions import linear
from posjax.layers.looped.scans import FRESH_TERMS, Semiring
from posjax.protocols.domains import as_written

_NAMES = string.ascii_lowercase.replace(X, "")
_MOST_STARTS = 1000


class _Term(NamedTuple):
    """A register, or none, with a weight: the factors of the item's numbers, and then of 1."""

    register: int | None
    weight: tuple[Fraction, ...]
    is_new: bool = False  # Whether it is the register's value after this item.


_Row: TypeAlias = frozenset[_Term]


class Printer:
    """A register that would only hold a negated number is shown as that number, with a `min`."""

    def __init__(self, ring: Semiring, reads: str, first: np.ndarray, step: np.ndarray) -> None:
        self._ring, self._size, features = ring, len(step), range(step.shape[-1])
        cases = [[symbol] for symbol in features] if reads == "symbol" else [list(features)]
        self._firsts, self._steps = ([self._rows(w[..., c]) for c in cases] for w in (first, step))
        numbers = {"symbol": [], "number": [X], "vector": [f"{X}[{f}]" for f in features[:-1]]}
        self._numbers = numbers[reads]
        self._one = *[Fraction(0)] * len(self._numbers), Fraction(ring.one)  # As a weight.
        self._signs = [1] * self._size if ring.multiplies else _signs(step, reads == "symbol")

    def loop(self, readout: np.ndarray, gives_classes: bool) -> tuple[list[str], list[str], str]:
        """Returns what comes before the loop, its body, and the output."""
        outputs = []
        for *factors, constant in readout.T.tolist():
            signed = map(operator.mul, map(as_written, factors), self._signs)
            read = sorted(zip(signed, _NAMES, strict=False), key=lambda term: term[0] < 0)
            outputs.append(str(linear(*read, constant=as_written(constant))))
        output = f"argmax([{', '.join(outputs)}])" if gives_classes else ", ".join(outputs)
        body = self._cases(self._steps)
        if (start := next(self._starts(), None)) is not None:
            return self._assigned(start), body, output
        indented = [[f"    {line}" for line in part] for part in (self._cases(self._firsts), body)]
        return [], ["if at == 0:", *indented[0], "else:", *indented[1]], output

    def merge_of_one_number(self) -> tuple[str, str] | None:
        """If the step only joins the item's own number to one register, the merge is as simple."""
        (first, *others), step = self._firsts, self._steps[0]
        kept = _Term(0, self._one)
        if others or step != [first[0] | {kept}]:
            return None
        pick = "max" if self._signs[0] > 0 else "min"
        merge = f"{pick}({STATE}, {PARTNER})" if self._ring.maximises else f"{STATE} + {PARTNER}"
        return self._text(0, first[0]), merge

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
        """Leaves out a term that adds nothing, or that another always beats."""
        if not self._ring.maximises:
            return frozenset(term for term in terms if any(term.weight))
        by_size = sorted(terms, key=lambda term: term.weight[-1])
        return frozenset({(term.register, term.weight[:-1]): term for term in by_size}.values())

    def _starts(self) -> Iterator[Sequence[Fraction | None]]:
        """Yields each state from which a step does just what the first item does."""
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
        for start in itertools.islice(itertools.product(*options), _MOST_STARTS):
            if [[self._from(start, row) for row in rows] for rows in self._steps] == self._firsts:
                yield start

    def _from(self, start: Sequence[Fraction | None], row: _Row) -> _Row:
        times = operator.mul if self._ring.multiplies else operator.add
        values = ((t, self._ring.one if t.register is None else start[t.register]) for t in row)
        return self._simplest(
            _Term(None, (*term.weight[:-1], times(term.weight[-1], value)))
            for term, value in values
            if value is not None
        )

    def _assigned(self, start: Sequence[Fraction | None]) -> list[str]:
        values = [
            self._infinity(at) if v is None else str(v * self._signs[at])
            for at, v in enumerate(start)
        ]
        names = _NAMES[: self._size]
        if len(set(values)) == 1:
            return [" = ".join([*names, values[0]])]
        return [f"{', '.join(names)} = {', '.join(values)}"]

    def _cases(self, cases: list[list[_Row]]) -> list[str]:
        """Symbols that do the same share a branch."""
        symbols: dict[tuple[str, ...], list[int]] = {}
        for symbol, rows in enumerate(cases):
            symbols.setdefault(tuple(self._updates(rows)) or ("pass",), []).append(symbol)
        if len(symbols) == 1:
            return list(*symbols)
        lines: list[str] = []
        for updates, (symbol, *more) in symbols.items():
            test = f"in {symbol, *more}" if more else f"== {symbol}"
            lines += [f"{'elif' if lines else 'if'} {X} {test}:", *(f"    {u}" for u in updates)]
        return lines

    def _updates(self, rows: list[_Row]) -> list[str]:
        """Writes one register after another if there is an order that allows it."""
        for candidate in (self._with_new_values(rows), rows):
            order = graphlib.TopologicalSorter[int](dict.fromkeys(range(self._size), ()))
            for at, row in enumerate(candidate):
                for term in row:
                    if term.register is not None and term.register != at:
                        order.add(*((at, term.register) if term.is_new else (term.register, at)))
            try:
                texts = {_NAMES[at]: self._text(at, candidate[at]) for at in order.static_order()}
            except graphlib.CycleError:
                continue
            return [f"{name} = {text}" for name, text in texts.items() if text != name]
        values = ", ".join(self._text(at, row) for at, row in enumerate(rows))
        return [f"{', '.join(_NAMES[: self._size])} = {values}"]

    def _with_new_values(self, rows: list[_Row]) -> list[_Row]:
        """Where a row holds all the terms of a shorter one, it can read that one's result."""
        shortened = list(rows)
        by_length = sorted(range(self._size), key=lambda at: -len(rows[at]))
        for at, other in itertools.combinations(by_length, 2):
            reads = [term for term in rows[other] if term.register is not None]
            is_a_copy = [term.weight for term in rows[other]] == [self._one]
            if reads and not is_a_copy and rows[other] <= shortened[at]:
                shortened[at] = shortened[at] - rows[other] | {_Term(other, self._one, is_new=True)}
        return shortened

    def _text(self, at: int, row: _Row) -> str:
        """The register's own term comes first, and the fresh ones last."""
        terms = sorted(row - _fresh(row), key=lambda term: (term.register != at, term))
        terms += sorted(_fresh(row), key=lambda term: term.weight, reverse=True)
        reads = [self._read(term) for term in terms]
        if not self._ring.maximises:
            fresh = map(sum, zip(*(term.weight for term in _fresh(row)), strict=True))
            return self._sum([pair for read in reads for pair in read], list(fresh) or [0], 1)
        if not terms:
            return self._infinity(at)
        sign, added = self._signs[at], [self._added(term) for term in terms]
        shared = [column[0] if len(set(column)) == 1 else 0 for column in zip(*added, strict=True)]
        if len(terms) == 1:
            return self._sum(reads[0], shared, sign)
        rests = (list(map(operator.sub, weight, shared)) for weight in added)
        operands = ", ".join(self._sum(*pair, sign) for pair in zip(reads, rests, strict=True))
        extreme = f"{'max' if sign > 0 else 'min'}({operands})"
        return self._sum([(Fraction(1), extreme)], shared, sign)

    def _read(self, term: _Term) -> list[tuple[Fraction, str]]:
        """Returns the term's register with its factor, if it has one."""
        factor = term.weight[-1] if self._ring.multiplies else Fraction(1)
        return [] if term.register is None else [(factor, _NAMES[term.register])]

    def _added(self, term: _Term) -> tuple[Fraction, ...]:
        is_a_factor = self._ring.multiplies and term.register is not None
        return (Fraction(0),) * len(term.weight) if is_a_factor else term.weight

    def _sum(self, read: list[tuple[Fraction, str]], weight: Sequence[Any], sign: int) -> str:
        of_item = zip((sign * factor for factor in weight[:-1]), self._numbers, strict=False)
        return str(linear(*read, *of_item, constant=sign * weight[-1]))

    def _infinity(self, at: int) -> str:
        return "-inf" if self._signs[at] > 0 else "inf"


def _fresh(row: _Row) -> _Row:
    return frozenset(term for term in row if term.register is None)


def _signs(step: np.ndarray, of_symbols: bool) -> list[int]:
    """Registers that read each other share a sign, which is that of what the items add to them."""
    is_there = np.isfinite(step).any(axis=-1) if of_symbols else np.isfinite(step[..., -1])
    _, groups = csgraph.connected_components(is_there[:, : len(step)])
    added = np.nan_to_num(step if of_symbols else step[..., :-1], neginf=0).sum(axis=(1, 2))
    return [-1 if added[groups == group].sum() < 0 else 1 for group in groups]
