"""Collects examples of a step, by calling a function on all prefixes of random pairs.

Often those answers are the table's cells. In local alignment they are not, because the answer is
the best of all cells. But if a long common *tail* is appended to both prefixes, the best alignment
runs through their last cell and then along the tail. Subtracting the answer for the tail alone then
reveals the hidden cell. A tail of symbols also reveals the borders of a function that refuses empty
sequences.
"""

from typing import NamedTuple

import numpy as np

from posjax.tasks.pairs.reading import SequencePairs
from posjax.tasks.pairs.task import SequencePairTask

MOST_SCORED_SYMBOLS = 32  # With more, only a function that treats all symbols alike is learned.
_CELLS, _CELLS_PER_PAIR_OF_SYMBOLS = 6000, 50
_FEWEST_PAIRS = 12
_OUTLIER = 1024  # An outlier's size, as a multiple of the largest item.


class PrefixGrid(NamedTuple):
    """Pairs whose prefixes are to be asked about, from `start` items on."""

    a: np.ndarray  # [count, m]
    b: np.ndarray  # [count, n]
    start: int = 0


class Observed(NamedTuple):
    """The cells of a grid, from row and column `start` on. Its sides lack the earlier items."""

    a: np.ndarray
    b: np.ndarray
    cells: np.ndarray  # [count, m + 1, n + 1]. It is NaN where the function has no answer.
    has_borders: bool


def random_grids(task: SequencePairTask, rng: np.random.Generator, n: int) -> list[PrefixGrid]:
    """Draws pairs of n items. For each two symbols, one pair matches and then ends in those two.

    If the best alignment ever pairs those symbols, it does so there, which reveals their score.
    """
    symbols = task.num_symbols or 0
    symbols = symbols if symbols <= MOST_SCORED_SYMBOLS else 0
    cells = max(_CELLS, _CELLS_PER_PAIR_OF_SYMBOLS * symbols**2)
    grids = [PrefixGrid(*task.draw(rng, max(cells // n**2, _FEWEST_PAIRS), n))]
    if symbols and task.sampler is None:
        heads = rng.integers(symbols, size=(symbols**2, n - 1))
        ends = np.divmod(np.arange(symbols**2), symbols)
        a, b = (np.c_[heads, end].astype(np.int32) for end in ends)
        grids.append(PrefixGrid(a, b, start=n - 2))
    return grids


def common_tails(task: SequencePairTask, rng: np.random.Generator, n: int) -> list[np.ndarray]:
    """Returns tails for prefixes of up to n items.

    For symbols they are the best symbol repeated, and random ones. For numbers one outlier will do,
    as it is too costly to pair it with anything but itself.
    """
    (random,), _ = task.draw(rng, 1, 2 * n)
    if not task.num_symbols:
        return [_OUTLIER * np.abs(random).max(keepdims=True)]
    if task.sampler:
        return [random]
    runs = np.repeat(np.arange(task.num_symbols, dtype=np.int32)[:, None], n + 1, axis=1)
    best = np.abs(task.evaluate(SequencePairs.unpadded(runs, runs))).argmax()
    return [runs[best], rng.integers(task.num_symbols, size=2 * n, dtype=np.int32)]


def observe(task: SequencePairTask, grid: PrefixGrid, tail: np.ndarray | None = None) -> Observed:
    """Asks the function about every pair of prefixes, each followed by the tail if there is one."""
    (count, m), n, start = grid.a.shape, grid.b.shape[1], grid.start
    pair, i, j = np.mgrid[:count, start : m + 1, start : n + 1].reshape(3, -1)
    ending = grid.a[0, :0] if tail is None else tail
    sides = _followed_by(grid.a[pair], i, ending), _followed_by(grid.b[pair], j, ending)
    answers = task.evaluate(SequencePairs.cut(*sides, i + len(ending), j + len(ending)))
    if tail is not None:
        with np.errstate(invalid="ignore"):
            answers = answers - task.evaluate(SequencePairs.unpadded(tail[None], tail[None]))
        # Subtracting leaves rounding error where a cell should be exactly 0.
        answers[np.abs(answers) < 1e-9 * np.abs(answers).max()] = 0
    cells = answers.reshape(count, m + 1 - start, n + 1 - start)
    if tail is not None and not task.num_symbols:  # An infinite border would show as a large cost.
        cells[:, 0] = cells[:, :, 0] = np.nan
    return Observed(grid.a[:, start:], grid.b[:, start:], cells, has_borders=not start)


def _followed_by(items: np.ndarray, lengths: np.ndarray, tail: np.ndarray) -> np.ndarray:
    extended = np.pad(items, ((0, 0), (0, len(tail))))
    np.put_along_axis(extended, lengths[:, None] + np.arange(len(tail)), tail[None], axis=1)
    return extended
