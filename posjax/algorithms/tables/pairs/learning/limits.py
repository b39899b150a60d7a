"""Finds the range of items on which a learned table is right.

A table that was learned from a user's sampler may be right only on the values that the sampler
draws. For example, if edit distance is learned on sequences of 0s and 1s, then abs(a - b) fits as
the cost of a substitution, but it is wrong for other numbers.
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
# Test items lie outside the sampler's range by up to this many times the range's width.
_FURTHEST = 1000.0


def needed_limits(
    algorithm: TableAlgorithm, task: SequencePairTask, rng: np.random.Generator
) -> ItemLimits | None:
    """Returns the limits that the table's items must stay within, or None if it needs none.

    It tests the table on three kinds of item that the sampler never draws: numbers below its range,
    numbers above its range, and non-integers if it draws only integers. The limits rule out each
    kind on which the table gives a wrong answer.
    """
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
