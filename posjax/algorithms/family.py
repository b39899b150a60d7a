"""The interface that every family of algorithms implements."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
from numpy.typing import ArrayLike

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.judging.judge import Judge
from posjax.algorithms.proving.verdicts import Budget, Verdict
from posjax.config.fields import Settings
from posjax.config.recipe import Recipe
from posjax.models.base import Model
from posjax.models.search import Descent
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples
from posjax.tasks.specs import InputSpec
from posjax.types import Json, Params

TaskT = TypeVar("TaskT", bound=BaseTask)
SettingsT = TypeVar("SettingsT", bound=Settings)
SpecT = TypeVar("SpecT", bound=InputSpec)
ModelT = TypeVar("ModelT", bound=Model)
AlgorithmT = TypeVar("AlgorithmT", bound=Algorithm)


class Candidate(NamedTuple):
    """A network that a search may keep. These three fields are all that a run stores of it.

    Attributes:
        family: the family's name.
        sizes: whatever the family needs to build the network, as plain JSON.
        params: nested dicts of arrays, none of them empty, in the shapes of that network.
    """

    family: str
    sizes: Json
    params: Params

    @property
    def architecture(self) -> Json:
        return {"family": self.family, "sizes": self.sizes}


@dataclasses.dataclass(frozen=True)
class SearchProblem(Generic[TaskT, SettingsT]):
    """What a search is asked to learn. It is the same for all seeds.

    Attributes:
        task: gives the targets of any input. A family must not look at how it computes them.
        settings: those of the looped model.
        recipe: the run's optimiser settings, and its budget of gradient steps.
        start: the network that `init_from` gave, if any.
    """

    task: TaskT
    settings: SettingsT
    recipe: Recipe
    start: Candidate | None = None

    @property
    def can_query(self) -> bool:
        """Whether the task gives the targets of new inputs. Logged data has only its own."""
        return not self.task.has_own_data


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What one seed learns from. The run's test sets are not part of it.

    Attributes:
        counterexamples: inputs on which earlier candidates were wrong, with their right targets.
            Each holds one input, which may be much longer than the training inputs.
    """

    seed: int
    train: Examples
    validation: Examples
    task: BaseTask
    counterexamples: tuple[Examples, ...] = ()

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.task, self.seed)


class Stage(abc.ABC):
    """One attempt of a family, such as fitting a recurrence with three registers.

    Attributes:
        name: identifies it in a checkpoint, so it must be unique and should never change.
        description: says what it tries, in words that follow "tried", as in "a finite automaton".
        descent: the gradient descent that it needs first, or None if it takes no gradient step.
            The search may give it fewer steps than its recipe asks for.
        uses_counterexamples: whether `candidates` reads them, and so is worth calling again.
        reserves_steps: whether earlier descents must leave its descent a share of the steps.
    """

    name: str
    description: str
    descent: Descent | None = None
    uses_counterexamples: bool = True
    reserves_steps: bool = True

    @property
    def rank(self) -> int:
        """Stages of a lower rank are tried first. By default, those with no descent are."""
        return int(self.descent is not None)

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        """Returns the descent's initial parameters, with a leading axis of restarts.

        `best` is the best network that this seed has so far.
        """
        assert self.descent is not None
        keys = jax.random.split(key, self.descent.restarts)
        return jax.jit(jax.vmap(self.descent.objective.model.init))(keys)

    @abc.abstractmethod
    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Yields networks for the search to judge, which stops at the first exact one.

        `restarts` are the trained parameters, and are empty if there is no descent. If one of the
        networks is refuted, this is called again with the counterexamples in `evidence`.
        """


class Family(abc.ABC, Generic[SpecT, ModelT, AlgorithmT]):
    """One kind of algorithm. To add one, subclass this and add it to `registry.FAMILIES`.

    Attributes:
        name: is stored with every network of the family, so it must never change.
        reads: the class of input spec of the tasks that it can learn.
        algorithm_type: the class of what `prove` is to be asked about.
    """

    name: ClassVar[str]
    reads: ClassVar[type[InputSpec]]
    algorithm_type: ClassVar[type[Algorithm]]

    @abc.abstractmethod
    def stages(self, problem: SearchProblem) -> list[Stage]:
        """Lists its attempts, the cheapest first, or none if it does not suit the task."""

    @abc.abstractmethod
    def model(self, sizes: Json, spec: SpecT) -> ModelT:
        """Builds the network that a candidate's sizes describe."""

    @abc.abstractmethod
    def read(self, model: ModelT, params: Params, inputs: ArrayLike | None) -> Algorithm:
        """Returns the algorithm that a network computes, or raises InputError with the cause.

        `inputs` are those that the user gave to `extract`, for a network that must be probed.
        """

    @abc.abstractmethod
    def prove(self, algorithm: AlgorithmT, task: object, budget: Budget) -> Verdict:
        """Proves or refutes that the algorithm computes `task`, which is a Task or a function."""

    def advice(self, problem: SearchProblem) -> str | None:
        """Says in a sentence what else it could try, for a user whose search has failed."""
        return None

    def untrained_sizes(self, settings: Any, spec: SpecT) -> Json | None:
        """Returns the sizes of a network that a run can hold before it has found anything.

        One family for each kind of input must offer such a network.
        """
        return None
