"""Splits off a validation set from a user's examples."""

import numpy as np

from posjax.errors import InputError
from posjax.tasks.examples import Examples


def last_tenth(examples: Examples) -> tuple[Examples, Examples]:
    """Splits the examples into the first nine tenths and the last tenth."""
    if len(examples.targets) < 2:
        raise InputError("there must be at least 2 examples, so that one can be held out")
    count = max(1, len(examples.targets) // 10)
    return examples.rows(slice(-count)), examples.rows(slice(-count, None))


def hold_out(examples: Examples, share: float, by_class: bool) -> tuple[Examples, Examples]:
    """Returns (train, validation), with a random `share` of the examples held out.

    Identical inputs stay on the same side of the split, unless the data covers most possible inputs
    (see `_covers_every_input`). With `by_class`, the split is stratified, and each class keeps at
    least one training input.
    """
    groups = group_numbers(examples.inputs)
    if _covers_every_input(examples.inputs, groups.max() + 1):
        groups = np.arange(len(groups))
    _, firsts = np.unique(groups, return_index=True)
    strata = examples.targets[firsts] if by_class else np.zeros(len(firsts))
    order = np.lexsort((np.random.default_rng(0).random(len(firsts)), strata))
    spare = order[1:][np.diff(strata[order]) == 0]
    if not spare.size:
        raise InputError(
            "no example can be held out, as that needs two different inputs, of one class if "
            "there are classes; pass validation examples of your own"
        )
    count = np.clip(round(share * len(firsts)), 1, len(spare))
    held = np.isin(groups, spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)])
    return examples.rows(~held), examples.rows(held)


def group_numbers(inputs: np.ndarray) -> np.ndarray:
    """Returns a group index for each example. Identical inputs get the same index."""
    numbers: dict[bytes, int] = {}
    rows = inputs + 0.0  # This turns -0.0 into 0.0.
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def _covers_every_input(inputs: np.ndarray, distinct: int) -> bool:
    """Returns whether the inputs are integers that cover at least half of all possible inputs.

    In such data, like a truth table, future inputs will also be duplicates of training inputs.
    Holding out every copy of an input would then only keep the model from learning that input.
    """
    possible_bits = np.log2(np.ptp(inputs, axis=0) + 1.0).sum()
    return possible_bits <= np.log2(distinct) + 1 and bool((inputs % 1 == 0).all())
