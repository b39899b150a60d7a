"""The search for an algorithm: it tries the families' stages until one finds an exact network.

The stages that take gradient steps share the run's budget of steps. All seeds go through the
stages together, and a seed drops out as soon as it has an exact network.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence

import jax

from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.judging.judge import UNJUDGED, Judgement, judgement_on
from posjax.algorithms.learner import Learner
from posjax.algorithms.registry import families_for, model_for
from posjax.models.base import Model
from posjax.models.search import Descend, Descent, Search, decided_on_process_zero
from posjax.storage.state import SearchState, Weights
from posjax.tasks.examples import Splits
from posjax.trees import from_paths
from posjax.types import Json, Params

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class AlgorithmSearch(Search):
    """Runs the families' stages in order, and keeps the best network for each seed.

    A checkpoint records the search's progress as the name of the current stage, and the judgement
    of each seed's best network.

    Attributes:
        untrained: the placeholder network that each seed starts with.
    """

    problem: SearchProblem
    untrained: Model

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The stages of every family that can read the task, in the order in which they are tried.

        A run with a budget of 0 steps has no stages, not even those that need no training. Such a
        run just scores the weights that it is given.
        """
        families = families_for(self.problem.task.spec) if self.problem.recipe.steps else []
        stages = [stage for family in families for stage in family.stages(self.problem)]
        return sorted(stages, key=lambda stage: stage.rank)

    @property
    def descents(self) -> list[Descent]:
        return [stage.descent for stage in self.stages if stage.descent]

    def run(
        self, state: SearchState | None, data: Mapping[int, Splits], descend: Descend
    ) -> SearchState:
        task = self.problem.task
        learners = [Learner(Evidence(seed, *splits[:2], task)) for seed, splits in data.items()]
        if state is None:
            state = decided_on_process_zero(functools.partial(self._initial_state, learners))

        stages = self._stages_left(state)
        for index, stage in enumerate(stages):
            searching = [at for at, found in enumerate(_judgements(state)) if not found.exact]
            if not searching:
                break
            if stage.name != state.position["stage"]:
                position = state.position | {"stage": stage.name}
                state = state._replace(position=position, restarts=None)
            trained: Mapping[int, Sequence[Params]] = {learners[at].seed: () for at in searching}
            if stage.descent:
                later = [
                    each for each in stages[index + 1 :] if each.descent and each.reserves_steps
                ]
                steps = self._steps_for(stage.descent, state, 1 + len(later))
                if steps <= 0:
                    continue
                initial = {
                    learners[at].seed: self._initial_params(stage, state, at, learners[at].seed)
                    for at in searching
                }
                state, trained = descend(stage.descent.with_recipe(steps=steps), state, initial)
            judge_all = functools.partial(self._after_stage, stage, state, learners, trained)
            state = decided_on_process_zero(judge_all)
        return state

    def model_of(self, weights: Weights) -> Model:
        assert weights.architecture is not None
        return model_for(weights.architecture, self.problem.task.spec)

    def verdict(self, state: SearchState, data: Mapping[int, Splits]) -> Json:
        """Reports which seeds found an exact network, and each network's family.

        The search never sees the test sets. They are checked here, and a network that fails one of
        them is reported as inexact.
        """
        families, inexact = {}, []
        for (seed, splits), weights, found in zip(
            data.items(), state.best, _judgements(state), strict=True
        ):
            candidate, model = self._candidate_of(weights), self.model_of(weights)
            families[str(seed)], tests = candidate.family, splits.held_out.values()
            if not (found.exact and judgement_on(tests, model, candidate.params).exact):
                inexact.append(seed)
                self._warn_of_failure(seed, found)
        return {"exact": not inexact, "inexact_seeds": inexact, "families": families}

    def _initial_state(self, learners: Sequence[Learner]) -> SearchState:
        best, judgements = [], []
        for learner in learners:
            if self.problem.start:
                weights, judgement, _ = learner.examined(self.problem.start)
            else:
                params = self.untrained.init(jax.random.key(learner.seed))
                weights, judgement = Weights.of(params, self.untrained.architecture), UNJUDGED
            best.append(weights)
            judgements.append(judgement._asdict())
        return SearchState(best, {"stage": None, "seeds": judgements})

    def _stages_left(self, state: SearchState) -> list[Stage]:
        """Returns the stages that remain to be run, starting with the one that the state names.

        Checkpoints are written only in stages that have a descent. If the named stage no longer
        exists, the search resumes from the first stage that has a descent.
        """
        current, names = state.position["stage"], [stage.name for stage in self.stages]
        if current is None:
            return self.stages
        if current in names:
            return self.stages[names.index(current) :]
        return list(itertools.dropwhile(lambda stage: not stage.descent, self.stages))

    def _steps_for(self, descent: Descent, state: SearchState, descents_left: int) -> int:
        """Returns the number of gradient steps to give a descent.

        The descent gets as many steps as it asks for, up to an equal share of the run's remaining
        steps. That share is computed among `descents_left` descents, including this one.
        """
        steps_left = self.problem.recipe.steps - state.steps_spent
        return min(descent.steps, math.ceil(steps_left / descents_left))

    def _initial_params(self, stage: Stage, state: SearchState, index: int, seed: int) -> Params:
        key = jax.random.fold_in(jax.random.key(seed), state.steps_spent)
        # Move the parameters to the host. Otherwise one device would hold the restarts of all
        # seeds.
        return jax.device_get(stage.initial_params(key, self._candidate_of(state.best[index])))

    def _after_stage(
        self,
        stage: Stage,
        state: SearchState,
        learners: Sequence[Learner],
        trained: Mapping[int, Sequence[Params]],
    ) -> SearchState:
        """Judges the stage's candidates for each seed that is still searching.

        A candidate replaces the seed's best network if its judgement is better.
        """
        best, judgements = list(state.best), _judgements(state)
        for index, learner in enumerate(learners):
            if learner.seed not in trained:
                continue
            for weights, judgement, _ in learner.attempts(stage, trained[learner.seed]):
                if judgement.beats(judgements[index]):
                    best[index], judgements[index] = weights, judgement
        position = state.position | {"seeds": [each._asdict() for each in judgements]}
        return state._replace(best=best, position=position)

    def _candidate_of(self, weights: Weights) -> Candidate:
        assert weights.architecture is not None
        params = from_paths(weights.arrays, self.model_of(weights).param_shapes())
        return Candidate(weights.architecture["family"], weights.architecture["sizes"], params)

    def _warn_of_failure(self, seed: int, found: Judgement) -> None:
        if found.exact:
            _logger.warning("seed %d: the network is not exact, as it fails a test set", seed)
        elif self.stages:
            tried = "; ".join(dict.fromkeys(stage.summary for stage in self.stages))
            advice = (each.advice(self.problem) for each in families_for(self.problem.task.spec))
            sentences = filter(None, [f"The search tried {tried}", _flaw(found), *advice])
            _logger.warning("seed %d: no network was exact. %s.", seed, ". ".join(sentences))


def _flaw(best: Judgement) -> str:
    if best.refutation:
        return f"The best one passes validation, but {best.refutation}"
    if best.error == math.inf:
        return "None of them fitted the examples"
    return (
        f"The best has an error of {best.error:.1e} on validation inputs, and may do worse on "
        "larger ones"
    )


def _judgements(state: SearchState) -> list[Judgement]:
    return [Judgement(**stored) for stored in state.position["seeds"]]
