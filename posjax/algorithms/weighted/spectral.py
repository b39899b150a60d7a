"""Spectral learning of a weighted automaton, from queries and counterexamples.

Let f be the task's function, and call a list of items a word. The Hankel matrix H[u, v] = f(u v)
has a row for each prefix u and a column for each suffix v. Its rank is the state size of the
smallest weighted automaton that computes f.

The learner picks as many independent rows and columns as that rank, and uses them as a basis. The
row of any word is then a linear combination of the basis rows, and the coefficients of that
combination are the automaton's state after the word. The matrix of item x is the linear map that
takes each row H[u, :] to H[u x, :].

The first rows and columns come from random words. Each counterexample adds one more row and one
more column, as in Angluin's L* algorithm.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from posjax.algorithms.probing.oracle import Oracle, OutOfQueries
from posjax.algorithms.probing.probes import Dictionary, Probes
from posjax.algorithms.probing.regression import sparse_fit
from posjax.algorithms.weighted.machine import ItemMatrices
from posjax.tasks.lists.prefixes import Prefixes
from posjax.tasks.specs import ArraySpec

# Limits on the size of the state. If the items are symbols, the limit is about `_PER_SYMBOL`
# entries for each symbol, clipped to the range `_MOST_ON_SYMBOLS`. For example, the position of the
# maximum needs three entries for each value that the maximum may have.
_MOST_ON_NUMBERS, _MOST_ON_SYMBOLS, _PER_SYMBOL = 10, (24, 40), 3
_LEAST_QUERIES, _QUERIES_PER_ENTRY = 12_000, 25
# The learner starts from a block of the Hankel matrix with random prefixes and suffixes. It tries
# these numbers of rows in turn, until the block has at least `_SPARE_ROWS` more rows than its rank.
_BLOCK_SIZES, _SPARE_ROWS = (8, 16, 28), 5
_COUNT_POWERS = (0, 1, 2)
# To see how one item affects the answer, that item is varied inside a short list. Each pair gives
# the numbers of fixed items before and after it. The numbers are small, because any fixed item
# might reset the state or freeze it, and so hide the varied item's effect.
_CONTEXTS = ((0, 0), (1, 0), (0, 1), (1, 2))
_FEW_LISTS, _MANY_LISTS = 128, 2048

# A list of items, each given by the index that `_Table` assigned to it.
_Word: TypeAlias = tuple[int, ...]


class _NoAutomaton(Exception):
    pass


def learn_weights(oracle: Oracle) -> ItemMatrices | None:
    """Returns a minimal automaton that gives the targets of the examples, or None.

    The result may divide its output by a power of the number of items, but that is tried only if
    the answer depends on the order of the items. Answers that ignore the order, such as a mean or a
    variance, are left to the family of running statistics, whose loops have less rounding error.
    """
    with contextlib.suppress(_NoAutomaton, OutOfQueries):
        return _SpectralLearner(oracle, (0,) if oracle.ignores_order() else _COUNT_POWERS).learned()
    return None


def most_queries(spec: ArraySpec) -> int:
    return max(_LEAST_QUERIES, _QUERIES_PER_ENTRY * _largest_state(spec) ** 2)


def _largest_state(spec: ArraySpec) -> int:
    if not spec.num_symbols:
        return _MOST_ON_NUMBERS
    return int(np.clip(_PER_SYMBOL * spec.num_symbols + 1, *_MOST_ON_SYMBOLS))


class _Table:
    """Gets entries of the Hankel matrix from the oracle, and caches them."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self._numbers: dict[tuple[float, ...], int] = {}
        self._answers: dict[_Word, list[float]] = {}

    def word(self, items: np.ndarray) -> _Word:
        numbers = self._numbers
        return tuple(numbers.setdefault(tuple(item), len(numbers)) for item in items.tolist())

    def items(self, words: ArrayLike) -> np.ndarray:
        return np.array(list(self._numbers))[np.asarray(words)]

    def block(self, prefixes: Sequence[_Word], suffixes: Sequence[_Word], power: int) -> np.ndarray:
        """Returns a block [prefixes, suffixes * outputs] of the Hankel matrix.

        Each answer is multiplied by `length ** power`, where `length` is that of the whole word.
        """
        words = [prefix + suffix for prefix in prefixes for suffix in suffixes]
        if new := [word for word in dict.fromkeys(words) if word not in self._answers]:
            lengths = np.array(list(map(len, new)))
            longest = lengths.max()
            padded = np.array([word + word[-1:] * (longest - len(word)) for word in new])
            answers = self._oracle(self.items(padded), lengths)
            self._answers |= zip(new, answers.tolist(), strict=True)
        counts = np.array(list(map(len, words)))[:, None]
        entries = np.array([self._answers[word] for word in words]) * counts**power
        return entries.reshape(len(prefixes), -1)


class _SpectralLearner:
    """Grows a basis of the Hankel matrix until the resulting automaton passes every test.

    `_prefixes` are the basis rows, which are linearly independent. Each of `_suffixes` gives one
    column per output, and `_columns` selects as many of those columns as there are basis rows.
    """

    def __init__(self, oracle: Oracle, powers: Sequence[int]) -> None:
        self._oracle, self._probes, self._table = oracle, Probes(oracle, _CONTEXTS), _Table(oracle)
        self._most = _largest_state(oracle.spec)
        self._outputs = oracle.spec.out_features or 1
        self._dictionaries = self._probes.dictionaries()
        self._dictionary = self._next_dictionary()
        prefixes: list[_Word] = []
        suffixes: list[_Word] = [()]
        for size in _BLOCK_SIZES:
            prefixes += self._random_words(size - len(prefixes), longest=size // 3 + 1)
            suffixes += self._random_words(size - len(suffixes), longest=size // 3 + 1)
            ranks = [self._rank(self._table.block(prefixes, suffixes, k)) for k in powers]
            if not self._most >= min(ranks) > size - _SPARE_ROWS:
                break
        self._power = powers[int(np.argmin(ranks))]
        self._choose_basis(prefixes, suffixes)

    def learned(self) -> ItemMatrices:
        tolerance = self._oracle.tolerance
        while True:
            weights = self._hypothesis()
            failures = (weights.shortest_failure(test, tolerance) for test in self._tests())
            if (failure := next((each for each in failures if each is not None), None)) is None:
                return weights
            size = len(self._prefixes)
            self._grow(failure, weights)
            # If the counterexample did not raise the rank, the state is large enough, so the
            # features must be wrong.
            if len(self._prefixes) <= size:
                self._dictionary = self._next_dictionary()

    def _tests(self) -> Iterator[Prefixes]:
        yield self._few_lists
        # Any function looks as if it had low rank when it is seen only on short lists. So also test
        # long lists, which are built by joining the basis prefixes and suffixes.
        if self._prefixes:
            words = [*self._prefixes, *filter(None, self._suffixes)]
            yield from self._oracle.with_runs([self._table.items(word) for word in words])
        yield from self._oracle.counterexamples
        yield self._many_lists

    @functools.cached_property
    def _few_lists(self) -> Prefixes:
        return self._oracle.training_prefixes(_FEW_LISTS)

    @functools.cached_property
    def _many_lists(self) -> Prefixes:
        return self._oracle.training_prefixes(_MANY_LISTS)

    def _random_words(self, count: int, longest: int) -> list[_Word]:
        rng, items = self._oracle.rng, self._probes.typical
        lengths = rng.integers(1, longest + 1, count)
        return [self._table.word(rng.choice(items, length)) for length in lengths]

    def _next_dictionary(self) -> Dictionary:
        if (dictionary := next(self._dictionaries, None)) is None:
            raise _NoAutomaton
        return dictionary

    def _rank(self, block: np.ndarray) -> int:
        if np.isnan(block).any():
            raise _NoAutomaton
        singular_values = np.linalg.svd(_balanced(block), compute_uv=False)
        return int((singular_values > self._oracle.tolerance * singular_values[0]).sum())

    def _choose_basis(self, prefixes: list[_Word], suffixes: list[_Word]) -> None:
        """Chooses a well-conditioned basis from these prefixes and suffixes, by pivoted QR."""
        block = self._table.block(prefixes, suffixes, self._power)
        if (rank := self._rank(block)) > self._most:
            raise _NoAutomaton
        block = _balanced(block)
        rows = scipy.linalg.qr(block.T, mode="r", pivoting=True)[1][:rank]
        columns = scipy.linalg.qr(block[rows], mode="r", pivoting=True)[1][:rank] if rank else rows
        of_suffix, of_output = np.divmod(columns, self._outputs)
        kept = sorted({0, *of_suffix.tolist()})  # The empty suffix gives the readout.
        self._prefixes, self._suffixes = [prefixes[at] for at in rows], [suffixes[a] for a in kept]
        self._columns = np.searchsorted(kept, of_suffix) * self._outputs + of_output
        if not rank:
            self._start_from_an_answer()

    def _start_from_an_answer(self) -> None:
        """Starts the basis from an example whose answer is not 0.

        This is needed when the answer for every random word was 0, which leaves the basis empty.
        """
        for lists, targets, scored in self._tests():
            if (places := np.argwhere((targets.any(axis=2) & scored).T)).size:
                at, row = places[0]
                word = self._table.word(lists[row, : at + 1])
                if self._table.block([word], [()], 0).any():
                    return self._choose_basis([word], [()])
        raise _NoAutomaton

    def _rows(self, words: Sequence[_Word]) -> np.ndarray:
        return self._table.block(words, self._suffixes, self._power)[:, self._columns]

    def _hypothesis(self) -> ItemMatrices:
        """Returns the automaton that the current basis implies.

        This appends each probe item to each basis prefix, and fits the resulting rows of the Hankel
        matrix as weighted sums of the item's features. If the current set of features does not fit,
        the next set is tried.
        """
        size, rows = len(self._prefixes), self._rows(self._prefixes)
        answers = self._table.block(self._prefixes, [()], self._power)
        while True:
            features, items = self._dictionary
            starts = [(), *self._prefixes]
            words = [(*start, item) for item in self._table.word(items) for start in starts]
            entries = self._rows(words).reshape(len(items), -1)
            if fit := sparse_fit(features, items, entries, self._oracle.tolerance):
                break
            self._dictionary = self._next_dictionary()
        reached = fit.coefficients.reshape(len(fit.features), size + 1, size)
        mixtures = np.linalg.solve(rows.T, reached.swapaxes(1, 2))
        return ItemMatrices(
            fit.features, mixtures[..., 0], mixtures[..., 1:], answers.T, self._power
        )

    def _grow(self, failure: np.ndarray, weights: ItemMatrices) -> None:
        """Extends the basis from a counterexample, as in Rivest and Schapire (1993).

        After i items of the counterexample `failure`, the automaton's state is the coefficients of
        a linear combination of the basis prefixes. Append the remaining items of `failure` to each
        of those prefixes, and combine the task's answers for them with the same coefficients. Call
        the result r(i).

        Then r(0) is the true answer for `failure`, and the last r(i) is the automaton's wrong
        answer, so r must change at some item. Take the item at which r changes most. Appending that
        item to each basis prefix gives the new prefixes, and the items after it are the new suffix.
        """
        word = self._table.word(failure)
        rests = [word[at:] for at in range(1, len(word) + 1)]
        mixtures = weights.states(failure[None])[0]
        block = self._table.block(self._prefixes, rests, self._power)
        answers = np.einsum("ip,pio->io", mixtures, block.reshape(len(block), len(word), -1))
        changes = np.diff(answers, axis=0, prepend=self._table.block([word], [()], self._power))
        at = int(np.abs(np.nan_to_num(changes)).max(axis=1).argmax())
        extended = [(*start, word[at]) for start in [(), *self._prefixes]]
        self._choose_basis([*self._prefixes, *extended], [*self._suffixes, rests[at]])


def _balanced(block: np.ndarray) -> np.ndarray:
    """Scales down large rows and columns, so that they do not dominate the rank.

    Tiny rows and columns are not scaled up to match, as they may be only rounding error.
    """
    for axis in 0, 1:
        sizes = np.abs(block).max(axis=axis, keepdims=True)
        block = block / np.maximum(sizes, 1e-3 * np.median(sizes) + 1e-6 * sizes.max() + 1e-300)
    return block
