"""Fitting a linear recurrence, by least squares.

Each output is regressed on the latest p items and the p previous outputs, for p = 1, 2, ... until
the fit is exact. The regression's coefficients are then converted to the weights of a
`SemiringScan` over (+, x). That scan's state has p numbers (registers) for each output, and the
first of those registers holds the output itself.
"""

import math

import numpy as np

from posjax.algorithms.scans.model import constant_weights
from posjax.algorithms.snapping import snapped
from posjax.layers.looped.scans import FRESH_TERMS
from posjax.tasks.lists.prefixes import Prefixes
from posjax.types import Params

MOST_REGISTERS = 16
_MOST_COLUMNS, _ROWS_PER_COLUMN = 256, 4
# A column is dropped if the earlier ones predict it to within this relative error.
_DEPENDENT = 1e-5


def fit_linear(features: np.ndarray, prefixes: Prefixes) -> Params | None:
    """Returns the weights of an exact recurrence, or None. `features` are from `item_features`."""
    y = np.float64(prefixes.targets).reshape(*prefixes.scored.shape, -1)
    for order in range(1, min(MOST_REGISTERS // y.shape[-1] + 1, y.shape[1])):
        # `exact_fit` prefers earlier columns, so put the items before the past outputs. Otherwise a
        # sliding window could be expressed as a running sum, which would accumulate rounding error.
        lags = [(features, lag) for lag in range(order)] + [(y, lag + 1) for lag in range(order)]
        rows = prefixes.scored[:, order:]
        columns = np.hstack([of[:, order - lag : of.shape[1] - lag][rows] for of, lag in lags])
        if (factors := exact_fit(columns, y[:, order:][rows])) is not None:
            parts = np.split(factors, [order * features.shape[-1]])
            of_items, of_outputs = (part.reshape(order, -1, y.shape[-1]) for part in parts)
            whole = prefixes.scored[:, order]
            return _as_registers(of_items, of_outputs, features[whole], y[whole])
    return None


def _as_registers(
    of_items: np.ndarray, of_outputs: np.ndarray, features: np.ndarray, y: np.ndarray
) -> Params | None:
    """Converts the regression's coefficients to a state-space model, as `SemiringScan` weights.

    Consider the output that is i steps in the future. The regression writes it as a sum of terms,
    and some of those terms read only items and outputs that are already known. Register i holds the
    sum of those terms. Returns None if the state after the first item is not an exact linear
    function of that item's features.
    """
    order, width = len(of_items), y.shape[-1]
    size, after_the_first = order * width, []
    for at in range(order):
        earlier = range(at)
        known = sum(
            features[:, at - j] @ of_items[j] + y[:, at - j - 1] @ of_outputs[j] for j in earlier
        )
        after_the_first.append(y[:, at] - known)
    scale = np.abs(y[:, :order]).max(axis=(1, 2))
    if (start := exact_fit(features[:, 0], np.hstack(after_the_first), scale)) is None:
        return None
    matrix = np.eye(size, k=width)
    matrix[:, :width] = np.hstack(list(of_outputs)).T

    # Also try a basis in which the registers are finite differences, such as a position and a
    # velocity, and keep the basis with the smaller matrix entries. Finite differences avoid
    # cancellation between large values in float32.
    pascal = [[math.comb(i, j) for i in reversed(range(order))] for j in reversed(range(order))]
    bases = np.eye(size), np.kron(pascal, np.eye(width))
    matrices = [basis @ matrix @ np.linalg.inv(basis).round() for basis in bases]
    basis, matrix = min(zip(bases, matrices, strict=True), key=lambda pair: np.abs(pair[1]).sum())

    first = np.zeros((size, FRESH_TERMS, features.shape[-1]))
    step = np.zeros((size, size + FRESH_TERMS, features.shape[-1]))
    first[:, 0], step[:, size] = basis @ start.T, basis @ np.hstack(list(of_items)).T
    step[:, :size] = matrix[..., None] * constant_weights(features)
    return {"first": first, "step": step, "readout": np.eye(size + 1, width)}


def exact_fit(columns: np.ndarray, y: np.ndarray, scale: np.ndarray | int = 0) -> np.ndarray | None:
    """Solves `columns @ coefficients = y`, or returns None if it finds no exact solution.

    The coefficients [columns, outputs] are snapped to simple numbers. Each row's error is measured
    relative to the size of that row.

    If `y` was computed as a difference of larger values, it may consist of nothing but rounding
    error. In that case, pass the size of those larger values as `scale`, and errors are measured
    relative to that size.
    """
    if columns.shape[1] > min(_MOST_COLUMNS, len(columns) / _ROWS_PER_COLUMN):
        return None
    sizes = np.maximum(np.abs(np.c_[columns, y]).max(axis=1), scale)[:, None]
    columns, y = columns / sizes, y / sizes
    norms = np.linalg.norm(columns, axis=0)
    kept = np.abs(np.linalg.qr(columns).R.diagonal()) > _DEPENDENT * norms
    design, factors = columns[:, kept], np.zeros((columns.shape[1], y.shape[1]))
    for output, targets in enumerate(y.T):
        unit = np.sqrt(np.mean(targets**2 + (scale / sizes[:, 0]) ** 2)) or 1
        if (simple := _simple_solution(design / unit, targets / unit)) is None:
            return None
        factors[kept, output] = simple
    return factors


def _simple_solution(design: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    best = np.linalg.lstsq(design, targets)[0]
    return snapped(lambda w: (design @ w - targets, design), best, np.ones(len(best), bool))
