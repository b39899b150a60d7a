"""The family of dynamic programs on two sequences, and the one stage that learns them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.family import Candidate, Evidence, Family, SearchProblem, Stage
from posjax.algorithms.tables.model import TableModel
from posjax.algorithms.tables.pairs.algorithm import TableAlgorithm
from posjax.algorithms.tables.pairs.learning.learn import fit_table, with_answer
from posjax.algorithms.tables.pairs.learning.limits import needed_limits
from posjax.algorithms.tables.pairs.learning.observing import (
    Observed,
    common_tails,
    observe,
    random_grids,
)
from posjax.algorithms.tables.pairs.proof import prove_on_pairs
from posjax.algorithms.tables.pairs.table import MAIN, REGIONS, PairTable, TableRegister
from posjax.algorithms.tables.rules import constant_rule
from posjax.config.fields import Settings
from posjax.errors import InputError
from posjax.tasks.examples import TRAIN
from posjax.tasks.pairs.reading import SequencePairs, check_sequence_length, read_sequence_pairs
from posjax.tasks.pairs.spec import SequencePairSpec, unpacked_pair
from posjax.tasks.pairs.task import SequencePairTask
from posjax.tasks.specs import Query
from posjax.types import Array, Json, Params

# The lengths of the sequences to learn from, as multiples of the training length. Some moves, such
# as opening a costly gap, are optimal only on long sequences, so only the longer length reveals
# them.
_STRETCHES = (1, 3)
_NOTHING_FOUND = "the search found no table that gives this function's answers"


class PairTableModel(TableModel):
    spec: SequencePairSpec

    def algorithm(self, params: Params) -> TableAlgorithm:
        if self.architecture is not None and self.architecture["sizes"].get("is_placeholder"):
            raise InputError(_NOTHING_FOUND)
        return self.module.algorithm(params)

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_sequence_length(length)

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        alphabet = self.algorithm(params).table.alphabet
        return read_sequence_pairs(*unpacked_pair(given, lengths), alphabet)

    def predict(self, params: Params, inputs: SequencePairs, lengths: Array = None) -> Array:
        return self.module.algorithm(params).answers(inputs)

    def vetted(self, params: Params, inputs: SequencePairs, outputs: Array) -> Array:
        """Returns the outputs unchecked, because infinity is a valid answer here.

        For example, time warping an empty sequence onto a nonempty one costs infinity.
        """
        return outputs


class PairTables(Family[SequencePairSpec, PairTableModel, TableAlgorithm]):
    """The family of tables on two sequences. `PairTable.stored` defines its `sizes` dict."""

    name = "tables"
    reads = SequencePairSpec
    algorithm_type = TableAlgorithm
    prove = staticmethod(prove_on_pairs)

    def stages(self, problem: SearchProblem) -> list[Stage]:
        return [_PrefixRegression()]

    def model(self, sizes: Json, spec: SequencePairSpec) -> PairTableModel:
        return PairTableModel.of(_algorithm, sizes, spec)

    def read(
        self, model: PairTableModel, params: Params, inputs: ArrayLike | None
    ) -> TableAlgorithm:
        return model.algorithm(params)

    def untrained_sizes(self, settings: Settings, spec: SequencePairSpec) -> Json:
        zeros = TableRegister(MAIN, *(constant_rule(0) for _ in REGIONS))
        return PairTable(spec.num_symbols, (zeros,)).stored()[0] | {"is_placeholder": True}


def _algorithm(sizes: Json, params: Params, spec: SequencePairSpec) -> TableAlgorithm:
    return TableAlgorithm(PairTable.from_stored(sizes, params, spec.num_symbols))


class _PrefixRegression(Stage):
    name = "table"
    description = "a table in which a cell reads its three neighbours"
    uses_counterexamples = False

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Yields a table fitted at the training length, and then one fitted on longer sequences.

        This is a generator, so the second fit runs only if the caller rejects the first table. If
        no table fits at the training length, it yields nothing.
        """
        task = evidence.task
        assert isinstance(task, SequencePairTask)
        for stretch in _STRETCHES:
            rng = task.split_plan(evidence.seed).rng(TRAIN, stretch, "prefixes")
            if (table := _fitted_table(task, rng, stretch * task.settings.n)) is None:
                return
            limits = needed_limits(TableAlgorithm(table), task, rng)
            yield Candidate(PairTables.name, *dataclasses.replace(table, limits=limits).stored())


def _fitted_table(task: SequencePairTask, rng: np.random.Generator, n: int) -> PairTable | None:
    grids = random_grids(task, rng, n)
    answers = [observe(task, grid) for grid in grids]

    def guesses_of_cells() -> Iterator[list[Observed]]:
        yield answers
        if not task.num_symbols:
            yield [each._replace(cells=each.cells**2) for each in answers]
        # The answers may not be the table's cells. Appending a common tail to both sequences can
        # reveal the cells (see `learning/observing.py`), but the function may refuse such input.
        with contextlib.suppress(InputError):
            for tail in common_tails(task, rng, n):
                yield [observe(task, grid, tail) for grid in grids]

    for cells in guesses_of_cells():
        if (table := fit_table(cells, task.num_symbols)) and (table := with_answer(table, answers)):
            return table
    return None
