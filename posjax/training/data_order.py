"""Which examples each step sees: a function of the seed and the step alone."""

import numpy as np

_ORDER_STREAM = 3  # The splits use 0 to 2.


class DataOrder:
    """An endless run of seeded permutations, one an epoch, cut into batches.

    A batch may straddle two epochs, so no example is dropped whatever the batch size.
    """

    def __init__(self, seed: int, num_examples: int, batch_size: int) -> None:
        self._seed = seed
        self._num_examples = num_examples
        self._batch_size = batch_size
        # Kept so that a dispatch costs the same however large the data is.
        self._latest: tuple[int, np.ndarray] | None = None

    def batches(self, first_step: int, num_steps: int) -> np.ndarray:
        """Indices [num_steps, batch_size]."""
        start = first_step * self._batch_size
        stop = start + num_steps * self._batch_size
        pieces = []
        while start < stop:
            epoch, offset = divmod(start, self._num_examples)
            pieces.append(self._permutation(epoch)[offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces).reshape(num_steps, self._batch_size)

    def _permutation(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            rng = np.random.default_rng([self._seed, _ORDER_STREAM, epoch])
            self._latest = epoch, rng.permutation(self._num_examples).astype(np.int32)
        return self._latest[1]
