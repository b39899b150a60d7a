"""Changing a weighted automaton to a basis in which it has few terms and simple numbers.

A register is one entry of the state vector. In the new basis, the first registers are the constant
1 and the answers. If the update of a register needs a quantity that is not a linear combination of
the registers chosen so far, that quantity becomes another register.

The basis is then improved greedily, for as long as the step gets simpler. Each move either rescales
a register, or adds a multiple of one register to another.
"""

import itertools

import numpy as np

from posjax.algorithms.probing.features import feature_values
from posjax.algorithms.probing.regression import independent_columns, simplified
from posjax.algorithms.weighted.machine import ItemMatrices

_MOST_SWEEPS = 8
_SLACK = 10  # A change of basis may magnify the weights' errors by about this much.
_LEAST_GAIN = 1e-3


def simplest_form(
    weights: ItemMatrices, items: np.ndarray, tolerance: float
) -> ItemMatrices | None:
    """Returns an equivalent, simpler automaton whose register 0 is the constant 1.

    Returns None if it cannot find enough registers for a basis, because the remaining choices are
    linearly dependent to within rounding error.

    Args:
        weights: a minimal automaton from spectral learning. Its state holds the coefficients of a
            linear combination of prefixes.
        items: [count, width], typical items, which show how large each feature gets.
        tolerance: the relative error of the weights.
    """
    tolerance *= _SLACK
    sizes = np.abs(feature_values(weights.features, items)).max(axis=0)
    sizes = np.where(sizes > 0, sizes, 1)
    weights, constant = _with_constant(weights, sizes, tolerance)
    forms = []
    # Simplify both `step - identity` and `step` itself, and keep the better result. The first suits
    # a register that accumulates, as in `s += x`. The second suits a register that each step
    # overwrites, as in `s = x`.
    for carried in weights.identity, 0 * weights.identity:
        changes = weights._replace(step=weights.step - carried)
        registers = _needed_registers(changes, constant, sizes, tolerance)
        if len(registers) < len(constant):
            continue
        changes = _without_noise(changes.in_basis(registers), registers, sizes, tolerance)
        changes = _Simplifier(changes, tolerance).simplest()
        first, step = changes.first, _sum(changes.step, carried, tolerance)
        first[:, 0], step[:, 0] = weights.unit, weights.identity[:, 0]
        first, step, readout = (simplified(a, tolerance) for a in (first, step, changes.readout))
        forms.append(weights._replace(first=first, step=step, readout=readout))
    return min(forms, key=_complexity, default=None)


def start_of(weights: ItemMatrices) -> np.ndarray | None:
    """Returns a start state that needs no special rule for the first item, or None.

    An ordinary step from that state gives the same result as `weights.first` does.
    """
    matrix, wanted = np.concatenate(weights.step), weights.first.ravel()
    start, used = np.zeros(matrix.shape[1]), independent_columns(matrix, 1e-6)
    start[used] = np.linalg.lstsq(matrix[:, used], wanted)[0]
    start = simplified(np.where(np.abs(start) < 1e-9, 0, start), 1e-6)
    return start if np.allclose(matrix @ start, wanted, rtol=1e-9, atol=1e-12) else None


def _with_constant(
    weights: ItemMatrices, sizes: np.ndarray, tolerance: float
) -> tuple[ItemMatrices, np.ndarray]:
    """Returns the automaton, and the coefficients of a combination of registers that is always 1.

    If the registers always sum to 1, the coefficients are all 1. Otherwise the automaton is
    extended with a new register that holds the constant 1.
    """
    first, step, unit = weights.first, weights.step, weights.unit
    # Check whether the registers sum to 1 after the first item, and every step keeps that sum.
    totals = np.c_[first.sum(axis=1), step.sum(axis=1)]
    scale = np.abs(step * sizes[:, None, None]).max()
    if (np.abs(totals - unit[:, None]) * sizes[:, None]).max() <= tolerance * scale:
        return weights, np.ones(first.shape[1])
    step = np.pad(step, ((0, 0), (1, 0), (1, 0)))
    step[:, 0, 0] = unit
    readout = np.pad(weights.readout, ((0, 0), (1, 0)))
    wider = weights._replace(first=np.c_[unit, first], step=step, readout=readout)
    return wider, np.eye(step.shape[1])[0]


def _needed_registers(
    weights: ItemMatrices, constant: np.ndarray, sizes: np.ndarray, tolerance: float
) -> np.ndarray:
    """Returns a basis that spans the constant, the answers and everything that they depend on.

    Each row is a new register, as a linear combination of the old ones.
    """
    registers = [constant]

    def add(register: np.ndarray, scale: float) -> None:
        known = np.linalg.qr(np.transpose(registers)).Q
        if np.linalg.norm(register - known @ (register @ known)) > tolerance * scale:
            registers.append(register)

    for answer in weights.readout:
        add(answer, float(np.linalg.norm(answer)))
    for register in registers:  # The list grows, so this is a breadth-first search.
        read = register @ weights.step
        scale = max(np.linalg.norm(register), *np.linalg.norm(read, axis=1) * sizes)
        for each, size in zip(read, sizes, strict=True):
            add(each, scale / size)
    return np.array(registers)


def _without_noise(
    weights: ItemMatrices, registers: np.ndarray, sizes: np.ndarray, tolerance: float
) -> ItemMatrices:
    """Zeroes each term that is negligible compared with the register or output that it adds to."""
    norms = np.linalg.norm(registers, axis=1)
    of_first = np.abs(weights.first) * sizes[:, None]
    of_step = np.abs(weights.step) * sizes[:, None, None] * norms
    of_readout = np.abs(weights.readout) * norms
    least = tolerance * np.maximum(norms, of_step.max(axis=(0, 2)))
    return weights._replace(
        first=weights.first * (of_first > least),
        step=weights.step * (of_step > least[:, None]),
        readout=weights.readout * (of_readout > tolerance * of_readout.max(axis=1, keepdims=True)),
    )


class _Simplifier:
    """Greedily lowers the `_costs` of the weights, by elementary changes of basis."""

    def __init__(self, weights: ItemMatrices, tolerance: float) -> None:
        self._weights, self._tolerance = weights, tolerance

    def simplest(self) -> ItemMatrices:
        size = self._weights.first.shape[1]
        pairs = [(i, j) for i, j in itertools.permutations(range(size), 2) if i]
        for _ in range(_MOST_SWEEPS):
            gains = [self._rescale(register) for register in range(1, size)]
            if not any([*gains, *[self._add_multiple(*pair) for pair in pairs]]):
                break
        return self._weights

    def _rescale(self, i: int) -> bool:
        """Scales register i by the factor that lowers the cost most.

        Returns False, and changes nothing, if no factor lowers the cost.
        """
        _, first, step, readout, _ = self._weights
        others = np.arange(step.shape[1]) != i
        written, read = step[:, i, others].ravel(), np.append(step[:, others, i], readout[:, i])
        written, read = written[written != 0], read[read != 0]
        factors = np.unique([1, -1, *1 / written, *read])[:, None]
        if (factor := self._best(factors, np.c_[written * factors, read / factors], 1)) is None:
            return False
        first[:, i] *= factor
        step[:, i] *= factor
        step[:, :, i] /= factor
        readout[:, i] /= factor
        return True

    def _add_multiple(self, i: int, j: int) -> bool:
        """Adds to register i the multiple of register j that lowers the cost most.

        This changes row i and column j of each matrix. Returns whether any multiple lowers the
        cost.
        """
        _, first, step, readout, _ = self._weights
        rows, columns = np.arange(step.shape[1]) != i, np.arange(step.shape[1]) != j
        now = np.r_[step[:, i, j], step[:, i, columns].ravel(), step[:, rows, j].ravel()]
        slopes = np.r_[
            _sum(step[:, j, j], -step[:, i, i], self._tolerance),
            step[:, j, columns].ravel(),
            -step[:, rows, i].ravel(),
        ]
        now, slopes = np.r_[now, readout[:, j]], np.r_[slopes, -readout[:, i]]
        if not (cancels := (now != 0) & (slopes != 0)).any():
            return False
        bends = np.pad(-step[:, j, i], (0, len(now) - len(step)))
        changes = (slopes != 0) | (bends != 0)
        factors = np.unique([0, *-now[cancels] / slopes[cancels]])[:, None]
        rates = slopes[changes] + factors * bends[changes]
        moved = _sum(now[changes], factors * rates, self._tolerance)
        if (factor := self._best(factors, moved, 0)) is None:
            return False
        first[:, i] = _sum(first[:, i], factor * first[:, j], self._tolerance)
        step[:, i] = _sum(step[:, i], factor * step[:, j], self._tolerance)
        step[:, :, j] = _sum(step[:, :, j], -factor * step[:, :, i], self._tolerance)
        readout[:, j] = _sum(readout[:, j], -factor * readout[:, i], self._tolerance)
        return True

    def _best(self, factors: np.ndarray, outcomes: np.ndarray, unchanged: int) -> float | None:
        costs = _costs(outcomes, self._tolerance).sum(axis=1)
        gain = costs[factors[:, 0] == unchanged].min() - costs.min()
        return float(factors[costs.argmin(), 0]) if gain > _LEAST_GAIN else None


def _sum(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    """Adds two arrays, giving exactly 0 where they cancel."""
    total = a + b
    return np.where(np.abs(total) <= tolerance * np.abs(a), 0, total)


def _costs(weights: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    """Returns a cost for each weight, which measures how much it complicates the printed loop.

    A zero costs nothing. Any other weight costs 1, plus a little more if its magnitude is far from
    1, if it has many digits, or if it is negative.
    """
    sizes = np.abs(np.where(weights == 0, 1, weights))
    digits = sum(np.abs(sizes - sizes.round(places)) > tolerance * sizes for places in (0, 4))
    return (weights != 0) + 0.2 * np.abs(np.log(sizes)) + 0.4 * digits + 0.02 * (weights < 0)


def _complexity(weights: ItemMatrices) -> float:
    """Returns the total cost of the step and the readout.

    A term that only carries a register's value over to the next step costs nothing.
    """
    step = np.minimum(_costs(weights.step), _costs(weights.step - weights.identity))
    return float(step.sum() + _costs(weights.readout).sum())
