"""Observes the cells of a function's table, by calling it on all prefixes of random sequences.

Often the answer for the prefixes a[:i] and b[:j] is cell (i, j) itself. In local alignment it is
not, because the answer is the best of all cells. But if the same long sequence, the *tail*, is
appended to both prefixes, then the best alignment runs through cell (i, j) and on along the tail.
Subtracting the answer for the tail alone then reveals that cell.

For symbols, a tail also reveals the first row and column when the function refuses empty sequences.
"""

from typing import NamedTuple

import numpy as np

from posjax.tasks.pairs.reading import SequencePairs
from posjax.tasks.pairs.task import SequencePairTask

# The largest alphabet for which a score is learned for each pair of symbols. With a larger
# alphabet, the function must treat all symbols alike.
MOST_SCORED_SYMBOLS = 32
_CELLS, _CELLS_PER_PAIR_OF_SYMBOLS = 6000, 50
_FEWEST_PAIRS = 12
# For sequences of numbers, the tail is one item that is this many times as large as the largest
# sampled item.
_OUTLIER = 1024


class PrefixGrid(NamedTuple):
    """A batch of sequence pairs. The function is called on their prefixes of length >= `start`."""

    a: np.ndarray  # [count, m]
    b: np.ndarray  # [count, n]
    start: int = 0


class Observed(NamedTuple):
    """The cells that were observed for a `PrefixGrid`, from row and column `start` on.

    `cells` holds the function's answer for each pair of prefixes. `a` and `b` omit their first
    `start` items, so that they line up with `cells`. `has_borders` is true if `start` is 0, so that
    `cells` includes the table's first row and column.
    """

    a: np.ndarray
    b: np.ndarray
    cells: np.ndarray  # [count, m + 1, n + 1]. It is NaN where the function has no answer.
    has_borders: bool


def random_grids(task: SequencePairTask, rng: np.random.Generator, n: int) -> list[PrefixGrid]:
    """Draws the pairs of sequences, of n items each, on whose prefixes the function is called.

    The first `PrefixGrid` holds random sequences. If the alphabet is small and the user gave no
    sampler, there is a second grid, with one pair of sequences for each pair of symbols (s, t).
    Those two sequences are identical, except that one ends in s and the other in t. This is the
    most favourable case for aligning s with t, so it reveals their score if any input can.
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
    """Returns the candidate tails to append to prefixes of up to n items.

    For symbols, one tail repeats the symbol that scores highest against itself, and another is
    random. A task with its own sampler gets only the random tail. For numbers, the tail is a single
    huge number, which is too costly to align with anything but its copy in the other sequence.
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
    """Calls the function on every pair of prefixes, with `tail` appended to both if it is given."""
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
    # With a huge number as the tail, an infinite cell in the first row or column would look like a
    # large finite cost. So mark those cells as unknown.
    if tail is not None and not task.num_symbols:
        cells[:, 0] = cells[:, :, 0] = np.nan
    return Observed(grid.a[:, start:], grid.b[:, start:], cells, has_borders=not start)


def _followed_by(items: np.ndarray, lengths: np.ndarray, tail: np.ndarray) -> np.ndarray:
    extended = np.pad(items, ((0, 0), (0, len(tail))))
    np.put_along_axis(extended, lengths[:, None] + np.arange(len(tail)), tail[None], axis=1)
    return extended
