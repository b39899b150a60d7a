"""The family of weighted automata, and the stages that learn them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.probing.features import features_as_json, features_from_json, weighted_sum
from posjax.algorithms.probing.oracle import Oracle, as_vectors
from posjax.algorithms.probing.probes import can_probe
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.loop import Loop, default_names
from posjax.algorithms.scans.model import scan_direction
from posjax.algorithms.snapping import as_simple_floats
from posjax.algorithms.weighted.autoregression import regressed_weights
from posjax.algorithms.weighted.basis import simplest_form, start_of
from posjax.algorithms.weighted.machine import ItemMatrices
from posjax.algorithms.weighted.spectral import learn_weights, most_queries
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params

_LOGGED_LISTS = 512


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WeightedAutomaton(ScanAlgorithm):
    """A weighted automaton as an extracted algorithm.

    Entry 0 of the automaton's state vector is always the constant 1, so the loop does not store it.
    """

    weights: ItemMatrices
    spec: ArraySpec

    def describe(self) -> Loop:
        """Returns the automaton as a `Loop`.

        The loop's state also counts the items, since the answer may be divided by a power of that
        count.
        """
        _, first, step, readout, count_power = self.weights

        def advance(state: Sequence[Any], x: Any) -> list[Any]:
            *registers, count = state
            rows = ([self._entry(entry, x) for entry in row.T] for row in step.swapaxes(0, 1)[1:])
            return [*(_affine(row, registers) for row in rows), count + 1]

        def output(state: Sequence[Any]) -> list[Any]:
            *registers, count = state
            answers = [_affine(row, registers) for row in readout.tolist()]
            for _ in range(count_power):
                answers = [answer / count for answer in answers]
            return answers

        def after_the_first(x: Any) -> list[Any]:
            return [*(self._entry(entry, x) for entry in first.T[1:]), 1]

        start = start_of(self.weights)
        return Loop(
            start=None if start is None else (*start[1:].tolist(), 0),
            first=after_the_first if start is None else None,
            step=advance,
            output=output,
            num_symbols=self.spec.num_symbols,
            in_features=self.spec.in_features,
            names=(*default_names(first.shape[1] - 1), "count"),
        )

    def _entry(self, by_feature: np.ndarray, x: Any) -> Any:
        item = x if self.spec.in_features else [x]
        return weighted_sum(by_feature.tolist(), self.weights.features, item)


def _affine(row: Sequence[Any], registers: Sequence[Any]) -> Any:
    constant, *factors = row
    return sum(factor * each for factor, each in zip(factors, registers, strict=True)) + constant


class WeightedAutomata(ScanFamily[WeightedAutomaton]):
    """The family of weighted automata.

    A candidate's `sizes` hold the `features` and `count_power` of its `ItemMatrices`, the `size` of
    its state, and the direction of the scan (`over`).
    """

    name = "weighted"
    algorithm_type = WeightedAutomaton

    def stages(self, problem: SearchProblem) -> list[Stage]:
        if not (can_probe(problem.task.spec) and (over := scan_direction(problem))):
            return []
        return [(_Spectral if problem.can_query else _Autoregression)(problem.task, over)]

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        features, size = len(sizes["features"]), sizes["size"]
        readout = spec.out_features or 1, size
        return {"first": (features, size), "step": (features, size, size), "readout": readout}

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> WeightedAutomaton:
        weights = ItemMatrices(
            features=features_from_json(sizes["features"]),
            count_power=sizes["count_power"],
            **{name: as_simple_floats(array) for name, array in params.items()},
        )
        return WeightedAutomaton(**self.common_fields(sizes, spec), weights=weights, spec=spec)


@dataclasses.dataclass(frozen=True)
class _Spectral(Stage):
    task: ListTask
    over: str

    name = "weighted"
    description = "a weighted automaton"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        oracle = Oracle(self.task, self.over, evidence, most_queries(self.task.spec))
        if (learned := learn_weights(oracle)) is None:
            return
        if weights := simplest_form(learned, np.concatenate(oracle.drawn), oracle.tolerance):
            yield _candidate(weights, self.over)


@dataclasses.dataclass(frozen=True)
class _Autoregression(Stage):
    task: ListTask
    over: str

    name = "autoregression"
    description = "a recurrence whose factors depend on the item"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        logs = as_vectors(self.task, evidence.train.rows(slice(_LOGGED_LISTS)), self.over)
        if weights := regressed_weights(logs, self.task.spec.num_symbols):
            yield _candidate(weights, self.over)


def _candidate(weights: ItemMatrices, over: str) -> Candidate:
    sizes = {
        "features": features_as_json(weights.features),
        "size": weights.first.shape[1],
        "count_power": weights.count_power,
        "over": over,
    }
    params = {name: np.float32(getattr(weights, name)) for name in ("first", "step", "readout")}
    return Candidate(WeightedAutomata.name, sizes, params)
