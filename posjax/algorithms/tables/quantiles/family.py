"""The family of running quantiles, and the one stage that learns them.

The algorithm fills a table in which each row is a sorted prefix of the list. A cell has three
operands: two cells of the previous row, and the new item. The targets do not reveal whole rows, so
the rule for a cell cannot be found by regression. But sorting only compares items, and min and max
can build only 18 different functions of three operands.

The stage first infers from the examples where the answer lies in the sorted list. It then tries all
18 rules, with each combination of inf and -inf as the sentinels at the two ends of a row.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.algorithm import X
from posjax.algorithms.family import Candidate, Evidence, Family, SearchProblem, Stage
from posjax.algorithms.model import AnyLengthModel
from posjax.algorithms.scans.model import scan_direction
from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.symbolic.expressions import Expression
from posjax.algorithms.tables.model import TableModel
from posjax.algorithms.tables.quantiles import positions
from posjax.algorithms.tables.quantiles.algorithm import LONGEST_LIST, QuantileAlgorithm
from posjax.algorithms.tables.quantiles.proof import prove_quantile
from posjax.algorithms.tables.quantiles.writing import ABOVE, DIAGONAL
from posjax.errors import InputError
from posjax.models.base import check_between
from posjax.protocols.domains import FLOATS
from posjax.tasks.examples import Examples
from posjax.tasks.lists.prefixes import ALL, PREFIX, Prefixes, prefixes_of
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Json, Params

_LISTS = 128
_ITEMS_TO_TELL_STEPS = 12
_ITEMS_TO_TELL_ROUNDINGS = 1024
_OPERANDS = DIAGONAL, ABOVE, X


class QuantileModel(TableModel, AnyLengthModel):
    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, LONGEST_LIST)

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        algorithm, lists = self.module.algorithm(params), inputs.astype(np.float32)
        if is_traced((lists, lengths)):
            return algorithm.module.run(lists, lengths)
        outputs = algorithm.on_rows(np.asarray(lists))
        if not self.spec.per_example:
            return outputs
        return outputs[np.arange(len(outputs)), -1 if lengths is None else lengths - 1]


class Quantiles(Family[ArraySpec, QuantileModel, QuantileAlgorithm]):
    """The family of running quantiles. `QuantileAlgorithm.stored` defines its `sizes` dict."""

    name = "quantiles"
    reads = ArraySpec
    algorithm_type = QuantileAlgorithm
    prove = staticmethod(prove_quantile)

    def stages(self, problem: SearchProblem) -> list[Stage]:
        spec = problem.task.spec
        if spec.num_symbols or spec.in_features or spec.answer_shape:
            return []
        over = scan_direction(problem)
        return [_SortedRow(problem, over)] if over == (ALL if spec.per_example else PREFIX) else []

    def model(self, sizes: Json, spec: ArraySpec) -> QuantileModel:
        return QuantileModel.of(_algorithm, sizes, spec)

    def read(
        self, model: QuantileModel, params: Params, inputs: ArrayLike | None
    ) -> QuantileAlgorithm:
        return model.module.algorithm(params)


def _algorithm(sizes: Json, params: Params, spec: ArraySpec) -> QuantileAlgorithm:
    algorithm = QuantileAlgorithm.from_stored(sizes, params, spec.per_example)
    return dataclasses.replace(algorithm, limits=spec.item_limits)


@dataclasses.dataclass(frozen=True)
class _SortedRow(Stage):
    problem: SearchProblem
    over: str

    name = "quantile"
    description = "a running quantile"
    uses_counterexamples = False

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        prefixes = prefixes_of(self.problem.task, evidence.train.rows(slice(_LISTS)), self.over)
        if (position := self._position(prefixes)) is None:
            return
        lists, targets, scored = (array[:, :_ITEMS_TO_TELL_STEPS] for array in prefixes)
        tolerance, per_example = 1e-5 * np.abs(lists).max(), self.problem.task.spec.per_example
        borders = list(itertools.product((-math.inf, math.inf), repeat=2))
        for ends, step in itertools.product(borders, _comparing_steps()):
            algorithm = QuantileAlgorithm(per_example, step, ends, position)  # type: ignore[arg-type]
            errors = np.abs(algorithm.outputs(lists.astype(float), FLOATS) - targets)
            if (errors[scored] <= tolerance).all():
                yield Candidate(Quantiles.name, *algorithm.stored())

    def _position(self, prefixes: Prefixes) -> positions.QuantilePosition | None:
        if not (bounds := positions.position_bounds(prefixes)):
            return None
        if position := next(positions.interpolating_positions(bounds), None):
            return position
        # No interpolated position fits, so try positions that are rounded to a whole index.
        # Identifying such a position needs a long list. On short lists, many rounding methods pick
        # the same items, and a low quantile is simply the minimum.
        with contextlib.suppress(InputError):  # The function may refuse a long list.
            return self._rounding_position() if self.problem.can_query else None
        return None

    def _rounding_position(self) -> positions.QuantilePosition | None:
        """Finds a rounded quantile position, by calling the task's function on one long list.

        The list is 0, 1, 2 and so on, so each answer equals its own position in sorted order.
        """
        task, n = self.problem.task, _ITEMS_TO_TELL_ROUNDINGS
        items = np.arange(n, dtype=np.float32)[None]
        half, whole = task.targets(items[:, : n // 2]), task.targets(items)
        if not 0 < whole.ravel()[-1] - half.ravel()[-1] < n // 2:
            # This is not a quantile. The position stays a fixed distance from one end of the sorted
            # list, as it does for the second largest item.
            return None
        prefixes = prefixes_of(task, Examples(items, whole, np.array([n])), self.over)
        bounds = positions.position_bounds(prefixes)
        return next(positions.rounding_positions(bounds), None) if bounds else None


def _comparing_steps() -> list[Expression]:
    """Lists every expression that min and max can build from the three operands, shortest first."""
    forms = [Form.of(factors) for factors in np.eye(len(_OPERANDS))]
    steps = {MaxMin.of(groups) for groups in _subsets(list(_subsets(forms)))}
    by_size = sorted(steps, key=lambda step: (sum(map(len, step.groups)), step.groups))
    return [step.expression(_OPERANDS) for step in by_size]


def _subsets(items: Sequence) -> Iterator[tuple]:
    """Yields the non-empty subsets."""
    for size in range(1, len(items) + 1):
        yield from itertools.combinations(items, size)
