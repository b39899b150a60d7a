"""Samplers of random lists: the paper's, and others for length tests, vectors and symbols.

The paper's sampler has a scale c, which multiplies the range of its values. Training is at c = 1,
and larger scales give out-of-distribution tests.
"""

import numpy as np

from posjax.config.tasks import check_scale

TRAINING_BOUND = 2.0
_SKEW = 0.7  # The concentration of the Dirichlet distribution of a string's symbol frequencies.
# The distributions ("families") of lists in the length tests: the paper's, uniform noise with mean
# zero, and random walks. A long list from the paper's sampler is dominated by its nonzero mean, so
# a wrong algorithm can score well on it. The other two families expose such errors.
FAMILIES = ("paper", "zero_mean", "walk")


def sample_lists(
    rng: np.random.Generator, count: int, length: int, scale: float = 1, strict: bool = False
) -> np.ndarray:
    """Draws float32 lists [count, length] as the paper does, at the scale c = `scale`.

    For each list, the two ends of an interval are drawn uniformly from [-2c, 2c], and the values
    are drawn uniformly from that interval.

    For c > 1, the ends are drawn again as long as both lie in the training range, [-2, 2]. With
    `strict`, a list is also drawn again if all of its values lie in that range.
    """
    check_scale(scale)
    lists = np.empty((count, length), np.float32)
    filled = 0
    while filled < count:
        # Draw at least 1,000 lists at a time, memory permitting, so that a low acceptance rate does
        # not need many iterations.
        draws = max(count - filled, min(1000, 2**23 // length))
        ends = rng.uniform(-TRAINING_BOUND * scale, TRAINING_BOUND * scale, (draws, 2))
        fractions = rng.random((draws, length))
        values = (ends[:, :1] + fractions * (ends[:, 1:] - ends[:, :1])).astype(np.float32)
        if scale > 1:
            values = values[np.abs(values if strict else ends).max(axis=1) > TRAINING_BOUND]
        values = values[: count - filled]
        lists[filled : filled + len(values)] = values
        filled += len(values)
    return lists


def sample_family(rng: np.random.Generator, family: str, count: int, length: int) -> np.ndarray:
    """Draws float32 lists [count, length] at scale 1 from one of `FAMILIES`."""
    if family == "paper":
        return sample_lists(rng, count, length)
    noise = rng.uniform(-TRAINING_BOUND, TRAINING_BOUND, (count, length))
    walk = noise.cumsum(axis=1) / np.sqrt(length)
    return {"zero_mean": noise, "walk": walk}[family].astype(np.float32)


def sample_vectors(rng: np.random.Generator, count: int, length: int, features: int) -> np.ndarray:
    """Draws lists of vectors [count, length, features], using `sample_lists` for each feature."""
    lists = sample_lists(rng, count * features, length)
    return lists.reshape(count, features, length).swapaxes(1, 2)


def sample_symbols(
    rng: np.random.Generator, count: int, length: int, num_symbols: int
) -> np.ndarray:
    """Draws strings [count, length]. Half are uniform, and the rest each favour a few symbols.

    Uniform strings hardly ever have long runs of one symbol. If only those were drawn, a small
    finite automaton could fit a task that really needs an unbounded counter.
    """
    frequencies = rng.dirichlet(np.full(num_symbols, _SKEW), count)
    frequencies[::2] = 1 / num_symbols
    ends, draws = frequencies.cumsum(axis=1)[:, :-1], rng.random((count, length))
    return np.array(list(map(np.searchsorted, ends, draws)), np.int32).reshape(count, length)
