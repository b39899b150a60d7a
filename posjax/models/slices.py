"""Running a compiled function on any number of examples."""

from collections.abc import Callable

import jax
import numpy as np

from posjax.types import Array, Tree

# Examples go through in slices of about this many nodes, so memory does not grow with the batch.
_NODES_PER_CALL_ON_CPU, _NODES_PER_CALL_ELSEWHERE = 2048, 65_536


def map_in_slices(
    function: Callable[[Tree, Tree], Array], weights: Tree, examples: Tree, nodes: int
) -> np.ndarray:
    """`function(weights, examples)` for arrays [count, ...] of examples with this many nodes.

    Slices share one shape, so any count shares one compile.
    """
    on_cpu = jax.default_backend() == "cpu"
    size = max(1, (_NODES_PER_CALL_ON_CPU if on_cpu else _NODES_PER_CALL_ELSEWHERE) // nodes)
    count = len(jax.tree.leaves(examples)[0])
    starts = range(0, max(count, 1), size)
    copies = _on_each_core(weights, most=len(starts) // 2) if on_cpu else [weights]

    def piece(start: int) -> Array:
        def cut(array: np.ndarray) -> np.ndarray:
            rows = array[start : start + size]
            # The last slice is filled with zeros, whose outputs are then dropped.
            return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])

        return function(copies[start // size % len(copies)], jax.tree.map(cut, examples))

    return np.concatenate([piece(start) for start in starts])[:count]


def _on_each_core(weights: Tree, most: int) -> list[Tree]:
    """A copy for each CPU device, as they work side by side. A caller's own placement stands."""
    placed = any(leaf.committed for leaf in jax.tree.leaves(weights))
    if placed or not jax.sharding.get_abstract_mesh().empty:
        return [weights]
    return [weights, *(jax.device_put(weights, device) for device in jax.local_devices()[1:most])]
