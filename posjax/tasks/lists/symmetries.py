"""Detects whether a function of lists is invariant or equivariant to scaling and to shifting.

A symmetry must pass two tests. The first checks its equation, such as f(c x) = c f(x), on small
random batches ("probes") of many magnitudes. Moderate magnitudes come first, so that a function
with no symmetry is never called on extreme values.

The second test uses the training lists. A model enforces a symmetry by normalising each list before
its network reads it. So the test checks that each target can be recovered from the function's value
on the normalised list.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from posjax.config.symmetry import EQUIVARIANT, Symmetries
from posjax.errors import InputError
from posjax.tasks.examples import Examples
from posjax.tasks.lists.time_limit import TimeLimited

LISTS_IN_A_PROBE = 30

_UNITS = [2.0**power for size in (0, 3, 8, 14, 22, 32) for power in {size, -size}]
_OFFSETS = (0.375, -1.25, 13, -97, 1024)  # In multiples of a list's largest magnitude.
# Probe values are rounded to this many bits, so that they stay exact in float32 after scaling or
# shifting. Otherwise, in a function that computes in float32, rounding could break a tie. The
# counts are chosen so that float32's 24 bits can hold a value times 0.75 (for scaling), or a value
# plus the largest offset (for shifting).
_BITS_FOR_SCALING, _BITS_FOR_SHIFTING = 22, 11
_TOLERANCE = 1e-5
# However large the targets are, an error may not exceed this share of their standard deviation.
_MOST_OF_THE_DEVIATION = 1e-3
_FLOAT32_NOISE, _FLOAT64_NOISE = 1e-6, 1e-14
# Shift equivariance is not enforced if subtracting each list's mean from its targets would increase
# their standard deviation by more than this factor (see `_mean_swamps_the_targets`).
_MOST_CANCELLATION = 10

Function = Callable[[np.ndarray], np.ndarray]  # It takes a batch of lists.
Draw = Callable[[], Iterable[np.ndarray]]  # Gives batches of lists, each of one length.


def find_symmetries(
    function: Function,
    draw_probes: Draw,
    draw_training: Callable[[], Iterable[Examples]],
    kinds: Sequence[str],
) -> Symmetries:
    """Returns the symmetries that hold both on the probes and on the training lists.

    If the function raises an error while a symmetry is being tested, that symmetry is rejected.

    Args:
        function: the task's function.
        draw_probes: gives a few new lists at each call.
        draw_training: gives the training examples. It is called only if some symmetry passes the
            probes.
        kinds: the kinds of symmetry to test for: `INVARIANT`, `EQUIVARIANT` or both.
    """
    # The probes lie far outside the sampler's range, where the function might never return.
    limited = TimeLimited(function)
    scales, shifts = (
        [kind for kind in kinds if _passes(probes(limited, draw_probes, kind))]
        for probes in (_scale_probes, _shift_probes)
    )
    if not (scales or shifts):
        return Symmetries()
    training = [(batch.inputs.astype(np.float64), batch.targets) for batch in draw_training()]
    if all((targets == targets[0]).all() for _, targets in training):
        return Symmetries()  # Constant targets are not evidence for any symmetry.

    # Also probe the training lists with the most unusual targets, since random probes may miss a
    # rare event.
    unusual = functools.partial(_most_unusual, *max(training, key=lambda batch: batch[0].size))
    scales = [kind for kind in scales if _passes(_scale_probes(limited, unusual, kind))]
    shifts = [kind for kind in shifts if _passes(_shift_probes(limited, unusual, kind))]
    if EQUIVARIANT in shifts and _mean_swamps_the_targets(training):
        shifts.remove(EQUIVARIANT)

    for laws in itertools.starmap(Symmetries, itertools.product([*scales, None], [*shifts, None])):
        checks = (_normal_form_suffices(function, *batch, laws) for batch in training)
        if any(laws) and _passes(checks):
            return laws
    return Symmetries()


def is_nearly_equivariant(function: Function, lists: np.ndarray, factor: float) -> bool:
    """Checks f(c x) = c f(x) for c = `factor`, with a looser tolerance than detection uses.

    This check is for a function that the user has declared to be scale-equivariant.
    """
    actual, expected = function(factor * lists), factor * function(lists)
    errors, sizes = (
        np.abs(each).reshape(len(each), -1).max(axis=1) for each in (actual - expected, expected)
    )
    return bool((errors <= 10 * _TOLERANCE * np.maximum(sizes, np.median(sizes))).all())


def _passes(checks: Iterable[bool]) -> bool:
    try:
        return all(checks)
    except InputError:
        return False


def _scale_probes(function: Function, draw: Draw, kind: str) -> Iterator[bool]:
    for unit in _UNITS:
        # The 0.75 is needed because scaling by a power of two leaves a float's mantissa unchanged,
        # and so would not expose a function that depends on the mantissa.
        factor = 0.75 * unit
        gain = factor if kind == EQUIVARIANT else 1
        for drawn in draw():
            lists = drawn.astype(np.float64)
            if (lists == np.float32(lists)).all():
                lists = _rounded(lists, _power_of_two_above(lists) / 2**_BITS_FOR_SCALING)
            yield _agree(function(factor * lists) / gain, function(lists))


def _shift_probes(function: Function, draw: Draw, kind: str) -> Iterator[bool]:
    for unit in _UNITS:
        for drawn in draw():
            # Centre each list before rounding it. Otherwise all the values of a list far from zero
            # would round to the same number.
            lists = drawn.astype(np.float64)
            if lists[0].size > 1:
                lists = lists - _like(lists, _means(lists))
            sizes = unit * _power_of_two_above(_magnitudes(lists))
            lists = _rounded(unit * lists, _like(lists, sizes) / 2**_BITS_FOR_SHIFTING)
            offsets = np.resize(np.array(_OFFSETS), len(lists)) * sizes
            shifted, expected = function(lists + _like(lists, offsets)), function(lists)
            added = _like(shifted, offsets) if kind == EQUIVARIANT else 0
            yield _agree(shifted - added, expected, _FLOAT32_NOISE * np.abs(added))


def _normal_form_suffices(
    function: Function, lists: np.ndarray, targets: np.ndarray, laws: Symmetries
) -> bool:
    """Returns whether the targets can be recovered by calling `function` on normalised lists.

    Each list is centred if `laws` has a shift symmetry, and rescaled if it has a scale symmetry.
    The function is applied to the normalised list. Where the symmetry is an equivariance, the
    result is then scaled or shifted back, before it is compared with the target.

    The means and the scale factors have few significant bits, so that normalising causes no
    rounding error. Otherwise rounding could break an exact tie, such as one between a sum and an
    item, and the function would seem to violate a symmetry that it does have.
    """
    scale, shift = laws
    means = _means(lists).astype(np.float32) if shift else np.zeros(len(lists))
    lists = lists - _like(lists, means)
    factors = 0.75 / _power_of_two_above(_magnitudes(lists)) if scale else np.ones(len(lists))
    answers = function(lists * _like(lists, factors))
    if scale == EQUIVARIANT:
        answers = answers / _like(answers, factors)
    if shift == EQUIVARIANT:
        answers = answers + _like(answers, means)
    return _agree(answers, targets)


def _mean_swamps_the_targets(training: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Returns whether enforcing shift equivariance would make the targets too hard to learn.

    The network would predict each target minus its list's mean. If those differences vary far more
    than the targets do, the network must cancel the mean more precisely than it can. An example is
    the minimum of heavy-tailed values, which is tiny compared with their mean.
    """
    of_network = sum(np.var(y - _like(y, _means(x))) for x, y in training)
    return bool(of_network > _MOST_CANCELLATION**2 * sum(np.var(y) for _, y in training))


def _most_unusual(lists: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """Returns one batch, of the lists whose targets lie furthest from the median."""
    distances = _magnitudes(targets - np.median(targets, axis=0))
    return [lists[np.argsort(distances)[-LISTS_IN_A_PROBE:]]]


def _agree(actual: np.ndarray, expected: np.ndarray, slack: np.ndarray | float = 0) -> bool:
    """Returns whether two batches of outputs are equal, to within a tolerance.

    The tolerance is relative to the size and standard deviation of each output column, so that
    neither a large column nor a large constant term can hide an error.
    """
    deviations = expected.std(axis=0)
    allowed = np.minimum(
        _TOLERANCE * (np.abs(expected) + deviations), _MOST_OF_THE_DEVIATION * deviations
    )
    allowed = allowed + _FLOAT64_NOISE * np.abs(expected).max() + slack
    return bool((np.abs(actual - expected) <= allowed).all())  # NaN compares as False.


def _means(lists: np.ndarray) -> np.ndarray:
    return lists.reshape(len(lists), -1).mean(axis=1)


def _magnitudes(lists: np.ndarray) -> np.ndarray:
    return np.abs(lists).reshape(len(lists), -1).max(axis=1)


def _like(batch: np.ndarray, for_each_row: np.ndarray) -> np.ndarray:
    """Reshapes `for_each_row`, of shape [count], so that it broadcasts against `batch`."""
    return for_each_row.reshape(-1, *(1,) * (batch.ndim - 1))


def _power_of_two_above(values: np.ndarray) -> np.ndarray:
    return 2.0 ** np.frexp(values)[1]


def _rounded(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    return grid * np.round(values / grid)
