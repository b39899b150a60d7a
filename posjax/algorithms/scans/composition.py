"""Traces a scan's parallel form into symbolic terms, and removes its redundant entries."""

import random
from fractions import Fraction

from posjax.algorithms.scans.loop import Maps, RecordedLoop
from posjax.algorithms.symbolic.simplifying import EITHER, is_constant, subterms
from posjax.errors import RunError
from posjax.protocols.terms import Term

_CHECKED_LISTS, _CHECKED_LENGTH = 12, 4


class Composition:
    """The parallel form of a scan, simplified.

    Each item defines a *map*, the function from the old state to the new state. A map is described
    by a few numbers, its *entries*, and a *merge* composes two maps. An entry that is the same
    constant in every map is not stored, and entries that are always equal to each other are stored
    only once.

    Attributes:
        names: the names of the remaining entries.
        element: the entries of one item's map.
        earlier: variables for the entries of one map.
        later: variables for the entries of the map that follows it.
        merged: the entries of the composition of those two maps.
        applied: the result of applying `later` to the loop's state.
    """

    def __init__(self, recorded: RecordedLoop, maps: Maps) -> None:
        self._recorded, self.grows = recorded, maps.grows
        element = recorded.joined(recorded.for_each_case(maps.element))
        # Find the redundant entries by fixed-point iteration. Some entries of a single item's map
        # are constant, or equal to each other. Start by assuming that the same is true of every
        # composed map. Then drop each assumption that a merge breaks, until a merge preserves all
        # those that remain. Entries with the same value in `kinds` are assumed equal, and those
        # marked in `fixed` are assumed constant.
        kinds: list[object] = [id(entry) for entry in element]
        fixed = [is_constant(entry) for entry in element]
        while True:
            earlier, later = (self._entries(element, kinds, fixed) for _ in range(2))
            merged = recorded.record(maps.merge, earlier, later)
            finer: list[object] = list(zip(kinds, map(id, merged), strict=True))
            still = [was and a is b for was, a, b in zip(fixed, merged, element, strict=True)]
            if len(set(finer)) == len(set(kinds)) and still == fixed:
                break
            kinds, fixed = finer, still

        self.applied = recorded.record(maps.apply, later, recorded.state)
        # Keep one entry from each group of equal, non-constant entries. If every entry is constant,
        # keep the first anyway, as an associative scan needs at least one array.
        kept = [at for at, kind in enumerate(kinds) if not fixed[at] and kinds.index(kind) == at]
        if not kept:
            kept, earlier, later = [0], *([recorded.simplifier.variable()] for _ in range(2))
        self.names = [maps.names[at] if maps.names else f"m{at}" for at in kept]
        self.element, self.earlier, self.later, self.merged = (
            [entries[at] for at in kept] for entries in (element, earlier, later, merged)
        )

    @property
    def operations(self) -> int:
        """The number of operations in one merge."""
        return sum(bool(term.operands) for term in subterms(self.merged))

    def check(self) -> None:
        """Raises RunError if the maps that a family supplies disagree with its loop.

        The two are compared on a few short random lists, in exact rational arithmetic.
        """
        recorded, rng = self._recorded, random.Random(0)
        simplified, symbols = recorded.simplifier.simplified, recorded.loop.num_symbols

        def case_and_item(scale: int) -> tuple[int, list[Fraction]]:
            if symbols:
                return (symbol := rng.randrange(symbols)), [Fraction(symbol)]
            return 0, [Fraction(rng.randint(-scale, scale), 8) for _ in recorded.item]

        def after(step: list[Term], state: list[Term], item: list[Fraction]) -> list[Term]:
            return simplified(step, [*recorded.state, *recorded.item], [*state, *item])

        for trial in range(_CHECKED_LISTS):
            (case, item), *rest = (
                case_and_item(8 ** (1 + trial % 4)) for _ in range(_CHECKED_LENGTH)
            )
            state = first = simplified(recorded.firsts[case], recorded.item, item)
            entries: list[Term] = []
            for case, item in rest:
                state, latest = (
                    after(recorded.steps[case], state, item),
                    after(self.element, first, item),
                )
                if entries:
                    latest = simplified(self.merged, self.earlier + self.later, entries + latest)
                entries = latest
                given = simplified(self.applied, self.later + recorded.state, entries + first)
                if any(ours is not theirs for ours, theirs in zip(given, state, strict=True)):
                    raise RunError("this algorithm's parallel form does not agree with its loop")

    def _entries(self, element: list[Term], kinds: list[object], fixed: list[bool]) -> list[Term]:
        """Returns the entries of an arbitrary map: a variable for each group of equal entries.

        Constant entries keep their values. The variables may be inf or -inf.
        """
        variables = {kind: self._recorded.simplifier.variable(EITHER) for kind in kinds}
        parts = zip(element, kinds, fixed, strict=True)
        return [entry if is_fixed else variables[kind] for entry, kind, is_fixed in parts]
