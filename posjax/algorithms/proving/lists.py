"""Chooses and orders the proof methods for an algorithm on lists."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from posjax.algorithms.algorithm import ListAlgorithm
from posjax.algorithms.proving.bounded import length_by_length
from posjax.algorithms.proving.claims import Claim
from posjax.algorithms.proving.divisions import where_defined
from posjax.algorithms.proving.invariants import by_invariant
from posjax.algorithms.proving.pairs import LONG_SEARCH, SHORT_SEARCH, Pair, by_search
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.specifications import Specification, specification_of
from posjax.algorithms.proving.substitution import by_substitution
from posjax.algorithms.proving.verdicts import Budget, Finding, Items, Verdict
from posjax.algorithms.symbolic.fold import BuiltFold, DivisionByZero, Fold
from posjax.errors import InputError, users_code
from posjax.protocols.domains import as_fractions
from posjax.tasks.automata import AutomatonTask
from posjax.tasks.lists.prefixes import PREFIX, SUFFIX
from posjax.tasks.lists.task import UNDEFINED

# The relative tolerance for comparing an algorithm with a black-box function, whose results may
# have float32 rounding errors.
_TOLERANCE = 1e-4
# All strings of a given length are tested only if they contain at most this many symbols in total.
_MOST_ENUMERATED = 2**16


# The proof methods that are specific to one family, as a single function. It takes the task's
# specification, and yields the result of each method.
Methods = Callable[[Specification], Iterable[Finding]]


def prove_on_lists(
    algorithm: ListAlgorithm, task: object, budget: Budget, own_methods: Methods = lambda _: ()
) -> Verdict:
    """Proves or refutes that an algorithm on lists computes a task.

    `own_methods` adds a family's own proof methods. Scans need none, as the general methods cover
    them.
    """
    function: Any = getattr(task, "function", task)
    name, specification = getattr(task, "name", None) or "the task", specification_of(function)
    if isinstance(specification, Fold) and specification is inspect.unwrap(function):
        name = "the fold"
    if isinstance(task, AutomatonTask):
        specification = _fold_of(task)
    if specification is None:
        return _about_a_function(algorithm, task, name, function, budget)
    items = Items(limits=budget.limits)
    if isinstance(specification, Fold):
        items = items._replace(
            num_symbols=specification.num_symbols, in_features=specification.in_features
        )
    if items.num_symbols and items.limits:
        raise InputError(f"between: {name} reads symbols, and is proved for all of them; drop it")

    def exactly(lists: np.ndarray) -> np.ndarray:
        is_a_table = isinstance(task, AutomatonTask)
        return function(lists.astype(int) if is_a_table else as_fractions(lists))

    claim = Claim(algorithm, task, name, exactly, items)
    try:
        findings = _findings(claim, specification, budget, own_methods)
        verdict = claim.verdict(_where_defined(findings, claim, specification, budget), budget)
        if verdict.proved and isinstance(specification, Fold):
            specification.check_recording(claim.near_and_far_lists())
    except DivisionByZero as error:
        verdict = claim.without_a_value(error.values)
    if verdict.counterexample is not None and verdict.counterexample.dtype == object:
        with contextlib.suppress(OverflowError, InputError), np.errstate(all="ignore"):
            x = verdict.counterexample.astype(int if items.num_symbols else float)
            # Convert the counterexample from fractions to plain ints or floats, which are easier to
            # use, provided that the algorithm still fails on it.
            differs = np.any(algorithm(x) != claim.asked(function(x[None]))[0])
            if differs and claim.first_failing(x[None]) is not None:
                return dataclasses.replace(verdict, counterexample=x)
    return verdict


def _where_defined(
    findings: Iterator[Finding], claim: Claim, specification: Specification, budget: Budget
) -> Iterator[Finding]:
    """Limits each finding to the list lengths at which the task is known to have an answer.

    A fold has no answer on a list where it divides by zero. If such a list is found, it is yielded
    first, as a counterexample.
    """
    defined = Finding("", math.inf)
    if isinstance(specification, Fold):
        defined = where_defined(specification, claim.items, budget)
    if defined.failing is not None:
        yield defined
    for finding in findings:
        yield finding._replace(longest=min(finding.longest, defined.longest))


def _findings(
    claim: Claim, specification: Specification, budget: Budget, own_methods: Methods
) -> Iterator[Finding]:
    """Yields each method's finding. Methods that can prove every length are tried first."""
    algorithm, items = claim.algorithm, claim.items
    if (misfit := claim.misfit()) is not None:
        yield Finding("", failing=misfit)
    pair = _pair_of(claim, specification)
    if pair and items.num_symbols:
        machines = algorithm, claim.task
        table = sum(np.size(getattr(machine, "transitions", ())) for machine in machines)
        found = by_search(pair, budget, SHORT_SEARCH + 8 * table)
        yield found if found.longest in (0, math.inf) else Finding("")

    def attempt(method: Callable[..., Iterator[Finding]], *arguments: object) -> Finding:
        return Solver(budget).attempt(method, *arguments)

    if pair and not items.num_symbols and pair.algorithm.divides_by_a_variable:
        yield attempt(by_substitution, pair, items)
    if pair:
        yield attempt(by_invariant, pair, items)
    yield from own_methods(specification)
    if pair and items.num_symbols:
        yield by_search(pair, budget, LONG_SEARCH)
    elif items.num_symbols:
        yield from _on_every_string(claim, items.num_symbols, budget)
    else:
        outputs = specification.outputs if isinstance(specification, Fold) else specification
        yield attempt(length_by_length, algorithm.outputs, outputs, items, algorithm.per_example)


def _pair_of(claim: Claim, specification: Specification) -> Pair | None:
    """Pairs the algorithm's fold with the task's fold, so that they can be run side by side.

    It returns None unless both are folds that read the list in the same order.
    """
    algorithm = claim.algorithm
    if not (algorithm.fold and isinstance(specification, Fold)):
        return None
    ends_alike = algorithm.per_example and specification.over != SUFFIX
    if algorithm.fold.over != specification.over and not ends_alike:
        return None
    return Pair(specification, algorithm.fold, isinstance(claim.task, AutomatonTask))


def _fold_of(task: AutomatonTask) -> Fold:
    """Converts an automaton task to a fold.

    A forbidden transition leads to an extra sink state, whose output is `UNDEFINED`.
    """
    table = np.vstack([task.transitions, np.full(task.transitions.shape[1], UNDEFINED)])
    outputs = np.append(task.outputs, UNDEFINED)[:, None]
    return BuiltFold.of_automaton(table % len(table), outputs, PREFIX)


def _on_every_string(claim: Claim, num_symbols: int, budget: Budget) -> Iterator[Finding]:
    length = 0
    while length < budget.longest and budget.seconds_left > 0:
        if (length + 1) * num_symbols ** (length + 1) > _MOST_ENUMERATED:
            break
        length += 1
        strings = np.indices([num_symbols] * length).reshape(length, -1).T
        yield Finding("", failing=claim.first_failing(strings))
    yield Finding("by running it on every string", length)


def _about_a_function(
    algorithm: ListAlgorithm, task: object, name: str, function: Any, budget: Budget
) -> Verdict:
    def targets(lists: np.ndarray) -> np.ndarray:
        answers = np.array([function(x.copy()) for x in lists], float)
        return answers[:, None] if algorithm.per_example and answers.ndim == 1 else answers

    items = Items(algorithm.num_symbols, algorithm.in_features, budget.limits)
    claim = Claim(algorithm, task, name, targets, items, _TOLERANCE)
    # If the function raises an error on these lists, or returns an array of another shape, the
    # algorithm is not refuted. The verdict is then undecided.
    with contextlib.suppress(InputError), users_code(name), np.errstate(all="ignore"):
        if (failing := claim.failing_sample()) is not None:
            return claim.refutation(failing)
    return Verdict(
        f"Undecided: no proof method applies, as {name} is not written in terms that a prover "
        "can read. Give its meaning as a theory.Fold, or with Task.from_automaton."
    )
