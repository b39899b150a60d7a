"""Converts a user's numbers to arrays, and raises InputError for invalid ones.

Under a JAX transformation such as `jit`, the values are tracers, so they cannot be checked.
"""

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.types import Array, Tree


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def real_numbers(values: Array, name: str = "values") -> Array:
    """Returns the values as an array of real numbers, keeping their dtype."""
    try:
        given = jnp.asarray(values) if is_traced(values) else np.ma.asarray(_unboxed(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be real numbers in lists of one length ({error})") from None
    if not np.can_cast(given.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must be real numbers, {_what_is_not(values, given)}")
    if np.ma.is_masked(given):
        raise InputError(f"{name} has masked entries; fill them in or leave them out")
    return given if is_traced(given) else np.asarray(given)


def finite_lists(values: Array, rounded: bool = True) -> Array:
    """Returns finite values as an array [..., length], cast to float32 if `rounded`."""
    given = real_numbers(values)
    if given.ndim == 0:
        raise InputError(f"expected a list of values, got the single number {given}")
    if not is_traced(given) and not (usable := fits_float32(given)).all():
        raise InputError(f"values must be finite in float32, got {given[~usable][0]}")
    return given.astype(np.float32) if rounded else given


def fits_float32(values: np.ndarray) -> np.ndarray:
    return np.abs(values.astype(np.float64)) <= np.finfo(np.float32).max


def padded_batch(values: Array, name: str) -> tuple[Array, np.ndarray | None]:
    """Pads ragged lists into one array, and returns that array and the lists' lengths.

    The lengths are None if all the lists are equally long.
    """
    rows = _unboxed(values)
    sized = isinstance(rows, list | tuple) and all(map(is_sequence, rows))
    if not sized or len(set(map(len, rows))) <= 1:
        return real_numbers(values, name), None
    rows = [real_numbers(row, name) for row in rows]
    lengths = np.array([len(row) for row in rows], np.int32)
    if not lengths.all():
        raise InputError(f"example {np.argmin(lengths)} of {name} is empty")
    return real_numbers([pad_nodes(row[None], lengths.max())[0] for row in rows], name), lengths


def zero_past(values: Array, lengths: Array, name: str, shortest: int = 1) -> tuple[Array, Array]:
    """Returns a padded batch with its padding set to zero, and its validated lengths."""
    values = values if isinstance(values, jax.Array) else real_numbers(values, name)
    lengths = real_numbers(lengths, "lengths")
    if values.ndim <= lengths.ndim or values.shape[: lengths.ndim] != lengths.shape:
        raise InputError(f"lengths {lengths.shape} must have one entry for each example of {name}")
    n = values.shape[lengths.ndim]
    valid = (lengths >= shortest) & (lengths <= n) & (lengths % 1 == 0)
    xp = jnp if isinstance(values, jax.Array) or is_traced(lengths) else np
    if is_traced(lengths):  # A compiled program cannot raise, so an invalid length gives NaN.
        values = jnp.where(broadcastable(valid, values), values, jnp.nan)
        lengths = jnp.where(valid, lengths, n)
    elif not valid.all():
        raise InputError(
            f"lengths must be whole numbers from {shortest} to {n}, got {lengths[~valid][0]}"
        )
    return xp.where(real_nodes(lengths, values), values, 0), lengths.astype(np.int32)


def real_nodes(lengths: Array, like: Array) -> Array:
    """Returns a mask that is False for padding, shaped to broadcast with `like` [..., n, ...]."""
    n = like.shape[lengths.ndim]
    nodes = (
        (jnp if jax.export.is_symbolic_dim(n) else np)
        .arange(n)
        .reshape((1,) * lengths.ndim + (-1,))
    )
    return broadcastable(nodes < lengths[..., None], like)


def pad_nodes(rows: Array, n: int) -> Array:
    """Pads [count, length, ...] to [count, n, ...] with zeros."""
    widths = [(0, 0), (0, n - rows.shape[1])] + [(0, 0)] * (rows.ndim - 2)
    return rows.__array_namespace__().pad(rows, widths)


def is_sequence(row: object) -> bool:
    return isinstance(row, list | tuple) or bool(getattr(row, "ndim", 0))


def broadcastable(array: Array, like: Array) -> Array:
    """Appends axes of size 1, until the array has as many as `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _what_is_not(values: Array, array: Array) -> str:
    if hasattr(values, "columns"):
        for name, column in values.items():
            if np.asarray(column.tolist()).dtype.kind not in "biuf":
                return f"but column {name!r} has text, dates or gaps; encode it, as by get_dummies"
    return f"got {array.dtype}"


def _unboxed(values: Array) -> Array:
    """Turns an array or a table of Python objects, as pandas gives, into plain lists."""
    if isinstance(values, list | tuple | jax.Array):
        return values
    array = np.asanyarray(values)
    return array.tolist() if array.dtype == object else array
