"""Helpers that define a suite's task from a fold and the types of its inputs and targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from posjax.tasks.custom import Task
from posjax.theory import Fold

Step = Callable[[Any, Any], Any]


class SuiteTask(NamedTuple):
    """One task of a suite.

    Training sees only examples of `task`. If the task is defined by a `Fold`, which is a loop that
    updates a state with each item, the prover compares the learned algorithm with that definition.

    Attributes:
        between: the range of the inputs, if they are numbers.
        checked_length: set only if the task is a plain function, which the prover cannot read. The
            predictor must then be right on fresh lists of this length.
    """

    task: Task
    between: tuple[int, int] | None = None
    checked_length: int | None = None


def on_numbers(low: int, high: int, step: Step, **fold: Any) -> SuiteTask:
    """Returns a task whose items are numbers, defined by the fold with this `step`.

    Training samples integers from `low` to `high` inclusive, and the proof covers inputs in that
    range.
    """
    meaning = Fold(step, **fold)
    features = (meaning.in_features,) if meaning.in_features else ()

    def whole_numbers(rng: np.random.Generator, count: int, n: int) -> np.ndarray:
        return rng.integers(low, high + 1, (count, n, *features))

    return SuiteTask(Task.from_function(meaning, sampler=whole_numbers), (low, high))


def on_symbols(count: int, step: Step, classes: int | None = None, **fold: Any) -> SuiteTask:
    return SuiteTask(Task.from_function(Fold(step, num_symbols=count, **fold), num_classes=classes))


def last(state: tuple[Any, ...]) -> Any:
    return state[-1]
