"""The data types of a proof: its inputs, its budget, each method's finding, and the verdict."""

import dataclasses
import textwrap
import time
from typing import NamedTuple

import numpy as np

from posjax.tasks.lists.item_limits import ItemLimits

_SAMPLED_WIDTH = 20  # The width of the range from which an unbounded number is sampled.


class Items(NamedTuple):
    """The type of a list's items: symbols, vectors or plain numbers, optionally with limits."""

    num_symbols: int | None = None
    in_features: int | None = None
    limits: ItemLimits | None = None

    @property
    def features(self) -> list[tuple[float, float, bool]]:
        """Each feature's lowest and highest value, and whether it is an integer."""
        limits, count = self.limits or ItemLimits.between(-np.inf, np.inf), self.in_features or 1
        given = list(zip(limits.low, limits.high, limits.whole, strict=True))
        return [given[feature % len(given)] for feature in range(count)]

    @property
    def ranges(self) -> list[tuple[float, float, bool]]:
        """Like `features`, but with finite ends, for drawing samples."""
        ranges = []
        for low, high, whole in self.features:
            if low == -np.inf:
                low = -_SAMPLED_WIDTH // 2 if high == np.inf else high - _SAMPLED_WIDTH
            ranges.append((low, low + _SAMPLED_WIDTH if high == np.inf else high, whole))
        return ranges

    def __str__(self) -> str:
        if self.num_symbols:
            return "strings"
        limits = self.limits or ItemLimits.between(-np.inf, np.inf)
        return f"lists of {'vectors of ' if self.in_features else ''}{limits}"


class Budget(NamedTuple):
    """What a proof attempt must cover, and how long it may take.

    `longest` is the list length at which to stop checking, if no method covers every length.
    `limits`, if given, restricts the proof to lists whose items are within those bounds.
    """

    longest: int
    deadline: float  # On the monotonic clock.
    limits: ItemLimits | None = None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class Finding(NamedTuple):
    """The result of one proof method.

    Either the algorithm is correct on lists up to length `longest`, or `failing` is a
    counterexample. `method` is a phrase for the verdict's text, such as "by running it on every
    string".
    """

    method: str
    longest: float = 0
    failing: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """The result of `prove`: proved, refuted or undecided. It is truthy only if proved.

    Attributes:
        longest: the length up to which the algorithm is shown to be correct on every input. It may
            be 0 or infinite.
        counterexample: an input on which the algorithm fails, or None if the algorithm was not
            refuted. The input holds exact fractions if rounding it to floats would hide the
            failure.
    """

    text: str
    proved: bool = False
    longest: float = 0
    counterexample: np.ndarray | None = None

    @property
    def every_length(self) -> bool:
        return self.longest == np.inf

    def __bool__(self) -> bool:
        return self.proved

    def __str__(self) -> str:
        return "\n".join(textwrap.fill(line, 96) for line in self.text.splitlines())

    __repr__ = __str__
