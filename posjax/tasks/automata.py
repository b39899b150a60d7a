"""Tasks that ask a model to track a finite automaton as it reads a string of symbols.

Each state of the automaton has a class. The target at position i is the class of the state that the
automaton is in after reading symbols 0 to i.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import numpy as np

from posjax.config.tasks import SHAPES
from posjax.errors import InputError, named
from posjax.tasks.examples import Examples
from posjax.tasks.lists.task import UNDEFINED, ListTask
from posjax.tasks.numbers import real_numbers
from posjax.tasks.specs import MOST_SYMBOLS, ArraySpec, table_as_text, visited_states
from posjax.types import Array, Json, Values

MOST_STATES = 4096
_TRAINED_LENGTH = 40  # The training length that Delétang et al. use.

State = TypeVar("State", bound=Hashable)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AutomatonTask(ListTask):
    """The task of tracking an automaton that starts in state 0.

    Attributes:
        transitions: [states, symbols], with `UNDEFINED` where a symbol may not come next.
        outputs: [states], the class of each state.
    """

    transitions: np.ndarray = dataclasses.field(repr=False)
    outputs: np.ndarray = dataclasses.field(repr=False)

    @classmethod
    def of(cls, transitions: Array, outputs: Array = None, **fields: Any) -> Self:
        table = _checked_table(transitions)
        states = len(table)
        classes = np.arange(states) if outputs is None else _whole_numbers(outputs, "outputs")
        if classes.shape != (states,) or classes.min() < 0 or not 1 <= classes.max() < MOST_STATES:
            raise InputError(
                f"outputs must give each of the {states} states a class from 0 to "
                f"{MOST_STATES - 1:,}, and not 0 to all of them"
            )
        # From a forbidden symbol onwards, the state is `UNDEFINED`, which is -1. As an index, -1
        # selects the last entry, so append an entry that gives this state the class `UNDEFINED`.
        class_of = np.append(classes, UNDEFINED).astype(np.int32)

        def run(strings: np.ndarray) -> np.ndarray:
            return class_of[visited_states(table, strings)]

        fields.setdefault("name", f"automaton:{zlib.crc32(np.c_[table, classes].tobytes()):08x}")
        return cls(function=run, transitions=table, outputs=classes, **fields)

    def facts(self, choices: Values) -> Values:
        if self.stored:
            raise InputError(f"{named('task', self.name)}: draws its own strings; drop one of them")
        return {
            "n": choices.get("n", _TRAINED_LENGTH),
            "num_symbols": self.transitions.shape[1],
            "transitions": self._forbidding,
            "num_classes": int(self.outputs.max()) + 1,
            "scales": (1,),
            "families": False,
            "strict_ood": False,
            **dict.fromkeys(SHAPES, False),
        }

    @property
    def spec(self) -> ArraySpec:
        return dataclasses.replace(super().spec, transitions=self._forbidding)

    @functools.cached_property
    def _forbidding(self) -> str | None:
        """The transition table as text, or None if the automaton allows every string.

        A predictor needs the table only in order to refuse the forbidden strings.
        """
        return table_as_text(self.transitions) if (self.transitions == UNDEFINED).any() else None

    @property
    def has_papers_lists(self) -> bool:
        return False

    def draw_unrounded(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        """Draws each symbol uniformly among those that may come next."""
        allowed = self.transitions != UNDEFINED
        allowed_first, choices = np.argsort(~allowed, kind="stable"), allowed.sum(axis=1)
        strings, states = np.empty((count, n), np.int32), np.zeros(count, int)
        for at, fractions in enumerate(rng.random((n, count))):
            strings[:, at] = allowed_first[states, (fractions * choices[states]).astype(int)]
            states = self.transitions[states, strings[:, at]]
        return strings

    def targets(self, lists: np.ndarray) -> np.ndarray:
        classes = self.function(lists)
        return classes[:, -1] if self.settings.per_example else classes

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        scores = super().metrics(outputs, examples)
        if self.settings.per_example:
            return scores
        last = np.arange(len(outputs)), examples.lengths - 1
        right = outputs[last].argmax(axis=-1) == examples.targets[last]
        return scores | {"accuracy_at_the_end": float(right.mean())}


def tabulated(
    name: str,
    symbols: int,
    start: State,
    step: Callable[[State, int], State | None],
    output: Callable[[State], int],
) -> AutomatonTask:
    """Builds an automaton task from the states that `step` can reach from `start`.

    `step` returns None for a symbol that is forbidden in that state.
    """
    numbers: dict[State | None, int] = {None: UNDEFINED, start: 0}
    states, rows = [start], []
    for state in states:  # The list grows as states are found.
        successors = [step(state, symbol) for symbol in range(symbols)]
        for successor in successors:
            if successor is not None and successor not in numbers:
                numbers[successor] = len(states)
                states.append(successor)
        rows.append([numbers[successor] for successor in successors])
    return AutomatonTask.of(rows, list(map(output, states)), name=name)


def _checked_table(transitions: Array) -> np.ndarray:
    table = _whole_numbers(transitions, "transitions")
    if table.ndim != 2 or not table.size:
        raise InputError(f"transitions must have shape [states, symbols], got {list(table.shape)}")
    states, symbols = table.shape
    if states > MOST_STATES or symbols > MOST_SYMBOLS:
        raise InputError(
            f"transitions has {states:,} states and {symbols:,} symbols, "
            f"and the limits are {MOST_STATES:,} and {MOST_SYMBOLS}"
        )
    if (strays := np.argwhere((table < UNDEFINED) | (table >= states))).size:
        raise InputError(
            f"transitions{strays[0].tolist()} is {table[*strays[0]]}; must be a state from 0 to "
            f"{states - 1}, or {UNDEFINED} for a symbol that may not come next"
        )
    if (stuck := (table == UNDEFINED).all(axis=1)).any():
        raise InputError(f"transitions allows no symbol in state {np.argmax(stuck)}")
    return table


def _whole_numbers(values: Array, name: str) -> np.ndarray:
    numbers = real_numbers(values, name).astype(np.float64)
    if not (whole := (numbers == numbers.round()) & (np.abs(numbers) < 2**31)).all():
        raise InputError(f"{name} must hold whole numbers, got {numbers[~whole][0]:g}")
    return numbers.astype(np.int64)
