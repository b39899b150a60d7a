"""The family for tasks whose items take only a few distinct values.

It treats each value as a symbol, and lets the other families learn an algorithm on those symbols.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.alphabets.algorithm import AlphabetScan
from posjax.algorithms.alphabets.alphabet import UNKNOWN, CodedTask, ItemAlphabet, find_alphabet
from posjax.algorithms.family import Candidate, Evidence, SearchProblem, Stage
from posjax.algorithms.proving.specifications import specification_of
from posjax.algorithms.proving.verdicts import Budget, Verdict
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.scans.model import ScanModel
from posjax.algorithms.symbolic.fold import Fold
from posjax.errors import InputError
from posjax.tasks.examples import Splits
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import ArraySpec, Query
from posjax.types import Array, Json, Params

# At most this many gradient-descent stages are tried, the cheapest first, so that a failing search
# still ends soon.
_MOST_DESCENTS = 2
# Stages with a higher rank run later. This is added to each stage's rank, so that the stages on
# symbols run after gradient descent on the numbers themselves. An algorithm on numbers is
# preferred, because it accepts any value.
_RANK = 2


class AlphabetModel(ScanModel):
    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        query = super().read(params, given, lengths)
        if not is_traced((query.inputs, query.lengths)):
            _alphabet_of(self.module.sizes).known_symbols(query.inputs, query.lengths)
        return query

    def refuses(self, inputs: Array) -> bool:
        return bool((_alphabet_of(self.module.sizes).symbols(inputs) == UNKNOWN).any())


class Alphabets(ScanFamily[AlphabetScan]):
    """The family of algorithms that convert each item to a symbol, and then run a scan.

    An `ItemAlphabet` does the conversion. The scan on the symbols comes from another family.

    A candidate's `sizes` hold the `alphabet`, the direction of the scan (`over`), and the name
    (`family`) and `sizes` of the wrapped candidate.
    """

    name = "alphabets"
    algorithm_type = AlphabetScan

    def __init__(self, families: Sequence[ScanFamily]) -> None:
        self._families = {family.name: family for family in families}

    def stages(self, problem: SearchProblem) -> list[Stage]:
        task = problem.task
        if task.spec.num_symbols or not problem.can_query or not (alphabet := find_alphabet(task)):
            return []
        coded = dataclasses.replace(problem, task=CodedTask.of(task, alphabet), start=None)
        stages = [stage for family in self._families.values() for stage in family.stages(coded)]
        descents = itertools.islice((stage for stage in stages if stage.descent), _MOST_DESCENTS)
        tried = [*(stage for stage in stages if not stage.descent), *descents]
        return [_OnSymbols(stage, coded.task) for stage in tried]

    def model(self, sizes: Json, spec: ArraySpec) -> ScanModel:
        model = super().model(sizes, spec)
        return AlphabetModel(model.module, model.spec, model.footprint)

    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        if spec.num_symbols or spec.in_features != _alphabet_of(sizes).in_features:
            raise InputError("this model's alphabet has another kind of item than the task")
        return self._families[sizes["family"]].shapes(sizes["sizes"], _coded_spec(sizes, spec))

    def is_sure(self, sizes: Json) -> bool:
        return self._families[sizes["family"]].is_sure(sizes["sizes"])

    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> AlphabetScan:
        family = self._families[sizes["family"]]
        return AlphabetScan(
            **self.common_fields(sizes, spec),
            alphabet=_alphabet_of(sizes),
            on_symbols=family.algorithm(sizes["sizes"], params, _coded_spec(sizes, spec)),
        )

    def read(self, model: ScanModel, params: Params, inputs: ArrayLike | None) -> AlphabetScan:
        if not self.is_sure(model.module.sizes):
            raise InputError("its recurrence would not snap to weights that are exact")
        return super().read(model, params, inputs)

    def prove(self, algorithm: AlphabetScan, task: object, budget: Budget) -> Verdict:
        """Proves or refutes the algorithm on lists of its alphabet's items.

        Any range of items that `budget.limits` asks for is ignored.
        """
        alphabet, inner = algorithm.alphabet, algorithm.on_symbols
        family = next(f for f in self._families.values() if isinstance(inner, f.algorithm_type))
        verdict = family.prove(inner, _on_symbols(task, alphabet), budget._replace(limits=None))
        text = (
            f"{verdict.text}\nHere the symbols from 0 stand for {alphabet}. It refuses any other."
        )
        if verdict.counterexample is None:
            return dataclasses.replace(verdict, text=text)
        failing = alphabet.items[verdict.counterexample.astype(int)]
        return dataclasses.replace(verdict, text=text, counterexample=failing)


class _OnSymbols(Stage):
    """Runs another family's stage on examples whose items have been converted to symbols."""

    reserves_steps = False
    summary = "such loops again, with each distinct item as a symbol"

    def __init__(self, stage: Stage, task: CodedTask) -> None:
        self._stage, self._task = stage, task
        self.name = f"{stage.name}_on_symbols"
        self.description = f"{stage.description}, with the items as symbols"
        self.uses_counterexamples = stage.uses_counterexamples
        if stage.descent:
            self.descent = dataclasses.replace(stage.descent, name=self.name, recode=self._coded)

    @property
    def rank(self) -> int:
        return _RANK + self._stage.rank

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        return self._stage.initial_params(key, best)

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        alphabet = self._task.alphabet
        known = [alphabet.coded(each) for each in evidence.counterexamples]
        coded = Evidence(
            evidence.seed,
            alphabet.coded(evidence.train),
            alphabet.coded(evidence.validation),
            self._task,
            tuple(each for each in known if len(each.inputs)),
        )
        for family, sizes, params in self._stage.candidates(coded, restarts):
            outer = {"alphabet": alphabet.as_json(), "family": family, "over": sizes["over"]}
            yield Candidate(Alphabets.name, outer | {"sizes": sizes}, params)

    def _coded(self, splits: Splits) -> Splits:
        """Converts the items of the training and validation splits to symbols.

        The number of examples must not change, so a list with an unknown item cannot be dropped.
        That item becomes symbol 0 instead.
        """
        train, validation = (
            examples._replace(inputs=self._task.alphabet.symbols(examples.inputs).clip(0))
            for examples in splits[:2]
        )
        return Splits(train, validation, {}, {})


def _alphabet_of(sizes: Json) -> ItemAlphabet:
    return ItemAlphabet(np.array(sizes["alphabet"]))


def _coded_spec(sizes: Json, spec: ArraySpec) -> ArraySpec:
    symbols = len(sizes["alphabet"])
    return dataclasses.replace(spec, num_symbols=symbols, in_features=None, item_limits=None)


def _on_symbols(task: object, alphabet: ItemAlphabet) -> Any:
    """Returns the task restated on symbols: as a `Fold` if possible, or else as a function."""
    function: Any = getattr(task, "function", task)
    meaning = specification_of(function)
    if isinstance(meaning, Fold) and meaning.in_features == alphabet.in_features:
        return meaning.on_alphabet(alphabet.as_json())
    return lambda symbols: function(alphabet.items[symbols.astype(int)])
