"""What a checkpoint holds."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from posjax.trees import by_path, unstack
from posjax.types import Array, Json, Params, Tree

Arrays: TypeAlias = dict[str, np.ndarray]  # A tree's arrays, keyed by their dotted paths.


class Weights(NamedTuple):
    """One seed's parameters.

    Attributes:
        arrays: the parameters, by their paths.
        architecture: a description of the network, if a search chose it. If None, the config
            determines the network.
    """

    arrays: Arrays
    architecture: Json | None = None

    @classmethod
    def of(cls, params: Params, architecture: Json | None = None) -> Self:
        arrays = {path: np.asarray(array) for path, array in by_path(params).items()}
        return cls(arrays, architecture)


class Best(NamedTuple):
    """The parameters with the lowest validation loss so far, and the step that gave them."""

    loss: Array
    step: Array
    params: Params


class TrainState(NamedTuple):
    """The state of gradient descent. In a checkpoint, each array has a leading axis of seeds."""

    params: Params
    optimizer: Tree = None
    best: Best | None = None  # Kept only for early stopping.

    def weights(self, index: int) -> Weights:
        return Weights.of(unstack(self.params, index))

    def parts(self) -> dict[str, Tree]:
        """Returns the trees to store, by name."""
        return {name: part for name, part in self._asdict().items() if part is not None}


class SearchState(NamedTuple):
    """The state of a run that trains several networks in turn, and keeps the best.

    Attributes:
        best: each seed's best weights so far. Their shapes may differ from seed to seed.
        position: the search's progress, such as the current trial, which it needs in order to
            resume.
        steps_spent: the gradient steps taken before the current network began training.
        restarts: the `TrainState` of the network that is being trained now, flattened into arrays
            by path, or None if no network is in training. It covers all of that network's random
            initialisations, which are trained in parallel.
    """

    best: list[Weights]
    position: Json
    steps_spent: int = 0
    restarts: Arrays | None = None

    def weights(self, index: int) -> Weights:
        return self.best[index]

    def parts(self) -> dict[str, Tree]:
        """Returns the arrays to store, by name. `record` returns the rest of the state, as JSON."""
        params = {
            f"{index}.{path}": array
            for index, weights in enumerate(self.best)
            for path, array in weights.arrays.items()
        }
        return {"params": params} | ({"restarts": self.restarts} if self.restarts else {})

    def record(self) -> Json:
        return {
            "architectures": [weights.architecture for weights in self.best],
            "position": self.position,
            "steps_spent": self.steps_spent,
        }

    @classmethod
    def from_stored(cls, parts: Mapping[str, Arrays], record: Json) -> Self:
        """Rebuilds the state from what `parts` and `record` returned."""
        best = [Weights({}, architecture) for architecture in record["architectures"]]
        for key, array in parts["params"].items():
            index, _, path = key.partition(".")
            best[int(index)].arrays[path] = array
        return cls(best, record["position"], record["steps_spent"], parts.get("restarts"))


State: TypeAlias = TrainState | SearchState


class Checkpoint(NamedTuple):
    """A run's state at one step.

    Attributes:
        state: the training or search state, as NumPy arrays.
        notes: the run's metadata, as JSON: its config, its history, the fingerprint of the user's
            code, the time spent, and whether training has `finished`.
    """

    step: int
    state: State
    notes: Json
