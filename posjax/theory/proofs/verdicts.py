"""What a proof finds, and how it is told."""

import dataclasses
import textwrap
import time
from typing import NamedTuple

import numpy as np

ENOUGH = 16  # A check of fewer lengths than this is not called a proof, unless no more was asked.


class Budget(NamedTuple):
    longest: int
    deadline: float  # On the monotonic clock.

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class Finding(NamedTuple):
    """Of one method: the algorithm is right on all lengths up to `longest`, which may be 0."""

    method: str
    longest: float = 0
    failing: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """Proved, refuted or undecided. It is true only if it is proved.

    Attributes:
        longest: the algorithm is right on every input up to this length. It may be 0 or infinite.
        counterexample: if it is refuted, an input on which the algorithm fails.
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
