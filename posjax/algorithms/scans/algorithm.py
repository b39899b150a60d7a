"""What the algorithms that are read from scans share: a loop, and how it runs in parallel."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.algorithm import BLOCKS, PARTNER, STATE, ListAlgorithm, X
from posjax.algorithms.symbolic.fold import Fold
from posjax.algorithms.wiring import LOWER, PLACES, UPPER, wiring_figure
from posjax.layers.looped.partner import HALVES
from posjax.layers.looped.wiring import FIRST, LAST, count_levels
from posjax.protocols.domains import Domain
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import Sum, Word, maximum
from posjax.tasks.lists.prefixes import ALL, SUFFIX

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Words and plain numbers, which are the same on every machine. None stands for -inf.
Entries = list[Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ScanAlgorithm(ListAlgorithm):
    """Each item is a map of the state. Maps compose, so the loop has logarithmic depth.

    Attributes:
        over: which items the output at a position depends on, as for a `Fold`.
        gives_classes: whether an output is the number of a class.
    """

    over: str
    gives_classes: bool

    @property
    @abc.abstractmethod
    def fold(self) -> Fold:
        """The loop, which is what is run and what is proved."""

    @property
    def num_symbols(self) -> int | None:
        return self.fold.num_symbols

    @property
    def in_features(self) -> int | None:
        return self.fold.in_features

    def __call__(self, values: ArrayLike) -> np.ndarray:
        outputs = self.answer(self.fold(values), self.fold.num_outputs > 1)
        return outputs.astype(int) if self.gives_classes else outputs

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        return self.fold.outputs(x, domain)

    def __str__(self) -> str:
        before, body, output = self._loop()
        items = "reversed(items)" if self.over == SUFFIX else "items"
        head = f"for at, {X} in enumerate({items}):" if not before else f"for {X} in {items}:"
        end = f"return {output}" if self.over == ALL else f"    yield {output}"
        (place, side), (first, merge) = self._wiring, self._merge()
        parallel = [
            f"{STATE} = {first}",
            f"for size in 2, 4, 8, ...:  # {BLOCKS}",
            f"    {PARTNER} = the state of the other half's {PLACES[place]}",
            f"    {HALVES[side]} half: {STATE} = {merge}",
        ]
        loop = [*before, head, *(f"    {line}" for line in body), end]
        return "\n".join([*loop, "", "In parallel:", *parallel])

    def diagram(self, task_name: str) -> "Figure":
        (place, side), merge = self._wiring, self._merge()[1].partition("  #")[0]
        return wiring_figure((place,), {side: f"{HALVES[side]} half: {merge}"}, [side], task_name)

    def protocol(self, n: int) -> Protocol:
        """Writes it for lists of n. Class scores of a recurrence come as one output each.

        At level l, a machine has the map of the 2^l items that end at its own. The first 2^l have
        their states too, and hand them on to the next 2^l.
        """
        protocol = Protocol(n)
        machines = np.arange(n)[:: -1 if self.over == SUFFIX else 1]
        first, window = self._of_item(self._items(protocol), n)
        states = [first]  # For each place, the words in which its machine has its state.
        for reach in 2 ** np.arange(count_levels(n)):
            state = _gathered(protocol, states, machines)
            routes = list(zip(machines, machines[reach:], strict=False))
            arrived = _sent(protocol, [*state, *(window if 2 * reach < n else ())], routes)
            # Places differ only in which registers are at -inf, and there are few such patterns.
            patterns = [tuple(word is None for word in each) for each in states]
            handing = patterns[: n - reach]
            moved = {p: self._applied(window, _masked(arrived, p)) for p in dict.fromkeys(handing)}
            states = [*(_masked(state, p) for p in patterns), *(moved[p] for p in handing)]
            if 2 * reach < n:
                window = self._composed(window, arrived[len(state) :])
        state = _gathered(protocol, states, machines)
        if self.over == ALL:
            state = _sent(protocol, state, [(n - 1, machine) for machine in range(n)])
        protocol.output(*map(protocol.trace.word, self._output_words(state)))
        return protocol

    @property
    def _wiring(self) -> tuple[tuple[int, int], int]:
        """The place that a node reads, and the half whose nodes read it."""
        return (FIRST, LOWER) if self.over == SUFFIX else (LAST, UPPER)

    def _items(self, protocol: Protocol) -> list[Word]:
        if not self.num_symbols:
            return [protocol.input("values") for _ in range(self.in_features or 1)]
        symbols = protocol.input("symbols", bound=max(self.num_symbols - 1, 0.5), whole=True)
        protocol.flag(-symbols, "has a negative symbol")
        return [symbols]

    @abc.abstractmethod
    def _loop(self) -> tuple[list[str], list[str], str]:
        """Returns Python for what comes before the loop, for its body, and for the output.

        If nothing comes before it, the body tells the first item by its index, `at`.
        """

    @abc.abstractmethod
    def _merge(self) -> tuple[str, str]:
        """Returns pseudo-code for a node's first state, and for its next."""

    @abc.abstractmethod
    def _of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        """Returns the state after an item if it is the first, and its map otherwise."""

    @abc.abstractmethod
    def _applied(self, window: Entries, state: Entries) -> Entries: ...

    @abc.abstractmethod
    def _composed(self, later: Entries, earlier: Entries) -> Entries: ...

    @abc.abstractmethod
    def _output_words(self, state: list[Word]) -> Entries: ...


def looked_up(table: np.ndarray, index: Word) -> Word | float:
    """Builds the line through the table's entries: a ReLU wherever its slope changes."""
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
    """Returns one word for each register, in which every place that has a state holds it."""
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
