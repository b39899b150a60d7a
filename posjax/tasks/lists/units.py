"""Standardises a function's inputs and targets, without breaking the model's symmetries.

To preserve a scale symmetry, the standardisation may divide the values, but must not subtract
anything from them. To preserve a shift symmetry, it must divide all columns by the same number.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import numpy as np

from posjax.config.symmetry import EQUIVARIANT, Standardization, Symmetries
from posjax.config.tasks import ArraySettings
from posjax.tasks.arrays.scaling import Scaling, Spread, may_be_ids
from posjax.tasks.examples import Examples
from posjax.tasks.numbers import real_nodes
from posjax.types import Array

# This threshold has two main uses. Columns are standardised separately if their spreads differ by
# this factor, or if their medians are this many spreads apart. And values count as far from zero if
# their mean is this many standard deviations from it.
_FAR = 10


@dataclasses.dataclass(frozen=True)
class Units:
    """The means and deviations of a task's inputs and targets, measured on a sample.

    These statistics decide whether the values are standardised, and how. Values are "of unit size"
    if a network can learn from them as they are (see `Spread.is_of_unit_size`).

    Attributes:
        examples: the sample, unscaled and in float64.
        has_other_lengths: whether some test has lists of a length other than n.
    """

    examples: Examples
    settings: ArraySettings
    has_other_lengths: bool

    def standardization(self, laws: Symmetries, leeway: float) -> Standardization:
        """Decides what to standardise, and drops any symmetry that would hinder learning.

        Args:
            laws: the scale and shift symmetries of the task's function.
            leeway: targets that are within this factor of unit size are not standardised.
        """
        x, (scale, shift) = self.examples.inputs, laws
        if _has_mixed_columns(x, self._lengths):
            # A mean over different quantities, such as an amount and a rate, is meaningless.
            shift = None
        if not shift and _is_far_from_zero(self.inputs):
            # Values far from zero must be centred to be learned well, and centring would break the
            # scale symmetry.
            scale = None
        spreads = [self.inputs, self._centred_inputs] if shift else [self.inputs]
        inputs = not (self.settings.num_symbols or all(each.is_of_unit_size for each in spreads))
        return Standardization(
            Symmetries(scale, shift),
            inputs,
            targets=not (self.settings.num_classes or _is_near_unit_size(self.targets, leeway)),
            inputs_may_be_ids=may_be_ids(x, self.inputs),
        )

    def scaling(self, laws: Symmetries, target_of: Callable[[np.ndarray], Array]) -> Scaling:
        """Returns the scaling that the settings ask for.

        Args:
            laws: the symmetries that the model has.
            target_of: gives the targets of a batch of lists, or None if it cannot.
        """
        # An empty `Scaling` is not saved, but loading the run expects a saved scaling. So start
        # from a gain of 1, which has no effect.
        scaling = Scaling(gain=np.float32(1))
        if self.settings.standardize_inputs:
            scaling = Scaling(*self._input_scaling(laws))
        if laws.shift_symmetry == EQUIVARIANT:  # The targets are then in the inputs' own units.
            if scaling.mean is None:
                return scaling
            origin = scaling.mean.reshape(()) if scaling.mean.any() else None
            return scaling._replace(gain=np.float32(scaling.deviation.item()), origin=origin)
        if not self.settings.standardize_targets or self.settings.num_classes:
            return scaling
        if laws.scale_symmetry == EQUIVARIANT:
            return scaling._replace(gain=np.float32(self._size_of_targets_less(0)))
        zero = np.zeros_like(self.examples.inputs[:1])
        centre = self._centre(target_of(zero if scaling.mean is None else zero + scaling.mean))
        size = self._size_of_targets_less(centre)
        scaling = scaling._replace(gain=np.float32(size))
        # If `centre` has an entry for each node, it must be truncated to fit a shorter list. It
        # then has to be stored as `bias`, because `Scaling` does not truncate `origin`.
        must_be_cut = self._lengths_of_targets is not None and centre.shape[1] > 1
        if Spread(centre, size).is_lost_in_float32 and not must_be_cut:
            return scaling._replace(origin=centre)
        return scaling._replace(bias=np.float32(centre))

    def can_keep(self, scaling: Scaling) -> bool:
        """Returns whether another task's scaling also brings these values to about unit size."""
        scaled = scaling.examples(self.examples)
        values = [] if scaling.mean is None else [scaled.inputs]
        if self.settings.standardize_targets and not self.settings.num_classes:
            values.append(scaling.network_targets(scaled))
        return all(Spread.of(each, None, by_column=False).is_of_unit_size for each in values)

    @functools.cached_property
    def inputs(self) -> Spread:
        x, lengths = self.examples.inputs, self._lengths
        by_node = lengths is None and not self.has_other_lengths and _has_mixed_nodes(x, lengths)
        return Spread.of(x, lengths, by_node)

    @functools.cached_property
    def targets(self) -> Spread:
        y, lengths = self.examples.targets, self._lengths_of_targets
        if self.settings.per_example:
            return Spread.of(y, None, by_column=True)
        return Spread.of(y, lengths, not self.has_other_lengths and _has_mixed_nodes(y, lengths))

    def _centre(self, at_zero: Array) -> np.ndarray:
        """Returns the constant to subtract from the targets: `at_zero`, or else their mean.

        `at_zero` is the target of the list that standardises to all zeros, or None if that is
        unknown. It is preferred if it lies near the other targets, because the network then has to
        map 0 to 0. The network can then compute a function like a sum or a range without using its
        biases. If it needed them, it would learn such a function slowly.
        """
        mean = self.targets.mean
        if at_zero is None:
            return mean
        if not self.settings.per_example:
            same_at_each_node = (at_zero == at_zero[:, :1]).all()
            at_zero = at_zero[:, :1] if same_at_each_node or self.has_other_lengths else at_zero
        is_near = self._size_of_targets_less(at_zero) <= _FAR * self._size_of_targets_less(mean)
        return at_zero if is_near.all() else mean

    def _size_of_targets_less(self, centre: Array) -> np.ndarray:
        """Returns the root mean square of the targets minus `centre`.

        The result is one value for all nodes, unless the nodes' statistics differ widely.
        """
        left, lengths = self.examples.targets - centre, self._lengths_of_targets
        may_differ = lengths is None and not self.has_other_lengths
        by_column = self.settings.per_example or (may_differ and _has_mixed_nodes(left, None))
        return _root_mean_square(Spread.of(left, lengths, by_column))

    def _input_scaling(self, laws: Symmetries) -> Spread:
        if laws.shift_symmetry:
            # The model itself subtracts each list's mean. So subtract the overall mean here only if
            # it is so large that float32 would lose the differences between values.
            overall = Spread(self.inputs.mean.mean(keepdims=True), self._centred_inputs.deviation)
            mean = overall.mean if overall.is_lost_in_float32 else 0 * overall.mean
            return Spread(mean, _nearest_power_of_two(overall.deviation))
        if laws.scale_symmetry:
            size = _root_mean_square(self.inputs)
            return Spread(0 * size, _nearest_power_of_two(size))
        return self.inputs

    @functools.cached_property
    def _centred_inputs(self) -> Spread:
        """The spread of all values, after subtracting each list's own mean."""
        x = _with_nan_for_padding(self.examples.inputs, self._lengths)
        centred = x - np.nanmean(x, axis=tuple(range(1, x.ndim)), keepdims=True)
        real = centred[~np.isnan(centred)]
        return Spread.of(real.reshape(-1, *(1,) * (x.ndim - 1)), None, by_column=False)

    @property
    def _lengths(self) -> Array:
        return self.examples.lengths if self.settings.variable_length else None

    @property
    def _lengths_of_targets(self) -> Array:
        return None if self.settings.per_example else self._lengths


def _has_mixed_nodes(values: np.ndarray, lengths: Array) -> bool:
    """Returns whether some feature of [count, n, ...] differs widely from node to node.

    The nodes then probably hold different quantities, as the columns of a table do.
    """
    values = _with_nan_for_padding(values, lengths).reshape(*values.shape[:2], -1)
    return any(_columns_differ(table) for table in np.moveaxis(values, -1, 0))


def _has_mixed_columns(values: np.ndarray, lengths: Array) -> bool:
    """Returns whether the nodes or features of [count, n, ...] differ widely from each other."""
    return _columns_differ(_with_nan_for_padding(values, lengths).reshape(len(values), -1))


def _columns_differ(table: np.ndarray) -> bool:
    """Returns whether the columns of a table differ widely in location or in spread.

    It uses medians and median absolute deviations, because the standard deviations of heavy-tailed
    columns can differ widely by chance alone.
    """
    # A constant column's width is NaN, which would cause a warning.
    with warnings.catch_warnings(action="ignore"):
        medians = np.nanmedian(table, axis=0)
        distances = np.abs(table - medians)
        widths = np.nanmedian(np.where(distances > 0, distances, np.nan), axis=0)
        widest, narrowest = np.nanmax(widths), np.nanmin(widths)
    apart = np.nanmax(medians) - np.nanmin(medians)
    return bool(widest > _FAR * narrowest or apart > _FAR * widest)


def _is_far_from_zero(spread: Spread) -> bool:
    return bool((np.abs(spread.mean) > _FAR * spread.deviation).any())


def _is_near_unit_size(spread: Spread, leeway: float) -> bool:
    """Returns whether each column is within a factor of `leeway` of unit size."""
    factor = np.clip(spread.deviation, 1 / leeway, leeway)
    return Spread(spread.mean / factor, spread.deviation / factor).is_of_unit_size


def _root_mean_square(spread: Spread) -> np.ndarray:
    return np.hypot(spread.mean, spread.deviation)


def _with_nan_for_padding(values: np.ndarray, lengths: Array) -> np.ndarray:
    return values if lengths is None else np.where(real_nodes(lengths, values), values, np.nan)


def _nearest_power_of_two(sizes: np.ndarray) -> np.ndarray:
    """Rounds each size to a power of two.

    Dividing by a power of two causes no rounding error, so the model's symmetries stay exact.
    """
    return 2.0 ** np.round(np.log2(sizes))
