"""Learns a running statistic, such as a mean or a variance.

The result says which summary of the list to keep (see `summaries`), and gives a formula that
computes each output from that summary.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from posjax.algorithms.probing.features import (
    exponents,
    highest_degree,
    monomials,
)
from posjax.algorithms.probing.oracle import SINGLE_TOLERANCE, Oracle, OutOfQueries
from posjax.algorithms.probing.probes import Probes
from posjax.algorithms.probing.regression import simplified
from posjax.algorithms.statistics.formulas import LINKS, PLAIN, ROOT, Formula, fit_formula
from posjax.algorithms.statistics.summaries import Moments, Summary, Sums
from posjax.tasks.lists.prefixes import Prefixes

MOST_QUERIES = 12_000
_MOST_MONOMIALS, _HIGHEST_DEGREE, _WIDEST_MOMENTS = 130, 5, 4
_SHORTEST_FITTED, _LONGEST_FITTED = 5, 16  # Shorter lists are often special cases.
_CONTEXTS = ((4, 0), (5, 0), (6, 0))
_LISTS_FOR_MOMENTS, _LISTS_PER_FEATURE, _SPECIAL_LISTS = 600, 8, 40


class Statistic(NamedTuple):
    summary: Summary
    formulas: list[Formula]


class AnsweredLists(NamedTuple):
    """Padded `lists` [count, n, width], with the task's `answers` [count, outputs] for them."""

    lists: np.ndarray
    lengths: np.ndarray
    answers: np.ndarray

    def summarised(self, summary: Summary) -> np.ndarray:
        with np.errstate(all="ignore"):
            is_item = np.arange(self.lists.shape[1]) < self.lengths[:, None]
            return summary.of_lists(self.lists, is_item)

    def rows(self, chosen: np.ndarray) -> "AnsweredLists":
        return AnsweredLists(*(part[chosen] for part in self))


def learn_from_queries(oracle: Oracle) -> Iterator[Statistic]:
    with contextlib.suppress(OutOfQueries):
        if oracle.ignores_order():
            yield from _FormulaSearch(oracle).statistics()


def learn_from_logs(prefixes: Prefixes, rng: np.random.Generator) -> Iterator[Statistic]:
    """Learns from stored examples, when there is no function to query.

    Stored targets are rounded to float32, which is precise enough to identify only formulas of low
    degree.
    """
    lists, targets, scored = prefixes
    rows, ends = rng.permutation(np.argwhere(scored))[:_LISTS_FOR_MOMENTS].T
    sample, width = AnsweredLists(lists[rows], ends + 1, targets[rows, ends]), lists.shape[-1]
    long, short = (sample.rows((sample.lengths > 2) == is_long) for is_long in (True, False))
    if width <= _WIDEST_MOMENTS and len(long.lists):
        for summary, degree in (Sums.of_each(monomials(width, 2)), 1), (Moments(width, 2), 2):
            powers = np.array(exponents(len(summary.names), degree))
            yield from _fitted(summary, powers, (PLAIN, ROOT), long, short, SINGLE_TOLERANCE)


class _FormulaSearch:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._rng, self._probes = oracle, oracle.rng, Probes(oracle, _CONTEXTS)
        self._width, self._tolerance = oracle.drawn.shape[-1], oracle.tolerance
        self._special = self._short_and_constant_lists()

    def statistics(self) -> Iterator[Statistic]:
        """Yields the statistics that fit the task, the preferred kinds first.

        First come ratios of two sums, such as a mean. Next come formulas in the central moments.
        Last come formulas of higher degree in sums, which lose more precision than moments do.
        """
        few_sums = []
        for features, items in self._probes.dictionaries():
            sums = Sums.of_each(features)
            sample = self._sample(items, _LISTS_PER_FEATURE * (len(features) + 4))
            yield from self._fitted(sums, 1, list(LINKS), sample)
            if highest_degree(len(features), _MOST_MONOMIALS, 2) == 2:
                few_sums.append((sums, items))
        is_smooth = not (self._oracle.spec.num_symbols or self._probes.comparisons)
        if is_smooth and self._width <= _WIDEST_MOMENTS:
            yield from self._of_moments()
        # Try formulas of higher degree with only one set of features. If the task's function is
        # smooth, use the second set, which includes the squares of the item's numbers. Otherwise
        # use the largest set, which includes the comparisons with thresholds or the one-hot
        # symbols.
        largest = sorted(few_sums, key=lambda pair: len(pair[0].features))[-1:]
        for sums, items in few_sums[1:2] if is_smooth else largest:
            degree = highest_degree(len(sums.features), _MOST_MONOMIALS, 3)
            yield from self._fitted(sums, degree, (PLAIN, ROOT), self._sample(items))

    def _of_moments(self) -> Iterator[Statistic]:
        sample, width = self._sample(self._probes.typical), self._width
        few = sample.rows(np.arange(16))
        shifted = self._oracle(few.lists + np.ptp(few.lists).round() + 1, few.lengths)
        ignores_means = np.allclose(shifted, few.answers, rtol=1e3 * self._tolerance, atol=0)
        for order in (2, 3, 4) if width == 1 else (2,):
            moments = Moments(width, order)
            unused = range(1, 1 + width) if ignores_means else ()
            size = len(moments.powers) - len(unused)
            powers = np.array(
                exponents(size, highest_degree(size, _MOST_MONOMIALS, _HIGHEST_DEGREE))
            )
            powers = np.insert(powers, [1] * len(unused), 0, axis=1)
            yield from _fitted(
                moments, powers, (PLAIN, ROOT), sample, self._special, self._tolerance
            )

    def _fitted(
        self, sums: Sums, degree: int, links: Sequence[str], sample: AnsweredLists
    ) -> Iterator[Statistic]:
        powers = np.array(exponents(len(sums.features), degree))
        return _fitted(sums, powers, links, sample, self._special, self._tolerance)

    def _sample(self, items: np.ndarray, count: int = _LISTS_FOR_MOMENTS) -> AnsweredLists:
        lengths = self._rng.integers(_SHORTEST_FITTED, _LONGEST_FITTED + 1, count)
        return self._asked(self._rng.choice(items, (count, _LONGEST_FITTED)), lengths)

    def _short_and_constant_lists(self) -> AnsweredLists:
        lists = self._rng.choice(self._probes.typical, (_SPECIAL_LISTS, _SHORTEST_FITTED))
        lists[::3] = lists[::3, :1]
        return self._asked(lists, 1 + np.arange(len(lists)) % (_SHORTEST_FITTED - 1))

    def _asked(self, lists: np.ndarray, lengths: np.ndarray) -> AnsweredLists:
        sample = AnsweredLists(lists, lengths, self._oracle(lists, lengths))
        return sample.rows(np.isfinite(sample.answers).all(axis=1))


def _fitted(
    summary: Summary,
    powers: np.ndarray,
    links: Sequence[str],
    sample: AnsweredLists,
    special: AnsweredLists,
    tolerance: float,
) -> Iterator[Statistic]:
    """Yields one statistic if every output can be computed by a formula from this summary.

    The formulas are fitted to `sample`. The lists in `special`, such as very short ones, are used
    to find each formula's special cases.
    """
    summaries, of_special, formulas = sample.summarised(summary), special.summarised(summary), []
    for y, special_y in zip(sample.answers.T, special.answers.T, strict=True):
        fits = (fit_formula(summaries, y, powers, link, tolerance) for link in links)
        if (formula := next(filter(None, fits), None)) is None:
            return
        formulas.append(_with_special_cases(formula, of_special, special_y, tolerance))
    is_ratio = isinstance(summary, Sums) and powers.sum(axis=1).max() == 1
    yield _with_two_sums_each(summary, formulas) if is_ratio else Statistic(summary, formulas)


def _with_two_sums_each(sums: Summary, formulas: list[Formula]) -> Statistic:
    """Rewrites ratios of sums so that each numerator and each denominator is one running sum.

    For example, `sum(x) - sum(y)` becomes `sum(x - y)`, which avoids cancellation between two large
    sums.
    """
    assert isinstance(sums, Sums)
    if any(formula.sign is not None for formula in formulas):
        return Statistic(sums, formulas)
    rows, parts = [list(sums.weights[0])], []
    for formula in formulas:
        constants = formula.coefficients @ (formula.powers.sum(axis=1) == 0)
        summands = (formula.coefficients @ formula.powers + 0.0).tolist()
        rows += [summand for summand in summands if summand not in rows]
        parts.append(([rows.index(summand) for summand in summands], constants))
    simpler = []
    for formula, (places, constants) in zip(formulas, parts, strict=True):
        powers = np.vstack([np.eye(len(rows), dtype=int)[places], np.zeros(len(rows), int)])
        is_used = np.diag([float(any(rows[place])) for place in places])
        simpler.append(formula._replace(powers=powers, coefficients=np.c_[is_used, constants]))
    return Statistic(Sums(sums.features, rows), simpler)


def _with_special_cases(
    formula: Formula, summaries: np.ndarray, y: np.ndarray, tolerance: float
) -> Formula:
    """Returns the formula with its `fallback` and `shortest` fitted to these examples.

    The fallback is the constant that the task returns where the denominator is 0, or where a list
    is too short for the formula to hold.
    """
    with np.errstate(all="ignore"):
        numerators, denominators = formula.parts(summaries)
        wanted = LINKS[formula.link].inverse(y)
        is_undefined = denominators == 0
        allowed = 1e3 * tolerance * (np.abs(wanted) + np.abs(wanted).mean())
        is_wrong = ~is_undefined & (np.abs(numerators / denominators - wanted) > allowed)
    if not (is_special := is_undefined | is_wrong).any():
        return formula
    fallback = simplified(np.median(y[is_special], keepdims=True), tolerance).item()
    shortest = int(summaries[is_wrong, 0].max(initial=0)) + 1
    return formula._replace(fallback=fallback, shortest=shortest)
