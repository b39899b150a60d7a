"""Sorting and Beneš networks on any number of wires, as plain combinatorics.

A stage is a mask: it pairs wire w with wire w ^ mask, if that one exists.
"""

from collections.abc import Sequence

import numpy as np

from posjax.layers.looped.wiring import count_levels


def sorting_stages(wires: int) -> list[int]:
    """The stages of Batcher's bitonic sorter, in which the lower wire takes the smaller value.

    A missing wire then acts as one that holds infinity, so the count need be no power of two.

    >>> sorting_stages(8)
    [1, 3, 1, 7, 2, 1]
    """
    return [
        mask
        for level in range(count_levels(wires))
        for mask in (2 ** (level + 1) - 1, *(2**bit for bit in reversed(range(level))))
    ]


def benes_stages(wires: int) -> list[int]:
    """The 2 ceil(log2 wires) - 1 stages of switches.

    >>> benes_stages(8)
    [1, 2, 4, 2, 1]
    """
    inward = [2**bit for bit in range(count_levels(wires))]
    return inward + inward[-2::-1]


def benes_switches(targets: Sequence[int]) -> np.ndarray:
    """Sets switches to take wire w to `targets[w]`: [stages, wires], 1 where one crosses."""
    crossed = np.zeros((len(benes_stages(len(targets))), len(targets)), np.int32)
    _set_switches(list(targets), crossed)
    return crossed


def _set_switches(targets: list[int], crossed: np.ndarray) -> None:
    """The outer stages choose a half for each word: the even wires or the odd ones."""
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
    """Runs the looping algorithm, in which two words that share an outer switch must part.

    Those constraints form even cycles and, for an odd count, one path between the wires that
    have no switch. Both of its ends need the even half, and get it if the path is walked first.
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
