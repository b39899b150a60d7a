"""Helpers that define a suite's task from a fold and the types of its inputs and targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from posjax.tasks.custom import Task
from posjax.theory import Fold

Step = Callable[[Any, Any], Any]


class SuiteTask(NamedTuple):
    """The learner sees only examples of `task`. The prover also reads the fold behind it.

    Attributes:
        between: the range of the inputs, if they are numbers.
        checked_length: for a plain function, which no prover can read, the length of the fresh
            lists on which the predictor must be right.
    """

    task: Task
    between: tuple[int, int] | None = None
    checked_length: int | None = None


def on_numbers(low: int, high: int, step: Step, **fold: Any) -> SuiteTask:
    """Returns a task that trains on integers from `low` to `high`, and is proved on that range."""
    meaning = Fold(step, **fold)
    features = (meaning.in_features,) if meaning.in_features else ()

    def whole_numbers(rng: np.random.Generator, count: int, n: int) -> np.ndarray:
        return rng.integers(low, high + 1, (count, n, *features))

    return SuiteTask(Task.from_function(meaning, sampler=whole_numbers), (low, high))


def on_symbols(count: int, step: Step, classes: int | None = None, **fold: Any) -> SuiteTask:
    return SuiteTask(Task.from_function(Fold(step, num_symbols=count, **fold), num_classes=classes))


def last(state: tuple[Any, ...]) -> Any:
    return state[-1]
