"""The base class and helpers of the looped models."""

from collections.abc import Sequence

import numpy as np

from posjax.layers.looped.wiring import partners
from posjax.models.base import Model, check_between
from posjax.tasks.specs import ArraySpec
from posjax.types import Array

LONGEST_PICTURE = 256
LONGEST = 2**20


class LoopedModel(Model):
    """A model that takes lists of any length."""

    spec: ArraySpec

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, LONGEST)


def attention_of(
    n: int, wiring: Sequence[Array], steps: np.ndarray, upper_only: bool = False
) -> np.ndarray:
    """Returns one-hot attention weights that show which node each node reads, for plotting.

    The result is [steps, 1, n + 1, n + 1]. With `upper_only`, only the nodes in the upper half of
    each group read a partner, as in a prefix scan.

    The last row and column belong to the scratch node, which stands for reading nothing: a node
    with no partner attends to it. `layers/looped/wiring.py` defines wirings and partners.
    """
    check_between(n, 2, LONGEST_PICTURE, " for a picture")
    nodes = np.arange(n)
    read = np.array([partners(nodes, level, wiring[loop]) for level, loop in steps])
    read[upper_only & (read > nodes)] = n
    senders = np.pad(np.minimum(read, n), ((0, 0), (0, 1)), constant_values=n)
    return np.eye(n + 1, dtype=np.float32)[senders[:, None]]


def step_names(steps: np.ndarray) -> list[str]:
    return [f"{'inner' if inner else 'level'} {level}" for level, inner in steps]
