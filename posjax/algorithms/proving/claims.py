"""The claim that an algorithm computes a task, and how proof attempts lead to a verdict on it."""

import dataclasses
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from posjax.algorithms.algorithm import ListAlgorithm
from posjax.algorithms.proving.verdicts import Budget, Finding, Items, Verdict
from posjax.errors import InputError, RunError
from posjax.protocols.domains import as_fractions
from posjax.tasks.automata import AutomatonTask
from posjax.tasks.lists.sampling import sample_symbols
from posjax.tasks.lists.task import UNDEFINED, ListTask
from posjax.tasks.specs import axis_of

# Some methods check only lists up to a certain length. Such a check counts as a proof if it reaches
# this length, or reaches the user's `longest` if that is smaller.
ENOUGH = 16
_SAMPLED_LENGTHS, _SAMPLED_SYMBOLS, _SAMPLED_NUMBERS = (5, 9, 16, 27, 64, 250), 512, 128
_CHECKED_LENGTH, _CHECKED_SCALES = 12, (1.0,) * 8 + (1e-6, 1e-3, 1e1, 1e2, 1e3, 1e4, 1e6, 1e12)
_GRID_POINTS = 81


@dataclasses.dataclass(frozen=True)
class Claim:
    """The claim that an algorithm's outputs equal the task's `targets` on every list.

    Attributes:
        task: the task. If it allows only certain inputs, the test inputs are drawn with the task's
            own sampler.
        targets: computes the targets of a batch of lists. It calls the user's own function, and not
            the prover's symbolic copy of that function.
        tolerance: the relative difference that is allowed between outputs and targets.
    """

    algorithm: ListAlgorithm
    task: object
    name: str
    targets: Callable[[np.ndarray], np.ndarray]
    items: Items
    tolerance: float = 0

    def verdict(self, findings: Iterator[Finding], budget: Budget) -> Verdict:
        best, enough = Finding(""), min(ENOUGH, budget.longest)
        for finding in findings:
            if finding.failing is not None:
                return self.refutation(finding.failing)
            if (best := max(best, finding, key=lambda each: each.longest)).longest >= enough:
                break
        # Test on samples even after a proof, since a method may have a bug or cover only short
        # lists.
        if (failing := self.failing_sample()) is not None:
            return self.refutation(failing)
        if best.longest < enough:
            cause = "no proof method reaches further"
            cause = "the time ran out" if budget.seconds_left <= 0 else cause
            reach = f"up to length {best.longest}" if best.longest else "for no length"
            finding_text = f"the extracted algorithm is shown to compute {self.name} {reach}"
            return Verdict(f"Undecided: {finding_text}; {cause}.", longest=best.longest)
        lengths = "every length" if best.longest == np.inf else f"lengths 1 to {best.longest:,}"
        name = f"the last output of {self.name}" if self.algorithm.per_example else self.name
        text = (
            f"Proved for {lengths}: the extracted algorithm computes {name} on all {self.items}.\n"
            f"The proof is {best.method}. It is of the algorithm, and not of the float network."
        )
        return Verdict(text, True, best.longest)

    def asked(self, targets: np.ndarray) -> np.ndarray:
        """Selects the targets that the algorithm must give: all of them, or only the last."""
        return targets[:, -1] if self.algorithm.per_example else targets

    def misfit(self) -> np.ndarray | None:
        """Returns a counterexample if the algorithm and the task differ in input or output type.

        For example, the algorithm may read symbols where the task reads numbers. The result is a
        list of one item, or None if no mismatch is found.
        """
        ours, theirs = self.algorithm.num_symbols, self.items.num_symbols
        if self.algorithm.in_features != self.items.in_features:
            return self._draw(np.random.default_rng(0), 1, 1)[0]
        if ours and theirs and ours < theirs:
            return np.array([ours])
        if ours and not theirs:
            low, high, _ = self.items.ranges[0] if self.items.limits else (0, 1, False)
            return np.array([low + (high - low) / np.pi])
        return self.first_failing(self._draw(np.random.default_rng(0), 1, 1))

    def failing_sample(self) -> np.ndarray | None:
        rng = np.random.default_rng(0)
        size = _SAMPLED_SYMBOLS if self.items.num_symbols else _SAMPLED_NUMBERS
        for n in _SAMPLED_LENGTHS:
            if (failing := self.first_failing(self._draw(rng, -(-size // n), n))) is not None:
                return failing
        return None

    def near_and_far_lists(self) -> np.ndarray:
        """Returns short lists of fractions, scaled to magnitudes from tiny to huge.

        The lists are not scaled if the items are symbols or have limits.
        """
        lists = self._draw(np.random.default_rng(0), len(_CHECKED_SCALES), _CHECKED_LENGTH)
        if not (self.items.num_symbols or self.items.limits):
            lists = np.array([x * scale for x, scale in zip(lists, _CHECKED_SCALES, strict=True)])
        return as_fractions(lists.astype(float))

    def without_a_value(self, x: np.ndarray) -> Verdict:
        text = f"Refuted: on {shown(x)} {self.name} divides by zero, so it has no value there."
        return Verdict(text, counterexample=x)

    def first_failing(self, lists: np.ndarray) -> np.ndarray | None:
        """Returns the first list on which the algorithm is wrong, or None.

        If the task is an automaton, strings that it forbids are skipped.
        """
        targets = self.targets(lists)
        if isinstance(self.task, AutomatonTask):
            lists, targets = (each[targets[:, -1] != UNDEFINED] for each in (lists, targets))
        given, wanted = self.algorithm.exactly(lists), self.asked(targets)
        if given.shape != wanted.shape:
            if self.tolerance:
                raise InputError(f"{self.name} gives another shape")
            return lists[0]
        allowed = self.tolerance and self.tolerance * (np.abs(lists).max() + np.abs(wanted))
        rows = np.nonzero(np.abs(given - wanted) > allowed)[0]
        return lists[rows[0]] if len(rows) else None

    def _draw(self, rng: np.random.Generator, count: int, n: int) -> np.ndarray:
        symbols, features, limits = self.items
        if isinstance(self.task, ListTask) and not self.task.has_papers_lists:
            drawn = self.task.draw(rng, count, n)
            # Keep to the sampler's items where possible. A user's black-box function may never
            # terminate on an item that its sampler does not draw.
            if not limits or (self.tolerance and not limits.excludes(drawn).any()):
                return drawn
        if symbols:
            return sample_symbols(rng, count, n, symbols)
        columns = []
        for low, high, whole in self.items.ranges:
            grid = np.linspace(low, high, _GRID_POINTS)
            columns.append(rng.choice(grid.round() if whole else grid, (count, n)))
        return np.stack(columns, axis=-1).reshape(count, n, *axis_of(features))

    def refutation(self, x: np.ndarray) -> Verdict:
        wanted = self.asked(self.targets(x[None]))[0]
        try:
            given = self.algorithm.exactly(x)
        except InputError as error:
            outcome = f"cannot run ({error})"
        else:
            if np.array_equal(given, wanted):
                raise RunError(f"the prover is at fault: the algorithm is right on {shown(x)}")
            outcome = f"gives {shown(given)}"
        text = (
            f"Refuted: on {shown(x)} the extracted algorithm {outcome}, "
            f"and {self.name} gives {shown(wanted)}."
        )
        return Verdict(text, counterexample=x)


def shown(values: np.ndarray, most: int = 32) -> str:
    """Formats an input or an output for a message. The middle of a long one is elided."""
    if isinstance(values, tuple):  # An input of several parts.
        return " and ".join(shown(part, most) for part in values)
    texts = [_number_text(value) for value in np.ravel(values).tolist()]
    if len(texts) > most:
        texts[most // 2 : -most // 2] = ["..."]
    return f"[{', '.join(texts)}]" if np.ndim(values) else texts[0]


def _number_text(value: float | Fraction) -> str:
    """Formats a number as a decimal if that is exact, and otherwise as a fraction."""
    if isinstance(value, Fraction) and (abs(value) > 1e300 or Fraction(str(float(value))) != value):
        return str(value)
    return str(float(value)).removesuffix(".0")
