"""Converts a scan's parallel form to a `Protocol`.

A protocol is a parallel program in which machines exchange numbers in rounds. Here each machine
holds one item. A `Word` (see `protocols/words.py`) is a variable of that program, with one value on
each machine. Arithmetic on words is recorded, so that it can be compiled to a network's weights.
"""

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

# The entries of a map or of a state. Each is a `Word`, a plain number (the same on every machine),
# or None for -inf.
Entries = list[Any]

_ON_WORDS: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "max": maximum,
    "min": minimum,
}


class WordMaps(abc.ABC):
    """A scan's parallel form, computed on a protocol's words.

    An argument named `window` is the composed map of a run of consecutive items.
    """

    @abc.abstractmethod
    def of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        """Returns two lists of entries for an item: an initial state, and the item's map.

        The initial state is the state after this item, supposing that it is the first in the list.
        """

    @abc.abstractmethod
    def applied(self, window: Entries, state: Entries) -> Entries: ...

    @abc.abstractmethod
    def composed(self, later: Entries, earlier: Entries) -> Entries: ...

    @abc.abstractmethod
    def outputs(self, state: list[Word]) -> Entries: ...


class WordMatrices(WordMaps):
    """The parallel form of a linear step, in which each map is a matrix.

    A register whose update takes a minimum is stored negated, so that only maxima are needed.
    """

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
        # A table of coefficients may hold -inf for some symbols only. The symbol is not known until
        # run time and words must be finite, so replace -inf by a number too low ever to win a
        # maximum.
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
        """Returns the scan's outputs for a state.

        A word cannot hold an infinity, so a register that would be infinite is 0 in `state`.
        """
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
    """The parallel form that a family supplies in `Loop.maps`, computed on words.

    Every entry of a map and every register must be finite.
    """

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
    """Builds the protocol that runs a scan on lists of n items, with one item on each machine.

    The protocol uses recursive doubling. At the start of step l, each machine holds the composed
    map of the 2^l items that end with its own item, and the first 2^l machines already know their
    final states. Those machines send their states 2^l positions ahead. Each receiver applies its
    composed map to the state that it receives, and so obtains its own final state.
    """
    protocol = Protocol(n)
    machines = np.arange(n)[:: -1 if over == SUFFIX else 1]
    first, window = maps.of_item(_items(protocol, num_symbols, in_features), n)
    states = [first]  # For each position, the words that hold its machine's state.
    for reach in 2 ** np.arange(count_levels(n)):
        state = _gathered(protocol, states, machines)
        routes = list(zip(machines, machines[reach:], strict=False))
        arrived = _sent(protocol, [*state, *(window if 2 * reach < n else ())], routes)
        # A state's *pattern* says which of its registers are -inf. Positions with the same pattern
        # need the same arithmetic. There are few distinct patterns, so the map is applied once per
        # pattern and not once per position.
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
    """Evaluates terms with `words` in place of `variables`.

    Look-up tables are clipped to plus or minus `infinity`, a finite stand-in for their infinite
    entries.
    """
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
    """Returns `table[index]` for an index that is a word.

    The table is written as a piecewise-linear function of the index, which is a sum with one ReLU
    for each point where the slope changes.
    """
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
    """Returns one word per register, whose value on each machine is that machine's state.

    In `states`, different positions may hold the same register in different words.
    """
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
