"""The family of recurrences over a semiring, and the stages that learn them."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.model import count_outputs
from posjax.algorithms.recurrences.algorithm import Recurrence
from posjax.algorithms.recurrences.linear import fit_linear
from posjax.algorithms.recurrences.max_plus import MaxPlusObjective, SoftModel, rescaled
from posjax.algorithms.recurrences.max_times import MaxTimesObjective
from posjax.algorithms.recurrences.model import FAMILY_NAME, recurrence_candidate
from posjax.algorithms.recurrences.pruning import exact_weights
from posjax.algorithms.recurrences.segments import fit_longest_segment
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.model import ScanModel, item_features, scan_direction
from posjax.algorithms.snapping import as_simple_floats
from posjax.errors import InputError
from posjax.layers.looped.scans import (
    MAX_PLUS,
    PLUS_TIMES,
    SemiringScan,
    semiring_shapes,
)
from posjax.models.base import Footprint
from posjax.models.search import Descent
from posjax.tasks.lists.prefixes import prefixes_of
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params, Values

# The stages that use gradient descent, in the order in which they are tried. Each entry gives the
# objective, the number of registers and the number of gradient steps.
_DESCENTS = [
    (MaxPlusObjective, 2, 1000),
    (MaxPlusObjective, 3, 1200),
    (MaxTimesObjective, 4, 2500),
    (MaxPlusObjective, 5, 2000),
]
_RESTARTS = 32
# The optimiser's settings. `adam_b2` is 0.9 because many more restarts find an algorithm when
# Adam's estimate of the second moment decays quickly.
_RECIPE: Values = {
    "optimizer": "adam",
    "adam_b2": 0.9,
    "schedule": "linear",
    "batch_size": 32,
    "weight_decay": 0.0,
    "learning_rate": 0.05,
}
_REGRESSED_LISTS = 512
# Snapping is tried on at most `_MOST_SNAPPED` restarts, and stops once `_ENOUGH_SNAPPED` of them
# are exact. To snap is to round weights to simple, exact numbers (see `algorithms.snapping`).
_MOST_SNAPPED, _ENOUGH_SNAPPED = 8, 2
_COST_OF_A_FRACTION = 9


class Recurrences(ScanFamily[Recurrence]):
    """The family of recurrences over a semiring.

    A candidate's `sizes` hold the name of the `semiring`, the number of `registers`, the direction
    of the scan (`over`), and whether the weights were `snapped` to exact values.
    """

    name = FAMILY_NAME
    algorithm_type = Recurrence

    def stages(self, problem: SearchProblem) -> list[Stage]:
        if (over := scan_direction(problem)) is None:
            return []
        spec = problem.task.spec
        stages: list[Stage] = [] if spec.num_classes else [_LeastSquares(problem.task, over)]
        if spec.num_symbols and not spec.answer_shape and problem.can_query:
            stages.append(_LongestSegment(problem.task, over))
        for objective_type, registers, steps in _DESCENTS:
            if objective_type.suits(spec):
                recipe = dataclasses.replace(problem.recipe, **_RECIPE, steps=steps)
                footprint = Footprint.unsplit(spec.n, _RESTARTS * spec.n * registers**2)
                model = SoftModel(objective_type.network_type(registers, spec), spec, footprint)
                objective = objective_type(model, problem.task, problem.settings, recipe, over)
                stages.append(_SoftMaximum(objective))
        return stages

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        features = spec.num_symbols or (spec.in_features or 1) + 1
        return semiring_shapes(sizes["registers"], features, count_outputs(spec))

    def layer(self, sizes: Json, spec: ArraySpec) -> SemiringScan:
        outputs = count_outputs(spec)
        return SemiringScan(
            sizes["registers"], outputs, sizes["semiring"], spec.num_symbols, parent=None
        )

    def is_sure(self, sizes: Json) -> bool:
        return sizes["snapped"]

    def read(self, model: ScanModel, params: Params, inputs: ArrayLike | None) -> Recurrence:
        assert model.architecture is not None
        if not model.architecture["sizes"]["snapped"]:
            raise InputError("its recurrence would not snap to weights that are exact")
        return super().read(model, params, inputs)

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> Recurrence:
        return Recurrence(
            **self.common_fields(sizes, spec),
            semiring=sizes["semiring"],
            reads="symbol" if spec.num_symbols else "vector" if spec.in_features else "number",
            first=as_simple_floats(params["first"]),
            step=as_simple_floats(params["step"]),
            readout=as_simple_floats(params["readout"]),
        )


@dataclasses.dataclass(frozen=True)
class _LeastSquares(Stage):
    task: ListTask
    over: str

    name = "linear"
    description = "a linear recurrence"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        prefixes = prefixes_of(self.task, evidence.train.rows(slice(_REGRESSED_LISTS)), self.over)
        if params := fit_linear(item_features(self.task.spec, prefixes.inputs), prefixes):
            yield recurrence_candidate(params, PLUS_TIMES, self.over, snapped=True)


@dataclasses.dataclass(frozen=True)
class _LongestSegment(Stage):
    task: ListTask
    over: str

    name = "segments"
    description = "the longest segment that an automaton accepts"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        if params := fit_longest_segment(self.task, self.over, evidence):
            yield recurrence_candidate(params, MAX_PLUS, self.over, snapped=True)


class _SoftMaximum(Stage):
    """Trains a (max, +) or (max, x) recurrence, and then snaps its best restarts.

    During training, each maximum is replaced by a soft maximum, so that every term gets a gradient.
    """

    def __init__(self, objective: MaxPlusObjective) -> None:
        self._objective, registers = objective, objective.model.module.registers
        self.name = f"{objective.semiring}_{registers}"
        self.description = f"a {objective.operations} recurrence with {registers} registers"
        self.descent = Descent(self.name, objective, _RESTARTS)

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return jax.tree.map(np.float32, self._objective.model.module.initial(rng, _RESTARTS))

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Yields one candidate: the simplest restart whose weights snap to an exact fit.

        If there is no such restart, the candidate is the restart with the lowest validation error,
        and its weights are left unsnapped.
        """
        objective = self._objective
        validation = objective.sample_of(evidence.validation)
        training = objective.sample_of(evidence.train, evidence.counterexamples)
        hardened = sorted(map(objective.hardened, restarts), key=validation.error)[:_MOST_SNAPPED]
        exact: list[tuple[float, Candidate]] = []
        for params in hardened:
            if len(exact) < _ENOUGH_SNAPPED and (simple := exact_weights(params, training)):
                candidate = self._candidate(simple, snapped=True)
                model = Recurrences().model(candidate.sizes, objective.model.spec)
                if evidence.judge(model, candidate.params).exact:
                    exact.append((_complexity(simple), candidate))
        if exact:
            yield min(exact, key=lambda pair: pair[0])[1]
        else:
            yield self._candidate(hardened[0], snapped=False)

    def _candidate(self, params: Params, snapped: bool) -> Candidate:
        objective = self._objective
        in_task_units = rescaled(params, *objective.snapping_units)
        return recurrence_candidate(in_task_units, objective.semiring, objective.over, snapped)


def _complexity(params: Params) -> float:
    """Returns a score that is lower for a simpler recurrence.

    The score is the number of terms in the step, plus a penalty for each weight's magnitude and a
    larger penalty for each weight that is not an integer.
    """
    weights = np.concatenate([array[np.isfinite(array)] for array in params.values()])
    terms, fractions = np.isfinite(params["step"][..., -1]).sum(), np.count_nonzero(weights % 1)
    return terms + np.minimum(np.abs(weights), 2).sum() + _COST_OF_A_FRACTION * fractions
