"""Input-output pairs, and the seeded splits that a run uses."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from posjax.tasks.list_tasks import ListTask
from posjax.tasks.sampling import sample_lists

_TRAIN, _VALIDATION, _TEST = range(3)


class Examples(NamedTuple):
    """NumPy or JAX arrays. A list shorter than n is padded with zeros."""

    inputs: Any  # [count, n] float32
    targets: Any  # [count, n] float32
    lengths: Any  # [count] int32


class Splits(NamedTuple):
    train: Examples
    validation: Examples
    tests: dict[float, Examples]  # By scale.


@dataclasses.dataclass(frozen=True)
class SplitSpec:
    """Which splits to draw."""

    n: int
    variable_length: bool
    train_samples: int
    eval_samples: int
    scales: Sequence[float]
    strict_ood: bool
    seed: int


def sample_splits(task: ListTask, spec: SplitSpec) -> Splits:
    """Each split has a random stream of its own, so changing one leaves the others alone."""

    def draw(split: int, count: int, scale: float = 1) -> Examples:
        scale_bits = int(np.float64(scale).view(np.uint64))
        rng = np.random.default_rng([spec.seed, split, scale_bits])
        lengths = np.full(count, spec.n, np.int32)
        if spec.variable_length:
            lengths -= np.arange(count, dtype=np.int32) % spec.n
        inputs, targets = np.zeros((2, count, spec.n), np.float32)
        for length in np.unique(lengths):
            rows = lengths == length
            lists = sample_lists(rng, int(rows.sum()), int(length), scale, spec.strict_ood)
            inputs[rows, :length] = lists
            targets[rows, :length] = task.targets(lists)
        return Examples(inputs, targets, lengths)

    return Splits(
        train=draw(_TRAIN, spec.train_samples),
        validation=draw(_VALIDATION, spec.eval_samples),
        tests={scale: draw(_TEST, spec.eval_samples, scale) for scale in spec.scales},
    )


def scale_label(scale: float) -> str:
    """A scale as a key or in print: "1", "2.5", "1000000"."""
    return np.format_float_positional(scale, trim="-")
