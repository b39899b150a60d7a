"""The wiring of bitonic sorting networks and Beneš networks, for any number of wires.

A stage is described by a bit mask: it pairs wire w with wire w ^ mask, if that wire exists.
"""

from collections.abc import Sequence

import numpy as np

from posjax.layers.looped.wiring import count_levels


def sorting_stages(wires: int) -> list[int]:
    """Returns the masks of the stages of Batcher's bitonic sorter.

    In every comparison, the wire with the lower number takes the smaller value. With that
    convention a missing wire behaves as if it held infinity, so the number of wires need not be a
    power of two.

    >>> sorting_stages(8)
    [1, 3, 1, 7, 2, 1]
    """
    return [
        mask
        for level in range(count_levels(wires))
        for mask in (2 ** (level + 1) - 1, *(2**bit for bit in reversed(range(level))))
    ]


def benes_stages(wires: int) -> list[int]:
    """Returns the masks of the 2 ceil(log2 wires) - 1 stages of a Beneš network.

    >>> benes_stages(8)
    [1, 2, 4, 2, 1]
    """
    inward = [2**bit for bit in range(count_levels(wires))]
    return inward + inward[-2::-1]


def benes_switches(targets: Sequence[int]) -> np.ndarray:
    """Returns the switch settings [stages, wires] that send each wire w to `targets[w]`.

    A setting is 1 where the wire swaps with its partner in that stage, and otherwise 0.
    """
    crossed = np.zeros((len(benes_stages(len(targets))), len(targets)), np.int32)
    _set_switches(list(targets), crossed)
    return crossed


def _set_switches(targets: list[int], crossed: np.ndarray) -> None:
    """Fills in the switch settings `crossed`, in place and recursively.

    A Beneš network is a first stage, two half-size Beneš networks side by side, and a last stage.
    One half-size network is made of the even wires, and the other of the odd wires. This function
    sets the first and last stages, and then recurses into the two halves.
    """
    if len(crossed) <= 1:
        crossed[:] = np.not_equal(targets, range(len(targets)))
        return
    halves = _choose_halves(targets)
    for wire, (target, half) in enumerate(zip(targets, halves, strict=True)):
        crossed[0, wire], crossed[-1, target] = wire % 2 != half, target % 2 != half
    for half in (0, 1):
        inner = [target // 2 for target, its in zip(targets, halves, strict=True) if its == half]
        _set_switches(inner, crossed[1:-1, half::2])


def _choose_halves(targets: list[int]) -> list[int]:
    """Assigns each input wire to a half-size network (0 or 1), by the looping algorithm.

    Two values that share a switch in the first or last stage must go through different halves.
    These constraints form cycles of even length, along which the halves can simply alternate.

    With an odd number of wires, one input and one output have no switch, and the constraints form a
    path between those two. Both of them must use the even half (0). Assigning the halves along that
    path first, before the cycles, ensures that they do.
    """
    count = len(targets)
    sources = {target: wire for wire, target in enumerate(targets)}
    halves: dict[int, int] = {}
    for start in (count - 1, *range(count)) if count % 2 else range(count):
        wire = start
        while wire not in halves:
            halves[wire] = 0
            if (neighbour := sources.get(targets[wire] ^ 1)) is not None:
                halves[neighbour] = 1
                wire = neighbour ^ 1
    return [halves[wire] for wire in range(count)]
