"""Snapping: rounding the weights of a nearly exact fit to simple numbers that are exactly right.

Gradient descent ends with weights that approximate an algorithm, but have arbitrary scales and
offsets. Gauss-Newton steps first reduce the error to the level of float32 rounding. Each weight in
turn is then fixed at a simple number, such as 0, 1 or 1/2, provided that refitting the remaining
free weights keeps the error at that level.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

# Maps float64 weights [P] to the relative residuals [N] and their Jacobian [N, P].
Linearization: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

# Targets are rounded to float32, so no fit can get its relative RMSE much below this.
NOISE_FLOOR = 2e-6
# Refitting stops after `_MOST_STEPS` steps, or as soon as a step fails to reduce the error to
# `_LEAST_GAIN` times its previous value.
_MOST_STEPS, _LEAST_GAIN = 30, 0.95
# Levenberg-Marquardt dampings, tried in turn until a step lowers the error.
_DAMPINGS = (1e-10, 1e-4, 1e-2, 1)
_DENOMINATORS = (1, 2, 4, 10, 100, 1000)


class Fit(NamedTuple):
    weights: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray

    @property
    def error(self) -> float:
        return float(np.nan_to_num(root_mean_square(self.residuals), nan=np.inf, posinf=np.inf))


def refitted(linearize: Linearization, weights: np.ndarray, free: np.ndarray) -> Fit:
    """Takes Gauss-Newton steps on the weights that the mask `free` marks, while the error falls."""
    fit = Fit(weights, *linearize(weights))
    for _ in range(_MOST_STEPS):
        if not NOISE_FLOOR / 10 < (before := fit.error) < np.inf:
            break
        for damping in _DAMPINGS:
            moved = fit.weights + _step(fit.residuals, fit.jacobian, free, damping)
            if (trial := Fit(moved, *linearize(moved))).error < before:
                fit = trial
                break
        if fit.error > _LEAST_GAIN * before:
            break
    return fit


def snapped(
    linearize: Linearization, weights: np.ndarray, free: np.ndarray, first: np.ndarray | None = None
) -> np.ndarray | None:
    """Returns the simplest nearby weights that fit exactly, or None if no exact fit is found.

    A fit is exact if its relative RMSE is at most `NOISE_FLOOR`. Each weight that the mask `free`
    marks is tried at zero, then at integers, then at fractions. If none of these keeps the fit
    exact, the weight keeps its fitted value. The weights that the mask `first` marks are snapped
    before the others.
    """
    fit, free = refitted(linearize, weights, free), free.copy()
    if fit.error > NOISE_FLOOR:
        return None
    groups = [free.copy()] if first is None else [first, ~first]
    for group, denominator in itertools.product(groups, (0, *_DENOMINATORS)):
        for index in _nearest_first(fit.weights, np.flatnonzero(free & group), denominator):
            others = free & (np.arange(len(free)) != index)
            for value in _simple(fit.weights[index], denominator):
                if trial := _with_weight_at(linearize, fit, others, index, value):
                    fit, free = trial, others
                    break
    return fit.weights


def as_fraction(weight: float) -> Fraction:
    """Returns the simple number that a float32 weight stands for: a fraction or a decimal."""
    single = np.float32(weight)
    places = len(np.format_float_positional(single).partition(".")[2])
    for denominator in _DENOMINATORS:
        simple = Fraction(float(single)).limit_denominator(denominator)
        # Accept a fraction only if it is no more complex than the weight's decimal. Fractions with
        # denominators up to q are about as dense as decimals spaced 1 / q^2 apart, so with a larger
        # q some fraction would match a weight such as 1234.56 by chance.
        if np.float32(simple) == single and simple.denominator**2 <= 10**places:
            return simple
    return Fraction(str(single))


def as_simple_floats(weights: np.ndarray) -> np.ndarray:
    """Converts float32 weights to float64 by way of `as_fraction`.

    For example, the float32 nearest to 0.1 becomes 0.1, and not 0.10000000149.
    """
    simple = [float(as_fraction(w)) if np.isfinite(w) else w for w in weights.ravel().tolist()]
    return np.reshape(simple, weights.shape)


def _with_weight_at(
    linearize: Linearization, fit: Fit, free: np.ndarray, index: int, value: float
) -> Fit | None:
    expected = fit.residuals + fit.jacobian[:, index] * (value - fit.weights[index])
    step = _step(expected, fit.jacobian, free, _DAMPINGS[0])
    # The linear approximation predicts the error after refitting. This prediction rules out most
    # values without running the network again.
    if root_mean_square(expected + fit.jacobian @ step) > 10 * NOISE_FLOOR:
        return None
    weights = fit.weights + step
    weights[index] = value
    trial = refitted(linearize, weights, free)
    return trial if trial.error <= NOISE_FLOOR else None


def _step(
    residuals: np.ndarray, jacobian: np.ndarray, free: np.ndarray, damping: float
) -> np.ndarray:
    columns, step = jacobian[:, free], np.zeros(len(free))
    curvature = columns.T @ columns
    ridge = damping * curvature.diagonal().max(initial=1e-10) * np.eye(len(curvature))
    step[free] = -np.linalg.solve(curvature + ridge, columns.T @ residuals)
    return step


def _nearest_first(weights: np.ndarray, indices: Iterable[int], denominator: int) -> list[int]:
    return sorted(indices, key=lambda at: abs(weights[at] - _simple(weights[at], denominator)[0]))


def _simple(weight: float, denominator: int) -> list[float]:
    """Lists the nearby fractions with this denominator, nearest first. Denominator 0 gives [0]."""
    if not denominator or abs(weight) < NOISE_FLOOR:
        return [0.0]
    sides = (side(weight * denominator) / denominator for side in (math.floor, math.ceil))
    values = {float(Fraction(weight).limit_denominator(denominator)), *sides} - {0}
    return sorted(values, key=lambda value: abs(value - weight))


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
