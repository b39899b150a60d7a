"""The base classes of what `extract` returns."""

import abc
import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.symbolic.fold import Fold
from posjax.errors import InputError
from posjax.protocols.domains import Domain, as_fractions
from posjax.protocols.protocol import Protocol

if TYPE_CHECKING:
    from matplotlib.figure import Figure

X, STATE, PARTNER = "x", "state", "partner"
BLOCKS = "Cut the list into blocks, and each block in half."


class Algorithm(abc.ABC):
    """What `extract` returns. It prints as pseudo-code."""

    @abc.abstractmethod
    def __call__(self, values: ArrayLike) -> np.ndarray:
        """Computes the outputs for one input of any size, or for a batch."""

    def protocol(self, n: int) -> Protocol:
        """Writes it as a parallel protocol for inputs of size n, if its family can."""
        raise InputError("this kind of algorithm cannot be written as a protocol")

    def diagram(self, task_name: str) -> "Figure | None":
        """Draws which nodes read which, if its family can."""
        return None

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ListAlgorithm(Algorithm):
    """An algorithm on lists of any length.

    Attributes:
        per_example: whether the answer is the last node's alone.
    """

    per_example: bool

    @property
    def num_symbols(self) -> int | None:
        return None

    @property
    def in_features(self) -> int | None:
        return None

    @property
    def fold(self) -> Fold | None:
        """The algorithm as a loop along the list, if it is one. Proofs for every length use it."""
        return None

    @abc.abstractmethod
    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        """Computes every node's output, on any kind of number."""

    def exactly(self, x: np.ndarray) -> np.ndarray:
        """Computes the answer with no rounding."""
        return self(as_fractions(x))

    def answer(self, outputs: np.ndarray, are_vectors: bool = False) -> np.ndarray:
        if not self.per_example:
            return outputs
        return outputs[..., -1, :] if are_vectors else outputs[..., -1]
