"""Initial weights from which a deep residual network learns exact ReLU arithmetic sooner."""

import math

import jax
import numpy as np
from flax import traverse_util

from posjax.types import Params

# Each kernel is uniform within this many times 1 / sqrt(fan in).
_GAINS = {
    "query": 3.4,  # Heads that differ from the start.
    "key": 3.4,
    "attention/value": math.sqrt(3),
    "attention/out": math.sqrt(3),
    "hidden_0": 0.3,
    "readout": 0.0,
    "out": 0.0,  # So every block starts as the identity.
}


def paired_init(shapes: Params, key: jax.Array) -> Params:
    """Hidden units come in opposite pairs, which give both a sum and its magnitude.

    A minimum or a maximum is made of just those two. NumPy draws them, as it compiles nothing.
    """
    rng = np.random.RandomState(np.asarray(jax.random.key_data(key)))

    def draw(path: tuple[object, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        dense = "/".join(map(str, path[:-1]))
        gain = next((gain for name, gain in _GAINS.items() if dense.endswith(name)), 1)
        bound = 0 if path[-1] == "bias" else gain / math.sqrt(like.shape[0])
        weights = rng.uniform(-bound, bound, like.shape).astype(like.dtype)
        if dense.endswith("hidden_0"):
            pairs = like.shape[-1] // 2
            weights[..., pairs : 2 * pairs] = -weights[..., :pairs]
        return weights

    return traverse_util.path_aware_map(draw, shapes)
