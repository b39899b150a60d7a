"""Learning a (max, x) recurrence on symbols, such as the greatest product of a segment.

It is trained like a (max, +) recurrence, but on relative errors, since products soon span many
orders of magnitude. A weight that multiplies a register is never negative, because the matrix
product over (max, x) would otherwise not be associative.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.recurrences.max_plus import (
    GATE_GAIN,
    MaxPlusObjective,
    SoftRecurrence,
    weighted,
)
from posjax.algorithms.recurrences.pruning import Sample
from posjax.layers.looped.scans import FRESH_TERMS, MAX_TIMES
from posjax.tasks.lists.prefixes import Prefixes
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params

_SNAPPED_ITEMS = 6
# A term's gate is a learned penalty that keeps the term from winning its maximum. After training, a
# term is dropped if its gate exceeds the smallest gate in the same maximum by at least this much.
# Gates are measured as fractions of the largest term's magnitude.
_CLOSED = 0.25


@dataclasses.dataclass(frozen=True)
class SoftProducts(SoftRecurrence):
    """A differentiable (max, x) recurrence. Output i is simply the value of register i.

    Each maximum is replaced by a softmax-weighted average of its terms. A term's gate lowers the
    term's softmax weight, but does not change its value.
    """

    def initial(self, rng: np.random.Generator, restarts: int) -> Params:
        params = super().initial(rng, restarts)
        return {name: (0.4 if name == "gates" else 2) * array for name, array in params.items()}

    def apply(self, params: Params, features: Array, temperature: Array) -> jax.Array:
        def advance(state: jax.Array, item: Array) -> tuple[jax.Array, jax.Array]:
            sources = jnp.pad(state, ((0, FRESH_TERMS), (0, 0)), constant_values=1)
            products = weighted(factors, item) * sources[None]
            size = 1 + jax.lax.stop_gradient(jnp.abs(products).max(axis=1, keepdims=True))
            shares = jax.nn.softmax((products / size - weighted(gates, item)) / temperature, axis=1)
            return ((shares * products).sum(axis=1),) * 2

        items, factors = features.transpose(1, 2, 0), _factors(params)
        first, gates = weighted(params["first"], items[0])[:, 0], GATE_GAIN * abs(params["gates"])
        states = jnp.concatenate([first[None], jax.lax.scan(advance, first, items[1:])[1]])
        return states[:, : params["readout"].shape[1]].transpose(2, 0, 1)


class MaxTimesObjective(MaxPlusObjective):
    semiring = MAX_TIMES
    operations = "(max, x)"
    network_type = SoftProducts
    most_items = 5
    snapped_lists = 1024
    first_temperature = 1.0
    units = 1.0, 1.0

    @staticmethod
    def suits(spec: ArraySpec) -> bool:
        """Returns whether the items are symbols and each answer is a single value.

        Numeric items are not supported. A weight would then be an affine function of the item, so
        it could become negative, which a weight that multiplies a register must never be.
        """
        return bool(spec.num_symbols) and not spec.answer_shape

    def loss(self, weights: Params, batch: Prefixes, key: Array, step: Array = 0) -> jax.Array:
        outputs = self.outputs_at(weights, batch, self.temperature(step))
        errors = jnp.arcsinh(outputs) - jnp.arcsinh(batch.targets.reshape(outputs.shape))
        return jnp.sqrt((errors**2).mean(axis=-1).mean(where=batch.scored) + 1e-12)

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        return loss

    def sample(self, prefixes: Prefixes) -> Sample:
        """Returns the `Sample` for snapping, with only the first few items of each list.

        Products of more items would make the Jacobian badly scaled.
        """
        return super().sample(jax.tree.map(lambda array: array[:, :_SNAPPED_ITEMS], prefixes))

    def hardened(self, params: Params) -> Params:
        first = np.array(params["first"])
        first[:, 1:] = -np.inf
        gates = GATE_GAIN * np.abs(params["gates"])
        is_open = gates - gates.min(axis=1, keepdims=True) < _CLOSED
        step = np.where(is_open, _factors(params), -np.inf)
        return {"first": first, "step": step, "readout": np.eye(*params["readout"].shape)}


def _factors(params: Params) -> jax.Array:
    """Returns the step's weights, with those that multiply a register made non-negative."""
    of_registers, fresh = jnp.split(params["step"], [len(params["step"])], axis=1)
    return jnp.concatenate([jnp.abs(of_registers), fresh], axis=1)
