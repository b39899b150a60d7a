"""Assigning the models in training to the devices of all hosts.

Here a *replica* is one independent model: one seed of a run, or one run of a sweep.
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
    """Which devices train which replicas.

    The devices are divided into *teams*, which are equal in size because a TPU's collectives
    require that. Each team trains its own replicas with data parallelism. If the replicas do not
    fill all teams, the unused slots train copies of the last replica, whose results are ignored.

    Attributes:
        devices: the devices of all hosts, in the order of pmap's axis.
        team: the number of devices in a team.
        parts: the number of parts into which a team splits a batch, one part per device. It must
            divide the batch size, so it may be less than `team`. The gradients of the team's
            remaining devices are then ignored.
        slots: the number of replicas that a team holds. It is above 1 only if there are more
            replicas than devices, and each team is then a single device.
        at_once: how many of its replicas a device trains at the same time. It is `slots` on an
            accelerator, and 1 on a CPU, which trains them in turn.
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
        """Chooses a placement for this many replicas.

        Each replica gets its own device if there are enough. Batches are split across devices only
        if there are more devices than replicas.
        """
        on = tuple(sorted(devices or jax.devices(), key=lambda device: device.process_index))

        def parts(team: int) -> int:
            return _divisors(batch_size, most=team)[-1]

        team = max(_divisors(len(on), most=max(1, len(on) // replicas)), key=parts)
        slots = -(-replicas // len(on))
        # One replica already keeps a CPU core busy, and several would not fit in its cache.
        return cls(on, team, parts(team), slots, 1 if on[0].platform == "cpu" else slots)

    def mean(self, tree: Tree) -> Tree:
        """Averages a tree, such as the gradients, over a team's devices. Call it under pmap."""
        # If batches are not split, there is nothing to average. A run on a single device still does
        # the all-reduce, although it changes no value: without it XLA would compile the step
        # differently, which would change how such runs round.
        if self.parts == 1 and len(self.devices) > 1:
            return tree
        # Flatten the tree into one vector, so that one all-reduce is enough. CPU devices would
        # otherwise synchronise once for each array.
        vector, unravel = ravel_pytree(tree)
        if self.parts < self.team:
            vector = jnp.where(jax.lax.axis_index(DEVICE_AXIS) % self.team < self.parts, vector, 0)
        teams = np.arange(len(self.devices)).reshape(-1, self.team).tolist()
        return unravel(jax.lax.psum(vector, DEVICE_AXIS, axis_index_groups=teams) / self.parts)

    def meet(self) -> None:
        """Runs a trivial all-reduce, so that a team's devices connect before training starts.

        Gloo, the CPU collectives library, waits only 30 s for all of a team's devices to join their
        first collective. If that collective were in the training step, it could time out, because
        one host may take over 30 s longer than another to compile the step.
        """
        if self.parts > 1 and not all(map(_is_local, self.devices)):
            mean = jax.pmap(self.mean, DEVICE_AXIS, devices=self.devices)
            jax.block_until_ready(mean(np.zeros(jax.local_device_count(), np.float32)))

    def spread(self, replicas: int, piece: Callable[[int, int], Tree]) -> Tree:
        """Builds this host's input to pmap, with arrays of shape [local devices, slots, ...].

        `piece(replica, part)` is called for each slot of each local device. Given the index of a
        replica and the index of a part of its batch, it returns the tree of arrays to put in that
        slot.
        """
        local = [at for at, device in enumerate(self.devices) if _is_local(device)]
        pieces = [
            piece(min(team * self.slots + slot, replicas - 1), place % self.parts)
            for team, place in (divmod(at, self.team) for at in local)
            for slot in range(self.slots)
        ]
        mesh = jax.sharding.Mesh(np.array([self.devices[at] for at in local]), (DEVICE_AXIS,))
        sharding = jax.NamedSharding(mesh, jax.P(DEVICE_AXIS))

        def put(*leaves: np.ndarray) -> jax.Array:
            shape = (len(local), self.slots, *np.shape(leaves[0]))
            return jax.device_put(np.stack(leaves).reshape(shape), sharding)

        return jax.tree.map(put, *pieces)

    def collect(self, replicas: int, tree: Tree) -> Tree:
        """Gathers pmap's output from the devices, which is the inverse of `spread`.

        Every host gets a tree of NumPy arrays of shape [replicas, ...].
        """
        leaves, structure = jax.tree.flatten(tree)
        shards = [{shard.device: shard for shard in leaf.addressable_shards} for leaf in leaves]
        holders = self.devices[:: self.team][: -(-replicas // self.slots)]
        if self.team == len(self.devices):  # There is one team, so no host needs another's data.
            holders = (next(filter(_is_local, self.devices)),)
        held = {
            str(team): {
                # Copy the data, because the next training step overwrites the device's buffer.
                str(at): np.asarray(leaf[device].data)[0].copy()
                for at, leaf in enumerate(shards)
            }
            for team, device in enumerate(holders)
            if _is_local(device)
        }
        if self.team < len(self.devices) and not all(map(_is_local, self.devices)):
            # Each host sends one message, as a collective for each array would be slow.
            for message in bytes_from_all(serialization.msgpack_serialize(held)):
                held |= serialization.msgpack_restore(message)
        whole = joined([held[str(team)] for team in range(len(holders))])
        return jax.tree.unflatten(structure, (whole[str(i)][:replicas] for i in range(len(leaves))))


def joined(trees: Sequence[Tree]) -> Tree:
    """Concatenates trees along their leading replica axis.

    A single tree is returned without a copy, because it may be huge.
    """
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *all_: np.concatenate(all_), *trees)


def micro_batch_size(share: int, ideal: float) -> int:
    """Returns a micro-batch size that divides `share` and is as close as possible to `ideal`.

    `share` is the number of examples in one device's part of the batch.
    """
    # Choose a size under 16 only if `share` has no larger divisor. For a prime `share`, for
    # example, the divisor closest to `ideal` may be 1. The overhead of so many tiny micro-batches
    # would outweigh the gain from fitting in the CPU's cache.
    return min(_divisors(share, share), key=lambda size: (size < 16, abs(np.log(size / ideal))))


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, most + 1) if number % size == 0]


def _is_local(device: Any) -> bool:
    return device.process_index == jax.process_index()
