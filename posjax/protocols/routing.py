"""Sends messages to destinations that are known only at run time, using only fixed rounds.

Each machine has S slots for messages, where S is a power of two. Slot j of machine m is wire
`m * S + j` of a routing network, such as a Beneš network or a sorting network.

A *record* is the list of words that travel together on one wire. A word holds a number on every
machine, so one record describes slot j of all N machines, and a list of S records describes all the
wires.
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
# The most messages from or to one machine. Each is compared with all the others on its machine.
MOST_SELF_ROUTED_MESSAGES = 1024

_Record = Sequence[Word]


def benes_route(protocol: Protocol, *words: Word) -> tuple[Word, ...]:
    """Sends s words from each machine to destinations chosen at run time, by a Beneš network.

    The network's switch settings are declared as further inputs of the protocol. `benes_settings`
    computes them from the destinations.

    Args:
        protocol: the protocol to which the rounds and the inputs are added.
        *words: the s words that each machine sends. The inputs that they depend on need a `bound`.

    Returns:
        s words. On each machine, they hold the values that arrived there, ordered by sender. If
        fewer than s values arrived, the remaining words hold 0.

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
    """Returns the switch settings [inputs, ..., machines] that `benes_route` takes as inputs.

    Args:
        *destinations: one array [..., machines] for each of the s words given to `benes_route`.
            Entry m is the machine to which machine m sends that word, or -1 if it sends nothing. At
            most s words may go to one machine.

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
    """Turns destinations [N, s] into a permutation of the wires.

    It also returns a mask [N, s] of the slots in which a message arrives. Wires that carry no
    message are sent to the unused slots.
    """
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

    Running the protocol fails (see `Protocol.flag`) if too many messages go to one machine, or if a
    destination does not exist.

    Args:
        protocol: the protocol to which the rounds are added.
        *messages: tuples (destination, word, ...), which give the receiving machine and the words
            to send it. Where the destination is negative, nothing is sent.
        capacity: how many messages may arrive at one machine. The default is the number of
            `messages`.

    Returns:
        `capacity` tuples of words. On each machine, they hold the messages that arrived there, in
        no particular order. If fewer messages arrived, the remaining tuples hold zeros.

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
        # A record's tag is its destination plus 1. Tag 0 marks an empty wire, and 0 is also what a
        # wire receives from a neighbour that does not exist.
        records.append([maximum(destination + 1, 0), *payload])
    records += [[protocol.trace.word(0)] * len(records[0])] * (slots - len(records))

    records = _spread(protocol, _address(protocol, _sort(protocol, records), capacity))
    # End the local step with an empty round. Otherwise the caller's next arithmetic would be part
    # of the same step. All layers have the same shape, so that would deepen every MLP.
    protocol.round()
    return tuple(tuple(payload) for _, *payload in records[:capacity])


def _sort(protocol: Protocol, records: list[_Record]) -> list[_Record]:
    """Sorts the records across all wires by their first word, the tag (destination plus 1).

    Empty wires have tag 0, so they come first. The messages follow, grouped by destination.
    """
    wires, largest_gap = _wires(protocol, records), protocol.machines
    for mask in sorting_stages(wires.size):
        others = _fetch(protocol, records, wires ^ mask)
        # 1 on the lower wire of a pair, -1 on the upper, and 0 on a wire with no partner.
        sides = np.sign((wires ^ mask) - wires) * (wires ^ mask < wires.size)
        swapped: list[_Record] = []
        for own, other, side in zip(records, others, map(protocol.constant, sides), strict=True):
            # The two wires must swap records if the difference of their tags has the sign of
            # `side`. Multiplying by `side` would cost a round, so test instead whether `gap`
            # exceeds `largest_gap` in magnitude, which is equivalent.
            gap = own[0] - other[0] + largest_gap * side
            swapped.append(_choose(abs(gap) - largest_gap, other, own))
        records = swapped
    return records


def _address(protocol: Protocol, records: list[_Record], capacity: int) -> list[_Record]:
    """Replaces each sorted record's tag with its address: the wire it must reach, plus 1.

    That wire is a slot of the destination machine. The slot's number is the count of earlier
    records with the same tag. A flag is raised if that count reaches `capacity`.
    """
    slots, tags = len(records), [record[0] for record in records]
    pairs = list(itertools.pairwise(range(protocol.machines)))
    # `row` lists the previous machine's tags, followed by this machine's own.
    row = [*protocol.round(*((tag, pairs) for tag in tags)), *tags]
    addressed: list[_Record] = []
    for slot, (tag, *payload) in enumerate(records, slots):
        # Compare the tag with each of the `capacity` tags before it. The tags are sorted, so each
        # entry of `equal` is 1 for an equal tag, and otherwise at most 0.
        equal = [1 - tag + row[slot - back] for back in range(1, capacity + 1)]
        protocol.flag(minimum(tag, equal[-1]), _too_many(capacity), machine=tag - 1)
        address = slots * (tag - 1) + 1 + sum(maximum(same, 0) for same in equal[:-1])
        addressed.append([if_positive(tag, word, 0) for word in (address, *payload)])
    return addressed


def _spread(protocol: Protocol, records: list[_Record]) -> list[_Record]:
    """Moves each record to the wire that its address names, in hops of halving length.

    Records move only towards lower wires, and they keep their order.
    """
    wires = _wires(protocol, records)
    for hop in (2**bit for bit in reversed(range(count_levels(wires.size)))):
        others = _fetch(protocol, records, wires + hop)
        moved: list[_Record] = []
        for slot, (own, other) in enumerate(zip(records, others, strict=True)):
            here = len(records) * protocol.index + (slot + 1)
            # A record hops unless that would take it past its address. Empty records are not
            # copied.
            leaves = here - hop - own[0] + 1
            arrives = minimum(other[0], here - other[0] + 1)
            moved.append(_choose(arrives, other, [if_positive(leaves, 0, word) for word in own]))
        records = moved
    return records


def _fetch(protocol: Protocol, records: Sequence[_Record], read: np.ndarray) -> list[_Record]:
    """Adds a round in which each wire receives a copy of another wire's record.

    `read[j, m]` is the wire that slot j of machine m reads. If that wire does not exist, the slot
    receives zeros.
    """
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
    """Returns the wire number of each slot on each machine, as [S, N]."""
    return np.arange(protocol.machines * len(records)).reshape(-1, len(records)).T


def _slots(machines: int, count: int, most_wires: int) -> int:
    slots = 2 ** count_levels(count)
    check_size(machines * slots, f"wires, {slots:,} on each machine", most_wires)
    return slots


def _too_many(capacity: int) -> str:
    if capacity == 1:
        return "two messages collide there"
    return f"its inbox of {capacity} messages overflows"
