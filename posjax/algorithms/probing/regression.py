"""Exact fits by least squares, with few terms and simple coefficients."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from posjax.algorithms.probing.features import Feature, feature_values

_DEPENDENT = 1e-11
_DENOMINATORS = (1, 12, 100, 1000)


class FeatureFit(NamedTuple):
    features: list[Feature]
    coefficients: np.ndarray  # [features, targets]


def sparse_fit(
    features: list[Feature], items: np.ndarray, targets: np.ndarray, tolerance: float
) -> FeatureFit | None:
    """Fits each column of `targets` [items, columns] exactly as a weighted sum of features.

    Returns None if there is no exact fit. Features that the fit does not need are dropped, except
    for the first feature, which is always kept. Among linearly dependent features, the earlier ones
    are used. If there is exactly one feature for each item, as in a look-up table, all are kept. An
    item whose target is NaN is ignored.
    """
    is_known = np.isfinite(targets).all(axis=1)
    values, targets = feature_values(features, items[is_known]), targets[is_known]
    if not is_known.all() and len(values) < len(features) + 3:
        return None
    # Divide each row by its size, or one huge item would hide the errors on all the others.
    sizes = np.abs(targets).max(axis=1, keepdims=True)
    sizes = np.maximum(sizes, np.median(sizes) or 1)
    scales = np.maximum(np.abs(values / sizes).max(axis=0), np.finfo(float).tiny)
    values, targets = values / sizes / scales, targets / sizes
    kept = independent_columns(values)

    def fit(columns: list[int]) -> np.ndarray | None:
        coefficients = np.linalg.lstsq(values[:, columns], targets)[0]
        error = np.abs(values[:, columns] @ coefficients - targets).max()
        return coefficients if error <= tolerance else None

    if (coefficients := fit(kept)) is None:
        return None
    shares = np.abs(coefficients).max(axis=1)
    needed = [at for at, share in zip(kept, shares, strict=True) if share > tolerance or not at]
    if len(values) > len(features) and (fewer := fit(needed)) is not None:
        kept, coefficients = needed, fewer
    return FeatureFit([features[at] for at in kept], coefficients / scales[kept, None])


def independent_columns(matrix: np.ndarray, tolerance: float = _DEPENDENT) -> list[int]:
    """Lists the columns that are linearly independent of the earlier ones."""
    basis, kept = np.empty((matrix.shape[1], len(matrix))), list[int]()
    sizes = np.abs(matrix).max(axis=0)
    for at, column in enumerate((matrix / np.where(sizes > 0, sizes, 1)).T):
        known, rest = basis[: len(kept)], column
        for _ in range(2):  # Orthogonalise twice, as once leaves too much rounding error.
            rest = rest - known @ rest @ known
        if (norm := np.linalg.norm(rest)) > tolerance * np.linalg.norm(column):
            basis[len(kept)] = rest / norm
            kept.append(at)
    return kept


def simplified(numbers: np.ndarray, tolerance: float) -> np.ndarray:
    """Moves each number to a simple fraction or a short decimal within a relative `tolerance`."""
    result = np.array(numbers, float)
    for index in zip(*np.nonzero(result), strict=True):
        number = result[index]
        *simple, last = (float(Fraction(number).limit_denominator(most)) for most in _DENOMINATORS)
        candidates = *simple, float(f"{number:.4g}"), last
        near = (each for each in candidates if abs(each - number) <= tolerance * abs(number))
        result[index] = next(near, number)
    return result
