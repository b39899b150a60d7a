"""What a checkpoint holds, and how the released layout of it is read."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from posjax.trees import checksum, from_paths
from posjax.types import Array, Json, Params, Tree


class Trial(NamedTuple):
    error: Array
    params: Params


class Search(NamedTuple):
    error: Array  # Of the best candidate so far, whose weights the model has adopted.
    stages: dict[str, "TrainState"]  # With an axis of candidates. Zeros until the stage starts.


class TrainState(NamedTuple):
    """A part that is None is not stored, or not read."""

    params: Params
    optimizer: Tree = None
    best: Trial | None = None  # Of the trials so far, in a run that has trials.
    search: Search | None = None  # In place of the optimiser, if the model is found by a search.

    def parts(self) -> dict[str, Tree]:
        return {name: part for name, part in self._asdict().items() if part is not None}


class Checkpoint(NamedTuple):
    step: int
    state: TrainState  # Of NumPy arrays, with a leading axis of seeds.
    notes: Json  # "wall_seconds", and except in the first release the rest of `FolderRecorder`'s.


def verified_state(
    stored: Mapping[str, Mapping[str, Array]], checksums: Mapping[str, int], like: TrainState
) -> TrainState:
    """From each part's flat arrays. Raises ValueError if one is not what was saved."""

    def read(name: str, shapes: Tree) -> Tree:
        part = from_paths(stored[name], shapes)
        if checksum(part) != checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return part

    if "2.error" not in stored.get("optimizer", ()):
        return TrainState(**{name: read(name, shapes) for name, shapes in like.parts().items()})
    # Release 1's looped runs kept a step count before the optimiser, and their best trial after.
    per_seed = np.zeros(jax.tree.leaves(like.params)[0].shape[:1])
    chain = ({"count": per_seed}, like.optimizer, Trial(per_seed, like.params))
    _, optimizer, best = read("optimizer", chain)
    return TrainState(read("params", like.params), optimizer, like.best and best)
