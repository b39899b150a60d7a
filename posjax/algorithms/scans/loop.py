"""The one description of a scan, from which it is printed, run and proved."""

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
    """A scan's parallel form: each item is a map from state to state, and the maps compose.

    Attributes:
        element: `element(x)` gives the entries of an item's map.
        merge: `merge(earlier, later)` gives the entries of the composition of two maps.
        apply: `apply(entries, state)` gives the state that a map leads to.
        names: the names of the entries.
        grows: whether a long composition can have entries far larger than the states. If so, it may
            lose precision or overflow where the loop would not.
    """

    element: Callable[[Any], Numbers]
    merge: Callable[[Numbers, Numbers], Numbers]
    apply: Callable[[Numbers, Numbers], Numbers]
    names: Sequence[str] = ()
    grows: bool = False


class Loop(NamedTuple):
    """A loop on a few registers, as functions that can be called on symbolic terms.

    An item x is a number, a tuple of `in_features` numbers, or a plain int below `num_symbols`.

    Attributes:
        start: the state before the first item. A register may start at inf or -inf.
        step: `step(state, x)` gives the next state.
        output: `output(state)` gives the answer's numbers.
        names: the names of the registers.
        first: if `start` is None, `first(x)` gives the state after the first item.
        maps: the parallel form. If the step is linear over a semiring, it is derived automatically.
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
    """A loop as simplified terms, without the registers that no output depends on.

    A loop on symbols is recorded once for each symbol, and each recording is called a *case*. A
    loop on numbers has a single case.

    Attributes:
        item: the variables of an item.
        state: the variables of the registers.
        start: the registers before the first item, or None if the first item has a rule of its own.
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

        # After the first item most registers are finite, so the outputs can skip their checks for
        # infinity.
        self.infinities = self._infinities()
        registers = self._declared(self.infinities)
        self.outputs = self.simplifier.simplified(
            self.at(outputs, registers), registers, self.state
        )

    @property
    def maps(self) -> Maps | None:
        """The loop's own parallel form, on the registers that are kept."""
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
        """How many of the latest items decide the state, or None if a register feeds back."""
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
        """Joins the terms of all cases into terms that look up what differs between symbols."""
        if not self.loop.num_symbols:
            return cases[0]
        return self.simplifier.simplified(by_symbol(self.item[0], cases))

    def at(self, terms: Sequence[Term], state: Numbers) -> list[Term]:
        """Returns the terms with these values in place of the registers."""
        return self.simplifier.simplified(terms, self.state, state)

    def item_names(self, indexed: str = "{}") -> dict[str, Term]:
        if not self.loop.in_features:
            return {X: self.item[0]}
        return {f"{X}[{indexed.format(at)}]": term for at, term in enumerate(self.item)}

    def as_fold(self, outputs: Sequence[Term], over: str) -> Fold:
        """Returns the loop as a `Fold` on reals.

        A register that can be infinite gets an extra flag.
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
    """Yields a, b, c and so on, or s0, s1, s2 if there are too many for that."""
    letters = string.ascii_lowercase.partition(X)[0]
    return iter(letters[:count]) if count <= len(letters) else (f"s{at}" for at in range(count))


def _live_registers(
    state: Sequence[Term], steps: Sequence[list[Term]], outputs: Sequence[Term]
) -> list[int]:
    """Lists the registers that the outputs depend on. A state always keeps at least one."""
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
