"""Placing replicas on the devices of all hosts.

A replica is one set of weights in training: a seed of a run, or a run of a sweep.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.flatten_util import ravel_pytree

from posjax.distributed.agreement import bytes_from_all
from posjax.types import Tree

DEVICE_AXIS = "devices"


class Placement(NamedTuple):
    """The devices form teams of one size, as a TPU requires, and each team holds its own replicas.

    A place that is left over repeats the last replica, and is never read.

    Attributes:
        devices: of all hosts, in the order of pmap's axis.
        team: devices in a team.
        parts: how many of them take a part of the batch. The rest count for nothing in the mean.
        slots: replicas that a team holds. It is 1 unless each device is a team by itself.
        at_once: how many of them a device trains side by side: all, or one after another.
    """

    devices: tuple[Any, ...]
    team: int
    parts: int
    slots: int
    at_once: int

    @classmethod
    def of(
        cls, replicas: int, batch_size: int, devices: Sequence[Any] | None = None
    ) -> "Placement":
        """Replicas are spread first, and a batch is split only over the devices that are left."""
        on = tuple(sorted(devices or jax.devices(), key=lambda device: device.process_index))

        def parts(team: int) -> int:
            return _divisors(batch_size, most=team)[-1]

        team = max(_divisors(len(on), most=max(1, len(on) // replicas)), key=parts)
        slots = -(-replicas // len(on))
        # One replica keeps a CPU core busy, and several at once would not stay in its cache.
        return cls(on, team, parts(team), slots, 1 if on[0].platform == "cpu" else slots)

    def mean(self, tree: Tree) -> Tree:
        """Averages over the parts of one replica's batch, under pmap."""
        # A lone device keeps its empty all-reduce: without it XLA would round its runs otherwise.
        if self.parts == 1 and len(self.devices) > 1:
            return tree
        vector, unravel = ravel_pytree(tree)  # CPU devices would meet once for each array.
        if self.parts < self.team:
            vector = jnp.where(jax.lax.axis_index(DEVICE_AXIS) % self.team < self.parts, vector, 0)
        teams = np.arange(len(self.devices)).reshape(-1, self.team).tolist()
        return unravel(jax.lax.psum(vector, DEVICE_AXIS, axis_index_groups=teams) / self.parts)

    def meet(self) -> None:
        """Gloo gives a team 30 s to first meet, and hosts may differ by more in compiling."""
        if self.parts > 1 and not all(map(_is_here, self.devices)):
            mean = jax.pmap(self.mean, DEVICE_AXIS, devices=self.devices)
            jax.block_until_ready(mean(np.zeros(jax.local_device_count(), np.float32)))

    def spread(self, replicas: int, piece: Callable[[int, int], Tree]) -> Tree:
        """Puts each `piece(replica, part of the batch)` on its device, as [devices, slots, ...]."""
        here = [at for at, device in enumerate(self.devices) if _is_here(device)]
        pieces = [
            piece(min(team * self.slots + slot, replicas - 1), place % self.parts)
            for team, place in (divmod(at, self.team) for at in here)
            for slot in range(self.slots)
        ]
        mesh = jax.sharding.Mesh(np.array([self.devices[at] for at in here]), (DEVICE_AXIS,))
        sharding = jax.NamedSharding(mesh, jax.P(DEVICE_AXIS))

        def put(*leaves: np.ndarray) -> jax.Array:
            shape = (len(here), self.slots, *np.shape(leaves[0]))
            return jax.device_put(np.stack(leaves).reshape(shape), sharding)

        return jax.tree.map(put, *pieces)

    def collect(self, replicas: int, tree: Tree) -> Tree:
        """Undoes `spread`, and gives NumPy arrays [replicas, ...] on every host."""
        leaves, structure = jax.tree.flatten(tree)
        shards = [{shard.device: shard for shard in leaf.addressable_shards} for leaf in leaves]
        holders = self.devices[:: self.team][: -(-replicas // self.slots)]
        if self.team == len(self.devices):  # Each host has a copy.
            holders = (next(filter(_is_here, self.devices)),)
        held = {
            str(team): {
                str(at): np.asarray(leaf[device].data)[0].copy()  # The next step reuses its buffer.
                for at, leaf in enumerate(shards)
            }
            for team, device in enumerate(holders)
            if _is_here(device)
        }
        if self.team < len(self.devices) and not all(map(_is_here, self.devices)):
            # One message from each host, as a collective for each array would be slow.
            for message in bytes_from_all(serialization.msgpack_serialize(held)):
                held |= serialization.msgpack_restore(message)
        whole = joined([held[str(team)] for team in range(len(holders))])
        return jax.tree.unflatten(structure, (whole[str(i)][:replicas] for i in range(len(leaves))))


def joined(trees: Sequence[Tree]) -> Tree:
    """Joins along the axis of replicas. One tree is not copied, as it may be gigabytes."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *all_: np.concatenate(all_), *trees)


def micro_batch_size(share: int, ideal: float) -> int:
    """Returns how many examples of its share a device takes at once."""
    # Tiny micro-batches, all that a prime batch offers, cost more than the cache saves.
    return min(_divisors(share, share), key=lambda size: (size < 16, abs(np.log(size / ideal))))


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, most + 1) if number % size == 0]


def _is_here(device: Any) -> bool:
    return device.process_index == jax.process_index()
