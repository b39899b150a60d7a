"""The values that the items of a list may take."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.tasks.numbers import broadcastable, real_nodes
from posjax.types import Array, Json


@dataclasses.dataclass(frozen=True)
class ItemLimits:
    """The allowed range of each feature of an item, and whether the feature must be an integer.

    Each tuple has one entry per feature, and a plain number is an item with one feature. A limit
    may be infinite.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    whole: tuple[bool, ...]

    @classmethod
    def between(cls, low: float, high: float) -> Self:
        return cls((low,), (high,), (False,))

    @classmethod
    def around(cls, items: np.ndarray) -> Self:
        """Returns limits that enclose a sample of items [count, features].

        A sample never quite reaches the ends of a continuous range, so its minimum and maximum are
        rounded outwards.
        """
        items = items.astype(np.float64)
        low, high, whole = items.min(axis=0), items.max(axis=0), (items % 1 == 0).all(axis=0)
        spans = np.where(high > low, high - low, 1)
        digits = np.where(whole, 0, 1 - np.floor(np.log10(spans)))
        low, high = np.floor(low * 10**digits), np.ceil(high * 10**digits)
        return cls(*(tuple(each.tolist()) for each in (low / 10**digits, high / 10**digits, whole)))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(
            tuple(-math.inf if value is None else value for value in stored["low"]),
            tuple(math.inf if value is None else value for value in stored["high"]),
            tuple(stored["whole"]),
        )

    def as_json(self) -> Json:
        """Returns the limits as JSON. An infinite limit becomes null, as JSON has no infinity."""
        return {
            "low": [value if math.isfinite(value) else None for value in self.low],
            "high": [value if math.isfinite(value) else None for value in self.high],
            "whole": list(self.whole),
        }

    def needed_to_exclude(self, lists: Iterable[np.ndarray]) -> Self:
        """Returns a copy that keeps only the limits needed to exclude these lists.

        A limit that none of the lists violates is dropped. The requirement that a feature be an
        integer is kept only if some list violates it while staying within the range, since the
        range already excludes the other lists.
        """
        needed = np.zeros((3, len(self.low)), bool)
        for items in lists:
            broken = np.any(self._breaches(items.reshape(-1, len(self.low))), axis=1)
            broken[2] &= not broken[:2].any()
            needed |= broken
        below, above, fractional = needed
        return type(self)(
            tuple(np.where(below, self.low, -np.inf).tolist()),
            tuple(np.where(above, self.high, np.inf).tolist()),
            tuple(fractional.tolist()),
        )

    def excludes(self, inputs: Array, lengths: Array = None) -> Array:
        """Returns [count, n]: whether each item of a padded batch of lists breaks a limit."""
        below, above, fractional = self._breaches(
            inputs.reshape(*inputs.shape[:2], math.prod(inputs.shape[2:]))
        )
        excluded = (below | above | fractional).any(axis=-1)
        return excluded if lengths is None else excluded & real_nodes(lengths, excluded)

    def enforced(self, inputs: Array, lengths: Array = None) -> Array:
        """Returns the inputs, or raises InputError if an item violates a limit.

        Traced code cannot raise, so in a JAX array the item is replaced by NaN.
        """
        excluded = self.excludes(inputs, lengths)
        if isinstance(excluded, jax.Array):
            return jnp.where(broadcastable(excluded, inputs), jnp.nan, inputs)
        if excluded.any():
            raise InputError(
                f"got the item {inputs[excluded][0].tolist()}, but this model is right only on "
                f"{self}, as its sampler drew; train it with a sampler that covers your values"
            )
        return inputs

    def tests_in_jax(self, features: Sequence[str]) -> list[str]:
        """Returns JAX source code for each limit, such as "(x >= 0.0)".

        `features` holds the source expression for each feature of an item.
        """
        tests = []
        for x, low, high, whole in zip(features, self.low, self.high, self.whole, strict=True):
            tests += [f"({x} >= {float(low)})"] if math.isfinite(low) else []
            tests += [f"({x} <= {float(high)})"] if math.isfinite(high) else []
            tests += [f"({x} % 1 == 0)"] if whole else []
        return tests

    def __str__(self) -> str:
        texts = [_range_text(*each) for each in zip(self.low, self.high, self.whole, strict=True)]
        return texts[0] if len(set(texts)) == 1 else f"[{'; '.join(texts)}]"

    def _breaches(self, items: Array) -> tuple[Array, Array, Array]:
        """Returns masks of the features that are too low, too high, or not integers as required.

        The comparison is in float32, since that is the precision in which a model reads items.
        """
        items, leading = items.astype(np.float32), (1,) * (items.ndim - 1)
        low, high = np.array([self.low, self.high], np.float32).reshape(2, *leading, -1)
        whole = np.reshape(self.whole, (*leading, -1))
        return items < low, items > high, (items % 1 != 0) & whole


def _range_text(low: float, high: float, whole: bool) -> str:
    text = "whole numbers" if whole else "real numbers"
    if math.isfinite(low):
        text += f" from {low:.10g}"
    if math.isfinite(high):
        text += f" {'to' if math.isfinite(low) else 'up to'} {high:.10g}"
    return text
