"""A recurrence over a semiring as an extracted algorithm."""

import dataclasses

import numpy as np

from posjax.algorithms.recurrences.describing import Describer
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.loop import Loop
from posjax.layers.looped.scans import SEMIRINGS


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recurrence(ScanAlgorithm):
    """A recurrence with the weights of a `SemiringScan`. A weight of -inf marks an absent term.

    A register is one number of the state. Its next value is the maximum or the sum of several
    terms. There is one term that reads each register, and there are two "fresh" terms that depend
    on the item alone. For example, in `h = max(h + x, x)`, the term `h + x` reads a register and
    the term `x` is fresh.

    Attributes:
        reads: the kind of item, which is "number", "vector" or "symbol".
        first: [registers, 2, features], the weights of the fresh terms for the first item.
        step: [registers, registers + 2, features], the weights of the terms for each later item.
        readout: [registers + 1, outputs], the affine map from the registers to the outputs. Its
            last row is the bias.
    """

    semiring: str
    reads: str
    first: np.ndarray
    step: np.ndarray
    readout: np.ndarray

    def describe(self) -> Loop:
        describer = Describer(SEMIRINGS[self.semiring], self.reads, self.first, self.step)
        return describer.loop(self.readout)
