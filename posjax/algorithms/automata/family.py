"""The family of finite automata."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from posjax.algorithms.automata.algorithm import Automaton
from posjax.algorithms.automata.queries import learn_automaton
from posjax.algorithms.automata.state_merging import Machine, fit_automaton
from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.model import count_outputs
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.model import scan_direction
from posjax.algorithms.snapping import as_simple_floats
from posjax.errors import InputError
from posjax.layers.looped.scans import AutomatonScan
from posjax.tasks.lists.prefixes import prefixes_of
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params

_CHECKED_STRINGS = 2000  # How many training strings an automaton is checked against.


class Automata(ScanFamily[Automaton]):
    """The family of finite automata.

    A candidate's `sizes` has two keys: "states", the number of states, and "over", which is
    "prefix", "suffix" or "all", as for a `Fold`.
    """

    name = "automata"
    algorithm_type = Automaton

    def stages(self, problem: SearchProblem) -> list[Stage]:
        over = scan_direction(problem)
        if not (over and problem.task.spec.num_symbols):
            return []
        return [_AutomatonLearning(problem.task, over, problem.can_query)]

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        if not spec.num_symbols:
            raise InputError("a finite automaton reads symbols, and this task has numbers")
        states = sizes["states"]
        return {"transitions": (states, spec.num_symbols), "outputs": (states, count_outputs(spec))}

    def layer(self, sizes: Json, spec: ArraySpec) -> AutomatonScan:
        states, symbols = self.shapes(sizes, spec)["transitions"]
        return AutomatonScan(states, symbols, count_outputs(spec), parent=None)

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> Automaton:
        outputs = params["outputs"]
        return Automaton(
            **self.common_fields(sizes, spec),
            transitions=params["transitions"].astype(int),
            answers=outputs.argmax(axis=1)[:, None]
            if spec.num_classes
            else as_simple_floats(outputs),
        )


@dataclasses.dataclass(frozen=True)
class _AutomatonLearning(Stage):
    task: ListTask
    over: str
    can_query: bool

    name = "automaton"
    description = "a finite automaton"

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        spec = self.task.spec
        if table := self._machine(evidence):
            transitions, outputs = table
            if spec.num_classes:
                outputs = outputs[:, None] == np.arange(spec.num_classes)
            params = {
                "transitions": np.float32(transitions),
                "outputs": np.float32(outputs.reshape(len(outputs), -1)),
            }
            yield Candidate(Automata.name, {"states": len(outputs), "over": self.over}, params)

    def _machine(self, evidence: Evidence) -> Machine | None:
        """Learns an automaton by querying the task's function on chosen strings.

        If the task has no function, or the function raises an error, it falls back on state merging
        over the training examples.
        """
        if self.can_query:
            known = evidence.train.rows(slice(_CHECKED_STRINGS)), *evidence.counterexamples
            with contextlib.suppress(InputError):
                samples = [prefixes_of(self.task, examples, self.over) for examples in known]
                return learn_automaton(self.task, self.over, samples)
        assert self.task.spec.num_symbols is not None
        prefixes = prefixes_of(self.task, evidence.train, self.over)
        return fit_automaton(prefixes, self.task.spec.num_symbols)
