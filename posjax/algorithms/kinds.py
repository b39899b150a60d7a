"""Registers the looped model as a `ModelKind` for each kind of input."""

import functools

from posjax.algorithms.family import Candidate, SearchProblem
from posjax.algorithms.registry import families_for, model_for
from posjax.algorithms.search import AlgorithmSearch
from posjax.config import presets
from posjax.config.fields import Settings
from posjax.config.models import PairSettings, PartnerSettings
from posjax.errors import InputError, named
from posjax.models.base import Model
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.objective import Objective
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples
from posjax.tasks.graphs.matrices import GraphSpec
from posjax.tasks.lists.task import ListTask
from posjax.tasks.pairs.spec import SequencePairSpec
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params


class LoopedObjective(Objective):
    """Scores the network that a search has found. Each stage has its own objective for training."""

    def training_score(self, params: Params, examples: Examples) -> Json:
        return self.score(params, examples.rows(slice(self.task.settings.eval_samples)))


def _build(blueprint: Blueprint) -> Model:
    """Builds the network that a search found, or the initial network if there is none yet."""
    if blueprint.architecture is not None:
        return model_for(blueprint.architecture, blueprint.spec)
    for family in families_for(blueprint.spec):
        if (sizes := family.untrained_sizes(blueprint.settings, blueprint.spec)) is not None:
            return model_for({"family": family.name, "sizes": sizes}, blueprint.spec)
    raise InputError(f"{named('model', 'looped')}: no family of algorithms reads these inputs")


def _search(objective: Objective, start: Params) -> AlgorithmSearch:
    if objective.recipe.trials:
        raise InputError(f"{named('trials')}: the looped model has restarts of its own; drop it")
    architecture = objective.model.architecture
    assert architecture is not None
    held = Candidate(architecture["family"], architecture["sizes"], start) if start else None
    problem = SearchProblem(objective.task, objective.settings, objective.recipe, held)
    return AlgorithmSearch(problem, objective.model)


def _check_list_task(task: BaseTask) -> None:
    looped = named("model", "looped")
    if task.custom_loss:
        raise InputError(f"{looped}: seeks exact answers, so the task must have no loss of its own")
    if task.spec.n == 1:
        raise InputError(f"{looped}: learns from lists of {named('n')} of 2 or more")
    if not (isinstance(task, ListTask) or task.has_own_data):
        raise InputError(f"{looped}: takes a function, an automaton or arrays")
    if task.has_own_data and task.spec.per_example:
        raise InputError(
            f"{looped}: needs a target for every prefix of a list, but y has one for each whole "
            "list; give y the shape [examples, items], or give the function that makes it"
        )
    if not task.spec.scaling.changes_nothing:
        raise InputError(
            f"{looped}: learns an algorithm in the task's own units; drop "
            f"{named('standardize_inputs')} and {named('standardize_targets')}"
        )


_looped = functools.partial(
    ModelKind, names=["looped"], build=_build, objective=LoopedObjective, search=_search
)
KINDS: list[ModelKind] = [
    _looped(
        reads=ArraySpec,
        settings=PartnerSettings,
        presets=presets.PARTNER,
        check_task=_check_list_task,
        block="partner",
    ),
    _looped(reads=GraphSpec, settings=PairSettings, presets=presets.PAIRS),
    _looped(reads=SequencePairSpec, settings=Settings, presets=presets.TABLES),
]
