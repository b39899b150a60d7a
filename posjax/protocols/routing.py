"""Rounds whose destinations are known only at run time, built from rounds with fixed patterns.

Each machine has S slots for messages, S a power of two. Slot j of machine m is wire m S + j.
A record is the words on one wire, and a list of S records stands for all the wires.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.layers.looped.wiring import count_levels
from posjax.limits import check_count, check_size
from posjax.protocols.networks import benes_stages, benes_switches, sorting_stages
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import Word, if_positive, maximum, minimum
from posjax.tasks.numbers import finite_lists

MOST_BENES_WIRES, MOST_SELF_ROUTED_WIRES = 2**20, 2**17
MOST_SELF_ROUTED_MESSAGES = 1024  # On a machine, where each is compared with all the others.

_Record = Sequence[Word]


def benes_route(protocol: Protocol, *words: Word) -> tuple[Word, ...]:
    """Moves each machine's s words to any machines, through a Beneš network.

    The switch settings become the protocol's next inputs, and `benes_settings` finds them.

    Args:
        protocol: gains the rounds and the inputs.
        *words: the s that each machine sends. The inputs that they read need a `bound`.

    Returns:
        The s words that arrive, in the order of their senders, and then zeros.

    Example:
        >>> from posjax.theory import interpret
        >>> protocol = Protocol(3)
        >>> protocol.output(*benes_route(protocol, protocol.input("x", bound=100)))
        >>> interpret(protocol, [10, 20, 30], *benes_settings([2, 0, 1])).tolist()
        [20.0, 30.0, 10.0]
    """
    slots = _slots(protocol.machines, check_count("words to route", len(words)), MOST_BENES_WIRES)
    records = [[protocol.trace.word(word)] for word in words]
    records += [[protocol.trace.word(0)]] * (slots - len(words))

    def setting() -> Word:
        return protocol.input("switch settings", bound=1, whole=True)

    for mask in benes_stages(protocol.machines * slots):
        if mask < slots:  # These switches lie within a machine.
            others: Sequence[_Record] = [records[slot ^ mask] for slot in range(slots)]
        else:
            others = _fetch(protocol, records, _wires(protocol, records) ^ mask)
        records = [_choose(setting(), *pair) for pair in zip(others, records, strict=True)]
    return tuple(if_positive(setting(), word, 0) for (word,) in records[: len(words)])


def benes_settings(*destinations: ArrayLike) -> np.ndarray:
    """The inputs that `benes_route` declared, as [inputs, ..., machines].

    Args:
        *destinations: for each of the s words, the machine [..., machines] that it goes to,
            or -1 for none. At most s may go to one machine.

    Example:
        >>> benes_settings([1, 0]).tolist()  # One switch, which crosses, and two real arrivals.
        [[1.0, 1.0], [1.0, 1.0]]
    """
    count = check_count("words to route", len(destinations))
    arrays = [finite_lists(array) for array in destinations]
    if len({array.shape for array in arrays}) > 1:
        raise InputError(f"destinations must have one shape, got {[a.shape for a in arrays]}")
    wanted = np.stack(arrays, axis=-1)
    *batch, machines, _ = wanted.shape
    slots = _slots(machines, count, MOST_BENES_WIRES)
    if (unknown := ~np.isin(wanted, np.arange(-1, machines))).any():
        raise InputError(f"destination {wanted[unknown][0]:g}: must be -1 to {machines - 1}")
    settings = np.zeros((len(benes_stages(machines * slots)) * slots + count, *batch, machines))
    for row in np.ndindex(*batch):
        targets, filled = _permutation(wanted[row].astype(int), slots)
        crossed = benes_switches(targets).reshape(-1, machines, slots)
        settings[:, *row] = np.vstack([*crossed.swapaxes(1, 2), filled.T])
    return settings


def _permutation(destinations: np.ndarray, slots: int) -> tuple[list[int], np.ndarray]:
    """Turns destinations [N, s] into a target for each wire, and a mask of the real arrivals."""
    machines, capacity = destinations.shape
    arrivals = np.zeros(machines, int)
    targets = {}
    for (sender, slot), receiver in np.ndenumerate(destinations):
        if receiver >= 0:
            if arrivals[receiver] == capacity:
                raise InputError(f"machine {receiver}: {_too_many(capacity)}")
            targets[sender * slots + slot] = int(receiver * slots + arrivals[receiver])
            arrivals[receiver] += 1
    wires = range(machines * slots)
    spare = iter(set(wires) - set(targets.values()))
    filled = np.arange(capacity) < arrivals[:, None]
    return [targets[wire] if wire in targets else next(spare) for wire in wires], filled


def self_route(
    protocol: Protocol, *messages: Sequence[Word | float], capacity: int | None = None
) -> tuple[tuple[Word, ...], ...]:
    """Delivers messages to destinations that the protocol computes, through a sorting network.

    Too many messages for one machine, or a destination past the last one, raise a flag.

    Args:
        protocol: gains the rounds.
        *messages: each is (destination, word, ...). A negative destination sends nothing.
        capacity: how many may arrive at a machine; by default as many as it sends.

    Returns:
        `capacity` tuples of words: those that arrive, in no set order, and then zeros.

    Example:
        >>> from posjax.theory import interpret
        >>> protocol = Protocol(3)
        >>> to, x = protocol.input("to", bound=3, whole=True), protocol.input("x", bound=100)
        >>> ((arrived,),) = self_route(protocol, (to, x))
        >>> protocol.output(arrived)
        >>> interpret(protocol, [2, -1, 0], [10, 20, 30]).tolist()
        [30.0, 0.0, 10.0]
    """
    lengths = {len(message) if isinstance(message, Sequence) else 0 for message in messages}
    if len(lengths) != 1 or min(lengths) < 2:
        raise InputError("self_route takes messages (destination, word, ...), all of one length")
    check_size(len(messages), "messages from each machine", MOST_SELF_ROUTED_MESSAGES)
    capacity = len(messages) if capacity is None else capacity
    capacity = check_count("capacity", capacity, MOST_SELF_ROUTED_MESSAGES)
    slots = _slots(protocol.machines, max(capacity, len(messages)), MOST_SELF_ROUTED_WIRES)

    records: list[_Record] = []
    for message in messages:
        destination, *payload = map(protocol.trace.word, message)
        if not destination.span.whole:
            raise InputError("self_route: a destination must be made from inputs with whole=True")
        protocol.flag(destination - (protocol.machines - 1), "sends past the last machine")
        # Tag 0 marks an empty wire, which is also what a wire reads from a missing neighbour.
        records.append([maximum(destination + 1, 0), *payload])
    records += [[protocol.trace.word(0)] * len(records[0])] * (slots - len(records))

    records = _spread(protocol, _address(protocol, _sort(protocol, records), capacity))
    protocol.round()  # Or the caller's next step would deepen the MLP of every layer.
    return tuple(tuple(payload) for _, *payload in records[:capacity])


def _sort(protocol: Protocol, records: list[_Record]) -> list[_Record]:
    """Sorts by tag, so the messages end on the last wires with each machine's side by side."""
    wires, largest_gap = _wires(protocol, records), protocol.machines
    for mask in sorting_stages(wires.size):
        others = _fetch(protocol, records, wires ^ mask)
        # 1 on the lower wire of a pair, -1 on the upper, and 0 on a wire with no partner.
        sides = np.sign((wires ^ mask) - wires) * (wires ^ mask < wires.size)
        swapped: list[_Record] = []
        for own, other, side in zip(records, others, map(protocol.constant, sides), strict=True):
            # Only a gap with the sign of `side` takes this sum further than N from 0.
            gap = own[0] - other[0] + largest_gap * side
            swapped.append(_choose(abs(gap) - largest_gap, other, own))
        records = swapped
    return records


def _address(protocol: Protocol, records: list[_Record], capacity: int) -> list[_Record]:
    """Turns each tag into 1 + a wire of that machine, by counting the equal tags before it."""
    slots, tags = len(records), [record[0] for record in records]
    pairs = list(itertools.pairwise(range(protocol.machines)))
    row = [*protocol.round(*((tag, pairs) for tag in tags)), *tags]  # Two machines' worth.
    addressed: list[_Record] = []
    for slot, (tag, *payload) in enumerate(records, slots):
        equal = [1 - tag + row[slot - back] for back in range(1, capacity + 1)]  # Or at most 0.
        protocol.flag(minimum(tag, equal[-1]), _too_many(capacity), machine=tag - 1)
        address = slots * (tag - 1) + 1 + sum(maximum(same, 0) for same in equal[:-1])
        addressed.append([if_positive(tag, word, 0) for word in (address, *payload)])
    return addressed


def _spread(protocol: Protocol, records: list[_Record]) -> list[_Record]:
    """Moves each record down to its address, by halving hops. They keep their order."""
    wires = _wires(protocol, records)
    for hop in (2**bit for bit in reversed(range(count_levels(wires.size)))):
        others = _fetch(protocol, records, wires + hop)
        moved: list[_Record] = []
        for slot, (own, other) in enumerate(zip(records, others, strict=True)):
            here = len(records) * protocol.index + (slot + 1)
            # A record hops unless it would pass its address. An empty one never arrives.
            leaves = here - hop - own[0] + 1
            arrives = minimum(other[0], here - other[0] + 1)
            moved.append(_choose(arrives, other, [if_positive(leaves, 0, word) for word in own]))
        records = moved
    return records


def _fetch(protocol: Protocol, records: Sequence[_Record], read: np.ndarray) -> list[_Record]:
    """Adds a round in which each wire gets the record of wire `read` [S, N], or zeros if none."""
    slots = len(records)
    messages = []
    for sources in read:
        senders = (sources // slots).tolist()
        pairs = [(sender, me) for me, sender in enumerate(senders) if sender < protocol.machines]
        messages += [(word, pairs) for word in records[sources[0] % slots]]
    arrived, length = protocol.round(*messages), len(records[0])
    return [arrived[start : start + length] for start in range(0, len(arrived), length)]


def _choose(test: Word, then: _Record, otherwise: _Record) -> list[Word]:
    return [if_positive(test, *pair) for pair in zip(then, otherwise, strict=True)]


def _wires(protocol: Protocol, records: Sequence[_Record]) -> np.ndarray:
    """Numbers the wire of each slot on each machine, as [S, N]."""
    return np.arange(protocol.machines * len(records)).reshape(-1, len(records)).T


def _slots(machines: int, count: int, most_wires: int) -> int:
    slots = 2 ** count_levels(count)
    check_size(machines * slots, f"wires, {slots:,} on each machine", most_wires)
    return slots


def _too_many(capacity: int) -> str:
    if capacity == 1:
        return "two messages collide there"
    return f"its inbox of {capacity} messages overflows"
