"""Finds the range of items on which a table is right, if it was learned from a user's sampler.

On 0s and 1s, for example, abs(a - b) is also the cost of a substitution in edit distance.
"""

import math

import numpy as np

from posjax.algorithms.judging.judge import wrong_examples
from posjax.algorithms.tables.pairs.algorithm import TableAlgorithm
from posjax.errors import InputError
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.pairs.reading import SequencePairs
from posjax.tasks.pairs.task import SequencePairTask

_SAMPLED_PAIRS, _PROBED_PAIRS = 2048, 64
_FURTHEST = 1000.0  # How far out a probe goes, in widths of the sampler's range.


def needed_limits(
    algorithm: TableAlgorithm, task: SequencePairTask, rng: np.random.Generator
) -> ItemLimits | None:
    """Probes smaller, larger and fractional items, and returns limits that exclude the failures."""
    if task.num_symbols or task.sampler is None:
        return None
    sides = np.stack(task.draw(rng, _SAMPLED_PAIRS, task.settings.n))
    sampled = ItemLimits.around(sides.reshape(-1, 1))
    (low,), (high,), (whole,) = sampled.low, sampled.high, sampled.whole
    sides = sides[:, :_PROBED_PAIRS]
    reach = ((high - low) or 1) * _FURTHEST ** rng.random((1, _PROBED_PAIRS, 1))
    beyond = reach * rng.random(sides.shape)
    beyond = np.ceil(beyond) if whole else beyond

    def fails_on(items: np.ndarray) -> bool:
        mixed = np.where(rng.random(sides.shape) < 0.5, items, sides).astype(np.float32)
        try:
            examples = task.examples(SequencePairs.unpadded(*mixed))
        except InputError:  # The function does not take such items.
            return True
        return wrong_examples(algorithm.answers(examples.inputs), examples, task.spec).any()

    limits = ItemLimits(
        (low if fails_on(low - beyond) else -math.inf,),
        (high if fails_on(high + beyond) else math.inf,),
        (bool(whole and fails_on(rng.uniform(low, high, sides.shape))),),
    )
    return None if limits == ItemLimits.between(-math.inf, math.inf) else limits
