"""Bad values, which a compiled program cannot raise an error about."""

import jax
import jax.numpy as jnp

from posjax.types import Array


def refuse_or_poison(is_bad: Array, message: str) -> jax.Array | None:
    """Raises ValueError if any of `is_bad` is known to be true, and gives None if none is.

    Where that is only known at run time, it gives a number to add to the result: NaN or 0.
    A test made with operators stays in NumPy for a NumPy array, and so is known even under jit.
    """
    if not isinstance(is_bad, bool):
        is_bad = is_bad.any()
    if isinstance(is_bad, jax.core.Tracer):
        return jnp.where(is_bad, jnp.nan, 0.0)
    if is_bad:
        raise ValueError(message)
    return None
