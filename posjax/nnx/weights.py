"""Moving parameters between an NNX module and the equivalent Linen module."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict

from posjax.layers.weights import unboxed
from posjax.types import Variables


def linen_variables(module: nnx.Module) -> Variables:
    """Returns an NNX module's parameters as variables for the equivalent Linen module.

    Args:
        module: a module of `posjax.nnx`, or your own if its Linen version names its parameters in
            the same way.

    Returns:
        `{"params": ...}`, with plain arrays.

    Example:
        >>> import posjax
        >>> variables = linen_variables(posjax.nnx.LearnedPositions(9, 4, rngs=nnx.Rngs(0)))
        >>> posjax.LearnedPositions(9, 4).apply(variables).shape
        (9, 4)
    """
    return {"params": nnx.to_pure_dict(nnx.state(module, nnx.Param))}


def load_linen_variables(module: nnx.Module, variables: Variables) -> None:
    """Replaces an NNX module's parameters by those of the equivalent Linen module.

    Args:
        module: the module to change.
        variables: as the Linen module's `init` returns them. Only "params" is read.

    Raises:
        ValueError: if a name or a shape differs.

    Example:
        >>> import posjax
        >>> positions = posjax.nnx.LearnedPositions(2, 1, rngs=nnx.Rngs(0))
        >>> load_linen_variables(positions, {"params": {"table": jnp.ones((2, 1))}})
        >>> positions().tolist()
        [[1.0], [1.0]]
    """
    params = jax.tree.map(jnp.asarray, unboxed(variables["params"]))
    given, wanted = (
        {"/".join(map(str, path)): array.shape for path, array in flatten_dict(tree).items()}
        for tree in (params, linen_variables(module)["params"])
    )
    for name in sorted(given.keys() | wanted.keys()):
        if given.get(name) != wanted.get(name):
            raise ValueError(
                f"{name} is {wanted.get(name, 'absent')} in the module, "
                f"but {given.get(name, 'absent')} in the variables"
            )
    state = nnx.state(module, nnx.Param)
    nnx.replace_by_pure_dict(state, params)
    nnx.update(module, state)
