"""The family of path algorithms, and the one stage that learns them."""

from collections.abc import Iterator, Sequence

import numpy as np

from posjax.algorithms.family import Candidate, Evidence, Family, SearchProblem, Stage
from posjax.algorithms.paths.algorithm import PairAlgorithm, read_pairs
from posjax.algorithms.paths.learn import PathObjective
from posjax.algorithms.paths.model import PairModel
from posjax.algorithms.paths.proof import prove_on_graphs
from posjax.algorithms.paths.snapping import error_of, snapped
from posjax.config.fields import Settings
from posjax.errors import InputError, named
from posjax.layers.looped.pairs import PairNetwork
from posjax.models.base import Footprint
from posjax.models.search import Descent
from posjax.tasks.graphs.matrices import GraphSpec
from posjax.types import Json, Params

_FLOATS_KEPT_PER_NODE_AND_ROUND = 16  # The floats saved for the backward pass.
_MOST_SNAPPED = 8  # Snapping is tried on this many restarts, those with the lowest error.


class PathAlgorithms(Family[GraphSpec, PairModel, PairAlgorithm]):
    """The family of path algorithms. Its network has a fixed size, so `sizes` is always empty."""

    name = "paths"
    reads = GraphSpec
    algorithm_type = PairAlgorithm
    read = staticmethod(read_pairs)
    prove = staticmethod(prove_on_graphs)

    def stages(self, problem: SearchProblem) -> list[Stage]:
        if problem.start is not None:
            raise InputError(
                f"{named('init_from')}: this model has random restarts of its own; drop it"
            )
        return [_PairTraining(problem)]

    def model(self, sizes: Json, spec: GraphSpec) -> PairModel:
        return _model(spec)

    def untrained_sizes(self, settings: Settings, spec: GraphSpec) -> Json:
        return {}


class _PairTraining(Stage):
    name = "pairs"
    description = "a network on pairs of vertices"
    uses_counterexamples = False

    def __init__(self, problem: SearchProblem) -> None:
        task, restarts = problem.task, problem.settings.restarts
        model = _model(task.spec, restarts)
        self._objective = PathObjective(model, task, problem.settings, problem.recipe)
        self.descent = Descent(self.name, self._objective, restarts)

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Tries to turn each of the best restarts into an exact algorithm, and yields the results.

        A restart is an independently trained copy of the network. Its weights are *snapped*, that
        is, rounded and pruned (see `paths/snapping.py`). If no restart becomes exact, the best
        restart is yielded with its trained weights.
        """
        examples = evidence.validation
        trained = [self._objective.in_the_tasks_units(params) for params in restarts]
        off_diagonal = ~np.eye(examples.inputs.shape[1], dtype=bool)
        if np.isfinite(examples.inputs[:, off_diagonal]).all():
            # No graph here lacks an edge, so the initial value for a missing edge was never
            # learned. Set it to NaN, which makes the model refuse a graph with a missing edge.
            for params in trained:
                params["start"]["bias"][1] = np.nan
        trained.sort(key=lambda params: error_of(params, examples))
        any_snapped = False
        for params in trained[:_MOST_SNAPPED]:
            if simple := snapped(params, examples):
                any_snapped = True
                yield Candidate(PathAlgorithms.name, {}, simple)
        if not any_snapped:
            yield Candidate(PathAlgorithms.name, {}, trained[0])


def _model(spec: GraphSpec, restarts: int = 1) -> PairModel:
    kept = restarts * spec.n**3 * _FLOATS_KEPT_PER_NODE_AND_ROUND
    return PairModel(PairNetwork(), spec, Footprint.unsplit(spec.n**2, kept))
