"""Runs a scan on NumPy batches of any shape, with one compiled program.

A search runs each candidate on a few small batches of different shapes, and compiling for each
shape would take far longer than running. So a batch is cut into tiles of one fixed shape, and the
scan's state is carried from each tile to the next.
"""

import dataclasses
import functools

import jax
import numpy as np

from posjax.algorithms.scans.base import Scan
from posjax.layers.looped.wiring import count_levels
from posjax.tasks.lists.prefixes import ALL, SUFFIX

# A tile holds this many lists, and this many consecutive items of each list.
_LISTS, _ITEMS = 32, 256
# If a batch needs more tiles than this, it is faster to compile for a tile shape that fits the
# batch.
_MOST_TILES = 512
_ITEMS_IN_A_FITTED_TILE = 2**20


def in_tiles(scan: Scan, inputs: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    """Returns `scan(inputs, lengths)` for a batch [count, n, ...], in float32.

    The answers at padded positions are arbitrary.
    """
    if scan.over == ALL and not scan.per_example:
        answers = in_tiles(_of_whole_lists(scan), inputs, lengths)
        return answers[:, None].repeat(inputs.shape[1], axis=1)

    (count, n), lists, items = inputs.shape[:2], _LISTS, _ITEMS
    module = scan.sequential_module
    if -(-count // lists) * -(-n // items) > _MOST_TILES:
        items = 2 ** count_levels(n)
        lists = min(2 ** count_levels(count), max(1, _ITEMS_IN_A_FITTED_TILE // items))
        module = module if jax.default_backend() == "cpu" else scan.module

    shape = max(1, -(-count // lists)) * lists, -(-n // items) * items, *inputs.shape[2:]
    padded = np.zeros(shape, np.int32 if scan.num_symbols else np.float32)
    padded[:count, :n] = inputs
    ends = np.zeros(len(padded), np.int32)
    ends[:count] = n if lengths is None else lengths
    order = slice(None, None, -1 if scan.over == SUFFIX else 1)

    def of_lists(rows: slice) -> np.ndarray:
        state, pieces = module.start((lists,), np.float32), []
        for at in range(0, n, items)[order]:
            left = (ends[rows] - at).clip(0, items)
            answers, state = module.scan(padded[rows, at : at + items], state, None, left)
            pieces.append(answers)
        return np.asarray(answers) if scan.per_example else np.concatenate(pieces[order], axis=1)

    answers = np.concatenate([of_lists(slice(at, at + lists)) for at in range(0, len(ends), lists)])
    return answers[:count] if scan.per_example else answers[:count, :n]


@functools.lru_cache(maxsize=1)
def _of_whole_lists(scan: Scan) -> Scan:
    return dataclasses.replace(scan, per_example=True)
