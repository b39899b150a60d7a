"""A finite automaton as an extracted algorithm."""

import dataclasses
import functools

import numpy as np

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.scans.algorithm import Entries, ScanAlgorithm, looked_up
from posjax.algorithms.symbolic.fold import BuiltFold, Fold
from posjax.limits import check_size
from posjax.protocols.words import Sum, Word, maximum

_MOST_PRINTED_ENTRIES, _MOST_STATES_IN_A_PROTOCOL = 512, 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton(ScanAlgorithm):
    """It starts in state 0.

    Attributes:
        transitions: [states, symbols], the next state.
        answers: [states, outputs], the output in each state.
    """

    transitions: np.ndarray
    answers: np.ndarray

    @functools.cached_property
    def fold(self) -> Fold:
        return BuiltFold.of_automaton(self.transitions, self.answers, self.over)

    def _loop(self) -> tuple[list[str], list[str], str]:
        answers = self.answers[:, 0] if self.answers.shape[1] == 1 else self.answers
        answers = answers if (answers % 1).any() else answers.astype(int)
        tables = [_table_text("transitions", self.transitions), _table_text("answers", answers)]
        return (
            [*tables, f"{STATE} = 0"],
            [f"{STATE} = transitions[{STATE}][{X}]"],
            f"answers[{STATE}]",
        )

    def _merge(self) -> tuple[str, str]:
        return f"[row[{X}] for row in transitions]", f"[{STATE}[s] for s in {PARTNER}]"

    def _of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        check_size(len(self.transitions), "states in a protocol", _MOST_STATES_IN_A_PROTOCOL)
        window = [looked_up(row, *item) for row in self.transitions]
        return window[:1], window

    def _applied(self, window: Entries, state: Entries) -> Entries:
        return self._composed(window, state)

    def _composed(self, later: Entries, earlier: Entries) -> Entries:
        return [_selected(later, index) for index in earlier]

    def _output_words(self, state: list[Word]) -> Entries:
        return [looked_up(column, *state) for column in self.answers.T]


def _selected(states: Entries, index: Word | float) -> Word | float:
    """Returns `states[index]`. Every other one is pushed below 0, where a ReLU shuts it out."""
    if not isinstance(index, Word):
        return states[int(index)]
    shut = (state - len(states) * abs(index - at) for at, state in enumerate(states))
    return Sum(index.trace, [(1, maximum(state, 0)) for state in shut])


def _table_text(name: str, table: np.ndarray) -> str:
    if table.size > _MOST_PRINTED_ENTRIES:
        return f"{name} = ...  # A table of {' x '.join(map(str, table.shape))} entries."
    return f"{name} = " + np.array2string(table, 100, separator=", ", prefix=f"{name} = ")
