"""A finite automaton as an extracted algorithm."""

import dataclasses
import functools

import numpy as np

from posjax.algorithms.algorithm import STATE, X
from posjax.algorithms.automata.source import loop_definitions, with_maps
from posjax.algorithms.scans.base import Scan
from posjax.algorithms.scans.printing import PrintedLoop
from posjax.algorithms.scans.protocols import Entries, WordMaps, looked_up
from posjax.algorithms.scans.source import Definitions
from posjax.algorithms.symbolic.fold import BuiltFold, Fold
from posjax.limits import check_size
from posjax.protocols.words import Sum, Word, maximum

_MOST_PRINTED_ENTRIES, _MOST_STATES_IN_A_PROTOCOL = 512, 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton(Scan):
    """A finite automaton that starts in state 0.

    Attributes:
        transitions: [states, symbols], the next state.
        answers: [states, outputs], the output in each state.
    """

    transitions: np.ndarray
    answers: np.ndarray

    @functools.cached_property
    def fold(self) -> Fold:
        return BuiltFold.of_automaton(self.transitions, self.answers, self.over)

    @property
    def num_symbols(self) -> int:
        return self.transitions.shape[1]

    @property
    def num_outputs(self) -> int:
        return self.answers.shape[1]

    @property
    def _kind_of_map(self) -> str:
        return "a column of the transitions"

    @property
    def _plain_answers(self) -> np.ndarray:
        answers = self.answers[:, 0] if self.num_outputs == 1 else self.answers
        return (
            answers if (answers % 1).any() or abs(answers).max() >= 2**31 else answers.astype(int)
        )

    def _printed(self) -> PrintedLoop:
        tables = {"transitions": self.transitions, "answers": self._plain_answers}
        return PrintedLoop(
            [*(_table_text(*named) for named in tables.items()), f"{STATE} = 0"],
            [f"{STATE} = transitions[{STATE}][{X}]"],
            f"answers[{STATE}]",
        )

    def _loop_definitions(self) -> Definitions:
        return loop_definitions(self.transitions, self._plain_answers, self.gives_classes)

    def _with_maps(self, definitions: Definitions) -> Definitions:
        return with_maps(definitions, len(self.transitions))

    def _word_maps(self) -> WordMaps:
        check_size(len(self.transitions), "states in a protocol", _MOST_STATES_IN_A_PROTOCOL)
        return _WordTables(self.transitions, self.answers)


@dataclasses.dataclass(frozen=True)
class _WordTables(WordMaps):
    """An automaton's parallel form, computed on the variables (words) of a `Protocol`.

    The map of a run of symbols has one entry for each state, which is the state that the automaton
    reaches from there by reading those symbols.
    """

    transitions: np.ndarray
    answers: np.ndarray

    def of_item(self, item: list[Word], n: int) -> tuple[Entries, Entries]:
        window = [looked_up(row, *item) for row in self.transitions]
        return window[:1], window

    def applied(self, window: Entries, state: Entries) -> Entries:
        return self.composed(window, state)

    def composed(self, later: Entries, earlier: Entries) -> Entries:
        return [_selected(later, index) for index in earlier]

    def outputs(self, state: list[Word]) -> Entries:
        return [looked_up(column, *state) for column in self.answers.T]


def _selected(states: Entries, index: Word | float) -> Word | float:
    """Returns `states[index]`, computed with ReLUs so that `index` can be a word.

    Every entry but the selected one is shifted below 0, where a ReLU zeroes it, and the results are
    summed.
    """
    if not isinstance(index, Word):
        return states[int(index)]
    shut = (state - len(states) * abs(index - at) for at, state in enumerate(states))
    return Sum(index.trace, [(1, maximum(state, 0)) for state in shut])


def _table_text(name: str, table: np.ndarray) -> str:
    if table.size > _MOST_PRINTED_ENTRIES:
        return f"{name} = ...  # A table of {' x '.join(map(str, table.shape))} entries."
    return f"{name} = " + np.array2string(table, 100, separator=", ", prefix=f"{name} = ")
