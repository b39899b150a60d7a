"""Pytree helpers: flattening for storage, checksums, and stacking by seed."""

import zlib
from collections.abc import Mapping

import jax
import numpy as np

from posjax.types import Array, Tree


def by_path(tree: Tree) -> dict[str, Array]:
    """Flattens a tree to a dict keyed by dotted paths, such as "encoder.kernel".

    Stored arrays then do not depend on the types of the tree's containers.
    """
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_paths(flat: Mapping[str, Array], like: Tree) -> Tree:
    """Undoes `by_path`. Raises ValueError unless the arrays have the shapes of `like`."""
    wanted = by_path(like)
    for path, leaf in wanted.items():
        if path not in flat or flat[path].shape != leaf.shape:
            raise ValueError(f"it has no {path} of shape {leaf.shape}")
    return jax.tree.unflatten(jax.tree.structure(like), [flat[path] for path in wanted])


def checksum(tree: Tree) -> int:
    """Returns the CRC-32 of every array's bytes."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return total


def stack(trees: list[Tree]) -> Tree:
    """Stacks trees of the same structure, such as one for each seed, along a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Tree, index: Array) -> Tree:
    """Indexes the first axis of every array in a tree, for example to select one seed's weights."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stacked_shapes(shapes: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), shapes)


def random_like(shapes: Tree) -> Tree:
    """Returns pseudo-random weights of these shapes, which are the same in every call.

    They are drawn with NumPy, because JAX's random streams change between versions.
    """
    rng = np.random.RandomState(0)

    def draw(leaf: Array) -> np.ndarray:
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 4
        return np.asarray(rng.normal(size=leaf.shape) / np.sqrt(fan_in), leaf.dtype)

    return jax.tree.map(draw, shapes)
