"""Affine maps that compose, applied in the way that XLA's CPU kernels run fastest."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

matmul = functools.partial(jnp.matmul, precision="highest")
einsum = functools.partial(jnp.einsum, precision="highest")


class Affine(NamedTuple):
    """x -> x @ kernel + bias. No kernel is the identity, and the bias is [1, out] or None."""

    kernel: Any = None
    bias: Any = None

    @classmethod
    def of(cls, dense: Mapping[str, Any]) -> "Affine":
        return cls(dense["kernel"], dense["bias"][None] if "bias" in dense else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.kernel is None:
            return x
        y = _tall_matmul(x.reshape(-1, x.shape[-1]), self.kernel)
        return (y if self.bias is None else y + self.bias).reshape(*x.shape[:-1], -1)

    def then(self, other: "Affine") -> "Affine":
        if self.kernel is None:
            return other
        bias = other.bias if self.bias is None else other(self.bias)
        return Affine(matmul(self.kernel, other.kernel), bias)

    def beside_identity(self, size: int) -> "Affine":
        """concat(x, z) -> concat(self(x), z), for z of this size."""
        if self.kernel is None:
            return self
        bias = None if self.bias is None else jnp.pad(self.bias, ((0, 0), (0, size)))
        return Affine(jax.scipy.linalg.block_diag(self.kernel, jnp.eye(size)), bias)

    def split(self, count: int) -> list["Affine"]:
        """The maps to equal parts of the output."""
        biases = [None] * count if self.bias is None else jnp.split(self.bias, count, axis=1)
        return list(map(Affine, jnp.split(self.kernel, count, axis=1), biases))

    @staticmethod
    def join(parts: list["Affine"]) -> "Affine":
        """The inverse of `split`."""
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)


@jax.custom_vjp
def _tall_matmul(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """rows @ kernel, with the kernel's gradient computed whichever way round is wider."""
    return matmul(rows, kernel)


def _tall_matmul_backward(inputs: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, kernel = inputs
    to_rows = einsum("ro,io->ri", gradient, kernel)
    if kernel.shape[0] <= kernel.shape[1]:
        return to_rows, einsum("ri,ro->io", rows, gradient)
    # XLA's CPU kernel is much slower for a narrow result. The barrier keeps the swap in place.
    return to_rows, jax.lax.optimization_barrier(einsum("ro,ri->oi", gradient, rows)).T


_tall_matmul.defvjp(lambda *inputs: (matmul(*inputs), inputs), _tall_matmul_backward)
