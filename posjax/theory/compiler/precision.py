"""Running constructed weights so that a wrong answer never comes in silence.

A ReLU network takes a minimum as a - relu(a - b), which loses b if a is far larger. So a call on
plain values runs the network in float64, and compares its outputs with what it was built to give.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import named, warn
from posjax.models.base import Model
from posjax.tasks.numbers import finite_lists, is_traced, real_numbers
from posjax.types import Array, Params

# An output agrees if it is off by this share of itself, or that of the smallest number fed in.
_OF_ITSELF, _OF_THE_SMALLEST = 1e-5, 1e-7
# Soft attention's error goes by the largest number. Past this ratio it swamps the smallest.
_WIDEST_SOFT_RANGE = 1e4


def precise_lists(values: Array) -> Array:
    """What `finite_lists` takes, but not rounded to float32."""
    given = real_numbers(values)
    finite_lists(given)
    return given.astype(float)


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedModel(Model):
    """A network that was built to compute a known function.

    Attributes:
        error: what soft attention may add, over the largest input; 0 if it saturates.
    """

    error: float

    def expected(self, inputs: np.ndarray) -> np.ndarray:
        """The right outputs, found without the network."""
        raise NotImplementedError

    def constants(self) -> np.ndarray:
        """The numbers that the function has in it, besides its inputs."""
        return np.zeros(0)

    def widened(self, params: Params) -> Params:
        """The weights in the widest type that JAX now allows."""
        return jax.tree.map(lambda kernel: jnp.asarray(kernel, float), params)

    def unchecked(self, params: Params, inputs: Array) -> Array:
        """The network's outputs in that type, as `jit` and `export` give them."""
        return super().predict(self.widened(params), inputs.astype(_widest_float()))

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        if is_traced((params, inputs)):
            return self.unchecked(params, inputs)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            precise = self.unchecked(params, inputs)
        with np.errstate(over="ignore"):
            outputs = precise.astype(_widest_float())
        if outputs.size and np.isfinite(outputs).all():  # The predictor refuses an overflow.
            self._compare(inputs, precise, outputs)
        return outputs

    def _compare(self, inputs: np.ndarray, precise: np.ndarray, outputs: np.ndarray) -> None:
        count, expected = len(inputs), self.expected(inputs)
        smallest, largest = _range(inputs.reshape(count, -1), self.constants())
        softness = self.error * np.minimum(largest, _WIDEST_SOFT_RANGE * smallest)
        noise = (_OF_THE_SMALLEST * smallest + softness).reshape(count, *[1] * (outputs.ndim - 1))
        allowed = _OF_ITSELF * np.abs(expected) + noise
        if not (off := np.abs(outputs - expected) > allowed).any():
            return
        first = tuple(np.argwhere(off)[0])
        span = f"numbers from {smallest[first[0]]:g} to {largest[first[0]]:g}"
        if abs(precise[first] - expected[first]) <= allowed[first]:
            cause = "float32 cannot hold it; call it within jax.enable_x64(True)"
        elif self.error:
            cause = f"soft attention mixes {span}; make a new one with the default {named('error')}"
        else:
            cause = f"even in float64, its ReLUs cannot hold {span} at once; narrow that range"
        warn(
            f"{off.sum():,} of this model's {off.size:,} outputs went wrong. It gives "
            f"{outputs[first]:.7g} for {expected[first]:.7g}, as {cause}"
        )


def _range(inputs: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest magnitude, 0 aside, in each row and the constants."""
    sizes, shared = np.abs(inputs), np.abs(constants[constants != 0])
    smallest = sizes.min(axis=1, where=sizes > 0, initial=shared.min(initial=np.inf))
    smallest = np.where(np.isinf(smallest), 1, smallest)
    return smallest, np.maximum(smallest, sizes.max(axis=1, initial=shared.max(initial=0)))


def _widest_float() -> np.dtype:
    return jnp.result_type(float)
