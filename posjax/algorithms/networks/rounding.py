"""Turns the weights of a partner network into expressions whose coefficients are simple fractions.

This works only if each node's state is a single number. The encoder may store that number with any
scale and offset, which the decoder then undoes. To remove that freedom, the weights are first
rewritten for the decoded state, which has the units of the output.

In this file, a *kink* is the affine function that a ReLU is applied to.
"""

import itertools
from fractions import Fraction

import numpy as np

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.snapping import root_mean_square
from posjax.algorithms.symbolic.expressions import Expression, Extreme, linear
from posjax.algorithms.wiring import SIDES, Wiring, communicate, sides_that_matter
from posjax.errors import InputError
from posjax.layers.looped.partner import HALVES, PartnerNetwork
from posjax.types import Params

LARGEST_DENOMINATOR = 10
# The largest RMSE that rounding may add to a step, relative to the root mean square of its
# operands.
TOLERANCE = 0.005

# An affine function: the coefficients of a node's own state and of its partner's, and a constant.
_Row = tuple[Fraction, ...]


def rounded(
    network: PartnerNetwork, params: Params, wiring: Wiring, per_example: bool, x: np.ndarray
) -> PartnerAlgorithm:
    """Returns the network as an algorithm with simple coefficients, or raises InputError.

    The network is run on the lists `x`. Each rounded step must match the network's step, within
    `TOLERANCE`, on the operands that occur in that run.
    """
    if network.features != 1 or len(network.mlp_features) != 1:
        raise InputError(
            f"its steps would not round: they are {len(network.mlp_features)} hidden layers on a "
            f"state of {network.features} numbers, and only one layer on one number can be read"
        )
    (scale,), (offset,) = _affine(params["decoder"]).reshape(2, 1)
    if not scale:
        raise InputError("its output does not depend on its state")
    in_state_units = np.array([[1, 0, 0], [0, 1, 0], [-offset, -offset, scale]]) / scale
    kinks = [in_state_units @ _affine(params[f"{half}_0"]) for half in HALVES]
    met: list[list[np.ndarray]] = [[], []]

    def update(side: int, own: np.ndarray, partner: np.ndarray) -> np.ndarray:
        operands = np.stack([own, partner, np.ones_like(own)], axis=-1)
        units = np.maximum(operands @ kinks[side], 0)
        known = np.concatenate([(operands @ in_state_units)[..., :2], units, operands[..., 2:]], -1)
        new = own + scale * (known @ _affine(params[f"{HALVES[side]}_out"]))[..., 0]
        met[side].append(np.c_[operands.reshape(-1, 3), new.ravel()])
        return new

    slope, intercept = _affine(params["encoder"])[:, 0] * scale + [0, offset]
    first = slope * x + intercept
    if not np.isfinite(communicate(wiring, first, update) ** 2).all():
        raise InputError("its states overflow")
    steps: list[Expression] = [STATE for _ in SIDES]
    for side in sides_that_matter(wiring, per_example):
        rows = np.concatenate(met[side])
        steps[side] = _step(HALVES[side], rows[:, :3], rows[:, 3], kinks[side].T)
    return PartnerAlgorithm(per_example, wiring, _start(x.ravel(), slope, intercept), tuple(steps))


def _start(x: np.ndarray, slope: float, intercept: float) -> Expression:
    exact = slope * x + intercept
    for denominator in range(1, LARGEST_DENOMINATOR + 1):
        factor, constant = _fractions(np.array([slope, intercept]), denominator)
        if root_mean_square(
            float(factor) * x + float(constant) - exact
        ) <= TOLERANCE * root_mean_square(exact):
            return linear((factor, X), constant=constant)
    raise InputError(
        f"its first step would not round: {STATE} = {slope:.4g} * {X} {intercept:+.4g}"
    )


def _step(half: str, operands: np.ndarray, results: np.ndarray, kinks: np.ndarray) -> Expression:
    """Returns the simplest expression that maps `operands` to `results` within the tolerance.

    It prefers fewer ReLUs, and then smaller denominators.
    """
    kinks = _by_importance(kinks, operands, results)
    size, nearest = root_mean_square(operands[:, :2]), (np.inf, STATE)
    denominators = range(1, LARGEST_DENOMINATOR + 1)
    for count, denominator in itertools.product(range(len(kinks) + 1), denominators):
        # After rounding, two ReLUs may have the same input. That includes relu(z) and relu(-z),
        # whose signs `_by_importance` has aligned. Drop the duplicates, and then refit the
        # coefficients by least squares.
        rows = list(dict.fromkeys(_fractions(kink, denominator) for kink in kinks[:count]))
        columns = _columns(operands, np.array(rows, float))
        factors = _fractions(np.linalg.lstsq(columns, results)[0], denominator)
        error = root_mean_square(columns @ np.array(factors, float) - results)
        step = _expression(factors[:3], dict(zip(rows, factors[3:], strict=True)))
        if error <= TOLERANCE * size:
            return step
        nearest = min(nearest, (error / size, str(step)))
    raise InputError(
        f"the {half} half's step would not round: the nearest with simple fractions is {STATE} = "
        f"{nearest[1]}, which is off by {nearest[0]:.1%}, where {TOLERANCE:.1%} is allowed"
    )


def _by_importance(kinks: np.ndarray, operands: np.ndarray, results: np.ndarray) -> np.ndarray:
    """Orders the ReLUs greedily by how much each improves the fit, and normalises their inputs.

    Each ReLU's input z is an affine function of the node's own state and its partner's. It is
    scaled so that the larger of those two coefficients has magnitude 1. Its sign is free to choose,
    because `relu(-z) = relu(z) - z` and the fit has a linear part too. The sign is chosen to make
    the first coefficient positive, or the second if the first is small.
    """
    largest = np.abs(kinks[:, :2]).max(axis=1, keepdims=True)
    kinks = (kinks / np.where(largest > 0, largest, 1))[largest[:, 0] > 0]
    kinks *= np.sign(np.where(np.abs(kinks[:, :1]) > 0.5, kinks[:, :1], kinks[:, 1:2]))

    def misfit(chosen: list[int]) -> float:
        columns = _columns(operands, kinks[chosen])
        return root_mean_square(columns @ np.linalg.lstsq(columns, results)[0] - results)

    order: list[int] = []
    while left := [index for index in range(len(kinks)) if index not in order]:
        order.append(min(left, key=lambda index: misfit([*order, index])))
    return kinks[order]


def _expression(line: _Row, relus: dict[_Row, Fraction]) -> Expression:
    """Builds the expression for an affine function `line` plus a weighted sum of ReLUs.

    `relus` maps each ReLU's input z to its coefficient c. If there is only one ReLU, then
    `line + c relu(z)` is written as the max (for c > 0) or the min of `line` and `line + c z`.
    """

    def of(row: _Row, *more: tuple[Fraction, Expression]) -> Expression:
        return linear((row[0], STATE), (row[1], PARTNER), *more, constant=row[2])

    relus = {row: factor for row, factor in relus.items() if factor}
    if len(relus) != 1:
        return of(line, *((c, Extreme("max", of(z), linear())) for z, c in relus.items()))
    ((kink, factor),) = relus.items()
    other = tuple(a + factor * b for a, b in zip(line, kink, strict=True))
    return Extreme("max" if factor > 0 else "min", *map(of, sorted([line, other], reverse=True)))


def _columns(operands: np.ndarray, kinks: np.ndarray) -> np.ndarray:
    return np.c_[operands, np.maximum(operands @ kinks.reshape(-1, 3).T, 0)]


def _affine(layer: Params) -> np.ndarray:
    """Returns the kernel, with the bias as one more row."""
    kernel = np.asarray(layer["kernel"], np.float64)
    return np.vstack([kernel, layer.get("bias", np.zeros(kernel.shape[1]))])


def _fractions(numbers: np.ndarray, denominator: int) -> _Row:
    return tuple(Fraction(number).limit_denominator(denominator) for number in numbers.tolist())
