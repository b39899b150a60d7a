"""Affine maps that can be composed with each other.

Their matrix products are laid out in the way that runs fastest on XLA's CPU backend.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike

from posjax.types import Array

# Products of two weight matrices use full precision, since their rounding error would affect every
# example.
matmul = functools.partial(jnp.matmul, precision="highest")


class Affine(NamedTuple):
    """The affine map x -> x @ kernel + bias.

    If `kernel` is None, the map is the identity. `bias` has shape [1, out_features], or is None.
    """

    kernel: Array = None
    bias: Array = None

    @classmethod
    def of(cls, dense: Mapping[str, Array]) -> "Affine":
        return cls(dense["kernel"], dense["bias"][None] if "bias" in dense else None)

    def __call__(
        self, x: jax.Array, precision: PrecisionLike = "highest", axis: int = -1
    ) -> jax.Array:
        """Applies the map in the dtype of x. `axis` is the feature axis, either -1 or 0."""
        if self.kernel is None:
            return x
        kernel = self.kernel.astype(x.dtype)
        if axis == 0:
            y = jnp.matmul(kernel.T, jax.lax.collapse(x, 1), precision=precision)
            y = y if self.bias is None else y + self.bias.T.astype(x.dtype)
            return y.reshape(len(y), *x.shape[1:])
        y = _tall_matmul(jax.lax.collapse(x, 0, -1), kernel, precision)
        y = y if self.bias is None else y + self.bias.astype(x.dtype)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def then(self, other: "Affine") -> "Affine":
        """Returns the map that applies this one and then `other`."""
        if self.kernel is None:
            return other
        bias = other.bias if self.bias is None else other(self.bias)
        return Affine(matmul(self.kernel, other.kernel), bias)

    def beside_identity(self, size: int) -> "Affine":
        """Returns the map concat(x, z) -> concat(self(x), z), where z has `size` features."""
        if self.kernel is None:
            return self
        bias = None if self.bias is None else jnp.pad(self.bias, ((0, 0), (0, size)))
        return Affine(jax.scipy.linalg.block_diag(self.kernel, jnp.eye(size)), bias)

    def split(self, count: int) -> list["Affine"]:
        """Splits the output features into `count` equal parts, and returns the map to each."""
        biases = [None] * count if self.bias is None else jnp.split(self.bias, count, axis=1)
        return list(map(Affine, jnp.split(self.kernel, count, axis=1), biases))

    @staticmethod
    def join(parts: list["Affine"]) -> "Affine":
        """Undoes `split`."""
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)


def _tall_matmul(rows: jax.Array, kernel: jax.Array, precision: PrecisionLike) -> jax.Array:
    """Computes rows @ kernel, in a way that makes the kernel's gradient fast on a CPU.

    If the kernel has more rows than columns, the product uses its transpose. The backward pass then
    computes the gradient of that transpose, which is a matrix with many columns.
    """
    if kernel.shape[0] <= kernel.shape[1]:
        return jnp.matmul(rows, kernel, precision=precision)
    # XLA's CPU matmul is much slower when its result has few columns, as the gradient of this
    # kernel would. The barrier stops XLA from undoing the transpose.
    swapped = jax.lax.optimization_barrier(kernel.T)
    return jnp.einsum("ri,oi->ro", rows, swapped, precision=precision)
