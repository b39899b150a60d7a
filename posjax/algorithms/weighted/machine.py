"""The weights of a weighted automaton, with NumPy code to run and test them."""

from typing import NamedTuple

import numpy as np

from posjax.algorithms.probing.features import Feature, feature_values
from posjax.tasks.lists.prefixes import Prefixes

_TARGET_ROUNDING = 1e-5  # The targets of examples are float32.


class ItemMatrices(NamedTuple):
    """A weighted automaton. Each item gives a matrix, which multiplies the state vector.

    Each entry of that matrix is a weighted sum of the item's features, which are simple functions
    of the item (see `probing.features`). An entry of the state vector is called a register.

    Attributes:
        first: [features, size]. The state after the first item is the sum of these rows, weighted
            by that item's features.
        step: [features, size, size], a matrix for each feature. Their weighted sum multiplies the
            state, as a column vector, to give the next state.
        readout: [outputs, size], the linear map from the state to the outputs.
        count_power: the outputs are divided by the number of items raised to this power.
    """

    features: list[Feature]
    first: np.ndarray
    step: np.ndarray
    readout: np.ndarray
    count_power: int = 0

    @property
    def unit(self) -> np.ndarray:
        """The coefficients [features] of a weighted sum of features that is 1 for every item.

        They select the constant feature if there is one. Otherwise the features are one-hot, and
        the coefficients are all 1.
        """
        is_constant = np.array([not feature for feature in self.features], float)
        return is_constant if is_constant.any() else np.ones(len(self.features))

    @property
    def identity(self) -> np.ndarray:
        """The value of `step` that would leave every state unchanged."""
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
        """Returns the shortest prefix [length, width] that the automaton gets wrong, or None.

        `tolerance` is the relative error of the weights. A product of large items magnifies that
        error. To allow for this, the automaton is also run with slightly perturbed weights, and the
        resulting change in each answer is added to the error that is allowed for that answer.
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
        """Returns the same automaton in another basis.

        Each row of `registers` [size, size] defines a new register as a linear combination of the
        old registers.
        """
        inverse = np.linalg.inv(registers)
        return self._replace(
            first=self.first @ registers.T,
            step=registers @ self.step @ inverse,
            readout=self.readout @ inverse,
        )

    def _answers(self, lists: np.ndarray) -> np.ndarray:
        counts = np.arange(1, lists.shape[1] + 1)[:, None]
        return self.states(lists) @ self.readout.T / counts**self.count_power
