"""Finding one affine piece of a piecewise-linear function from exact examples, by RANSAC.

Many candidate affine functions are each fitted through a few examples, and the candidate that fits
the most other examples is kept. In this module, a "form" is an affine function stored as an array
of weights: a coefficient for each operand, and then the constant.
"""

import dataclasses
from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np

from posjax.algorithms.snapping import NOISE_FLOOR, as_fraction, root_mean_square, snapped

Filter: TypeAlias = Callable[[np.ndarray], np.ndarray]  # Returns a mask of the acceptable forms.

MOST_FORMS = 12
SAMPLE_SIZE = 256  # The number of points on which each candidate form is scored.
# Tolerances for deciding whether a form fits a point. Each is relative to the summed magnitudes of
# the form's terms and the target. `ROUNDING` allows for rounding to float32. `ROUGH` is for a form
# that was fitted through a few nearby points, since such a fit magnifies the rounding error.
ROUNDING, ROUGH = 2e-6, 1e-4
# When a form's weights are rounded to simple numbers, a relative RMSE of up to this much is always
# accepted, even if the unrounded weights fit better.
_LEAST_NOISE = 3e-8
_SIMPLE_DENOMINATOR, _FLOAT32_DIGITS = 1000, 6
_PROPOSALS_PER_WEIGHT, _MOST_PROPOSALS = 96, 768


@dataclasses.dataclass(frozen=True)
class Points:
    """Examples of a piecewise-linear function: its inputs (operands) and its results (targets).

    Attributes:
        operands: [count, operands + 1], with a last column of ones.
        targets: [count].
    """

    operands: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, operands: np.ndarray, targets: np.ndarray) -> Self:
        return cls(np.c_[operands, np.ones(len(targets))], np.asarray(targets, float))

    def __len__(self) -> int:
        return len(self.targets)

    def rows(self, chosen: np.ndarray) -> "Points":
        return Points(self.operands[chosen], self.targets[chosen])

    def sample(self, rng: np.random.Generator, count: int = SAMPLE_SIZE) -> "Points":
        """Draws up to `count` distinct points, so that a repeated point cannot outvote the rest."""
        drawn = self.rows(rng.choice(len(self), min(len(self), 8 * count), replace=False))
        hashes = (drawn.operands * rng.random(drawn.operands.shape[1])).sum(axis=1) + drawn.targets
        return drawn.rows(rng.permutation(np.unique(hashes, return_index=True)[1])[:count])

    def sizes(self, forms: np.ndarray) -> np.ndarray:
        return np.abs(forms) @ np.abs(self.operands).T + np.abs(self.targets)

    def sides(self, forms: np.ndarray, tolerance: float = ROUNDING) -> np.ndarray:
        """Returns [..., count]: 1 where a form is above the target, -1 below it, and 0 on it."""
        errors, allowed = forms @ self.operands.T - self.targets, tolerance * self.sizes(forms)
        return (errors > allowed).astype(np.int8) - (errors < -allowed)


def commonest_form(
    rng: np.random.Generator, points: Points, is_wanted: Filter | None = None
) -> np.ndarray | None:
    """Returns the form that fits the most points, among those for which `is_wanted` holds.

    Returns None if even that form fits too few points to be a plausible piece of a function with at
    most `MOST_FORMS` pieces.
    """
    # With more operands, a random sample is less likely to lie on one piece, so try more often.
    for _ in range(max(points.operands.shape[1] - 2, 1)):
        if (rough := _best_proposal(rng, points.sample(rng), is_wanted)) is not None:
            inliers = points.rows(points.sides(rough, ROUGH) == 0)
            return refitted_form(rough, inliers.sample(rng))
    return None


def _best_proposal(
    rng: np.random.Generator, sample: Points, is_wanted: Filter | None
) -> np.ndarray | None:
    proposals = _proposals(rng, sample)
    proposals = proposals[is_wanted(proposals)] if is_wanted else proposals
    if not len(proposals):
        return None
    # Any k weights can be made to fit k points, so a form's score is the number of points that it
    # fits minus its number of nonzero weights. Ties go to the form that reads the fewest operands.
    # That matters when no form has a positive score, as happens for a constant limit that the data
    # reaches only once.
    fitted = (sample.sides(proposals, ROUGH) == 0).sum(axis=1)
    evidence = np.where(fitted, fitted - np.count_nonzero(proposals, axis=1), -np.inf)
    best = np.lexsort((np.count_nonzero(proposals[:, :-1], axis=1), -evidence))[0]
    return proposals[best] if evidence[best] >= len(sample) // (2 * MOST_FORMS) - 1 else None


def refitted_form(
    rough: np.ndarray, inliers: Points, only_constant: bool = False
) -> np.ndarray | None:
    """Refits the approximate form `rough` to its inliers, and simplifies its weights.

    The result has the simplest weights that fit about as well as the least-squares weights do, or
    is None if the fit fails. With `only_constant`, the coefficients are held fixed.
    """
    form, tolerance = rough, ROUGH
    is_free = np.r_[(rough[:-1] != 0) & (not only_constant), True]
    # A point that belongs to a neighbouring piece may lie close to this piece too. To exclude such
    # points, tighten the tolerance gradually.
    while tolerance >= ROUNDING / 2:
        if not len(inliers := inliers.rows(inliers.sides(form, tolerance) == 0)):
            return None
        sizes = inliers.sizes(form)
        sizes = np.where(sizes > 0, sizes, 1)
        design, targets = inliers.operands / sizes[:, None], inliers.targets / sizes
        # Normalise the columns, since the operands may be in any unit.
        units = np.linalg.norm(design, axis=0)
        units = np.where(units > 0, units, 1)
        change = np.linalg.lstsq(design * is_free / units, targets - design @ form, 1e-6)[0]
        form = form + change * is_free / units
        tolerance /= 4
    gain = NOISE_FLOOR / max(2 * root_mean_square(design @ form - targets), _LEAST_NOISE)
    return _simplest(gain * design, gain * targets, form, is_free)


def _simplest(
    design: np.ndarray, targets: np.ndarray, form: np.ndarray, is_free: np.ndarray
) -> np.ndarray | None:
    """Rounds the weights to simple numbers that keep the fit exact, or returns None.

    A weight that is not a simple fraction is rounded to the fewest digits that still fit.
    """
    simple = snapped(lambda weights: (design @ weights - targets, design), form, is_free)
    if simple is None:
        return None
    for at, weight in enumerate(simple.tolist()):
        if is_free[at] and as_fraction(weight).denominator > _SIMPLE_DENOMINATOR:
            for digits in range(1, _FLOAT32_DIGITS + 1):
                rounded = simple.copy()
                rounded[at] = float(f"{weight:.{digits}g}")
                if root_mean_square(design @ rounded - targets) <= NOISE_FLOOR:
                    simple = rounded
                    break
    return np.array([float(as_fraction(weight)) for weight in simple])


def _proposals(rng: np.random.Generator, points: Points) -> np.ndarray:
    """Returns candidate forms [proposals, operands + 1] for RANSAC.

    Each candidate has a random subset of the weights set to 0. The other k weights are solved for,
    so that the candidate passes through k random points. Nearby points tend to lie on the same
    piece, so most candidates use points that are near one another.
    """
    count, width = points.operands.shape
    number = min(_PROPOSALS_PER_WEIGHT * width, _MOST_PROPOSALS)
    # Replace each operand by its rank among the points before measuring distances. Otherwise a few
    # huge operands would make all the other points look equally close together.
    places = np.array([np.sort(each).searchsorted(each) for each in points.operands.T], float).T
    norms = (places**2).sum(axis=1)
    nearest = np.argsort(norms[:, None] + norms - 2 * places @ places.T, axis=1)
    reach = count ** rng.uniform(0.4, 1, (number, 1))
    ranks = (reach * rng.random((number, width))).astype(int)
    through = nearest[rng.integers(count, size=(number, 1)), ranks]

    has_term = rng.random((number, width)) < rng.uniform(0.2, 1, (number, 1))
    is_used = np.arange(width) < has_term.sum(axis=1, keepdims=True)
    matrices = points.operands[through] * is_used[:, :, None] * has_term[:, None, :]
    forms = (np.linalg.pinv(matrices) @ points.targets[through, None])[..., 0]
    # Set to 0 any weight that is only rounding error. It would lower the form's score, which
    # penalises each nonzero weight, and would make the form miss a target of exactly 0.
    terms = np.abs(forms) * np.abs(matrices).max(axis=1)
    return np.where(terms > ROUNDING * terms.max(axis=1, keepdims=True), forms, 0)
