"""Standardises a user's inputs, and converts the network's outputs back to the user's units."""

import io
from typing import NamedTuple

import jax
import numpy as np

from posjax.errors import InputError, describe, named
from posjax.tasks.examples import Examples
from posjax.tasks.numbers import broadcastable, is_traced, real_nodes
from posjax.types import Array, StoredPath, Values

_FILE = "scaling.npz"
# Values whose mean is more than this many standard deviations from zero need float64. At that
# distance, float32's rounding error reaches a thousandth of a standard deviation.
_MAX_MEAN_IN_DEVIATIONS = 2**14
# Columns share one mean and standard deviation, unless one column's deviation is this many times
# another's, or their means differ widely.
_MAX_DEVIATION_RATIO = 4
_MOST_IDS = 2**20


class Spread(NamedTuple):
    """A mean and a standard deviation, shaped to broadcast against a batch."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        lengths: Array,
        by_column: bool | None = None,
        weights: Array = None,
    ) -> "Spread":
        """Measures the mean and standard deviation of values [examples, n, ...].

        With `by_column=True`, each of the n positions gets its own mean and deviation, as suits a
        table's columns. With False, all positions share them, as suits a time series. By default,
        they are shared if the positions have similar statistics.
        """
        real = True if lengths is None else real_nodes(lengths, values)

        def over(*axes: int) -> tuple[np.ndarray, np.ndarray]:
            options: Values = {"axis": axes, "dtype": np.float64, "keepdims": True, "where": real}
            if weights is None:
                return values.mean(**options), values.std(**options)
            each = np.broadcast_to(broadcastable(np.float64(weights), values), values.shape)
            total = each.sum(**options)
            # Subtract one of the values first, so that a constant column gets exactly zero
            # deviation.
            first = np.float64(values[(slice(1),) * len(axes)])
            mean = first + (each * (values - first)).sum(**options) / total
            return mean, np.sqrt((each * (values - mean) ** 2).sum(**options) / total)

        if by_column is None:
            means, deviations = over(0)
            unlike = deviations.max(axis=1) > _MAX_DEVIATION_RATIO * deviations.min(axis=1)
            by_column = (unlike | (means.std(axis=1) > deviations.mean(axis=1))).any()
        mean, deviation = over(0) if by_column else over(0, 1)
        constant = deviation <= 1e-15 * np.abs(mean)
        # The last bits of a sum depend on the order of summation, which differs between machines.
        # Round the mean and the deviation, so that every machine gets the same scaled examples.
        deviation = np.where(constant, np.maximum(np.abs(mean), 1), deviation).astype(np.float32)
        deviation = np.maximum(deviation, np.finfo(np.float32).tiny).astype(np.float64)
        return cls(np.round(1024 * mean / deviation) / 1024 * deviation, deviation)

    @property
    def is_of_unit_size(self) -> bool:
        centred = np.abs(self.mean) <= 10 * self.deviation
        return bool((centred & (self.deviation >= 0.1) & (self.deviation <= 10)).all())

    @property
    def is_lost_in_float32(self) -> bool:
        return bool((np.abs(self.mean) > _MAX_MEAN_IN_DEVIATIONS * self.deviation).any())


def may_be_ids(values: np.ndarray, spread: Spread) -> bool:
    """Returns whether some column holds only non-negative integers, like embedding indices."""
    ids = ((values % 1 == 0) & (values >= 0) & (values < _MOST_IDS)).all(axis=0)
    return bool((ids & values.any(axis=0)).any()) and not spread.is_lost_in_float32


class Scaling(NamedTuple):
    """The affine maps that are applied to a network's inputs and to its outputs.

    The network reads z = (x - mean) / deviation. The answer is gain * network(z) + z @ weights +
    bias + origin. Each array broadcasts against a batch, and a term that is None is omitted.

    Attributes:
        gain: multiplies the network's outputs.
        weights: the linear skip connection, [flattened input size, flattened output size].
        bias: the constant term.
        origin: an offset of the targets that is too large to add in float32, as for timestamps. It
            is subtracted from the training targets, and `absolute` adds it back.
    """

    mean: Array = None
    deviation: Array = None
    gain: Array = None
    weights: Array = None
    bias: Array = None
    origin: Array = None

    @classmethod
    def read(cls, folder: StoredPath) -> "Scaling":
        try:
            with np.load(io.BytesIO((folder / _FILE).read_bytes())) as archive:
                return cls(**archive)
        except Exception as error:  # A missing or corrupt file can raise many types of error.
            raise InputError(
                f"{folder / _FILE} cannot be read ({describe(error)}); "
                "the call that wrote the folder writes it again"
            ) from error

    @property
    def files(self) -> dict[str, bytes]:
        """The file from which `read` restores this scaling, as {name: contents}.

        The dict is empty if the scaling changes nothing.
        """
        arrays = {name: array for name, array in self._asdict().items() if array is not None}
        np.savez(archive := io.BytesIO(), **arrays)
        return {_FILE: archive.getvalue()} if arrays else {}

    @property
    def changes_nothing(self) -> bool:
        return all(array is None for array in self)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round away the differences between inputs, as for timestamps."""
        return self.mean is not None and Spread(self.mean, self.deviation).is_lost_in_float32

    def inputs(self, x: Array, lengths: Array) -> Array:
        """Returns the standardised inputs z, in float32. The mean is subtracted before the cast."""
        self._check_length(x.shape[1])
        if self.mean is None:
            return x.astype(np.float32)
        if is_traced(x) and self.needs_float64 and x.dtype != np.float64:
            raise InputError(
                f"this model's inputs are too far from zero for {x.dtype}, so under a "
                "transformation they must be float64; use jax.enable_x64(True)"
            )
        mean, deviation = self.mean, self.deviation
        # The code may run on a TPU, which only emulates float64, so stay in float32.
        if is_traced(x) and x.dtype != np.float64:
            mean, deviation = np.float32(mean), np.float32(deviation)
        with np.errstate(over="ignore"):  # The predictor reports the overflow later.
            z = ((x - mean) / deviation).astype(np.float32)
        return z if lengths is None else z * real_nodes(lengths, z)

    def outputs(self, network_outputs: Array, z: Array) -> Array:
        """Returns the answers in the user's units, without adding `origin`."""
        outputs = network_outputs if self.gain is None else self.gain * network_outputs
        if self.weights is not None:
            rows = z.reshape(len(z), np.prod(z.shape[1:], dtype=int))
            # A shorter list uses only the first rows of the weights, so it needs no padding.
            weights = self.weights[: rows.shape[1]]
            with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
                if isinstance(rows, np.ndarray):
                    # Use float64, since NumPy's float32 result for a row depends on the batch size.
                    linear = (rows.astype(np.float64) @ weights).astype(weights.dtype)
                else:
                    linear = rows @ weights
            linear = linear.reshape(len(z), *self.bias.shape[1:])
            outputs = outputs + linear[tuple(map(slice, outputs.shape))]
        if self.bias is None:
            return outputs
        return outputs + self.bias[tuple(map(slice, outputs.shape))]

    def examples(self, raw: Examples) -> Examples:
        """Standardises the examples' inputs, and subtracts `origin` from their targets."""
        targets = raw.targets
        if targets.dtype.kind == "f":
            targets = np.float32(targets if self.origin is None else targets - self.origin)
        return raw._replace(inputs=self.inputs(raw.inputs, raw.lengths), targets=targets)

    def network_targets(self, scaled: Examples) -> np.ndarray:
        """Returns the raw network outputs that would reproduce the targets exactly.

        `scaled` must be the result of the `examples` method.
        """
        left = scaled.targets - self.outputs(0 * scaled.targets, scaled.inputs)
        return left if self.gain is None else left / self.gain

    def absolute(self, answers: Array) -> Array:
        """Adds the origin to answers or to targets, in float64."""
        return answers if self.origin is None else answers + self.origin

    def with_answers(self, places: np.ndarray, fresh: "Scaling") -> "Scaling":
        """Returns this scaling adapted to other classes or target columns, for fine-tuning.

        Args:
            places: for each new output, its index among the current outputs, or -1 if it is new.
            fresh: a scaling fitted to the new targets, which supplies the outputs marked -1.
        """

        def chosen(old: Array, new: Array, count: int) -> Array:
            if np.ndim(old) == 0:  # It is None, or a scalar that all outputs share.
                return old
            kept = old.reshape(len(old), -1, count)[..., places]
            if (places < 0).any():
                kept = np.where(places < 0, new.reshape(len(new), -1, len(places)), kept)
            return kept.reshape(*old.shape[:-1], -1)

        count = max(np.shape(array)[-1:] for array in (self.gain, self.bias, self.origin))
        if not count:
            return self
        names = "gain", "weights", "bias", "origin"
        return self._replace(
            **{name: chosen(getattr(self, name), getattr(fresh, name), *count) for name in names}
        )

    def _check_length(self, length: int) -> None:
        if self.mean is not None and self.mean.shape[1] not in (1, length):
            raise InputError(
                f"got a list of {length:,} values, but this model takes exactly "
                f"{self.mean.shape[1]:,}, as {named('standardize_inputs')} scales each on its own"
            )
