"""Laying state and batches out over the devices of all hosts."""

from typing import Any

import flax.jax_utils
import jax
import numpy as np

from posjax.errors import InputError
from posjax.training.experiments.base import Experiment
from posjax.training.step import DEVICE_AXIS


def replicate(tree: Any) -> Any:
    """Adds a leading axis with one copy on each local device."""
    return flax.jax_utils.replicate(tree, axis_name=DEVICE_AXIS)


def first_replica(tree: Any) -> Any:
    """The copy on this host's first device, as NumPy arrays."""
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def micro_batches(experiment: Experiment, num_devices: int, platform: str) -> tuple[int, int]:
    """How many micro-batches each device runs a step, and their size."""
    config = experiment.config
    per_device, remainder = divmod(config.batch_size, num_devices)
    if remainder:
        nearest = max(1, round(config.batch_size / num_devices)) * num_devices
        raise InputError(
            f"--batch_size={config.batch_size}: must be a multiple of the {num_devices} devices; "
            f"pass --batch_size={nearest}"
        )
    if platform != "cpu":
        return 1, per_device
    ideal = experiment.cpu_micro_batch
    sizes = [size for size in range(1, per_device + 1) if per_device % size == 0]
    # Tiny micro-batches, all that a prime batch offers, cost more than the cache saves.
    size = min(sizes, key=lambda size: (size < 16, abs(np.log(size / ideal))))
    return per_device // size, size


def local_indices(indices: np.ndarray, count: int, size: int) -> np.ndarray:
    """This host's part of the global batches: [S, K, batch] to [D, S, K, count, size]."""
    by_device = indices.reshape(*indices.shape[:2], -1, count, size).transpose(2, 0, 1, 3, 4)
    # Which slice a device takes does not matter to the mean, as long as each is taken once.
    mine = [device.process_index == jax.process_index() for device in jax.devices()]
    return by_device[mine]
