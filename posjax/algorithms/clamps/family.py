"""The family of clamped recurrences, and the stages that learn them."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence

from posjax.algorithms.clamps.algorithm import ClampedRecurrence
from posjax.algorithms.clamps.layer import ClampLayer
from posjax.algorithms.clamps.learn import fit_rules
from posjax.algorithms.clamps.rules import MEMORIES, ClampRules
from posjax.algorithms.clamps.transitions import (
    Transitions,
    counterexample_prefixes,
    scaled_prefixes,
)
from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.model import count_outputs
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.model import scan_direction
from posjax.tasks.lists.prefixes import Prefixes, prefixes_of
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params

_MOST_OPERANDS = 6
_SAMPLED_ITEMS, _SAMPLED_ITEMS_PER_SYMBOL, _MOST_LOGGED_ITEMS = 2**12, 2**8, 2**20
_FEWEST_LISTS = 16


class ClampedRecurrences(ScanFamily[ClampedRecurrence]):
    """The family of clamped recurrences.

    A candidate's `sizes` hold the direction of the scan (`over`), and the structure of its rules as
    `ClampRules.stored` returns it.
    """

    name = "clamps"
    algorithm_type = ClampedRecurrence

    def stages(self, problem: SearchProblem) -> list[Stage]:
        spec, over = problem.task.spec, scan_direction(problem)
        if not (over and (memories := _memories(spec))):
            return []
        late = [_LateRegression(problem, over)] if any(memories) else []
        return [_Regression(problem, over), *late]

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        return ClampRules.shapes(sizes, _item_size(spec))

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> ClampedRecurrence:
        return ClampedRecurrence(
            **self.common_fields(sizes, spec),
            rules=ClampRules.from_stored(sizes, params),
            symbols=spec.num_symbols,
            features=spec.in_features,
        )

    def layer(self, sizes: Json, spec: ArraySpec) -> ClampLayer:
        return ClampLayer(json.dumps(sizes), parent=None)


@dataclasses.dataclass(frozen=True)
class _Regression(Stage):
    """Fits `ClampRules` by regression.

    Some rules need a hidden register (a number of the state that is not an answer) and cannot run
    as a parallel scan. This stage skips such rules, and leaves them to `_LateRegression`. That
    gives gradient descent a chance to find a (max, +) recurrence for the task first, which can run
    in parallel.
    """

    problem: SearchProblem
    over: str

    name = "clamp"
    description = "a clamped recurrence"
    is_late = False

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        if rules := next(_Fitting(self.problem, evidence, self.over).rules(), None):
            family, (sizes, params) = ClampedRecurrences(), rules.stored()
            sizes |= {"over": self.over}
            algorithm = family.algorithm(sizes, params, self.problem.task.spec)
            must_wait = rules.memory is not None and not algorithm.has_parallel_form
            if must_wait == self.is_late:
                yield Candidate(family.name, sizes, params)


class _LateRegression(_Regression):
    """Yields the rules that `_Regression` skipped, after gradient descent has failed."""

    name = "sequential_clamp"
    description = "a clamped recurrence with no parallel form"
    rank = 2
    is_late = True


@dataclasses.dataclass(frozen=True)
class _Fitting:
    problem: SearchProblem
    evidence: Evidence
    over: str

    def rules(self) -> Iterator[ClampRules]:
        """Yields rules that fit the training lists and the counterexamples.

        The first rules to be yielded also fit copies of the lists that are multiplied by large
        factors, since those copies reveal limits far outside the training data. The task is called
        on the scaled copies only after some rules have been found that fit the training lists.
        """
        rough = []
        for memory in _memories(self.problem.task.spec):
            if rules := self._fitted(memory, []):
                rough.append(rules)
                yield from self._refitted([rules], self._required + self._scaled)
        if rough and self._scaled:
            yield from self._refitted(rough, self._required)

    def _refitted(
        self, rough: Sequence[ClampRules], more: Sequence[Prefixes]
    ) -> Iterator[ClampRules]:
        return filter(None, (self._fitted(rules.memory, more, rules) for rules in rough))

    def _fitted(
        self, memory: str | None, more: Sequence[Prefixes], earlier: ClampRules | None = None
    ) -> ClampRules | None:
        spec = self.problem.task.spec
        data = Transitions.of([self._sample, *more], spec, memory)
        return fit_rules(data, spec.num_symbols or 1, memory, self.evidence.seed, earlier)

    @functools.cached_property
    def _sample(self) -> Prefixes:
        symbols = self.problem.task.spec.num_symbols or 1
        return self._training_prefixes(max(_SAMPLED_ITEMS, _SAMPLED_ITEMS_PER_SYMBOL * symbols))

    @functools.cached_property
    def _required(self) -> list[Prefixes]:
        # If the task is a fixed dataset and cannot be queried, use many more of its lists, because
        # the state may reach a limit on only one of them.
        if not self.problem.can_query:
            return [self._training_prefixes(_MOST_LOGGED_ITEMS)]
        return [
            prefixes
            for example in self.evidence.counterexamples
            for prefixes in counterexample_prefixes(self.problem.task, example, self.over)
        ]

    @functools.cached_property
    def _scaled(self) -> list[Prefixes]:
        """The task's answers on training lists that are multiplied by large factors.

        These lists may lie outside the range that a user's sampler is meant to cover, so the rules
        are not required to fit them.
        """
        task = self.problem.task
        if task.spec.num_symbols or not self.problem.can_query:
            return []
        return [*scaled_prefixes(task, self.evidence.train, self.over)]

    def _training_prefixes(self, items: int) -> Prefixes:
        train = self.evidence.train
        lists = max(items // train.inputs.shape[1], _FEWEST_LISTS)
        return prefixes_of(self.problem.task, train.rows(slice(lists)), self.over)


def _memories(spec: ArraySpec) -> list[str | None]:
    """Lists the values of `ClampRules.memory` to try, where None means no hidden register.

    The list is empty if the answers are classes, or if a step would need too many operands.
    """
    if spec.num_classes:
        return []
    options = [None] if spec.num_symbols else [None, *MEMORIES]
    room = _MOST_OPERANDS - count_outputs(spec)
    return [memory for memory in options if _item_size(spec) * (2 if memory else 1) <= room]


def _item_size(spec: ArraySpec) -> int:
    """Returns how many of a step's operands come from the item.

    This is 0 if the items are symbols. A symbol is not an operand; it selects which step is used.
    """
    return 0 if spec.num_symbols else spec.in_features or 1
