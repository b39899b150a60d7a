"""Laying state and batches out over the devices of all hosts."""

import flax.jax_utils
import jax
import numpy as np

from posjax.errors import InputError, named
from posjax.types import Tree

DEVICE_AXIS = "devices"


def replicate(tree: Tree) -> Tree:
    """Adds a leading axis with one copy on each local device."""
    return flax.jax_utils.replicate(tree, axis_name=DEVICE_AXIS)


def first_replica(tree: Tree) -> Tree:
    """The copy on this host's first device, as NumPy arrays."""
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def micro_batch_size(batch_size: int, num_devices: int, ideal: float | None) -> int:
    """How many examples a device takes at once: near the ideal, or else all of its share."""
    share, remainder = divmod(batch_size, num_devices)
    if remainder:
        nearest = max(1, round(batch_size / num_devices)) * num_devices
        raise InputError(
            f"{named('batch_size', batch_size)}: must be a multiple of the {num_devices} devices; "
            f"pass {named('batch_size', nearest)}"
        )
    if ideal is None:
        return share
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    # Tiny micro-batches, all that a prime batch offers, cost more than the cache saves.
    return min(sizes, key=lambda size: (size < 16, abs(np.log(size / ideal))))


def local_indices(indices: np.ndarray) -> np.ndarray:
    """This host's part of the global batches: [S, K, batch] to [D, S, K, share]."""
    by_device = indices.reshape(*indices.shape[:2], jax.device_count(), -1).transpose(2, 0, 1, 3)
    # Which slice a device takes does not matter to the mean, as long as each is taken once.
    return by_device[[device.process_index == jax.process_index() for device in jax.devices()]]
