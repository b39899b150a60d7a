"""A scan as a model of a task: the order in which it reads a list, and how it gives classes."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.family import SearchProblem
from posjax.algorithms.model import AnyLengthModel, ListNetwork
from posjax.layers.looped.wiring import LAST, count_levels, loop_steps
from posjax.models.base import Footprint
from posjax.models.looped.base import attention_of, step_names
from posjax.tasks.lists.prefixes import ALL, SUFFIX, find_range, reversal
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Params

# The right class of an exact scan may lead by only 0.02, which a softmax would read as doubt.
EXACT_LOGIT_SCALE = 1000.0


class ScanNetwork(ListNetwork):
    """Runs a scan layer in the task's direction. Its parameters are the layer's own.

    Attributes:
        layer: maps symbols [count, n] or numbers [count, n, features] to [count, n, outputs].
        over: which items the output at a position depends on: "prefix", "suffix" or "all".
        logit_scale: multiplies the outputs, if the task has classes.
    """

    layer: nn.Module
    over: str
    logit_scale: float = EXACT_LOGIT_SCALE

    def setup(self) -> None:
        nn.share_scope(self, self.layer)

    def outputs(self, inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        are_plain_numbers = not (self.spec.num_symbols or self.spec.in_features)
        items = inputs[..., None] if are_plain_numbers else inputs
        rows = np.arange(len(inputs))[:, None]
        if self.over == SUFFIX:
            order = reversal(lengths, inputs.shape[1])
            y = self.layer(items[rows, order])[rows, order]
        elif self.over == ALL:
            y = self.layer(items)
            y = jnp.broadcast_to(y[rows, lengths[:, None] - 1], y.shape)
        else:
            y = self.layer(items)
        return self.logit_scale * y if self.spec.num_classes else y


class ScanModel(AnyLengthModel):
    module: ScanNetwork

    @classmethod
    def of(cls, network: ScanNetwork) -> "ScanModel":
        return cls(network, network.spec, Footprint.of(network.spec.n, 1))

    def count_parameters(self, params: Params) -> int:
        """A weight of -inf stands for a term that is not there."""
        return sum(int(np.isfinite(array).sum()) for array in jax.tree.leaves(params))

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """A node in a lower half reads no one, which shows as attending to the scratch node."""
        n = inputs.shape[1]
        weights = attention_of(n, (LAST,), loop_steps(count_levels(n), False), upper_only=True)
        order = [*range(n)[:: -1 if self.module.over == SUFFIX else 1], n]
        return weights[:, :, order][..., order]

    def layer_names(self, params: Params) -> list[str]:
        return step_names(loop_steps(count_levels(self.spec.n), False))


def scan_direction(problem: SearchProblem) -> str | None:
    """Returns the `over` of the scans to try, or None if no scan can do the task or is wanted."""
    return _cached_range(problem.task) if problem.settings.semirings else None


_cached_range = functools.lru_cache(maxsize=1)(find_range)  # Every family asks about the same task.


def item_features(spec: ArraySpec, inputs: np.ndarray) -> np.ndarray:
    """Returns what a scan's weights are linear in: a one-hot symbol, or the numbers and a 1."""
    if spec.num_symbols:
        return np.eye(spec.num_symbols)[inputs]
    numbers = np.float64(inputs).reshape(*inputs.shape[:2], -1)
    return np.concatenate([numbers, np.ones_like(numbers[..., :1])], axis=-1)


def constant_weights(features: np.ndarray) -> np.ndarray:
    """Returns the weights on `item_features` that give 1 for every item."""
    end_in_a_one = (features[..., -1] == 1).all()
    return np.eye(features.shape[-1])[-1] if end_in_a_one else np.ones(features.shape[-1])
