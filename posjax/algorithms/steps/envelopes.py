"""Fits the maximum or the minimum of several affine functions, each of which is a `Form`.

A case is a value of the step's discrete input, such as a symbol. A form has the same coefficients
(`factors`) in every case, but may have a different constant in each.

If the targets are a maximum of forms, then no form can exceed any target. So once a form's
coefficients are known, its constant for a case is the largest value that keeps the form at or below
all of that case's targets. A table of hundreds of constants therefore needs no search.
"""

import numpy as np

from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.steps.pieces import (
    MOST_FORMS,
    ROUGH,
    ROUNDING,
    Points,
    commonest_form,
    refitted_form,
)


def fit_envelope(
    rng: np.random.Generator,
    points: Points,
    cases: np.ndarray,
    is_maximum: bool,
    factors: np.ndarray | None = None,
) -> MaxMin | None:
    """Fits a maximum or a minimum of affine functions to `points`, or returns None.

    `cases` [count] gives each point's case. Every case from 0 to the largest must occur. If
    `factors` [forms, operands] is given, the coefficients are not searched for, and each form takes
    them from a row of `factors`.
    """
    sign = 1 if is_maximum else -1  # min(f, g) = -max(-f, -g)
    points = Points(points.operands, sign * points.targets)
    supports = [] if factors is None else [_Support(sign * row, points, cases) for row in factors]
    while not (covered := _covered(supports, len(points))).all():
        if factors is not None:
            return None
        in_case = cases == np.bincount(cases[~covered]).argmax()
        others = points.rows(in_case).sample(rng)

        def stays_below(forms: np.ndarray, others: Points = others) -> np.ndarray:
            return others.sides(forms, ROUGH).max(axis=1) <= 0

        form = commonest_form(rng, points.rows(in_case & ~covered), stays_below)
        if form is None or len(supports) == MOST_FORMS:
            return None
        supports.append(_Support(form[:-1], points, cases))
        if not (supports[-1].touches & ~covered)[points.sides(form) == 0].any():
            return None  # The piece is above some target, so the function is not convex.

    supports.sort(key=lambda support: support.touches.sum())
    for support in supports.copy():
        if _covered([s for s in supports if s is not support], len(points)).all():
            supports.remove(support)
    for support in supports:
        support.share_constant(~_covered([s for s in supports if s is not support], len(points)))
    forms = [Form.of(sign * s.factors, sign * s.simple_constants(rng)) for s in supports]
    return MaxMin.of([[form] for form in forms] if is_maximum else [forms])


class _Support:
    """The highest affine function that has the coefficients `factors` and exceeds no target.

    It has a constant for each case. `touches` marks the points at which it equals the target.
    """

    def __init__(self, factors: np.ndarray, points: Points, cases: np.ndarray) -> None:
        self.factors, self._points, self._cases = factors, points, cases
        form = np.r_[factors, 0]
        self._gaps = points.targets - points.operands @ form
        self._noise = ROUNDING * (points.sizes(form) + np.abs(self._gaps)) / 2
        self._limits = np.full(cases.max() + 1, np.inf)
        np.minimum.at(self._limits, cases, self._gaps + self._noise)
        self.touches = self._gaps - self._noise <= self._limits[cases]

    def share_constant(self, needed: np.ndarray) -> None:
        """Switches to a single constant for all cases, if that still fits the `needed` points."""
        touches = self._gaps - self._noise <= self._limits.min()
        if touches[needed].all():
            self.touches, self._cases = touches, np.zeros_like(self._cases)

    def simple_constants(self, rng: np.random.Generator) -> np.ndarray:
        constants = []
        for case in range(self._cases.max() + 1):
            rows = np.flatnonzero(self.touches & (self._cases == case))
            rough = self._gaps[rows[self._noise[rows].argmin()]]
            inliers = self._points.rows(rows).sample(rng)
            simple = refitted_form(np.r_[self.factors, rough], inliers, only_constant=True)
            constants.append(rough if simple is None else simple[-1])
        return np.array(constants)


def _covered(supports: list[_Support], count: int) -> np.ndarray:
    return np.any([np.zeros(count, bool), *(support.touches for support in supports)], axis=0)
