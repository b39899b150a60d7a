"""Running a compiled function on any number of examples."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from posjax.types import Array, Tree

# Examples are processed in slices of about this many nodes, so that memory use does not grow with
# the batch.
_NODES_PER_SLICE_ON_CPU, _NODES_PER_SLICE_ELSEWHERE = 512, 65_536
# On an accelerator, a slice has one of a few sizes, to limit the number of compilations. The
# smallest is the CPU's slice size, and each further size is this many times the one before.
_SLICE_GROWTH = 4
# On a CPU, a single slice is too little work to justify the overhead of a call. So each call loops
# over several slices, with up to this many nodes in total.
_NODES_PER_CALL = 8192

_Function = Callable[[Hashable, Tree, Tree], jax.Array]


def map_in_slices(
    function: _Function, model: Hashable, weights: Tree, examples: Tree, nodes: int
) -> np.ndarray:
    """Computes `function(model, weights, examples)` in slices of the leading axis.

    `nodes` is the number of nodes in each example.

    On a CPU every call is padded to the same shape, so one compilation serves any number of
    examples. On an accelerator each call is padded to one of five shapes, so there are at most five
    compilations.
    """
    on_cpu = jax.default_backend() == "cpu"
    count = len(jax.tree.leaves(examples)[0])
    size = max(1, (_NODES_PER_SLICE_ON_CPU if on_cpu else _slice_to_hold(count * nodes)) // nodes)
    max_slices = max(1, _NODES_PER_CALL // (size * nodes)) if on_cpu else 1
    slices = max(1, -(-count // size))
    devices = _devices_for(weights)[: -(-2 * slices // max_slices)] if on_cpu else [None]
    per_call = min(max_slices, -(-slices // len(devices)))

    @functools.cache
    def weights_on(turn: int) -> Tree:
        return jax.device_put(weights, devices[turn]) if turn else weights

    def call(turn: int, first: int) -> tuple[jax.Array, int]:
        used = min(per_call, slices - first)

        def cut(array: np.ndarray) -> np.ndarray:
            rows = array[first * size : (first + used) * size]
            # Pad with zeros. The outputs for the padding are dropped.
            filled = np.zeros((max_slices * size, *rows.shape[1:]), rows.dtype)
            filled[: len(rows)] = rows
            return filled.reshape(max_slices, size, *rows.shape[1:])

        copy = weights_on(turn % len(devices))
        return _each_slice(function, model, copy, jax.tree.map(cut, examples), used), used

    calls = [call(turn, first) for turn, first in enumerate(range(0, slices, per_call))]
    outputs = np.concatenate([np.asarray(output)[:used] for output, used in calls])
    return outputs.reshape(slices * size, *outputs.shape[2:])[:count]


def _slice_to_hold(nodes: int) -> int:
    """Returns the smallest slice size for an accelerator that holds this many nodes.

    If none is large enough, it returns the largest.
    """
    size = _NODES_PER_SLICE_ON_CPU
    while size < nodes:
        size *= _SLICE_GROWTH
    return min(size, _NODES_PER_SLICE_ELSEWHERE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _each_slice(
    function: _Function, model: Hashable, weights: Tree, slices: Tree, used: Array
) -> jax.Array:
    def output_of(index: Array) -> jax.Array:
        return function(model, weights, jax.tree.map(lambda array: array[index], slices))

    like, max_slices = jax.eval_shape(output_of, 0), len(jax.tree.leaves(slices)[0])
    empty = jnp.zeros((max_slices, *like.shape), like.dtype)
    return jax.lax.fori_loop(0, used, lambda i, outputs: outputs.at[i].set(output_of(i)), empty)


def _devices_for(weights: Tree) -> list[jax.Device | None]:
    """Returns the devices over which to spread the calls. None stands for the default placement.

    These are all the local devices, unless the caller has committed the weights to a device or set
    a mesh. In that case only the default placement is used.
    """
    placed = any(leaf.committed for leaf in jax.tree.leaves(weights))
    alone = placed or not jax.sharding.get_abstract_mesh().empty
    return [None] if alone else [None, *jax.local_devices()[1:]]
