"""Fitting a maximum of minima to exact examples, with no gradient step."""

from collections.abc import Sequence

import numpy as np

from posjax.algorithms.steps.envelopes import fit_envelope
from posjax.algorithms.steps.lattices import fit_lattice
from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.steps.pieces import ROUGH, ROUNDING, Points

_MOST_CASES_OF_A_LATTICE = 6


def fit_max_min(
    operands: np.ndarray,
    targets: np.ndarray,
    cases: np.ndarray | None = None,
    seed: int = 0,
    likely: Sequence[Form] = (),
) -> MaxMin | None:
    """Returns a `MaxMin` with few affine pieces that gives every target, or None if it finds none.

    Args:
        operands: finite numbers [count, operands].
        targets: finite numbers [count], which may have been rounded to float32.
        cases: integers [count], such as symbols, on which the pieces' constants may depend. Every
            integer from 0 to the largest must occur. With more than six cases, the result can only
            be a single maximum or a single minimum of affine pieces.
        seed: seeds the random choice of examples.
        likely: pieces to try first, such as those of a step that fits most of the examples.
    """
    cases = np.zeros(len(targets), int) if cases is None else np.asarray(cases, int)
    if not len(targets) or not np.bincount(cases).all():
        return None
    rng, points = np.random.default_rng(seed), Points.of(operands, targets)
    if _has_two_answers(rng, points, cases):
        return None
    steps = [fit_envelope(rng, points, cases, is_maximum) for is_maximum in (True, False)]
    if not any(steps) and cases.max() < _MOST_CASES_OF_A_LATTICE:
        steps = [fit_lattice(rng, points, cases, likely)]
    exact = [step for step in steps if step and fits(step, operands, targets, cases).all()]
    return min(exact, key=lambda step: len(step.forms), default=None)


def fit_best_operand(
    operands: np.ndarray, targets: np.ndarray, cases: np.ndarray | None = None
) -> MaxMin | None:
    """Fits a step like that of a shortest path: `min(c0, a + c1, b + c2, ...)`, or such a maximum.

    Here a, b, ... are the operands, and only the constants are fitted, so no search is needed.
    Other steps may give the same targets, but this is the one that a person would write. The
    arguments are as for `fit_max_min`.
    """
    cases = np.zeros(len(targets), int) if cases is None else np.asarray(cases, int)
    if not len(targets) or not np.bincount(cases).all():
        return None
    rng, points = np.random.default_rng(0), Points.of(operands, targets)
    factors = np.eye(operands.shape[1] + 1)[:, 1:]
    steps = (fit_envelope(rng, points, cases, is_maximum, factors) for is_maximum in (True, False))
    return next(
        (step for step in steps if step and fits(step, operands, targets, cases).all()), None
    )


def _has_two_answers(rng: np.random.Generator, points: Points, cases: np.ndarray) -> bool:
    """Returns whether two examples have the same inputs but clearly different targets.

    No function can fit such examples, so this quick test saves a search that would fail.
    """
    inputs = np.c_[points.operands, cases]
    order = np.argsort((inputs * rng.random(inputs.shape[1])).sum(axis=1))
    inputs, targets = inputs[order], points.targets[order]
    are_same = (inputs[1:] == inputs[:-1]).all(axis=1)
    sizes = np.abs(points.operands[order][1:, :-1]).sum(axis=1) + np.abs(targets[1:])
    return bool((are_same & (np.abs(np.diff(targets)) > ROUGH * sizes)).any())


def fits(
    step: MaxMin, operands: np.ndarray, targets: np.ndarray, cases: np.ndarray | None = None
) -> np.ndarray:
    """Returns, for each example, whether the step gives its target up to rounding."""

    def side(form: Form) -> np.ndarray:
        factors, constants = np.array(form.factors, float), form.constants_at(cases)
        errors = operands @ factors + constants - targets
        sizes = np.abs(operands) @ np.abs(factors) + np.abs(constants) + np.abs(targets)
        return np.where(np.abs(errors) <= ROUNDING * sizes, 0, np.sign(errors))

    sides = {form: side(form) for form in step.forms}
    minima = [np.min([sides[form] for form in group], axis=0) for group in step.groups]
    return np.max(minima, axis=0) == 0
