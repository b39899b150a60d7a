"""`Loop`, the single description of a scan from which it is printed, run and proved."""

import functools
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from posjax.algorithms.algorithm import X
from posjax.algorithms.symbolic.fold import BuiltFold, Fold
from posjax.algorithms.symbolic.infinities import flagged
from posjax.algorithms.symbolic.programs import by_symbol, recorded
from posjax.algorithms.symbolic.simplifying import EITHER, Simplifier, any_of, subterms
from posjax.protocols.terms import Term, constant

Numbers = Sequence[Any]  # Terms and plain numbers.


class Maps(NamedTuple):
    """A scan's parallel form: each item defines a map from state to state, and the maps compose.

    A map is represented by a few numbers, its *entries*. For example, the map `h -> a * h + b` has
    the entries a and b.

    Attributes:
        element: `element(x)` gives the entries of an item's map.
        merge: `merge(earlier, later)` gives the entries of the composition of two maps.
        apply: `apply(entries, state)` gives the result of applying a map to a state.
        names: the names of the entries.
        grows: whether the composition of many maps can have entries far larger than the states. If
            so, the parallel form may lose precision or overflow where the loop would not.
    """

    element: Callable[[Any], Numbers]
    merge: Callable[[Numbers, Numbers], Numbers]
    apply: Callable[[Numbers, Numbers], Numbers]
    names: Sequence[str] = ()
    grows: bool = False


class Loop(NamedTuple):
    """A loop over a list, given as functions that can be called on symbolic terms (`Term`).

    The state is a few numbers, called registers. An item x is a number, a tuple of `in_features`
    numbers, or a symbol, which is a plain int below `num_symbols`.

    Attributes:
        start: the state before the first item. A register may start at inf or -inf.
        step: `step(state, x)` gives the next state.
        output: `output(state)` gives the answer, as a sequence of numbers.
        names: the names of the registers.
        first: if `start` is None, `first(x)` gives the state after the first item.
        maps: the parallel form. If the step is linear over a semiring, `maps` can be left out,
            because `linearity.py` then derives the parallel form from the step.
    """

    start: Numbers | None
    step: Callable[[Numbers, Any], Numbers]
    output: Callable[[Numbers], Numbers]
    num_symbols: int | None = None
    in_features: int | None = None
    names: Sequence[str] = ()
    first: Callable[[Any], Numbers] | None = None
    maps: Maps | None = None


class RecordedLoop:
    """A `Loop` traced into simplified terms. Registers that no output depends on are removed.

    A loop on symbols is traced once for each symbol, and each trace is called a *case*. A loop on
    numbers has a single case.

    Attributes:
        item: the symbolic variables that stand for an item.
        state: the symbolic variables that stand for the registers.
        start: the registers' values before the first item, or None if the loop handles the first
            item with `Loop.first`.
        firsts: for each case, the registers after the first item.
        steps: for each case, the registers after a later item.
        infinities: for each register, +1 if it can be inf after an item, -1 if it can be -inf, and
            otherwise 0.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop, self.simplifier = loop, Simplifier()
        self.item = [self.simplifier.variable() for _ in range(loop.in_features or 1)]
        begin = loop.first or functools.partial(loop.step, loop.start or ())
        state = self._declared([EITHER] * len(loop.start or self.for_each_case(begin)[0]))
        steps = self.for_each_case(functools.partial(loop.step, tuple(state)))
        outputs = self.record(loop.output, tuple(state))

        self._size, self._kept = len(state), _live_registers(state, steps, outputs)
        self.names = self._kept_of(loop.names or list(default_names(len(state))))
        self.start = None if loop.start is None else self._kept_of(loop.start)
        self.steps = [self._kept_of(step) for step in steps]
        self.state = self._kept_of(state)
        if self.start is None:
            self.firsts = [self._kept_of(first) for first in self.for_each_case(begin)]
        else:
            self.firsts = [self.at(step, self.start) for step in self.steps]

        # Most registers that start out infinite are finite after the first item. Outputs are
        # computed only after an item, so their checks for infinity can be simplified away for those
        # registers.
        self.infinities = self._infinities()
        registers = self._declared(self.infinities)
        self.outputs = self.simplifier.simplified(
            self.at(outputs, registers), registers, self.state
        )

    @property
    def maps(self) -> Maps | None:
        """The parallel form that the `Loop` supplies, if any, restricted to the kept registers."""
        if (maps := self.loop.maps) is None:
            return None

        def apply(entries: Numbers, state: Numbers) -> Numbers:
            given = dict(zip(self._kept, state, strict=True))
            return self._kept_of(
                maps.apply(entries, [given.get(at, 0) for at in range(self._size)])
            )

        return maps._replace(apply=apply)

    @property
    def memory(self) -> int | None:
        """The number k such that the state depends only on the last k items, or None.

        It is None if some register depends on its own earlier value, directly or through other
        registers.
        """
        read = [
            set(map(id, subterms(step[at] for step in self.steps))) for at in range(len(self.state))
        ]
        unsettled, rounds = set(map(id, self.state)), int(self.start is None)
        while unsettled:
            still = {
                id(each) for each, ids in zip(self.state, read, strict=True) if ids & unsettled
            }
            if still == unsettled:
                return None
            unsettled, rounds = still, rounds + 1
        return rounds

    def record(self, function: Callable[..., Numbers], *arguments: Any) -> list[Term]:
        *results, _ = recorded(lambda: [constant(result) for result in function(*arguments)])
        return self.simplifier.simplified(results)

    def for_each_case(self, function: Callable[[Any], Numbers]) -> list[list[Term]]:
        if self.loop.num_symbols:
            return [self.record(function, symbol) for symbol in range(self.loop.num_symbols)]
        return [self.record(function, tuple(self.item) if self.loop.in_features else self.item[0])]

    def joined(self, cases: Sequence[list[Term]]) -> list[Term]:
        """Combines the terms of all the cases into one list that is valid for every symbol.

        Where the cases differ, the combined terms use the item's symbol to index a table.
        """
        if not self.loop.num_symbols:
            return cases[0]
        return self.simplifier.simplified(by_symbol(self.item[0], cases))

    def at(self, terms: Sequence[Term], state: Numbers) -> list[Term]:
        """Returns the terms with the values in `state` substituted for the registers."""
        return self.simplifier.simplified(terms, self.state, state)

    def item_names(self, indexed: str = "{}") -> dict[str, Term]:
        if not self.loop.in_features:
            return {X: self.item[0]}
        return {f"{X}[{indexed.format(at)}]": term for at, term in enumerate(self.item)}

    def as_fold(self, outputs: Sequence[Term], over: str) -> Fold:
        """Returns the loop as a `Fold` on real numbers.

        A fold cannot hold infinities. So each register that can be infinite is paired with an extra
        flag register, which is 1 while the register is finite.
        """
        simplifier, size = self.simplifier, len(self.state)
        registers = self._declared(self.infinities)
        unbounded = [at for at in range(size) if self.infinities[at]]
        flags = [simplifier.variable() for _ in unbounded]

        def on_reals(terms: Sequence[Term], are_registers: bool = True) -> list[Term]:
            terms = self.at(terms, registers)
            pairs = flagged(simplifier, terms, [registers[at] for at in unbounded], flags)
            values = [simplifier.build("if_less", 0, flag, value, 0) for value, flag in pairs]
            return values + [pairs[at].is_finite for at in unbounded if are_registers]

        def on_item(cases: Sequence[list[Term]], state: Numbers, x: Any) -> list[Term]:
            known = [*registers, *flags][: len(state)]
            if self.loop.num_symbols:
                return simplifier.simplified(on_reals(cases[x]), known, state)
            item = x if self.loop.in_features else [x]
            return simplifier.simplified(on_reals(cases[0]), [*known, *self.item], [*state, *item])

        outputs = on_reals(outputs, are_registers=False)
        return BuiltFold(
            functools.partial(on_item, self.steps),
            start=functools.partial(on_item, self.firsts, ()),
            output=lambda state: simplifier.simplified(outputs, [*registers, *flags], state),
            over=over,
            num_symbols=self.loop.num_symbols,
            in_features=self.loop.in_features,
        )

    def _kept_of(self, registers: Sequence[Any]) -> list[Any]:
        return [registers[at] for at in self._kept]

    def _declared(self, infinities: Sequence[int]) -> list[Term]:
        return [self.simplifier.variable(sign) for sign in infinities]

    def _infinities(self) -> list[int]:
        def widened(signs: Sequence[int], cases: Sequence[list[Term]]) -> list[int]:
            found = (map(self.simplifier.infinity_of, case) for case in cases)
            return [any_of(column) for column in zip(signs, *found, strict=True)]

        signs = widened([0] * len(self.state), self.firsts)
        while True:
            registers = self._declared(signs)
            if (
                wider := widened(signs, [self.at(step, registers) for step in self.steps])
            ) == signs:
                return signs
            signs = wider


def default_names(count: int) -> Iterator[str]:
    """Yields register names: a, b, c and so on, or s0, s1, s2, ... if letters would run out."""
    letters = string.ascii_lowercase.partition(X)[0]
    return iter(letters[:count]) if count <= len(letters) else (f"s{at}" for at in range(count))


def _live_registers(
    state: Sequence[Term], steps: Sequence[list[Term]], outputs: Sequence[Term]
) -> list[int]:
    """Lists the registers that the outputs depend on, or just the first if they depend on none."""
    places = {id(register): at for at, register in enumerate(state)}
    live: set[int] = set()
    pending = list(outputs)
    while pending:
        read = {places[id(term)] for term in subterms(pending) if id(term) in places}
        if not (live or read):
            read = {0}
        pending = [step[at] for step in steps for at in read - live]
        live |= read
    return sorted(live)
