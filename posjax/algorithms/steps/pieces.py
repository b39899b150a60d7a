"""Finding one linear piece of a piecewise-linear function from exact examples, by RANSAC.

Many forms are each put through a few examples, and the one that fits the most others is kept. Here
a form is an array of weights, of which the last is the constant.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from posjax.algorithms.snapping import NOISE_FLOOR, as_fraction, root_mean_square, snapped

MOST_FORMS = 12
SAMPLE_SIZE = 256  # Points on which a proposed form is judged.
# Shares of the size of a form's terms and the target. The first allows for their rounding to
# float32. A form that was put through a few nearby points magnifies that, and gets the second.
ROUNDING, ROUGH = 2e-6, 1e-4
_LEAST_NOISE = 3e-8  # A snapped form may always be this far off, as a root mean square.
_PROPOSALS_PER_WEIGHT, _MOST_PROPOSALS = 96, 768


@dataclasses.dataclass(frozen=True)
class Points:
    """Examples of a step.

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
        """Draws up to `count` distinct points, so that a common one does not outvote the rest."""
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
    rng: np.random.Generator,
    points: Points,
    is_wanted: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray | None:
    """Returns the form that fits the most points, among those for which `is_wanted` holds.

    It returns None if that form fits too few of them to be one of `MOST_FORMS` pieces.
    """
    sample = points.sample(rng)
    proposals = _proposals(rng, sample)
    proposals = proposals[is_wanted(proposals)] if is_wanted else proposals
    if not len(proposals):
        return None
    # Any k weights can be made to fit k points, so only further points count as evidence. Where
    # there is none, as for a limit that was reached once, the form with fewest operands wins.
    fitted = (sample.sides(proposals, ROUGH) == 0).sum(axis=1)
    evidence = np.where(fitted, fitted - np.count_nonzero(proposals, axis=1), -np.inf)
    best = np.lexsort((np.count_nonzero(proposals[:, :-1], axis=1), -evidence))[0]
    if evidence[best] < len(sample) // (2 * MOST_FORMS) - 1:
        return None
    inliers = points.rows(points.sides(proposals[best], ROUGH) == 0)
    return refitted_form(proposals[best], inliers.sample(rng))


def refitted_form(
    rough: np.ndarray, inliers: Points, only_constant: bool = False
) -> np.ndarray | None:
    """Returns the simplest weights that fit a rough form's points as well as any weights do."""
    form, tolerance = rough, ROUGH
    is_free = np.r_[(rough[:-1] != 0) & (not only_constant), True]
    # A point of a neighbouring piece may be nearly on this one, so the fit narrows down.
    while tolerance >= ROUNDING / 2:
        if not len(inliers := inliers.rows(inliers.sides(form, tolerance) == 0)):
            return None
        sizes = inliers.sizes(form)
        sizes = np.where(sizes > 0, sizes, 1)
        design, targets = inliers.operands / sizes[:, None], inliers.targets / sizes
        # The columns get one length, as operands may be in any unit, and the constant has none.
        units = np.linalg.norm(design, axis=0)
        units = np.where(units > 0, units, 1)
        change = np.linalg.lstsq(design * is_free / units, targets - design @ form, 1e-6)[0]
        form = form + change * is_free / units
        tolerance /= 4
    gain = NOISE_FLOOR / max(2 * root_mean_square(design @ form - targets), _LEAST_NOISE)
    simple = snapped(lambda w: (gain * (design @ w - targets), gain * design), form, is_free)
    return None if simple is None else np.array([float(as_fraction(w)) for w in simple])


def _proposals(rng: np.random.Generator, points: Points) -> np.ndarray:
    """Returns forms [proposals, operands + 1], each with random terms and through random points.

    Points that are near one another tend to be on one piece, so most forms go through such points.
    """
    count, width = points.operands.shape
    number = min(_PROPOSALS_PER_WEIGHT * width, _MOST_PROPOSALS)
    spread = points.operands.std(axis=0)
    scaled = points.operands / np.where(spread > 0, spread, 1)
    norms = (scaled**2).sum(axis=1)
    nearest = np.argsort(norms[:, None] + norms - 2 * scaled @ scaled.T, axis=1)
    reach = count ** rng.uniform(0.4, 1, (number, 1))
    ranks = (reach * rng.random((number, width))).astype(int)
    through = nearest[rng.integers(count, size=(number, 1)), ranks]

    has_term = rng.random((number, width)) < rng.uniform(0.2, 1, (number, 1))
    is_used = np.arange(width) < has_term.sum(axis=1, keepdims=True)
    matrices = points.operands[through] * is_used[:, :, None] * has_term[:, None, :]
    forms = (np.linalg.pinv(matrices) @ points.targets[through, None])[..., 0]
    # A term that is only rounding error would count against the form, and spoil a target of 0.
    terms = np.abs(forms) * np.abs(matrices).max(axis=1)
    return np.where(terms > ROUNDING * terms.max(axis=1, keepdims=True), forms, 0)
