"""The interface between a search and the trainer.

Most runs train one network from the first step to the last. A search instead tries several networks
in turn, and keeps the best. The trainer gives it a function, `descend`, which takes the gradient
steps, logs them and writes checkpoints. The search decides only what to try and what to keep.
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
    """One gradient-descent run within a search.

    It trains several random initialisations of one network, the *restarts*, on the same batches.

    Attributes:
        name: identifies the descent. Descents with the same name and number of steps share a
            compiled program.
        objective: what to minimise. Its recipe gives the optimiser and the number of steps.
        restarts: the number of initialisations.
        first_batch: the index of the first batch to use, in the seed's shuffled order of the data.
        recode: converts the run's examples into examples of the objective's task, if that task
            differs from the run's.
    """

    name: str
    objective: Objective
    restarts: int = 1
    first_batch: int = 0
    recode: Callable[[Splits], Splits] = lambda splits: splits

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
        """Runs one descent for each seed in `initial`.

        In a run on several hosts, every host must make the same sequence of calls to this function.

        Args:
            descent: what to train.
            state: the search's state, which is stored in each checkpoint. If it has `restarts`,
                training resumes from them.
            initial: each seed's initial parameters, with a leading axis of restarts.

        Returns:
            The state with its `steps_spent` brought up to date, and each seed's trained restarts.
        """


class Search(abc.ABC):
    """A procedure that finds a run's weights by trying several networks or initialisations."""

    @property
    @abc.abstractmethod
    def descents(self) -> Sequence[Descent]:
        """Every descent that the search might run, so that memory use can be checked early."""

    @abc.abstractmethod
    def run(
        self, state: SearchState | None, data: Mapping[int, Splits], descend: Descend
    ) -> SearchState:
        """Runs the search to its end, resuming from `state` if given. `data` is keyed by seed."""

    @abc.abstractmethod
    def model_of(self, weights: Weights) -> Model:
        """Returns the model that these weights belong to."""

    def verdict(self, state: SearchState, data: Mapping[int, Splits]) -> Json:
        """Returns the entries that a finished search adds to `results.json`."""
        return {}


def decided_on_process_zero(decide: Callable[[], SearchState]) -> SearchState:
    """Runs `decide` on process 0 only, and broadcasts its result to all hosts.

    If each host decided for itself, time limits or rounding could make them disagree.
    """
    state = hosts.on_process_zero(decide)
    record = hosts.json_from_process_zero(state.record() if state else {})
    parts = hosts.dicts_from_process_zero(state.parts() if state else {})
    return SearchState.from_stored(parts, record)
