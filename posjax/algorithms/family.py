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
    """A network that a search proposes. A run stores a network as just these three fields.

    Attributes:
        family: the family's name.
        sizes: whatever the family needs to build the network, as plain JSON.
        params: the network's weights, as nested dicts of arrays. None of the dicts may be empty.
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
        settings: the looped model's settings.
        recipe: the run's optimiser settings, and its budget of gradient steps.
        start: the initial network, if the run was given one with `init_from`.
    """

    task: TaskT
    settings: SettingsT
    recipe: Recipe
    start: Candidate | None = None

    @property
    def can_query(self) -> bool:
        """Whether the task can compute targets for new inputs. A fixed dataset cannot."""
        return not self.task.has_own_data


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The data from which the search learns for one seed. It excludes the run's test sets.

    Attributes:
        counterexamples: inputs on which earlier candidates were wrong, with their correct targets.
            Each is a batch of one input, which may be much longer than the training inputs.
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
    """One step of the search, in which a family tries one kind of network.

    For example, one stage fits a recurrence whose state consists of three numbers.

    Attributes:
        name: identifies the stage in a checkpoint, so it must be unique and should never change.
        description: a noun phrase for log messages, such as "a finite automaton". It completes the
            sentence "The search tried ...".
        descent: the gradient descent to run before `candidates` is called, or None if the stage
            needs no training. The search may give the descent fewer steps than its recipe asks for.
        uses_counterexamples: whether `candidates` reads the counterexamples in its evidence. If so,
            the search calls `candidates` again when new counterexamples are found.
        reserves_steps: whether earlier stages must leave a share of the run's gradient steps for
            this stage's descent.
    """

    name: str
    description: str
    descent: Descent | None = None
    uses_counterexamples: bool = True
    reserves_steps: bool = True

    @property
    def summary(self) -> str:
        """The phrase that stands for this stage in the warning about a failed search.

        If several stages have the same summary, the warning includes it only once.
        """
        return self.description

    @property
    def rank(self) -> int:
        """The stage's priority. Stages of lower rank are tried first.

        By default, stages that need no gradient descent come before those that do.
        """
        return int(self.descent is not None)

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        """Returns the descent's initial parameters, stacked along a leading axis of restarts.

        A restart is one independent initialisation. `best` is the best network that the search has
        found so far for this seed.
        """
        assert self.descent is not None
        keys = jax.random.split(key, self.descent.restarts)
        return jax.jit(jax.vmap(self.descent.objective.model.init))(keys)

    @abc.abstractmethod
    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Yields networks for the search to judge. The search stops at the first exact network.

        `restarts` holds the trained parameters of each restart, and is empty if the stage has no
        descent. If a network is refuted, the search calls this method again, with the new
        counterexamples in `evidence`.
        """


class Family(abc.ABC, Generic[SpecT, ModelT, AlgorithmT]):
    """One kind of algorithm. To add one, subclass this and add it to `registry.FAMILIES`.

    Attributes:
        name: is stored with every network of the family, so it must never change.
        reads: the `InputSpec` subclass of the tasks that the family can learn.
        algorithm_type: the class of the family's algorithms. `prove` uses it to find the family
            that an algorithm belongs to.
    """

    name: ClassVar[str]
    reads: ClassVar[type[InputSpec]]
    algorithm_type: ClassVar[type[Algorithm]]

    @abc.abstractmethod
    def stages(self, problem: SearchProblem) -> list[Stage]:
        """Lists the family's stages, cheapest first. The list is empty for an unsuitable task."""

    @abc.abstractmethod
    def model(self, sizes: Json, spec: SpecT) -> ModelT:
        """Builds the network that a candidate's sizes describe."""

    @abc.abstractmethod
    def read(self, model: ModelT, params: Params, inputs: ArrayLike | None) -> Algorithm:
        """Returns the algorithm that a network computes, or raises InputError with the cause.

        `inputs` are the sample inputs that the user passed to `extract`. They are for a family that
        has to run the network to find out what it computes.
        """

    @abc.abstractmethod
    def prove(self, algorithm: AlgorithmT, task: object, budget: Budget) -> Verdict:
        """Proves or refutes that the algorithm computes `task`, which is a Task or a function."""

    def advice(self, problem: SearchProblem) -> str | None:
        """Returns a sentence that suggests what to try after a failed search, or None."""
        return None

    def untrained_sizes(self, settings: Any, spec: SpecT) -> Json | None:
        """Returns the sizes of a placeholder network, for a run that has not found a network yet.

        For each kind of input, at least one family must provide these sizes. The others return
        None.
        """
        return None
