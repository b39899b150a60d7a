"""Fits a task's answers as a rational function of a list's summary.

A summary is a few running numbers, such as the count and the sum (see `summaries`).

If the answer is y = P / Q for polynomials P and Q, then y Q - P = 0, which is linear in the
coefficients of P and Q. So the fit builds a matrix with a row for each list. It has two columns for
each monomial m of the summary, m and -y m, in order of increasing degree. The first column that is
a linear combination of the earlier columns gives the formula of lowest degree.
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
    """A function that is applied to the quotient P / Q to give the answer, such as a square root.

    To fit P and Q, the `inverse` is applied to the task's answers.
    """

    function: Callable[[Any], Any]
    inverse: Callable[[np.ndarray], np.ndarray]


LINKS = {
    PLAIN: Link(lambda quotient: quotient, lambda y: y),
    ROOT: Link(lambda quotient: functions.sqrt(terms.largest(quotient, 0)), np.square),
    "exp": Link(functions.exp, np.log),
    "log": Link(functions.log, np.exp),
}


class Formula(NamedTuple):
    """The formula `link(numerator / denominator)`, for two polynomials in a list's summary.

    Attributes:
        powers: [terms, summary's size], the exponents of each monomial.
        coefficients: [2, terms], the coefficients of the numerator and of the denominator.
        sign: if given, the answer is negated wherever the summary's entry at this index is
            negative. This restores the sign of a square root, as in a correlation.
        fallback: the answer if the denominator is 0, or the list has fewer than `shortest` items.
    """

    powers: np.ndarray
    coefficients: np.ndarray
    link: str = PLAIN
    sign: int | None = None
    fallback: float = 0
    shortest: int = 1

    def of(self, summary: Sequence[Any]) -> Any:
        """Evaluates the formula on a summary whose entries are symbolic terms."""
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
        # Dividing a symbolic term by 0 gives 0. So a zero denominator needs a guard only if the
        # fallback is not 0, or if the link function does not map 0 to 0.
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
    """Returns a formula in the monomials `powers` that gives the answers `y` exactly, or None.

    The formula's special cases, `fallback` and `shortest`, are left at their defaults.
    """
    with np.errstate(all="ignore"):
        monomials, quotients = _monomials(summaries, powers), LINKS[link].inverse(y)
        columns = np.stack([monomials, -quotients[:, None] * monomials], axis=-1)
    columns = columns[np.isfinite(columns).all(axis=(1, 2))]
    if len(columns) < max(len(y) / 2, _ROWS_PER_COLUMN * 2 * len(powers)):
        return None
    # Normalise the columns and then the rows, or large rows would hide the errors in small rows.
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
    # Scale both polynomials so that the denominator's leading coefficient is 1 or -1, with the sign
    # that makes the denominator positive on most lists.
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
    """Returns whether the formula stays accurate on enough lists when rounded to float32.

    A formula can fail this test if the items are far from 0, because it then subtracts large terms
    that are nearly equal.
    """
    with np.errstate(all="ignore"):
        rounded = formula._replace(coefficients=formula.coefficients.astype(np.float32))
        errors = np.divide(*rounded.parts(summaries.astype(np.float32))) - quotients
        is_right = np.abs(errors) <= _MOST_ROUNDING * np.abs(quotients)
    return bool(is_right[np.isfinite(errors)].sum() > len(errors) / 4)


def _first_relation(columns: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Returns the coefficients of a combination of columns that equals zero, or None.

    The combination uses the first column that depends linearly on the earlier ones, and only those
    earlier columns that it needs.
    """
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
    """Evaluates the monomials on summaries [count, size], which gives [count, monomials].

    Each power is computed once and then looked up, which is faster than computing it again for
    every monomial.
    """
    table = summaries[..., None] ** np.arange(powers.max() + 1)
    return table[:, np.arange(summaries.shape[1]), powers].prod(axis=-1)
