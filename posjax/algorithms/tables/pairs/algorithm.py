"""`TableAlgorithm`, which runs a learned dynamic program on two sequences."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.tables import running
from posjax.algorithms.tables.diagram import table_figure
from posjax.algorithms.tables.pairs.alignment import Column, optimal_alignment
from posjax.algorithms.tables.pairs.protocol import table_protocol
from posjax.algorithms.tables.pairs.table import INNER, OFFSETS, PairTable, read_from
from posjax.algorithms.tables.pairs.writing import cell_names, module_text, pseudocode
from posjax.errors import InputError
from posjax.limits import check_count, check_size
from posjax.protocols.protocol import Protocol
from posjax.tasks.numbers import is_traced
from posjax.tasks.pairs.reading import SequencePairs, read_sequence_pairs
from posjax.types import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ALIGNED_CELLS = 25_000_000
_LARGEST_PROTOCOL, _DRAWN_ITEMS = 128, 5
# The most pairs that run together. One row from each of their tables then roughly fits in a core's
# cache.
_PAIRS_AT_ONCE = 1024
# A batch is split into groups of similar lengths only if padding the whole batch would multiply its
# number of cells by more than this factor. Uniformly distributed lengths give a factor of 4, and
# such a batch is left whole because each group would need its own compilation.
_TOLERATED_PADDING = 6
_WHOLE_IN_FLOAT32 = 2**24
# If all items are smaller than this, their squares can be summed along any path through the table
# without overflowing float32.
_SAFE_IN_FLOAT32 = 1e15


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableAlgorithm(Algorithm):
    """A dynamic program on two sequences."""

    table: PairTable

    def __call__(self, a: Any, b: Any = None, lengths: Any = None) -> Array:
        """Computes the answer for two sequences, or for batches whose leading axes broadcast.

        A batch is an array, or a list of strings or sequences of any lengths. If it is padded,
        give `lengths=(a_lengths, b_lengths)`. The algorithm also runs under `jit`, `vmap` and
        `grad`, where a bad item gives NaN in place of an error.
        """
        if b is None:
            raise InputError("this algorithm takes two sequences, as in algorithm(a, b)")
        query = read_sequence_pairs(a, b, lengths, self.table.alphabet)
        answers = self.answers(query.inputs).reshape(query.shape)
        is_jax = isinstance(a, jax.Array) or isinstance(b, jax.Array)
        return jnp.asarray(answers) if is_jax else answers[()]

    def answers(self, pairs: SequencePairs) -> Array:
        """Computes the answers, of shape [count], for pairs from `read_sequence_pairs`."""
        if is_traced(pairs):
            return self.module.run(*pairs)
        dtype: np.dtype
        if self.table.num_symbols:
            dtype, needs_float64 = np.dtype(float), not self._is_exact_in_float32(pairs)
        else:
            is_single = all(side.dtype == np.float32 for side in pairs[:2])
            largest = max(np.abs(side).max(initial=0) for side in pairs[:2])
            needs_float64 = not (is_single and largest < _SAFE_IN_FLOAT32)
            dtype = np.dtype(float if needs_float64 else np.float32)
            pairs = pairs._replace(a=pairs.a.astype(dtype), b=pairs.b.astype(dtype))
        answers = np.zeros(len(pairs.a), dtype)
        with running.concretely(needs_float64):
            for rows in _batches_by_size(pairs):
                batch = _padded(SequencePairs(*(array[rows] for array in pairs)))
                answers[rows] = np.asarray(self.module.run(*batch))[: len(rows)]
        return answers

    def alignment(self, a: Any, b: Any) -> list[Column]:
        """Returns an optimal alignment of a and b, as a list of index pairs (i, j).

        Each entry aligns a[i] with b[j]. If an item is aligned with a gap, the other index is None.
        A time-warping path has no gaps, and repeats indices instead. A local alignment covers only
        the parts of a and b that were aligned.
        """
        query = read_sequence_pairs(a, b, None, self.table.alphabet)
        if query.shape or is_traced(query.inputs):
            raise InputError("an alignment needs one pair of sequences, outside jit and vmap")
        a, b = query.inputs.pair(0)
        check_size(len(a) * len(b), "cells for an alignment", MOST_ALIGNED_CELLS)
        return optimal_alignment(self.table, a, b)

    def source(self) -> str:
        """Returns the text of a module that imports only JAX and defines `run(a, b)`."""
        return module_text(self.table)

    def protocol(self, n: int) -> Protocol:
        """Returns the algorithm as a protocol for two sequences of n items each.

        The last machine's output is the answer.
        """
        return table_protocol(self.table, check_count("n", n, _LARGEST_PROTOCOL))

    def diagram(self, task_name: str) -> "Figure":
        names, read = cell_names(self.table, INNER), self.table.variables(INNER)
        reads = {}
        for neighbour, offset in OFFSETS.items():
            variables = [read_from(name, neighbour) for name in self.table.names]
            if used := [names[variable] for variable in variables if variable in read]:
                reads[", ".join(used)] = offset
        is_inner = np.pad(np.ones((_DRAWN_ITEMS, _DRAWN_ITEMS), bool), (1, 0))
        title = f"{task_name}: the cells that each cell reads"
        return table_figure(is_inner, reads, ("i, along a", "j, along b"), title)

    def __str__(self) -> str:
        return pseudocode(self.table)

    def _is_exact_in_float32(self, pairs: SequencePairs) -> bool:
        """Returns whether every cell is sure to be an integer that float32 holds exactly.

        If so, the table can be filled in float32, which is faster than float64.
        """
        steps = pairs.a.shape[1] + pairs.b.shape[1] + 1
        return self.table.largest_whole_step * steps < _WHOLE_IN_FLOAT32


def _batches_by_size(pairs: SequencePairs) -> Iterator[np.ndarray]:
    """Yields the indices of groups of pairs that have similar lengths.

    Each group is padded separately, so one long pair does not force long padding on all the others.
    """
    classes = running.size_class(np.stack([pairs.a_length, pairs.b_length], axis=1))
    padded = len(classes) * float(pairs.a.shape[1]) * pairs.b.shape[1]
    needed = (pairs.a_length.astype(float) * pairs.b_length).sum()
    if running.is_little_work(padded) or padded <= _TOLERATED_PADDING * needed:
        classes[:] = 0
    for size in np.unique(classes, axis=0):
        rows = np.flatnonzero((classes == size).all(axis=1))
        yield from running.in_batches_of(_PAIRS_AT_ONCE, rows)


def _padded(pairs: SequencePairs) -> SequencePairs:
    count, m, n = running.padded_shape(len(pairs.a), pairs.a_length.max(), pairs.b_length.max())
    lengths = (running.resized(each, count) for each in (pairs.a_length, pairs.b_length))
    a, b = running.resized(pairs.a, count, m), running.resized(pairs.b, count, n)
    return SequencePairs(a, b, *lengths)
