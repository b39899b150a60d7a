"""The family of running statistics, such as a mean, a variance or a correlation."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.probing.oracle import Oracle, as_vectors
from posjax.algorithms.probing.probes import can_probe
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.loop import Loop, Maps
from posjax.algorithms.scans.model import scan_direction
from posjax.algorithms.snapping import as_simple_floats
from posjax.algorithms.statistics import learn
from posjax.algorithms.statistics.formulas import Formula
from posjax.algorithms.statistics.summaries import (
    Moments,
    ShiftedMoments,
    Summary,
    Sums,
    summary_from_json,
)
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params

_LOGGED_LISTS = 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunningStatistic(ScanAlgorithm):
    """A running statistic, such as a mean or a variance, as an extracted algorithm.

    The state is a `summary` of the items so far, such as their count and their sum. Each output is
    computed from the summary by one of the `formulas`.
    """

    summary: Summary | ShiftedMoments
    formulas: Sequence[Formula]
    spec: ArraySpec

    def describe(self) -> Loop:
        summary = self.summary

        def as_vector(x: Any) -> Sequence[Any]:
            return x if self.spec.in_features else [x]

        def output(state: Sequence[Any]) -> list[Any]:
            numbers = summary.unshifted(state) if isinstance(summary, ShiftedMoments) else state
            return [formula.of(numbers) for formula in self.formulas]

        maps = Maps(
            element=lambda x: summary.of_item(as_vector(x)),
            merge=summary.merged,
            apply=lambda later, state: summary.merged(state, later),
            names=[f"block_{name}" for name in summary.names],
        )
        return Loop(
            start=(0,) * len(summary.names),
            step=lambda state, x: summary.with_item(state, as_vector(x)),
            output=output,
            num_symbols=self.spec.num_symbols,
            in_features=self.spec.in_features,
            names=summary.names,
            # Plain sums need no `maps`, since their parallel scan is derived from the step.
            maps=None if isinstance(summary, Sums) else maps,
        )


class Statistics(ScanFamily[RunningStatistic]):
    """The family of running statistics.

    A candidate's `sizes` hold its `summary`, the direction of the scan (`over`), and everything
    about its `formulas` except their coefficients. The coefficients are the candidate's parameters.
    """

    name = "statistics"
    algorithm_type = RunningStatistic

    def stages(self, problem: SearchProblem) -> list[Stage]:
        over = scan_direction(problem)
        return [_FormulaFitting(problem, over)] if over and can_probe(problem.task.spec) else []

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        forms = enumerate(sizes["formulas"])
        return {f"coefficients_{at}": (2, len(form["powers"])) for at, form in forms}

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> RunningStatistic:
        formulas = [
            Formula(
                **form | {"powers": np.array(form["powers"])},
                coefficients=as_simple_floats(params[f"coefficients_{at}"]),
            )
            for at, form in enumerate(sizes["formulas"])
        ]
        summary = summary_from_json(sizes["summary"])
        fields = self.common_fields(sizes, spec)
        return RunningStatistic(**fields, summary=summary, formulas=formulas, spec=spec)


@dataclasses.dataclass(frozen=True)
class _FormulaFitting(Stage):
    problem: SearchProblem
    over: str

    name = "statistic"
    description = "a formula in sums or moments of the items"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        task = self.problem.task
        if self.problem.can_query:
            found = learn.learn_from_queries(Oracle(task, self.over, evidence, learn.MOST_QUERIES))
        else:
            logs = as_vectors(task, evidence.train.rows(slice(_LOGGED_LISTS)), self.over)
            found = learn.learn_from_logs(logs, np.random.default_rng(evidence.seed))
        # Use only the first statistic that is found. Later feature sets include the earlier ones,
        # so they would only find the same statistic again.
        if statistic := next(found, None):
            summary, formulas = statistic
            yield _candidate(summary, formulas, self.over)
            if isinstance(summary, Moments):
                yield _candidate(ShiftedMoments(summary), formulas, self.over)


def _candidate(
    summary: Summary | ShiftedMoments, formulas: Sequence[Formula], over: str
) -> Candidate:
    forms, params = [], {}
    for at, formula in enumerate(formulas):
        forms.append(formula._asdict() | {"powers": formula.powers.tolist()})
        params[f"coefficients_{at}"] = np.float32(forms[-1].pop("coefficients"))
    sizes = {"summary": summary.as_json(), "formulas": forms, "over": over}
    return Candidate(Statistics.name, sizes, params)
