"""The steps of a looped network, and the partner that a node reads in each.

A looped network takes one step for each *level* l, from 0 to ceil(log2 N) - 1. That is its outer
loop. If it has an inner loop, each level l is followed by levels l - 1 down to 0.

At level l, the nodes form groups of 2^(l + 1). Those whose index has bit l clear are the group's
lower half, and the rest are its upper half. Each node reads one *partner* in the other half.

A *wiring* chooses the partner. It computes the partner's index from the node's index, by replacing
each bit below bit l. It is written as the pair (what a 0 becomes, what a 1 becomes). For example,
(1, 1) sets all those bits, and so selects the last node of the other half.
"""

import operator

import numpy as np

from posjax.types import Array

# The four wirings. In the other half of its group, a node reads the first node, the last node, the
# node at the same offset as its own, or the node at that offset from the end.
FIRST, LAST, SAME, MIRROR = (0, 0), (1, 1), (0, 1), (1, 0)


def count_levels(num_nodes: int) -> int:
    """Returns ceil(log2 N), the number of bits in a node's index."""
    return (operator.index(num_nodes) - 1).bit_length()


def loop_steps(num_levels: int, inner_loop: bool) -> np.ndarray:
    """Lists the network's steps in order, as an integer array [steps, 2].

    Each row holds the step's level, and then its loop: 0 for the outer loop, or 1 for the inner.
    """
    steps = [
        (level, level < outer)
        for outer in range(num_levels)
        for level in range(outer, -1 if inner_loop else outer - 1, -1)
    ]
    return np.array(steps, np.int32).reshape(-1, 2)


def same_group(nodes: Array, level: Array, wiring: Array) -> Array:
    """Maps each bit below `level` of the indices `nodes` through `wiring`.

    The higher bits are unchanged, so each index stays in the same half of the same group.
    """
    below = (1 << level) - 1
    return (nodes & ~below) | (~nodes & below) * wiring[0] | (nodes & below) * wiring[1]


def partners(nodes: Array, level: Array, wiring: Array) -> Array:
    """Returns the index of each node's partner at this level.

    If the list's length is not a power of two, a partner may lie past the end of the list.
    """
    return same_group(nodes, level, wiring) ^ (1 << level)
