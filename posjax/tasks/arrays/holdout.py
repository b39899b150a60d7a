"""Setting stored examples aside for validation."""

import numpy as np

from posjax.errors import InputError
from posjax.tasks.examples import Examples


def last_tenth(examples: Examples) -> tuple[Examples, Examples]:
    """Returns all but the last tenth, and that tenth."""
    if len(examples.targets) < 2:
        raise InputError("there must be at least 2 examples, so that one can be held out")
    count = max(1, len(examples.targets) // 10)
    return examples.rows(slice(-count)), examples.rows(slice(-count, None))


def hold_out(examples: Examples, share: float, by_class: bool) -> tuple[Examples, Examples]:
    """Returns the rest, and a random share. Identical inputs stay on one side.

    With `by_class`, each class gives that share, and keeps at least one input for training.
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
    """Numbers the examples from 0, and gives identical ones the same number."""
    numbers: dict[bytes, int] = {}
    rows = inputs + 0.0  # This turns -0.0 into 0.0.
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def _covers_every_input(inputs: np.ndarray, distinct: int) -> bool:
    """Tells a truth table, in which new inputs are copies too, and none can be spared."""
    possible_bits = np.log2(np.ptp(inputs, axis=0) + 1.0).sum()
    return possible_bits <= np.log2(distinct) + 1 and bool((inputs % 1 == 0).all())
