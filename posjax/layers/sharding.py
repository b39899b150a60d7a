"""Helpers for JAX's Explicit sharding mode. With an Auto mesh or no mesh, they change nothing.

On an Explicit mesh, an array's sharding is part of its type, and JAX refuses any operation whose
result could be sharded in more than one way.
"""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from posjax.types import Array, Tree

Spec = tuple[str | tuple[str, ...] | None, ...]


def spec_of(array: Array) -> Spec:
    """Returns, for each axis of the array, the Explicit mesh axes that shard it, or None."""
    return tuple(jax.typeof(array).sharding.spec)


def with_spec(array: Array, spec: Spec, like: Array = None) -> Array:
    """Reshards `array` by `spec`, on its own mesh or on the mesh of `like`."""
    if spec_of(array) == spec:
        return array
    sharding = jax.typeof(array if like is None else like).sharding
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec)))


def gather(array: Array, last_axes: int) -> Array:
    """All-gathers the array's `last_axes` trailing axes, so that none of them is sharded."""
    return with_spec(array, spec_of(array)[:-last_axes] + (None,) * last_axes)


def replicate(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: with_spec(leaf, (None,) * len(spec_of(leaf))), tree)


def auto_sharded(function: Callable[..., Array], spec: Spec, *args: Tree) -> Array:
    """Calls `function(*args)` in Auto sharding mode, and shards its result by `spec`.

    XLA then chooses the sharding of the intermediate arrays, so `function` may use operations that
    Explicit mode would refuse as ambiguous.
    """
    sharded = [leaf for leaf in jax.tree.leaves(args) if any(spec_of(leaf))]
    if not sharded:
        return function(*args)
    result = jax.typeof(sharded[0]).sharding.update(spec=PartitionSpec(*spec))
    explicit = result.mesh.explicit_axes
    automatic = jax.sharding.auto_axes(function, axes=explicit, out_sharding=result)
    # `jax.checkpoint` makes the backward pass recompute the function's intermediate arrays. If they
    # were saved instead, an unrolled scan around this call would fail to stack them.
    return jax.checkpoint(automatic)(*args)
