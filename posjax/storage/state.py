"""What a checkpoint holds."""

from typing import Any, NamedTuple, Protocol, Self

from posjax.types import Array, Json, Params, Tree


class State(Protocol):
    """A named tuple of trees of arrays. A part that is None is neither stored nor read."""

    @property
    def params(self) -> Params:
        """The weights that the model answers with."""

    def _asdict(self) -> dict[str, Tree]: ...

    def _replace(self, *args: Any, **parts: Any) -> Self: ...


class Best(NamedTuple):
    """The weights with the lowest validation loss so far, and the step that gave them."""

    loss: Array
    step: Array
    params: Params


class TrainState(NamedTuple):
    params: Params
    optimizer: Tree = None
    best: Best | None = None  # Only a run that may stop early keeps it.


class Checkpoint(NamedTuple):
    step: int
    state: State  # NumPy arrays, with a leading axis of seeds.
    notes: Json  # The time spent, the config, the history and the fingerprint.


def parts_of(state: State) -> dict[str, Tree]:
    return {name: part for name, part in state._asdict().items() if part is not None}
