"""Ridge regression, for the linear baseline and for a model's linear skip connection.

The penalty is chosen by leave-one-out cross-validation. For classification, the regression is
fitted to one-hot targets, and its outputs are multiplied by a constant to serve as logits, as in
Dempster et al. (2024, arXiv:2401.15610).
"""

from typing import NamedTuple

import numpy as np

from posjax.tasks.arrays.holdout import group_numbers
from posjax.tasks.examples import Examples
from posjax.tasks.metrics import class_metrics
from posjax.tasks.numbers import broadcastable, real_nodes
from posjax.types import Array

# The most numbers in the weight matrix, and also in the subsample of examples that is fitted.
_MOST_NUMBERS = 2**22
_MOST_EXAMPLES = 20_000
_PENALTIES = np.logspace(-10, 2, 25)  # Relative to the largest squared singular value.
_LOGIT_GAINS = np.geomspace(1, 32, 11)


class Ridge(NamedTuple):
    """A fitted ridge regression. Only `constant` is set if the weight matrix would be too large."""

    constant: np.ndarray  # The best constant prediction, as a batch of one.
    weights: Array = None  # [flattened input size, flattened output size]
    bias: Array = None
    # The leave-one-out residuals, each multiplied by the square root of its example's weight.
    errors: Array = None


def fit_ridge(examples: Examples, num_classes: int | None, padded_targets: bool) -> Ridge:
    """Fits a ridge regression.

    A large dataset is subsampled at even intervals, so that fitting takes at most a few seconds.
    """
    size = examples.inputs[0].size + examples.targets[0].size * (num_classes or 1)
    count = min(len(examples.inputs), _MOST_EXAMPLES, max(_MOST_NUMBERS // size, 2))
    sample = examples.rows(np.arange(count) * len(examples.inputs) // count)
    inputs, targets, lengths, _ = sample
    counts = np.ones(count) if sample.weights is None else np.float64(sample.weights)
    counts = counts / counts.mean()  # The sample weights, with mean 1.
    column, roots = counts[:, None], np.sqrt(counts)[:, None]
    lengths = lengths if padded_targets else None
    y = np.float64(np.equal.outer(targets, range(num_classes)) if num_classes else targets)
    real: Array = np.ones(y.shape, bool) if lengths is None else real_nodes(lengths, y)
    counted = real * broadcastable(counts, y)
    total = counted.sum(axis=0, keepdims=True)
    bias = (y * counted).sum(axis=0, keepdims=True) / np.where(total > 0, total, 1)
    centred = ((y - bias) * real).reshape(count, -1)
    constant = np.log(np.maximum(bias, 0.1 / count)) if num_classes else bias
    if inputs[0].size * bias.size > _MOST_NUMBERS:
        return Ridge(constant)

    x = np.float64(inputs).reshape(count, -1)
    varies = np.ptp(x, axis=0) > 0
    mean = np.average(x, axis=0, weights=counts)
    deviation = np.where(varies, np.average((x - mean) ** 2, axis=0, weights=counts) ** 0.5, np.inf)
    # Weighted least squares is ordinary least squares on rows scaled by sqrt(weight).
    u, s, vt = np.linalg.svd(roots * (x - mean) / deviation, full_matrices=False)
    projected = u.T @ (roots * centred)
    u /= roots

    # In leave-one-out cross-validation, leave out an example's duplicates along with it. Otherwise
    # they would leak its target.
    groups = group_numbers(inputs)
    copies, totals = np.bincount(groups, counts)[groups, None], np.zeros_like(centred)
    np.add.at(totals, groups, column * centred)

    def leave_one_out(penalty: float) -> np.ndarray:
        kept = s**2 / (s**2 + penalty)
        leverage = (u**2 @ kept + 1 / count)[:, None]
        fitted = u @ (kept[:, None] * projected) - leverage * totals[groups]
        return bias + (fitted / np.maximum(1 - copies * leverage, 1e-12)).reshape(y.shape)

    def loss(predicted: np.ndarray) -> float:
        if num_classes:
            return class_metrics(predicted, targets, lengths, counts)["cross_entropy"]
        return np.sum((predicted - y) ** 2 * counted)

    penalties, gains = _PENALTIES * max(s[0], 1) ** 2, _LOGIT_GAINS if num_classes else [1]
    _, penalty, gain = min(
        (loss(gain * predicted), penalty, gain)
        for penalty, predicted in zip(penalties, map(leave_one_out, penalties), strict=True)
        for gain in gains
    )
    weights = (vt.T * (s / (s**2 + penalty))) @ projected / deviation[:, None]
    intercept = bias - (mean @ weights).reshape(bias.shape)
    errors = (leave_one_out(penalty) - y) * np.sqrt(counted)
    return Ridge(constant, gain * weights, gain * intercept, errors)
