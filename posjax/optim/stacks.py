"""Stacking the arrays of a tree by shape, so that an optimiser runs a few large operations.

XLA compiles and runs a separate kernel for each array, and a deep, narrow network has about a
hundred parameter arrays. Each transformation in the optimiser's chain therefore stacks the arrays,
works on the stacks, and unstacks them. When one transformation's unstacking is followed by the next
one's stacking, XLA removes both.
"""

import collections
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.types import Array, Tree

Stacks = dict[str, Array]
# The most elements that an array may have to be stacked with others. For a larger array, copying it
# into a stack costs more than running a separate kernel.
_MAX_STACKED_SIZE = 4096


class Stacking:
    """Stacks and unstacks trees that have the structure and shapes of `like`.

    The arrays may be NumPy's or JAX's, and may have extra leading axes. With `only_small`, each
    large array gets a stack of its own, and arrays of different dtypes are never stacked together.
    """

    def __init__(self, like: Tree, only_small: bool = True) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(like)
        self._paths = [jax.tree_util.keystr(path) for path, _ in with_paths]
        self._shapes = [jnp.shape(leaf) for _, leaf in with_paths]
        self._groups: dict[str, list[int]] = collections.defaultdict(list)
        for index, (_, leaf) in enumerate(with_paths):
            name = "x".join(map(str, self._shapes[index])) or "scalar"
            if only_small:
                name = (
                    f"{name} {leaf.dtype}"
                    if math.prod(leaf.shape) <= _MAX_STACKED_SIZE
                    else f"#{index}"
                )
            self._groups[name].append(index)

    def stack(self, tree: Tree) -> Stacks:
        leaves = jax.tree.leaves(tree)
        xp = np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else jnp
        return {
            name: xp.stack([leaves[index] for index in group], self._axis(group))
            for name, group in self._groups.items()
        }

    def unstack(self, stacks: Stacks) -> Tree:
        return self._unstack(stacks, self._groups)

    def unstack_by_role(self, stacks: Stacks) -> Tree:
        """Like `unstack`, but first sorts each stack by kind of parameter and then by layer.

        The folded path (`layers/fast/folded.py`) stacks each kind of parameter, such as the query
        kernel, over the network's layers. After this sort, the arrays of one kind are a contiguous
        slice of the stack, so XLA can remove the unstacking and restacking.
        """

        def role_then_layer(index: int) -> tuple[list[str], list[int]]:
            parts = re.split(r"([0-9]+)", self._paths[index])
            return parts[::2], list(map(int, parts[1::2]))

        groups = {name: sorted(group, key=role_then_layer) for name, group in self._groups.items()}
        stacks = dict(stacks)
        for name, group in groups.items():
            if group != self._groups[name]:
                places = np.searchsorted(self._groups[name], group)
                stacks[name] = stacks[name].at[places].get(unique_indices=True)
        return self._unstack(stacks, groups)

    def _unstack(self, stacks: Stacks, groups: dict[str, list[int]]) -> Tree:
        leaves: dict[int, Array] = {}
        for name, group in groups.items():
            rows = stacks[name].__array_namespace__().unstack(stacks[name], axis=self._axis(group))
            leaves.update(zip(group, rows, strict=True))
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])

    def _axis(self, group: list[int]) -> int:
        return -1 - len(self._shapes[group[0]])


def on_stacks(part: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes an Optax transformation run on stacked updates.

    The transformation sees only the stacks, so it must not depend on the arrays' shapes or on the
    parameters, and must keep no per-array state. Clipping by the global norm is an example.
    """

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        stacking = Stacking(updates)
        stacks, state = part.update(stacking.stack(updates), state)
        return stacking.unstack(stacks), state

    return optax.GradientTransformation(part.init, update)
