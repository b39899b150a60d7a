"""Proving an extracted algorithm right, or finding an input on which it is wrong."""

import functools
import inspect
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from posjax.errors import InputError, RunError, named
from posjax.tasks.automata import AutomatonTask
from posjax.tasks.base import Task
from posjax.tasks.lists.task import UNDEFINED
from posjax.tasks.registry import find_task
from posjax.theory.extraction.expressions import FRACTIONS, as_fractions
from posjax.theory.extraction.extracted import Algorithm, Arithmetic, Tables
from posjax.theory.limits import MOST_ENUMERATED, check_count
from posjax.theory.proofs.meanings import BUILT_IN, Fold, Meaning, in_order
from posjax.theory.proofs.reachability import by_reachability
from posjax.theory.proofs.verdicts import ENOUGH, Budget, Finding, Verdict

DEFAULT_SECONDS, DEFAULT_LONGEST = 20.0, 4096
_SAMPLED_LENGTHS, _SAMPLED_SYMBOLS = (5, 9, 16, 27, 64, 250), 1024
_MOST_SHOWN = 32

_Targets = Callable[[np.ndarray], np.ndarray]


def prove(
    algorithm: Algorithm,
    task: str | Task | Fold,
    *,
    seconds: float = DEFAULT_SECONDS,
    longest: int = DEFAULT_LONGEST,
) -> Verdict:
    """Proves that an extracted algorithm computes a task, or finds an input on which it fails.

    The verdict prints as what was shown, and how. It has `proved`, `every_length`, `longest`, and
    `counterexample`, which is that input or None. If no method applies or the time runs out, it
    is neither proved nor refuted. Algorithms on numbers need Z3, from the `proofs` extra.

    Args:
        algorithm: from `extract`.
        task: a built-in task's name, a task from `Task.from_automaton`, or a `Fold`.
        seconds: the time allowed.
        longest: where no method covers every length, the one at which to stop.

    Example:
        >>> import posjax
        >>> predictor = posjax.fit("cummin", model="looped")  # doctest: +SKIP
        >>> prove(extract(predictor), "cummin").every_length  # doctest: +SKIP
        True
    """
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm must be from extract, got {type(algorithm).__name__}")
    if not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise InputError(f"{named('seconds', seconds)}: must be a positive number")
    budget = Budget(check_count("longest", longest), time.monotonic() + seconds)
    task = find_task(task) if isinstance(task, str) else task
    if not (isinstance(task, Task) or callable(task)):
        raise InputError(f"task must be a name, a Task or a Fold, got {type(task).__name__}")

    function = inspect.unwrap(getattr(task, "function", task))
    meaning = function if isinstance(function, Fold) else _built_in(function)
    name = "the fold" if isinstance(function, Fold) else getattr(task, "name", None) or "the task"
    if isinstance(task, AutomatonTask):
        inputs, targets = "strings", task.function
        findings = _about_an_automaton(algorithm, task, budget)
    elif meaning is not None:
        outputs = meaning.outputs if isinstance(meaning, Fold) else meaning
        inputs, targets = "lists of real numbers", functools.partial(_exactly, outputs)
        findings = _about_numbers(algorithm, meaning, outputs, budget)
    else:
        return Verdict(
            f"Undecided: no proof method applies, as {name} is not written in terms that a prover "
            "can read. Give its meaning as a theory.Fold, or with Task.from_automaton."
        )

    best = Finding("")
    for finding in findings:
        if finding.failing is not None:
            return _refutation(algorithm, name, targets, finding.failing)
        best = max(best, finding, key=lambda each: each.longest)
        if best.longest >= min(ENOUGH, budget.longest):
            return _proof(algorithm, name, inputs, best)
    cause = "the time ran out" if budget.seconds_left <= 0 else "no proof method reaches further"
    reach = f"up to length {best.longest}" if best.longest else "for no length"
    text = f"Undecided: the extracted algorithm is shown to compute {name} {reach}; {cause}."
    return Verdict(text, longest=best.longest)


def _built_in(function: object) -> Fold | Meaning | None:
    return next((meaning for key, meaning in BUILT_IN.items() if key is function), None)


def _exactly(outputs: Meaning, x: np.ndarray) -> np.ndarray:
    return outputs(as_fractions(x), FRACTIONS)


def _about_numbers(
    algorithm: Algorithm, meaning: Fold | Meaning, outputs: Meaning, budget: Budget
) -> Iterator[Finding]:
    if isinstance(algorithm, Tables):
        symbols = len(algorithm.start)
        strings = np.random.default_rng(0).integers(symbols, size=(ENOUGH, ENOUGH))
        failing = _first_failing(algorithm, functools.partial(_exactly, outputs), strings)
        yield Finding("", failing=np.array([symbols]) if failing is None else failing)
        return
    from posjax.theory.proofs import solving  # Only now is Z3 needed.

    assert isinstance(algorithm, Arithmetic)
    if isinstance(meaning, Fold):
        yield solving.by_induction(algorithm, meaning, budget)
    if meaning is in_order and not algorithm.per_example:
        yield solving.by_zeros_and_ones(algorithm, budget)
    yield solving.length_by_length(algorithm, outputs, budget)


def _about_an_automaton(
    algorithm: Algorithm, task: AutomatonTask, budget: Budget
) -> Iterator[Finding]:
    wanted = known = task.transitions.shape[1]
    if isinstance(algorithm, Tables):
        yield by_reachability(algorithm, task, budget)
        known = min(wanted, len(algorithm.start))
    # The one that follows tries few lengths, and must not pass what fails on most long strings.
    rng = np.random.default_rng(0)
    for n in _SAMPLED_LENGTHS:
        strings = task.draw(rng, -(-_SAMPLED_SYMBOLS // n), n)
        yield Finding("", failing=_first_failing(algorithm, task.function, strings, known))
    yield _by_enumeration(algorithm, task, known, budget)


def _by_enumeration(
    algorithm: Algorithm, task: AutomatonTask, known: int, budget: Budget
) -> Finding:
    """`known` symbols are the algorithm's too. A string with another is the last resort."""
    found, unknown = Finding("by running it on every string"), None
    strings, states = np.empty((1, 0), int), np.zeros(1, int)
    for n in range(1, budget.longest + 1):
        rows, symbols = np.nonzero(task.transitions[states] != UNDEFINED)
        if len(rows) * n > MOST_ENUMERATED or budget.seconds_left <= 0:
            break
        strings, states = np.c_[strings[rows], symbols], task.transitions[states[rows], symbols]
        if (failing := _first_failing(algorithm, task.function, strings, known)) is not None:
            return found._replace(failing=failing)
        if unknown is None and (symbols >= known).any():
            unknown = strings[np.argmax(symbols >= known)]
        found = found._replace(longest=n)
    return found._replace(failing=unknown)


def _first_failing(
    algorithm: Algorithm, targets: _Targets, strings: np.ndarray, known: float = np.inf
) -> np.ndarray | None:
    strings = strings[(strings < known).all(axis=1)]
    wrong = algorithm.exactly(strings) != algorithm.answer(targets(strings))
    rows = np.nonzero(wrong)[0]
    return strings[rows[0]] if len(rows) else None


def _proof(algorithm: Algorithm, name: str, inputs: str, finding: Finding) -> Verdict:
    every_length = finding.longest == np.inf
    lengths = "every length" if every_length else f"lengths 1 to {finding.longest:,}"
    name = "the last output of " * algorithm.per_example + name
    text = (
        f"Proved for {lengths}: the extracted algorithm computes {name} on all {inputs}.\n"
        f"The proof is {finding.method}. It is of the algorithm, and not of the float network."
    )
    return Verdict(text, True, finding.longest)


def _refutation(algorithm: Algorithm, name: str, targets: _Targets, x: np.ndarray) -> Verdict:
    """No method is taken at its word."""
    expected = algorithm.answer(targets(x[None]))[0]
    try:
        given = algorithm.exactly(x)
    except InputError as error:
        outcome = f"cannot run ({error})"
    else:
        if np.all(given == expected):
            raise RunError(f"the prover is at fault: the algorithm does not fail on {_shown(x)}")
        outcome = f"gives {_shown(given)}"
    text = (
        f"Refuted: on {_shown(x)} the extracted algorithm {outcome}, "
        f"and {name} gives {_shown(expected)}."
    )
    return Verdict(text, counterexample=x)


def _shown(values: Any) -> str:
    numbers = [f"{float(value):.10g}" for value in np.ravel(values)]
    if len(numbers) > _MOST_SHOWN:
        numbers[_MOST_SHOWN // 2 : -_MOST_SHOWN // 2] = ["..."]
    return f"[{', '.join(numbers)}]" if np.ndim(values) else numbers[0]
