"""Proving an extracted algorithm correct, or finding a counterexample."""

import dataclasses
import numbers
import time
from typing import Any

import numpy as np

from posjax.algorithms.algorithm import Algorithm, ListAlgorithm
from posjax.algorithms.proving.verdicts import Budget, Verdict
from posjax.algorithms.registry import family_of
from posjax.algorithms.symbolic.fold import Fold
from posjax.errors import InputError, named
from posjax.limits import check_count
from posjax.tasks.base import BaseTask
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.numbers import real_numbers
from posjax.tasks.registry import find_task

DEFAULT_SECONDS, DEFAULT_LONGEST = 60.0, 4096


def prove(
    algorithm: Algorithm,
    task: str | BaseTask | Fold,
    *,
    seconds: float = DEFAULT_SECONDS,
    longest: int = DEFAULT_LONGEST,
    between: tuple[float, float] | None = None,
) -> Verdict:
    """Proves that an extracted algorithm computes a task, or finds an input on which it fails.

    Printing the returned verdict shows what was established, and by which method. The verdict has
    the attributes `proved`, `every_length`, `longest`, and `counterexample`, which is the failing
    input or None. If no method applies or the time runs out, the verdict is undecided.

    Args:
        algorithm: from `extract`.
        task: a built-in task's name, a `Fold`, or a task from `Task.from_automaton` or
            `Task.from_paths`. Any other function, even a wrapper around one of those, can only be
            tested on samples. The verdict is then either refuted or undecided.
        seconds: the time allowed.
        longest: the length at which to stop checking, if no method covers every length.
        between: `(low, high)`, to prove the algorithm only for lists whose numbers are in that
            range. It cannot be used with a graph task, which states its own range of edge weights.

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
    limits = _checked(between)
    if isinstance(algorithm, ListAlgorithm) and algorithm.limits:
        # Remove the limits from the algorithm itself. It would otherwise refuse items outside them,
        # and the prover must be able to run it on any item to show where it fails.
        limits, algorithm = limits or algorithm.limits, dataclasses.replace(algorithm, limits=None)
    budget = Budget(check_count("longest", longest), time.monotonic() + seconds, limits)
    task = find_task(task) if isinstance(task, str) else task
    if not (isinstance(task, BaseTask) or callable(task)):
        raise InputError(f"task must be a name, a Task or a Fold, got {type(task).__name__}")
    return family_of(algorithm).prove(algorithm, task, budget)


def _checked(between: Any) -> ItemLimits | None:
    if between is None:
        return None
    ends = real_numbers(between, "between").astype(float)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise InputError(f"between={between!r}: must be two finite numbers, the lower first")
    return ItemLimits.between(*ends.tolist())
