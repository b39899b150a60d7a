"""Detects scans that are correct over the real numbers, but accumulate error in float32.

For example, a running sum clipped to [0, 5] can be computed as the difference of two registers
(state variables) that both grow without bound. That algorithm can be proved correct, but its
rounding error grows with the length of the list, while the plain loop's error does not. This growth
is called *drift*, and an algorithm that drifts does not count as exact.
"""

import jax
import numpy as np

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.judging.judge import TOLERANCE
from posjax.algorithms.scans.base import Scan
from posjax.tasks.functions import on_the_cpu
from posjax.tasks.lists.prefixes import ALL, SUFFIX
from posjax.types import Tree

_LENGTH = 2**20
# Only bounded answers are checked for drift. A list's answers count as bounded if their largest
# magnitude is at most `_GROWTH` times the largest in the first 1/`_EARLY` of the list.
_EARLY, _GROWTH = 64, 2
# A register counts as large if it exceeds the largest answer by this factor. Drift is checked only
# where a register is large, since subtracting smaller registers cannot lose much precision.
_LARGE_STATE = 100
# A mean or a variance is a quotient of running totals, so it inherits their relative error no
# matter how the loop is written. An answer is therefore allowed up to this multiple of the totals'
# relative error. A larger error must come from catastrophic cancellation.
_MOST_AMPLIFIED = 16


def drift_of(algorithm: Algorithm, inputs: np.ndarray, may_be_fractions: bool) -> str | None:
    """Describes how far a scan drifts on long lists, or returns None if it does not drift.

    The description is a phrase such as "drifts in float32, by 0.5 on a list of 1,048,576". The scan
    is run in float32 and in float64 and the results are compared, so no targets are needed. Answers
    that grow with the list are not checked, as any loop accumulates rounding error in those.

    Args:
        algorithm: the algorithm to test. Only a scan from numbers to numbers can fail.
        inputs: lists [count, n, ...] from which the items are drawn.
        may_be_fractions: whether integer items may be perturbed to non-integers. Float32 adds
            integers without rounding, which would hide the drift.
    """
    if not isinstance(algorithm, Scan) or algorithm.gives_classes or algorithm.fold.num_symbols:
        return None
    lists, scan = _long_lists(inputs, may_be_fractions), algorithm.sequential_module.scan
    with on_the_cpu():
        rounded, state = jax.device_get(scan(lists))
        if algorithm.per_example or algorithm.over == ALL:
            early = jax.device_get(scan(lists[:, : _LENGTH // _EARLY])[0])
        else:
            early = rounded[:, :: -1 if algorithm.over == SUFFIX else 1][:, : _LENGTH // _EARLY]
        size = _largest(rounded)
        is_suspect = size <= _GROWTH * _largest(early).max()
        is_suspect &= _largest(np.stack(state, axis=1)) > _LARGE_STATE * size
        if not is_suspect.any():
            return None
        with jax.enable_x64():
            precise, precise_state = jax.device_get(scan(lists.astype(np.float64)))
    tolerance = max(TOLERANCE, _MOST_AMPLIFIED * _rounding_of_totals(state, precise_state, size))
    error = _largest(rounded - precise)[is_suspect].max()
    if not error > tolerance * _largest(precise)[is_suspect].max():
        return None
    return f"drifts in float32, by {error:.2g} on a list of {_LENGTH:,}"


def _rounding_of_totals(rounded: Tree, precise: Tree, size: np.ndarray) -> float:
    """Returns the largest relative float32 error among the running totals.

    A register counts as a total if its final value is far larger than the answer's `size`.
    """
    rounded, precise = np.array(rounded), np.array(precise)
    is_total = np.isfinite(precise) & (np.abs(precise) > _LARGE_STATE * size)
    return float(np.abs(rounded[is_total] / precise[is_total] - 1).max(initial=0))


def _long_lists(inputs: np.ndarray, may_be_fractions: bool) -> np.ndarray:
    """Draws three long lists of items from `inputs`.

    The first list is drawn from all the items, the second from the smaller half of them, and the
    third from the larger half.
    """
    rng, items = np.random.default_rng(0), inputs.reshape(-1, *inputs.shape[2:])
    ranked = items[np.argsort(items.reshape(len(items), -1)[:, 0])]
    lists = np.array([rng.choice(pool, _LENGTH) for pool in (items, *np.array_split(ranked, 2))])
    if may_be_fractions and (items % 1 == 0).all():
        lists = lists + rng.random(lists.shape) * (np.roll(lists, 1, axis=1) - lists)
    return lists.astype(np.float32)


def _largest(array: np.ndarray) -> np.ndarray:
    """Returns the largest magnitude in each list, ignoring infinities, which registers may hold."""
    return np.abs(np.nan_to_num(array, posinf=0, neginf=0)).reshape(len(array), -1).max(axis=1)
