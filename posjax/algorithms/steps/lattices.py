"""Fits a piecewise-linear function: finds its affine pieces, then joins them as a max of minima.

For each example, take the group of pieces that are at or above its target. One of them equals the
target, so the minimum of the group is correct on that example. The maximum of all these minima is
then correct on every example, provided that no group's minimum exceeds any example's target.
"""

from collections.abc import Sequence

import numpy as np

from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.steps.pieces import MOST_FORMS, SAMPLE_SIZE, Points, commonest_form

# If the operands take only a few integer values, a wrong piece can fit many points by chance. So a
# failed fit is tried again.
_ATTEMPTS = 2


def fit_lattice(
    rng: np.random.Generator, points: Points, cases: np.ndarray, likely: Sequence[Form]
) -> MaxMin | None:
    """Fits a maximum of minima, starting from the `likely` pieces. Returns None if it fails.

    `cases` gives each point's case, which is the value of a discrete input such as a symbol. A
    piece may have a different constant in each case. Each case after the first adds an indicator
    variable to the fit, so there should be few cases.
    """
    width = points.operands.shape[1] - 1
    indicators = cases[:, None] == np.arange(1, cases.max() + 1)
    points = Points.of(np.c_[points.operands[:, :-1], indicators], points.targets)
    known = [_weights(form, cases.max() + 1) for form in likely]
    for _ in range(_ATTEMPTS):
        pieces, sides = _pieces(rng, points, known)
        if sides.all(axis=0).any():
            break  # Some point lies on no piece, so the function is probably not piecewise linear.
        if not _conflicts(*_patterns(sides)).size:
            forms = [Form.of(w[:width], w[-1] + np.r_[0, w[width:-1]]) for w in pieces]
            return MaxMin.of([forms[at] for at in group] for group in _groups(sides))
    return None


def _pieces(
    rng: np.random.Generator, points: Points, known: list[np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Adds affine pieces to the `known` ones, until a max of minima of them can fit every point.

    It stops early if no further piece is found, or if there are too many pieces.

    Returns the pieces, and an array [pieces, points] that says whether each piece is above, on or
    below each target (see `Points.sides`).
    """
    pieces, sides = known.copy(), points.sides(np.reshape(known, (-1, points.operands.shape[1])))
    while len(pieces) <= MOST_FORMS:
        piece = None
        if (missed := np.flatnonzero(sides.all(axis=0))).size:
            piece = commonest_form(rng, points.rows(missed))
        elif (conflicts := _conflicts(*_patterns(sides))).size:
            piece = _separating_form(rng, points, conflicts)
        if piece is None:
            break
        pieces.append(piece)
        sides = np.vstack([sides, points.sides(piece)])
    return pieces, sides


def _weights(form: Form, num_cases: int) -> np.ndarray:
    first, *others = (form.constant(case) for case in range(num_cases))
    return np.array([*form.factors, *(other - first for other in others), first], float)


def _patterns(sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct columns of `sides`, and the index of one point that has each column.

    A column, or "pattern", says whether each piece is above, on or below one point's target.
    """
    _, points = np.unique(3 ** np.arange(len(sides)) @ (sides + 1), return_index=True)
    return sides[:, points], points


def _conflicts(patterns: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the pairs of points (p, q), as [pairs, 2], that conflict with each other.

    Two points conflict if no maximum of minima of the current pieces is correct on both.

    This happens when every piece that is at or above p's target at p is strictly above q's target
    at q. Any minimum of pieces that is correct at p is then too large at q.
    """
    not_below, not_above = (side.astype(np.float32) for side in (patterns >= 0, patterns <= 0))
    return points[np.argwhere(not_below.T @ not_above == 0)]


def _separating_form(
    rng: np.random.Generator, points: Points, conflicts: np.ndarray
) -> np.ndarray | None:
    """Finds a missing piece that resolves one of the `conflicts`, or returns None.

    A piece can be missing even though every point already lies on some other piece. This happens
    with integer operands, where many points lie on several pieces at once.
    """
    first, second = (points.rows(rows) for rows in rng.permutation(conflicts)[:SAMPLE_SIZE].T)

    def settles_a_conflict(forms: np.ndarray) -> np.ndarray:
        return np.asarray(((first.sides(forms) >= 0) & (second.sides(forms) <= 0)).any(axis=1))

    return commonest_form(rng, points, settles_a_conflict)


def _groups(sides: np.ndarray) -> list[list[int]]:
    """Groups the pieces into minima, dropping every piece and group that no point needs."""
    patterns, points = _patterns(sides)
    # Try first to drop the pieces on which the fewest points lie.
    kept = np.argsort((sides == 0).sum(axis=1), kind="stable").tolist()
    for piece in kept.copy():
        others = [other for other in kept if other != piece]
        kept = kept if _conflicts(patterns[others], points).size else others

    def minimum(group: list[int]) -> np.ndarray:
        return patterns[group].min(axis=0, initial=1)

    groups: list[list[int]] = []
    for pattern in patterns.T:
        group = [piece for piece in kept if pattern[piece] >= 0]
        for piece in group.copy():
            others = [other for other in group if other != piece]
            group = group if (minimum(others) > 0).any() else others
        if group not in groups:
            groups.append(group)
    for group in sorted(groups, key=lambda group: ((minimum(group) == 0).sum(), -len(group))):
        rest = [other for other in groups if other != group]
        if rest and (np.max([*map(minimum, rest)], axis=0) == 0).all():
            groups = rest
    return groups
