"""What a proof finds, and how it is told."""

import dataclasses
import textwrap
import time
from typing import NamedTuple

import numpy as np


class Items(NamedTuple):
    """What the lists of a claim hold: symbols, vectors or plain numbers, perhaps in a range."""

    num_symbols: int | None = None
    in_features: int | None = None
    between: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.num_symbols:
            return "strings"
        within = " from {:g} to {:g}".format(*self.between) if self.between else ""
        return f"lists of {'vectors of ' if self.in_features else ''}real numbers{within}"


class Budget(NamedTuple):
    """How far a proof is to go."""

    longest: int
    deadline: float  # On the monotonic clock.
    between: tuple[float, float] | None = None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class Finding(NamedTuple):
    """One method shows the algorithm right up to length `longest`, or finds a `failing` input."""

    method: str
    longest: float = 0
    failing: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """A verdict is proved, refuted or undecided, and is true only if it is proved.

    Attributes:
        longest: the algorithm is right on every input up to this length. It may be 0 or infinite.
        counterexample: if it is refuted, an input on which the algorithm fails. It holds
            fractions if floats would not show the failure.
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
