"""Wraps a recurrence's weights as a `Candidate` of the search."""

import jax
import numpy as np

from posjax.algorithms.family import Candidate
from posjax.types import Params

FAMILY_NAME = "recurrences"


def recurrence_candidate(params: Params, semiring: str, over: str, snapped: bool) -> Candidate:
    """Returns the `Candidate` for the weights `params` of a `SemiringScan`.

    `snapped` says whether the weights were rounded to values that fit the examples exactly.
    """
    registers = len(params["step"])
    sizes = {"semiring": semiring, "registers": registers, "over": over, "snapped": snapped}
    return Candidate(FAMILY_NAME, sizes, jax.tree.map(np.float32, params))
