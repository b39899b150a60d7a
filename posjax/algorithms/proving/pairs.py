"""The product construction: runs a task's fold and an algorithm's fold on the same list."""

import dataclasses
from typing import TypeAlias

import numpy as np

from posjax.algorithms.proving.verdicts import Budget, Finding
from posjax.algorithms.symbolic.fold import Columns, Fold
from posjax.protocols.domains import FRACTIONS, Domain, as_fractions
from posjax.tasks.lists.prefixes import SUFFIX
from posjax.tasks.lists.task import UNDEFINED

SHORT_SEARCH, LONG_SEARCH = 2**11, 2**22  # Limits on the transitions that `by_search` explores.

_Key: TypeAlias = tuple[object, ...] | None  # A pair of states, or None before the first item.


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two folds run side by side. The joint state is the task's, followed by the algorithm's.

    Attributes:
        is_partial: whether the task's output is `UNDEFINED` on strings that it forbids.
    """

    task: Fold
    algorithm: Fold
    is_partial: bool = False

    def first(self, item: Columns, domain: Domain) -> list[np.ndarray]:
        return self.task.first(item, domain) + self.algorithm.first(item, domain)

    def next(self, state: Columns, item: Columns, domain: Domain) -> list[np.ndarray]:
        ours, theirs = state[: self.task.size], state[self.task.size :]
        return self.task.next(ours, item, domain) + self.algorithm.next(theirs, item, domain)

    def outputs(self, state: Columns, domain: Domain) -> tuple[Columns, Columns]:
        ours, theirs = state[: self.task.size], state[self.task.size :]
        return self.task.last(ours, domain), self.algorithm.last(theirs, domain)

    def judge(self, state: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Returns two masks over a batch of joint states, which hold exact fractions.

        The first mask marks the states that are reached by a string which the task forbids. The
        second marks those of the remaining states in which the algorithm's output differs from the
        task's.
        """
        wanted, given = map(np.array, self.outputs(state, FRACTIONS))
        forbidden = self.is_partial & (wanted[0] == UNDEFINED)
        return forbidden, ~forbidden & (wanted != given).any(axis=0)

    def as_list(self, items: np.ndarray) -> np.ndarray:
        """Converts items from the order in which the folds read them to the list's own order."""
        return items[:: -1 if self.task.over == SUFFIX else 1]


def by_search(pair: Pair, budget: Budget, most_steps: float) -> Finding:
    """Explores the reachable pairs of states breadth-first, looking for a wrong output.

    If the search visits every reachable pair, the algorithm is proved for every length. Otherwise
    the search stops after about `most_steps` transitions, and has proved only the lengths that it
    reached.
    """
    method = "by searching the product of the two machines"
    symbols = as_fractions(np.arange(pair.task.num_symbols or 0, dtype=object))
    state, length = pair.first([symbols], FRACTIONS), 0
    sources: list[_Key] = [None]
    came_from: dict[_Key, tuple[_Key, int]] = {}
    while True:
        fresh, (forbidden, wrong) = [], pair.judge(state)
        for row, key in enumerate(zip(*state, strict=True)):
            if forbidden[row] or key in came_from:
                continue
            came_from[key] = sources[row // len(symbols)], row % len(symbols)
            fresh.append(key)
            if wrong[row]:
                string: list[int] = []
                at: _Key = key
                while at is not None:
                    at, symbol = came_from[at]
                    string.append(symbol)
                return Finding(method, failing=pair.as_list(np.array(string[::-1])))
        sources, length = list(fresh), length + 1
        if not fresh:
            return Finding(method, np.inf)
        if len(came_from) * len(symbols) > most_steps or budget.seconds_left <= 0:
            return Finding(method, min(length, budget.longest))
        repeated = np.array(fresh, object).repeat(len(symbols), axis=0).T
        state = pair.next(list(repeated), [np.tile(symbols, len(fresh))], FRACTIONS)
