"""A recurrence over a semiring as an extracted algorithm."""

import dataclasses

import numpy as np

from posjax.algorithms.recurrences.describing import Describer
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.loop import Loop
from posjax.layers.looped.scans import SEMIRINGS


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recurrence(ScanAlgorithm):
    """The weights are those of a `SemiringScan`. A term whose weight is -inf is not there.

    Attributes:
        reads: "number", "vector" or "symbol".
        first: [registers, 2, features], the terms of the first item.
        step: [registers, registers + 2, features], those of each later item.
        readout: [registers + 1, outputs].
    """

    semiring: str
    reads: str
    first: np.ndarray
    step: np.ndarray
    readout: np.ndarray

    def describe(self) -> Loop:
        describer = Describer(SEMIRINGS[self.semiring], self.reads, self.first, self.step)
        return describer.loop(self.readout)
