"""A weighted automaton's weights, and how they run in NumPy."""

from typing import NamedTuple

import numpy as np

from posjax.algorithms.probing.features import Feature, feature_values
from posjax.tasks.lists.prefixes import Prefixes

_TARGET_ROUNDING = 1e-5  # The targets of examples are float32.


class ItemMatrices(NamedTuple):
    """Each entry of an item's matrix is a weighted sum of the item's features.

    Attributes:
        first: [features, size], the state after the first item.
        step: [features, size, size], which maps a state, as a column, to the next.
        readout: [outputs, size].
        count_power: the answer is the readout over this power of the number of items.
    """

    features: list[Feature]
    first: np.ndarray
    step: np.ndarray
    readout: np.ndarray
    count_power: int = 0

    @property
    def unit(self) -> np.ndarray:
        """The sum of features that is 1 for every item: the constant, or all one-hot symbols."""
        is_constant = np.array([not feature for feature in self.features], float)
        return is_constant if is_constant.any() else np.ones(len(self.features))

    @property
    def identity(self) -> np.ndarray:
        """The step that leaves every state as it is."""
        return self.unit[:, None, None] * np.eye(self.first.shape[1])

    def states(self, lists: np.ndarray) -> np.ndarray:
        """Maps lists [count, n, width] to the state after each item, [count, n, size]."""
        values, size = feature_values(self.features, lists), self.first.shape[1]
        side_by_side = self.step.reshape(-1, size).T
        states = [values[:, 0] @ self.first]
        for item in values.swapaxes(0, 1)[1:]:
            by_feature = (states[-1] @ side_by_side).reshape(len(lists), -1, size)
            states.append(np.einsum("bf,bfs->bs", item, by_feature))
        return np.stack(states, axis=1)

    def shortest_failure(self, examples: Prefixes, tolerance: float) -> np.ndarray | None:
        """Returns the shortest prefix [length, width] on which its answer is not the target.

        `tolerance` is the weights' relative error. A product of large items magnifies that, so an
        answer may also be off by as much as such an error in the weights moves it.
        """
        lists, targets, scored = examples
        noise = np.random.default_rng(0).normal(size=self.step.shape) * tolerance / 10
        nudged = self._replace(
            step=self.step + noise * np.abs(self.step).max((1, 2), keepdims=True)
        )
        sizes = np.maximum.accumulate(np.abs(targets), axis=1) + np.abs(targets[:, :3]).mean()
        with np.errstate(all="ignore"):
            answers = self._answers(lists)
            allowed = np.maximum.accumulate(np.abs(nudged._answers(lists) - answers), axis=1)
            allowed += (_TARGET_ROUNDING + 10 * tolerance) * sizes + 1e-12
            is_wrong = (np.abs(answers - targets) > allowed).any(axis=2) & scored
        if not is_wrong.any():
            return None
        at, row = np.argwhere(is_wrong.T)[0]
        return lists[row, : at + 1]

    def in_basis(self, registers: np.ndarray) -> "ItemMatrices":
        """Each row of `registers` [size, size] is a new register, as a sum of the old ones."""
        inverse = np.linalg.inv(registers)
        return self._replace(
            first=self.first @ registers.T,
            step=registers @ self.step @ inverse,
            readout=self.readout @ inverse,
        )

    def _answers(self, lists: np.ndarray) -> np.ndarray:
        counts = np.arange(1, lists.shape[1] + 1)[:, None]
        return self.states(lists) @ self.readout.T / counts**self.count_power
