"""Who reads whom in an extracted algorithm. `layers/looped/partner.py` defines the pattern."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from posjax.layers.looped.wiring import count_levels, loop_steps, partners

# For the outer loop and any inner one: a partner's lower bit where the node's is 0, and is 1.
Wiring: TypeAlias = tuple[tuple[int, int], ...]
Links: TypeAlias = tuple[np.ndarray, np.ndarray]  # Senders, receivers.

LOWER, UPPER = SIDES = (0, 1)
FIRST, LAST, SAME, MIRROR = (0, 0), (1, 1), (0, 1), (1, 0)
PLACES = {FIRST: "first node", LAST: "last node", SAME: "same place", MIRROR: "mirror image"}


def steps_of(wiring: Wiring, n: int) -> np.ndarray:
    """Lists each step's level and loop, as [steps, 2]."""
    return loop_steps(count_levels(n), inner_loop=len(wiring) > 1)


def links_of(wiring: Wiring, n: int, steps: np.ndarray | None = None) -> Iterator[list[Links]]:
    """Yields, for each step, the senders and the receivers in each half."""
    nodes = np.arange(n)
    for level, loop in steps_of(wiring, n) if steps is None else steps:
        read = partners(nodes, level, wiring[loop])
        halves = (np.flatnonzero((nodes >> level & 1 == side) & (read < n)) for side in SIDES)
        yield [(read[receivers], receivers) for receivers in halves]


def communicate(
    wiring: Wiring,
    states: np.ndarray,
    update: Callable[[int, np.ndarray, np.ndarray], np.ndarray],
    steps: np.ndarray | None = None,
) -> np.ndarray:
    """Takes states [..., n] through the steps, with `update(side, own, partner)`."""
    for links in links_of(wiring, states.shape[-1], steps):
        before, states = states, states.copy()
        for side, (senders, receivers) in enumerate(links):
            states[..., receivers] = update(side, before[..., receivers], before[..., senders])
    return states


def sides_that_matter(wiring: Wiring, per_example: bool) -> tuple[int, ...]:
    """A last node that reads only last nodes never hears from one that was in a lower half."""
    return (UPPER,) if per_example and wiring == (LAST,) else SIDES
