"""Input-output pairs, and the seeded splits that a run uses."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from posjax.tasks.numbers import pad_nodes
from posjax.types import Array, Tree, Values

TRAIN, VALIDATION, TEST = range(3)


class Examples(NamedTuple):
    """A batch of examples.

    Each field is a NumPy or JAX array, or a dict of arrays, whose first axis indexes the examples.
    """

    inputs: Tree
    targets: Array
    # [count] int32: the length of each list, before it was padded with zeros.
    lengths: Array = None
    weights: Array = None  # How much each example counts: [count], with a mean of 1 in a split.

    def rows(self, chosen: Array) -> "Examples":
        return jax.tree.map(lambda array: array[chosen], self)

    def in_float32(self) -> "Examples":
        return jax.tree.map(lambda a: np.float32(a) if a.dtype == np.float64 else a, self)

    def padded(self, n: int, per_example: bool | None) -> "Examples":
        targets = self.targets if per_example else pad_nodes(self.targets, n)
        return self._replace(inputs=pad_nodes(self.inputs, n), targets=targets)

    def unpadded(self, per_example: bool | None) -> "Examples":
        """Trims the padding to the length of the longest example."""
        if self.lengths is None:
            return self
        n = int(self.lengths.max())
        targets = self.targets if per_example else self.targets[:, :n]
        return self._replace(inputs=self.inputs[:, :n], targets=targets)

    def with_unit_mean_weights(self) -> "Examples":
        """Rescales the sample weights, if there are any, to have a mean of 1.

        The mean loss of a random batch is then an unbiased estimate of the whole split's weighted
        loss.
        """
        if self.weights is None:
            return self
        return self._replace(weights=np.float32(self.weights / self.weights.mean(dtype=np.float64)))


class Splits(NamedTuple):
    train: Examples
    validation: Examples
    # A test set for each scale c. Its inputs are drawn from a range c times as wide as in training.
    tests: dict[float, Examples]
    # Further tests. Each key is the path under which the test's scores appear in the nested dict of
    # metrics, such as "ood/skewed_letters".
    others: dict[str, Examples]

    def map(self, change: Callable[[Examples], Examples]) -> "Splits":
        return jax.tree.map(change, self, is_leaf=lambda node: isinstance(node, Examples))

    @property
    def held_out(self) -> dict[str, Examples]:
        """The validation split and every test, each keyed by its path in the metrics."""
        by_scale = {f"scale/{scale_label(scale)}": tests for scale, tests in self.tests.items()}
        return {"validation": self.validation, **by_scale, **self.others}


class StoredData(NamedTuple):
    """Examples that are read from arrays or files, instead of sampled."""

    settings: Values  # The settings that the examples determine.
    read: Callable[[], Splits]
    # True if the user gave no validation split. posjax has then held out some training examples,
    # and may redo that split according to the `holdout` setting.
    holds_out: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """The sizes, scales and seed of the splits to draw."""

    n: int = 8
    train_samples: int
    eval_samples: int
    scales: Sequence[float] = ()
    seed: int
    variable_length: bool = False
    strict_ood: bool = False
    families: bool = False
    mixed_shapes: bool = False
    shape_tests: bool = False
    unseen_names: bool = False

    def rng(self, split: int, scale: float = 1, *labels: str) -> np.random.Generator:
        """Returns a split's own random generator, so that resizing one split changes no other."""
        scale_bits = int(np.float64(scale).view(np.uint64))
        digests = (zlib.crc32(label.encode()) for label in labels)
        return np.random.default_rng([self.seed, split, scale_bits, *digests])


def scale_label(scale: float) -> str:
    """Formats a scale for use in a key or a message, as in "1", "2.5" or "1000000"."""
    return np.format_float_positional(scale, trim="-")
