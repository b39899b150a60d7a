"""Learns a weighted automaton from stored examples, when there is no function to query.

Without queries, the learner can use only a state whose values appear in the data. So it assumes
that the state consists of the previous answer, the previous item and the constant 1. Each answer is
regressed on the products of these values with the features of the new item. This covers a gated
average, discounted returns with a done flag, and generalised advantage estimation.
"""

from collections.abc import Iterator

import numpy as np

from posjax.algorithms.probing.features import Feature, feature_values, monomials, one_hot
from posjax.algorithms.probing.regression import simplified
from posjax.algorithms.recurrences.linear import exact_fit
from posjax.algorithms.snapping import NOISE_FLOOR
from posjax.algorithms.weighted.machine import ItemMatrices
from posjax.tasks.lists.prefixes import Prefixes

_MOST_ROWS = 2048


def regressed_weights(logs: Prefixes, num_symbols: int | None) -> ItemMatrices | None:
    """Returns an automaton that fits the stored examples `logs` exactly, or None.

    Entry 0 of the automaton's state is the constant 1.
    """
    lists, targets, scored = logs
    is_a_step = scored[:, 1:]
    for features, remembered in _forms(lists.shape[-1], num_symbols):
        values = feature_values(features, lists)
        states = np.concatenate(
            [np.ones_like(targets[..., :1]), targets, values[..., remembered]], -1
        )
        sources, items = (
            states[:, :-1][is_a_step][:_MOST_ROWS],
            values[:, 1:][is_a_step][:_MOST_ROWS],
        )
        columns = (sources[:, :, None] * items[:, None]).reshape(len(items), -1)
        if (later := exact_fit(columns, targets[:, 1:][is_a_step][:_MOST_ROWS])) is None:
            continue
        if (first := exact_fit(values[:, 0], targets[:, 0])) is None:
            continue
        size, outputs = states.shape[-1], targets.shape[-1]
        readout = np.eye(outputs, size, k=1)
        weights = ItemMatrices(features, np.zeros((len(features), size)), np.zeros(0), readout)
        weights.first[:] = np.c_[weights.unit, first, np.eye(len(features))[:, remembered]]
        step = weights.first[:, :, None] * np.eye(size)[0]
        step[:, 1 : 1 + outputs] = later.reshape(size, len(features), outputs).transpose(1, 2, 0)
        first, step = (simplified(part, NOISE_FLOOR) for part in (weights.first, step))
        return weights._replace(first=first, step=step)
    return None


def _forms(width: int, num_symbols: int | None) -> Iterator[tuple[list[Feature], list[int]]]:
    """Yields the regressions to try, the simplest first.

    Each regression is a pair. Its first element lists the features of an item. Its second element
    gives the indices of the features that the state remembers from the previous item.
    """
    for remembers in False, True:
        if num_symbols:
            yield one_hot(num_symbols), list(range(1, num_symbols if remembers else 0))
            continue
        for degree in 1, 2:
            yield monomials(width, degree), list(range(1, 1 + width if remembers else 0))
