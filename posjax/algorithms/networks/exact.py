"""The model for a partner network whose weights were snapped (rounded to an exact algorithm)."""

import functools
from typing import Any

import jax
import numpy as np

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.networks.model import PartnerModel
from posjax.algorithms.networks.reading import read_network
from posjax.errors import InputError
from posjax.models.slices import map_in_slices
from posjax.tasks.numbers import is_traced
from posjax.types import Array, Params, Tree

# The extracted algorithm replaces the network only if the relative difference between their outputs
# is at most this.
_ROUNDING = 1e-5


class SnappedPartnerModel(PartnerModel):
    """Predicts with the extracted algorithm, to avoid the network's rounding errors.

    The network computes min(a, b) as a - relu(a - b), which is not exact in float32.
    """

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        if (algorithm := self._algorithm(params)) is None:
            return super().predict(params, inputs, lengths)
        if is_traced((inputs, lengths)):
            return algorithm.module.run(inputs, lengths)
        batch = self.filled(np.asarray(inputs, np.float32), lengths)
        outputs = map_in_slices(_run, algorithm, {}, batch, batch[0].shape[1])
        outputs = np.where(np.isnan(outputs), np.inf, outputs)
        return outputs if self.spec.per_example else outputs[:, : inputs.shape[1]]

    def has_open_length(self, params: Params) -> bool:
        return self._algorithm(params) is not None

    def _algorithm(self, params: Params) -> Algorithm | None:
        if is_traced(params) or self.spec.num_symbols:
            return None
        leaves, structure = jax.tree.flatten(jax.device_get(params))
        arrays = tuple((leaf.shape, np.float32(leaf).tobytes()) for leaf in leaves)
        network = PartnerModel(self.module, self.spec, self.footprint)
        return _algorithm_of(network, structure, arrays)


@functools.lru_cache(maxsize=4)
def _algorithm_of(network: PartnerModel, structure: Any, arrays: Any) -> Algorithm | None:
    leaves = [np.frombuffer(data, np.float32).reshape(shape) for shape, data in arrays]
    try:
        # The weights are concrete arrays, so compute eagerly even inside a caller's `jit`.
        with jax.core.eval_context():
            return read_network(network, structure.unflatten(leaves), None, most_drift=_ROUNDING)
    except InputError:
        return None


def _run(algorithm: Any, _: Tree, batch: tuple[Array, Array]) -> jax.Array:
    return algorithm.module.run(*batch)
