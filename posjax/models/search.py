"""The contract between a search and the trainer.

Most runs train one network from its first step to its last. A search trains several in turn and
keeps the best. It is handed the function `descend`, which takes the gradient steps, logs them and
writes checkpoints, so the search decides only what to try and what to keep.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self

from posjax.distributed import hosts
from posjax.models.base import Model
from posjax.models.objective import Objective
from posjax.storage.state import SearchState, Weights
from posjax.tasks.examples import Splits
from posjax.types import Json, Params


@dataclasses.dataclass(frozen=True)
class Descent:
    """Several initialisations of one network, which are trained side by side on the same batches.

    Attributes:
        name: descents with the same name and number of steps share a compiled program.
        objective: what to minimise. Its recipe gives the optimiser and the number of steps.
        restarts: the number of initialisations.
        first_batch: the index, in the seed's order of the data, of the first batch to take.
    """

    name: str
    objective: Objective
    restarts: int = 1
    first_batch: int = 0

    @property
    def steps(self) -> int:
        return self.objective.recipe.steps

    def with_recipe(self, **changes: float) -> Self:
        recipe = dataclasses.replace(self.objective.recipe, **changes)  # type: ignore[arg-type]
        objective = dataclasses.replace(self.objective, recipe=recipe)
        return dataclasses.replace(self, objective=objective)


class Descend(Protocol):
    def __call__(
        self, descent: Descent, state: SearchState, initial: Mapping[int, Params]
    ) -> tuple[SearchState, dict[int, list[Params]]]:
        """Trains the restarts of some seeds. Every host must make the same calls.

        Args:
            descent: what to train.
            state: goes into each checkpoint. If it has `restarts`, training resumes from them.
            initial: each seed's initial parameters, with a leading axis of restarts.

        Returns:
            The state with its `steps_spent` brought up to date, and each seed's trained restarts.
        """


class Search(abc.ABC):
    """How a run gets its weights, if that takes more than one descent."""

    @property
    @abc.abstractmethod
    def descents(self) -> Sequence[Descent]:
        """All that it may train, so that their memory can be checked beforehand."""

    @abc.abstractmethod
    def run(
        self, state: SearchState | None, data: Mapping[int, Splits], descend: Descend
    ) -> SearchState:
        """Searches to the end, from a checkpoint's state if there is one. `data` is by seed."""

    @abc.abstractmethod
    def model_of(self, weights: Weights) -> Model:
        """Returns the model that these weights belong to."""

    def verdict(self, state: SearchState, data: Mapping[int, Splits]) -> Json:
        """Returns what a finished search adds to `results.json`."""
        return {}


def decided_on_process_zero(decide: Callable[[], SearchState]) -> SearchState:
    """Lets one host decide for all, as a time limit or rounding could make them disagree."""
    state = hosts.on_process_zero(decide)
    record = hosts.json_from_process_zero(state.record() if state else {})
    parts = hosts.dicts_from_process_zero(state.parts() if state else {})
    return SearchState.from_stored(parts, record)
