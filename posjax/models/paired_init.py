"""An initialisation that helps a deep residual network learn exact minima and maxima sooner."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util

from posjax.types import Params

# Each kernel is drawn uniformly between -gain / sqrt(fan_in) and gain / sqrt(fan_in). Its gain is
# looked up here by the end of its layer's path, and is 1 if no name matches.
_GAINS = {
    "query": 3.4,  # Large, so that the heads differ from the start.
    "key": 3.4,
    "attention/value": math.sqrt(3),
    "attention/out": math.sqrt(3),
    "hidden_0": 0.3,
    "readout": 0.0,
    "out": 0.0,  # Zero, so that every residual block starts as the identity.
}
_PROJECTIONS = ("query", "key", "value", "out")
_DENSE_PARAMS = (("kernel", 2), ("bias", 1))  # Each parameter's name and rank.


def paired_init(shapes: Params, key: jax.Array, own_init: Callable[[jax.Array], Params]) -> Params:
    """Draws initial weights in which each MLP's hidden units form pairs with weights w and -w.

    The two units compute relu(w x) and relu(-w x). Their difference is w x and their sum is |w x|,
    which is all that a minimum or a maximum needs: max(a, b) = (a + b + |a - b|) / 2. The weights
    are drawn with NumPy, which avoids a compilation.

    A user's attention layer may have parameters besides the four projections. Those take their
    values from `own_init`, the module's own initialiser.
    """
    own_params = functools.cache(lambda: own_init(key))
    rng = np.random.RandomState(np.asarray(jax.random.key_data(key)))

    def draw(path: tuple[object, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        dense = "/".join(map(str, path[:-1]))
        if "attention" in path:
            if path[-2] not in _PROJECTIONS or (path[-1], like.ndim) not in _DENSE_PARAMS:
                return np.asarray(functools.reduce(operator.getitem, path, own_params()))
            # The user's layer may nest its projections in a submodule.
            dense = f"attention/{path[-2]}"
        gain = next((gain for name, gain in _GAINS.items() if dense.endswith(name)), 1)
        bound = 0 if path[-1] == "bias" else gain / math.sqrt(like.shape[0])
        weights = rng.uniform(-bound, bound, like.shape).astype(like.dtype)
        if dense.endswith("hidden_0"):
            pairs = like.shape[-1] // 2
            weights[..., pairs : 2 * pairs] = -weights[..., :pairs]
        return weights

    return traverse_util.path_aware_map(draw, shapes)
