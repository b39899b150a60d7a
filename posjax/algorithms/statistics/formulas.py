"""Fits a rational function of a summary's statistics to a task's answers.

If y = P / Q, then y Q - P = 0 is linear in the coefficients of P and Q. So the monomials, and y
times each of them, are taken as columns, the lowest degree first. The first column that depends on
those before it gives the formula of the lowest degree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from posjax.algorithms.probing.regression import independent_columns, simplified
from posjax.algorithms.symbolic import functions
from posjax.protocols import terms

PLAIN, ROOT = "plain", "sqrt"
_MOST_TERMS = 24
_ROWS_PER_COLUMN = 2
_MOST_ROUNDING = 1e-5


class Link(NamedTuple):
    """The last function to be applied, and its inverse, which is applied to the answers."""

    function: Callable[[Any], Any]
    inverse: Callable[[np.ndarray], np.ndarray]


LINKS = {
    PLAIN: Link(lambda quotient: quotient, lambda y: y),
    ROOT: Link(lambda quotient: functions.sqrt(terms.largest(quotient, 0)), np.square),
    "exp": Link(functions.exp, np.log),
    "log": Link(functions.log, np.exp),
}


class Formula(NamedTuple):
    """The answer is link(numerator / denominator).

    Attributes:
        powers: [terms, summary's size], each term's exponents.
        coefficients: [2, terms], those of the numerator and the denominator.
        sign: the index of the summary statistic whose sign a square root takes, if any.
        fallback: the answer if the denominator is 0, or the list has fewer than `shortest` items.
    """

    powers: np.ndarray
    coefficients: np.ndarray
    link: str = PLAIN
    sign: int | None = None
    fallback: float = 0
    shortest: int = 1

    def of(self, summary: Sequence[Any]) -> Any:
        """Evaluates the formula on a summary of symbolic terms."""
        monomials = [
            math.prod(
                number for number, power in zip(summary, row, strict=True) for _ in range(power)
            )
            for row in self.powers.tolist()
        ]
        numerator, denominator = (
            terms.as_term(
                sum(c * monomial for c, monomial in zip(row, monomials, strict=True) if c)
            )
            for row in self.coefficients.tolist()
        )
        answer = LINKS[self.link].function(numerator / denominator)
        if self.sign is not None:
            answer = terms.if_less(summary[self.sign], 0, -answer, answer)
        # Otherwise no guard is needed, since division by 0 gives 0.
        if self.fallback or self.link not in (PLAIN, ROOT):
            answer = terms.choose(denominator == 0, self.fallback, answer)
        if self.shortest > 1:
            answer = terms.if_less(summary[0], self.shortest, self.fallback, answer)
        return answer

    def parts(self, summaries: np.ndarray) -> np.ndarray:
        """Maps summaries [count, size] to the numerators and the denominators, [2, count]."""
        return self.coefficients @ _monomials(summaries, self.powers).T


def fit_formula(
    summaries: np.ndarray, y: np.ndarray, powers: np.ndarray, link: str, tolerance: float
) -> Formula | None:
    """Returns an exact formula in the monomials that `powers` lists, without its special cases."""
    with np.errstate(all="ignore"):
        monomials, quotients = _monomials(summaries, powers), LINKS[link].inverse(y)
        columns = np.stack([monomials, -quotients[:, None] * monomials], axis=-1)
    columns = columns[np.isfinite(columns).all(axis=(1, 2))]
    if len(columns) < max(len(y) / 2, _ROWS_PER_COLUMN * 2 * len(powers)):
        return None
    # Rows of very different sizes would hide the errors of the small ones.
    scales = np.median(np.abs(columns), axis=0) + 1e-3 * np.abs(columns).mean(axis=0)
    scales = np.where(scales > 0, scales, 1)
    columns = columns / scales
    columns /= np.abs(columns).max(axis=(1, 2), keepdims=True)
    used = independent_columns(columns[..., 0], tolerance)
    if (relation := _first_relation(columns[:, used].reshape(len(columns), -1), tolerance)) is None:
        return None
    coefficients = relation.reshape(-1, 2) / scales[used]
    is_term = coefficients.any(axis=1)
    numerator, denominator = coefficients = coefficients[is_term].T
    if is_term.sum() > _MOST_TERMS or not (numerator.any() and denominator.any()):
        return None
    # The leading term of the denominator sets the scale, and a typical denominator is positive.
    leading = abs(denominator[np.flatnonzero(denominator)[-1]])
    leading *= np.sign(np.nansum(np.sign(monomials[:, used][:, is_term] @ denominator))) or 1
    formula = Formula(
        powers[used][is_term], simplified(coefficients / leading, 30 * tolerance), link
    )
    if not _survives_rounding(formula, summaries, quotients):
        return None
    if link != ROOT or (y >= 0).all():
        return formula
    is_signed = np.abs(y) > 1e3 * tolerance * np.abs(y).mean()
    agrees = (np.sign(summaries[is_signed]) == np.sign(y[is_signed, None])).all(axis=0)
    return formula._replace(sign=int(agrees.argmax())) if agrees.any() else None


def _survives_rounding(formula: Formula, summaries: np.ndarray, quotients: np.ndarray) -> bool:
    """Whether it is typically right in float32. For items far from 0, large terms may cancel."""
    with np.errstate(all="ignore"):
        rounded = formula._replace(coefficients=formula.coefficients.astype(np.float32))
        errors = np.divide(*rounded.parts(summaries.astype(np.float32))) - quotients
        is_right = np.abs(errors) <= _MOST_ROUNDING * np.abs(quotients)
    return bool(is_right[np.isfinite(errors)].sum() > len(errors) / 4)


def _first_relation(columns: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Returns a minimal linear dependency among the earliest possible columns, or None."""
    norms = np.linalg.norm(columns, axis=0)
    columns = columns / np.where(norms > 0, norms, 1)
    is_dependent = np.abs(np.diagonal(np.linalg.qr(columns, mode="r"))) < tolerance / 10
    if not is_dependent.any():
        return None
    last = int(is_dependent.argmax())
    used = np.arange(last)
    for _ in range(3):
        solution = np.linalg.lstsq(columns[:, used], -columns[:, last])[0]
        if not (is_needed := np.abs(solution) > min(np.sqrt(tolerance), 1e-3) / 10).all():
            used = used[is_needed]
    factors = np.zeros(columns.shape[1])
    factors[used], factors[last] = np.linalg.lstsq(columns[:, used], -columns[:, last])[0], 1
    if np.linalg.norm(columns @ factors) > tolerance / 10:
        return None
    return factors / np.where(norms > 0, norms, 1)


def _monomials(summaries: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Maps [count, size] to [count, monomials]. A table of powers is faster than each by itself."""
    table = summaries[..., None] ** np.arange(powers.max() + 1)
    return table[:, np.arange(summaries.shape[1]), powers].prod(axis=-1)
