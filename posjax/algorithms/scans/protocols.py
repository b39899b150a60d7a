"""Writing a scan's parallel form as a protocol, whose machines hold words."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from posjax.algorithms.scans.composition import Composition
from posjax.algorithms.scans.linearity import LinearStep
from posjax.algorithms.scans.loop import RecordedLoop
from posjax.algorithms.symbolic.simplifying import is_constant, subterms
from posjax.errors import InputError
from posjax.layers.looped.wiring import count_levels
from posjax.protocols.protocol import Protocol
from posjax.protocols.terms import Term
from posjax.protocols.words import Sum, Word, maximum, minimum
from posjax.tasks.lists.prefixes import ALL, SUFFIX

# Each entry is a word, a plain number (the same on every machine), or None for -inf.
Entries = list[Any]

_ON_WORDS: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "max": maximum,
    "min": minimum,
}


class WordMaps(abc.ABC):
    """The maps of a scan, on words."""

    @abc.abstractmethod
    def of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        """Returns the state after an item if it is the first, and its map otherwise."""

    @abc.abstractmethod
    def applied(self, window: Entries, state: Entries) -> Entries: ...

    @abc.abstractmethod
    def composed(self, later: Entries, earlier: Entries) -> Entries: ...

    @abc.abstractmethod
    def outputs(self, state: list[Word]) -> Entries: ...


class WordMatrices(WordMaps):
    """A linear step's matrices on words. A minimum is computed as a negated maximum."""

    def __init__(self, linear: LinearStep) -> None:
        if linear.ring.maximises and linear.ring.multiplies:
            raise InputError("a product of items is not piecewise linear, so it has no protocol")
        self._linear, self._ring, self._recorded = linear, linear.ring, linear.recorded

    def of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        recorded, signs = self._recorded, self._linear.signs
        rows = [[first] for first in recorded.joined(recorded.firsts)] + self._linear.matrix
        terms = [
            recorded.simplifier.build("multiply", entry, sign)
            for row, sign in zip(rows, [*signs, *signs], strict=True)
            for entry in row
        ]
        # Whether a symbol's term is present depends on the data, so replace -inf by a number too
        # low ever to win a maximum.
        constants = [t.value for t in subterms(terms) if t.value is not None]
        sizes = [abs(float(value)) for each in constants for value in np.ravel(each)]
        infinity = 1 + 2 * n * max(filter(math.isfinite, sizes), default=0)
        words = _evaluated(terms, recorded.item, item, infinity)
        return words[: len(signs)], words[len(signs) :]

    def applied(self, window: Entries, state: Entries, with_fresh: bool = True) -> Entries:
        size = len(state) + 1
        sources = [*state, self._ring.one if with_fresh else None]
        rows = (window[at : at + size] for at in range(0, len(window), size))
        return [self._total(map(self._times, row, sources)) for row in rows]

    def composed(self, later: Entries, earlier: Entries) -> Entries:
        k = len(self._linear.signs)
        columns = [self.applied(later, earlier[j :: k + 1], j == k) for j in range(k + 1)]
        return [column[i] for i in range(k) for column in columns]

    def outputs(self, state: list[Word]) -> Entries:
        """Returns the outputs. Words are always finite, so an infinite register arrives as 0."""
        recorded = self._recorded
        finite = [recorded.simplifier.variable() for _ in state]
        signed = [word * sign for word, sign in zip(state, self._linear.signs, strict=True)]
        return _evaluated(recorded.at(recorded.outputs, finite), finite, signed)

    def _times(self, a: Any, b: Any) -> Any:
        if a is None or b is None:
            return None
        if not self._ring.multiplies:
            return a + b
        return None if any(isinstance(each, int | float) and not each for each in (a, b)) else a * b

    def _total(self, terms: Iterable[Any]) -> Any:
        terms = [term for term in terms if term is not None]
        if self._ring.maximises:
            return maximum(*terms) if terms else None
        return sum(terms)


class WordComposition(WordMaps):
    """The maps that a family wrote itself. Their entries and the registers must be finite."""

    def __init__(self, recorded: RecordedLoop, composition: Composition) -> None:
        self._recorded, self._composition = recorded, composition

    def of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        recorded = self._recorded
        terms = recorded.joined(recorded.firsts), self._composition.element
        first, element = (_evaluated(each, recorded.item, item) for each in terms)
        return first, element

    def applied(self, window: Entries, state: Entries) -> Entries:
        variables = self._composition.later + self._recorded.state
        return _evaluated(self._composition.applied, variables, window + state)

    def composed(self, later: Entries, earlier: Entries) -> Entries:
        variables = self._composition.later + self._composition.earlier
        return _evaluated(self._composition.merged, variables, later + earlier)

    def outputs(self, state: list[Word]) -> Entries:
        return _evaluated(self._recorded.outputs, self._recorded.state, state)


def scan_protocol(
    maps: WordMaps, n: int, over: str, num_symbols: int | None, in_features: int | None
) -> Protocol:
    """Writes a scan for lists of n.

    It is a doubling scan. At level l, each machine holds the composed map of the 2^l items that end
    at its own. The first 2^l machines also know their states, and send them to the next 2^l.
    """
    protocol = Protocol(n)
    machines = np.arange(n)[:: -1 if over == SUFFIX else 1]
    first, window = maps.of_item(_items(protocol, num_symbols, in_features), n)
    states = [first]  # For each position, the words that hold its machine's state.
    for reach in 2 ** np.arange(count_levels(n)):
        state = _gathered(protocol, states, machines)
        routes = list(zip(machines, machines[reach:], strict=False))
        arrived = _sent(protocol, [*state, *(window if 2 * reach < n else ())], routes)
        # Positions differ only in which registers are at -inf, and there are few such patterns.
        patterns = [tuple(word is None for word in each) for each in states]
        handing = patterns[: n - reach]
        moved = {p: maps.applied(window, _masked(arrived, p)) for p in dict.fromkeys(handing)}
        states = [*(_masked(state, p) for p in patterns), *(moved[p] for p in handing)]
        if 2 * reach < n:
            window = maps.composed(window, arrived[len(state) :])
    state = _gathered(protocol, states, machines)
    if over == ALL:
        state = _sent(protocol, state, [(n - 1, machine) for machine in range(n)])
    protocol.output(*map(protocol.trace.word, maps.outputs(state)))
    return protocol


def _items(protocol: Protocol, num_symbols: int | None, in_features: int | None) -> list[Word]:
    if not num_symbols:
        return [protocol.input("values") for _ in range(in_features or 1)]
    symbols = protocol.input("symbols", bound=max(num_symbols - 1, 0.5), whole=True)
    protocol.flag(-symbols, "has a negative symbol")
    return [symbols]


def _evaluated(
    terms: Sequence[Term], variables: Sequence[Term], words: Entries, infinity: float = math.inf
) -> Entries:
    """Evaluates terms on words. An infinite table entry is replaced by the finite `infinity`."""
    values = {id(variable): word for variable, word in zip(variables, words, strict=True)}
    for term in subterms(terms):
        operands = [values[id(operand)] for operand in term.operands]
        if is_constant(term):
            values[id(term)] = None if term.value == -math.inf else float(term.value)
        elif term.operation == "look_up":
            values[id(term)] = looked_up(
                term.value.astype(float).clip(-infinity, infinity), *operands
            )
        elif term.operation in _ON_WORDS:
            values[id(term)] = _ON_WORDS[term.operation](*operands)
        elif operands:
            raise InputError("this loop's step is not piecewise linear, so it has no protocol")
    return [values[id(term)] for term in terms]


def looked_up(table: np.ndarray, index: Word) -> Word | float:
    """Looks up a table by linear interpolation, with a ReLU wherever the slope changes."""
    bends = np.diff(np.diff(table), prepend=0)
    relus = [(float(bend), maximum(index - at, 0)) for at, bend in enumerate(bends) if bend]
    return Sum(index.trace, relus) + float(table[0]) if relus else float(table[0])


def _sent(protocol: Protocol, entries: Entries, routes: Sequence[tuple[int, int]]) -> Entries:
    words = [entry for entry in entries if isinstance(entry, Word)]
    arrived = iter(protocol.round(*((word, routes) for word in words)))
    return [next(arrived) if isinstance(entry, Word) else entry for entry in entries]


def _masked(words: Entries, is_absent: Sequence[bool]) -> Entries:
    return [None if absent else word for absent, word in zip(is_absent, words, strict=False)]


def _gathered(protocol: Protocol, states: list[Entries], machines: np.ndarray) -> list[Word]:
    """Merges the positions' separate words into one word for each register."""
    held: dict[tuple[int, int], tuple[Word, list[tuple[int, int]]]] = {}
    for machine, state in zip(machines, states, strict=False):
        for register, entry in enumerate(state):
            if entry is not None:
                _, routes = held.setdefault((register, id(entry)), (protocol.trace.word(entry), []))
                routes.append((machine, machine))
    parts: list[list[tuple[float, Word]]] = [[] for _ in states[0]]
    for (register, _), word in zip(held, protocol.round(*held.values()), strict=True):
        parts[register].append((1, word))
    return [Sum(protocol.trace, terms) for terms in parts]
