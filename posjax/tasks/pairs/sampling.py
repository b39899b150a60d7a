"""Random pairs of sequences.

Two independent random sequences have little in common, so their best alignment never pays for a
costly gap (a run of insertions or deletions). To make gaps matter, in half of the pairs one
sequence is a mutated copy of the other.
"""

import numpy as np

# Each item of a mutated copy is replaced with a probability of at most this.
_MOST_SUBSTITUTED = 0.3
_ITEMS_PER_GAP, _LONGEST_GAP = 12, 4


def sample_sides(
    rng: np.random.Generator, count: int, n: int, num_symbols: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a and b, each [count, n]: symbols, or numbers from -2 to 2."""
    sides = np.empty((2, count, n), np.int32 if num_symbols else np.float32)
    for index in range(count):
        if num_symbols:  # Some pairs use few of the symbols, so that matches and ties are common.
            used = rng.permutation(num_symbols)[: rng.integers(2, 2 * num_symbols + 1)]
            first, second, fresh = rng.choice(used, (3, n))
        else:
            first, second, fresh = rng.uniform(-2, 2, (3, n))
        if index % 2:
            second = _mutated(rng, first, fresh, padding=second)
            second = second if num_symbols else np.clip(second + rng.normal(0, 0.1, n), -2, 2)
        sides[:, index] = (first, second) if rng.random() < 0.5 else (second, first)
    return sides[0], sides[1]


def _mutated(
    rng: np.random.Generator, items: np.ndarray, fresh: np.ndarray, padding: np.ndarray
) -> np.ndarray:
    """Substitutes some items, and inserts or deletes a few runs. The length stays the same."""
    n = len(items)
    items = np.where(rng.random(n) < rng.uniform(0, _MOST_SUBSTITUTED), fresh, items)
    for _ in range(rng.integers(2 + n // _ITEMS_PER_GAP)):
        start, size = rng.integers(len(items) + 1), rng.integers(1, _LONGEST_GAP + 1)
        if rng.random() < 0.5:
            items = np.insert(items, start, rng.choice(fresh, size))
        else:
            items = np.concatenate([items[:start], items[start + size :]])
    return np.concatenate([items, padding])[:n]
