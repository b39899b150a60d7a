"""The built-in functions of two sequences, as the recurrences that define them.

Each recurrence runs both on arrays and on symbolic terms. So the same code computes the training
targets and serves as the specification in a proof.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from posjax.tasks.pairs.reading import SequencePairs


class Operations(NamedTuple):
    """What a recurrence may do with numbers, besides adding and subtracting them."""

    min: Callable[[Any, Any], Any]
    max: Callable[[Any, Any], Any]
    differ: Callable[[Any, Any], Any]  # It gives 1 for two different symbols, and otherwise 0.


_ON_ARRAYS = Operations(np.minimum, np.maximum, np.not_equal)


@dataclasses.dataclass(frozen=True)
class PairRecurrence:
    """A dynamic program that fills a table d for two sequences, a and b.

    d[i, j] is the answer for the first i items of a and the first j items of b. d[0, 0] is 0.

    Attributes:
        gap: the amount added at each step along the first row and the first column. It may be
            infinite.
        step: returns d[i, j]. Its arguments are the `Operations`, then the cells above, to the left
            and diagonally above-left of d[i, j], then the i-th item of a and the j-th item of b.
    """

    gap: float
    step: Callable[..., Any]

    def __call__(self, a: Any, b: Any) -> float:
        sides = (np.array([list(side)]) for side in (a, b))
        return self.of_batch(SequencePairs.unpadded(*sides)).item()

    def of_batch(self, pairs: SequencePairs) -> np.ndarray:
        """Fills the tables one anti-diagonal at a time, in float64."""
        a, b = (side.T.astype(float) if side.dtype.kind == "f" else side.T for side in pairs[:2])
        (m, count), n = a.shape, len(b)
        answers, ends = np.zeros(count), pairs.a_length + pairs.b_length
        # `last` is the previous anti-diagonal, and `before` is the one before that. Each is indexed
        # by the row of the table.
        before = last = np.zeros((m + 1, count))
        for total in range(1, m + n + 1):
            current = np.full((m + 1, count), total * self.gap, float)
            i = np.arange(max(1, total - n), min(m + 1, total))
            neighbours = last[i - 1], last[i], before[i - 1]
            if len(i):
                current[i] = self.step(_ON_ARRAYS, *neighbours, a[i - 1], b[total - i - 1])
            (done,) = np.nonzero(ends == total)
            answers[done] = current[pairs.a_length[done], done]
            before, last = last, current
        return answers


def _edit(on: Operations, above: Any, left: Any, diagonal: Any, a: Any, b: Any) -> Any:
    return on.min(on.min(above, left) + 1, diagonal + on.differ(a, b))


def _common(on: Operations, above: Any, left: Any, diagonal: Any, a: Any, b: Any) -> Any:
    return on.max(on.max(above, left), diagonal + 1 - on.differ(a, b))


def _warp(on: Operations, above: Any, left: Any, diagonal: Any, a: Any, b: Any) -> Any:
    return on.max(a - b, b - a) + on.min(on.min(above, left), diagonal)


EDIT_DISTANCE = PairRecurrence(1, _edit)
LONGEST_COMMON_SUBSEQUENCE = PairRecurrence(0, _common)
TIME_WARPING = PairRecurrence(math.inf, _warp)
