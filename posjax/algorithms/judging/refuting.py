"""Trying to refute a network that has passed validation.

The network is run on the task's stress tests, checked for accumulated float32 rounding error, and
given to the prover. If no proof is found, the network is also tested on long inputs. Any input that
it gets wrong is a counterexample, which the search hands back to the stage that proposed the
network.
"""

import dataclasses
import functools
import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.family import Candidate, Evidence
from posjax.algorithms.judging.drift import drift_of
from posjax.algorithms.judging.judge import MOST_FED_BACK, wrong_examples
from posjax.algorithms.proving.claims import ENOUGH, shown
from posjax.algorithms.proving.verdicts import Budget
from posjax.algorithms.registry import family_named, family_of, model_for
from posjax.errors import InputError
from posjax.models.base import Model
from posjax.tasks.examples import Examples
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.lists.stress import POOLED_LISTS
from posjax.tasks.specs import InputSpec
from posjax.types import Params

PROVER_SECONDS = 10.0
_LARGEST_INT64 = 2.0**63


class Scrutiny(NamedTuple):
    """The outcome of trying to refute a network.

    Attributes:
        refutation: a phrase that says how the network fails, such as "is wrong on an input of size
            64", or None if the network was not refuted.
        counterexamples: the inputs on which it fails, each as a batch of one with its true targets.
        limits: bounds on item values that exclude every failing input. They are set if the network
            fails only on values that the task's sampler never draws. Such failures do not refute
            the network.
    """

    refutation: str | None = None
    counterexamples: tuple[Examples, ...] = ()
    limits: ItemLimits | None = None


class _Failure(NamedTuple):
    text: str
    # The input with its targets, or None if the task cannot give those targets in float32.
    example: Examples | None
    # The failing input itself, before any conversion.
    items: np.ndarray


@dataclasses.dataclass
class _Failures:
    """One network's failures so far, split by whether the task could have sampled their items.

    `sampled` is the range of item values that the task's sampler draws. A failure `inside` that
    range refutes the network. A failure `outside` it only limits the items that the network
    accepts.
    """

    sampled: ItemLimits | None
    inside: list[_Failure] = dataclasses.field(default_factory=list)
    outside: list[_Failure] = dataclasses.field(default_factory=list)

    def add(self, failures: Iterable[_Failure]) -> bool:
        """Records the failures, and returns whether the network is now refuted."""
        for failure in failures:
            (self.outside if self._is_outside(failure) else self.inside).append(failure)
        return bool(self.inside)

    @property
    def limits(self) -> ItemLimits | None:
        """The limits to put on the network's items, or None if it needs none.

        Of the bounds in `sampled`, only those needed to exclude the `outside` failures are kept.
        """
        if self.sampled is None or not self.outside:
            return None
        return self.sampled.needed_to_exclude([each.items for each in self.outside])

    def scrutiny(self) -> Scrutiny:
        examples = [each.example for each in self.inside or self.outside if each.example]
        shortest = tuple(sorted(examples, key=lambda each: np.size(each.targets))[:MOST_FED_BACK])
        if self.inside:
            return Scrutiny(self.inside[0].text, shortest)
        return Scrutiny(None, shortest, self.limits)

    def _is_outside(self, failure: _Failure) -> bool:
        if self.sampled is None:
            return False
        return self.sampled.excludes(failure.items.reshape(1, -1, len(self.sampled.low))).any()


class Refuter:
    """Tries to refute one seed's networks. Its tests are drawn when they are first needed."""

    def __init__(self, evidence: Evidence) -> None:
        self._task, self._seed, self._train = evidence.task, evidence.seed, evidence.train

    def __call__(self, candidate: Candidate, known: Iterable[Examples] = ()) -> Scrutiny:
        """Tries to refute a candidate. `known` holds the counterexamples of earlier candidates."""
        model, params = model_for(candidate.architecture, self._task.spec), candidate.params
        failures = _Failures(self._sampled_limits)
        for examples in self._stress_tests:
            if failures.add(_failures_on(examples, model, params)):
                return failures.scrutiny()
        algorithm = _algorithm_of(candidate, model)
        if algorithm and (drift := self._drift(algorithm, failures.limits)):
            return Scrutiny(drift)
        is_proved = algorithm and self._is_proved(algorithm, failures)
        if not (is_proved or failures.inside):
            for examples in (*known, *self._long_tests):
                if failures.add(_failures_on(examples, model, params)):
                    break
        return failures.scrutiny()

    def _drift(self, algorithm: Algorithm, limits: ItemLimits | None) -> str | None:
        inputs = self._train.rows(slice(POOLED_LISTS)).inputs
        return drift_of(algorithm, inputs, may_be_fractions=not (limits and any(limits.whole)))

    def _is_proved(self, algorithm: Algorithm, failures: _Failures) -> bool:
        """Runs the prover, and returns whether it proved the algorithm for every length.

        If the prover finds a counterexample outside the sampler's range, the limits on the items
        are tightened to exclude it, and the prover runs again.
        """
        family, deadline = family_of(algorithm), time.monotonic() + PROVER_SECONDS
        while True:
            limits = failures.limits
            verdict = family.prove(algorithm, self._task, Budget(ENOUGH, deadline, limits))
            if (given := verdict.counterexample) is None:
                return verdict.every_length
            text = f"is refuted by the prover on {shown(given, most=8)}"
            failure = _Failure(text, self._task.example_of(given), given)
            if failures.add([failure]) or failures.limits == limits:
                return False

    @functools.cached_property
    def _sampled_limits(self) -> ItemLimits | None:
        return self._task.sampled_limits(self._train)

    @functools.cached_property
    def _stress_tests(self) -> list[Examples]:
        return list(self._task.stress_tests(self._seed))

    @functools.cached_property
    def _long_tests(self) -> list[Examples]:
        return list(self._task.long_tests(self._seed))


def _algorithm_of(candidate: Candidate, model: Model) -> Algorithm | None:
    try:
        return family_named(candidate.family).read(model, candidate.params, None)
    except InputError:  # No algorithm can be extracted, so only tests can refute the network.
        return None


def _failures_on(examples: Examples, model: Model, params: Params) -> list[_Failure]:
    outputs = np.asarray(model.predict(params, examples.inputs, examples.lengths), float)
    outputs = _excusing_wraparound(outputs, examples, model.spec)
    with np.errstate(all="ignore"):
        rows = np.flatnonzero(wrong_examples(outputs, examples, model.spec))
    failures = []
    for row in rows:
        example = examples.rows(slice(row, row + 1)).unpadded(model.spec.per_example)
        if model.refuses(example.inputs):  # Rejecting an input does not count as a wrong answer.
            continue
        text = f"is wrong on an input of size {model.spec.size_of(example.inputs):,}"
        if isinstance(example.inputs, np.ndarray):
            text += f", {shown(example.inputs[0], most=8)}"
        failures.append(_Failure(text, example, example.inputs))
    return failures


def _excusing_wraparound(outputs: np.ndarray, examples: Examples, spec: InputSpec) -> np.ndarray:
    """Replaces any output beyond the range of int64 with its target, if the items are integers.

    A task's function that computes on NumPy integers silently overflows at that size. Its target is
    then unreliable, and must not count against the network.
    """
    items, targets = jax.tree.leaves(examples.inputs)[0], examples.targets
    if items.dtype.kind not in "iu" or outputs.shape != targets.shape:
        return outputs
    is_huge = np.abs(outputs) >= _LARGEST_INT64
    if not spec.per_example:  # Excuse an infinity only if its list also has a huge finite output.
        is_huge &= (is_huge & np.isfinite(outputs)).any(axis=1, keepdims=True)
    return np.where(is_huge & (np.abs(targets) <= _LARGEST_INT64), targets, outputs)
