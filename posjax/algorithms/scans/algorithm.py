"""`ScanAlgorithm`, a scan whose pseudo-code, JAX code and proof all derive from one `Loop`."""

import abc
import dataclasses
import functools
from typing import Any

from posjax.algorithms.scans.base import Scan
from posjax.algorithms.scans.composition import Composition
from posjax.algorithms.scans.definitions import LoopWriter
from posjax.algorithms.scans.linearity import LinearStep, linear_step
from posjax.algorithms.scans.loop import Loop, Numbers, RecordedLoop
from posjax.algorithms.scans.printing import PrintedLoop, printed_loop
from posjax.algorithms.scans.protocols import WordComposition, WordMaps, WordMatrices
from posjax.algorithms.scans.source import COSTS_MUCH, GROWS, Definitions
from posjax.algorithms.symbolic.fold import Fold
from posjax.errors import InputError
from posjax.protocols.terms import if_less, largest

# If a step is linear in the ordinary sense, its maps are matrices, and the generated code normally
# multiplies two of them with a separate formula for each entry. With more registers or more
# operations than these limits, the code calls `jnp.matmul` instead.
_MOST_REGISTERS_SPELLED_OUT, _MOST_OPERATIONS_SPELLED_OUT = 16, 200
# If the state depends only on the last k items, and k is at most this limit, the parallel form just
# applies the step k times.
_LONGEST_UNROLLED = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ScanAlgorithm(Scan):
    """A scan whose state is a few numeric registers.

    A subclass only implements `describe`. The pseudo-code, the JAX code and the `Fold` used in
    proofs are derived from the `Loop` that it returns.

    If `gives_classes` is set, the loop outputs either the index of a class or a score for each
    class.
    """

    @abc.abstractmethod
    def describe(self) -> Loop: ...

    @property
    def num_symbols(self) -> int | None:
        return self._recorded.loop.num_symbols

    @property
    def in_features(self) -> int | None:
        return self._recorded.loop.in_features

    @property
    def num_outputs(self) -> int:
        return len(self._recorded.outputs)

    @functools.cached_property
    def fold(self) -> Fold:
        recorded = self._recorded
        if self._gives_scores:
            outputs = recorded.simplifier.simplified([_first_largest(recorded.outputs)])
            return recorded.as_fold(outputs, self.over)
        return recorded.as_fold(recorded.outputs, self.over)

    @functools.cached_property
    def _recorded(self) -> RecordedLoop:
        return RecordedLoop(self.describe())

    @functools.cached_property
    def _linear(self) -> LinearStep | None:
        return linear_step(self._recorded)

    @property
    def _gives_scores(self) -> bool:
        return self.gives_classes and self.num_outputs > 1

    @property
    def _kind_of_map(self) -> str:
        if self._recorded.maps or not self._linear:
            return "a map of the state"
        ring, signs = self._linear.ring, self._linear.signs
        total = ("max" if 1 in signs else "min") if ring.maximises else "+"
        return f"a matrix over ({total}, {'*' if ring.multiplies else '+'})"

    def _printed(self) -> PrintedLoop:
        return printed_loop(self._recorded, self.gives_classes)

    def _loop_definitions(self) -> Definitions:
        recorded = self._recorded
        # If the items are symbols, the cheapest way to compute a linear step is to look up the
        # entries of the symbol's matrix in tables, and multiply the state by that matrix.
        linear = self._linear if self.num_symbols else None
        step = linear.step() if linear else recorded.joined(recorded.steps)
        return Definitions(
            LoopWriter(recorded).loop(step),
            first_differs=recorded.start is None,
            gives_scores=self._gives_scores,
        )

    def _with_maps(self, definitions: Definitions) -> Definitions:
        recorded, writer = self._recorded, LoopWriter(self._recorded)
        if (memory := recorded.memory) and memory <= _LONGEST_UNROLLED:
            return definitions._replace(memory=memory)
        if recorded.maps:
            composition = Composition(recorded, recorded.maps)
            composition.check()
        elif (linear := self._linear) is None:
            return definitions
        elif (spelled_out := _spelled_out(linear)) is None:
            why = GROWS if linear.grows else COSTS_MUCH
            return definitions._replace(maps=writer.matrices(linear), why_sequential=why)
        elif linear.grows and (gain := linear.gain) is not None:
            maps = [*writer.maps(spelled_out), writer.gain(gain)]
            return definitions._replace(maps=maps, has_gain=True)
        else:
            composition = spelled_out
        why = GROWS if composition.grows else ""
        return definitions._replace(maps=writer.maps(composition), why_sequential=why)

    def _word_maps(self) -> WordMaps:
        if maps := self._recorded.maps:
            return WordComposition(self._recorded, Composition(self._recorded, maps))
        if self._linear is None:
            raise InputError("this loop has no parallel form, so it has no protocol")
        return WordMatrices(self._linear)


def _spelled_out(linear: LinearStep) -> Composition | None:
    """Returns the composition of two maps as one formula for each matrix entry.

    It returns None if the formulas would be so long that a plain matrix product is simpler.
    """
    if linear.ring.maximises:
        return Composition(linear.recorded, linear.maps())
    if len(linear.signs) > _MOST_REGISTERS_SPELLED_OUT:
        return None
    composition = Composition(linear.recorded, linear.maps())
    return composition if composition.operations <= _MOST_OPERATIONS_SPELLED_OUT else None


def _first_largest(scores: Numbers) -> Any:
    best = scores[0]
    number: Any = 0
    for index, score in enumerate(scores[1:], start=1):
        best, number = largest(best, score), if_less(best, score, index, number)
    return number
