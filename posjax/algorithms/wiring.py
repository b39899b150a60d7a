"""The wiring of an extracted algorithm: which partner each node reads at each step.

A node's *partner* is the one other node whose state it reads in a step. A step at *level* l cuts
the list into blocks of 2^(l + 1) nodes, and each node's partner is in the other half of its block.
`layers/looped/wiring.py` defines the outer and inner loops over the levels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from posjax.layers.looped.wiring import (
    FIRST,
    LAST,
    MIRROR,
    SAME,
    count_levels,
    loop_steps,
    partners,
)
from posjax.models.looped.base import step_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A pair of bits (a, b) selects each node's partner. Write the node's index within its half of the
# block in binary, and replace each 0 with a and each 1 with b. The result is the partner's index
# within the other half. So (0, 1) selects the node at the same index, and (1, 1) selects the last
# node. A wiring has one pair for the outer loop, and a second pair if there is an inner loop.
Wiring: TypeAlias = tuple[tuple[int, int], ...]
Links: TypeAlias = tuple[np.ndarray, np.ndarray]  # Senders, receivers.

LOWER, UPPER = SIDES = (0, 1)
PLACES = {FIRST: "first node", LAST: "last node", SAME: "same place", MIRROR: "mirror image"}
_DRAWN_NODES = 16


def steps_of(wiring: Wiring, n: int) -> np.ndarray:
    """Returns the schedule of steps for n nodes, as an array [steps, 2].

    Each row holds the step's level, and then 0 if the step belongs to the outer loop or 1 if it
    belongs to the inner loop.
    """
    return loop_steps(count_levels(n), inner_loop=len(wiring) > 1)


def links_of(wiring: Wiring, n: int, steps: np.ndarray | None = None) -> Iterator[list[Links]]:
    """Yields the messages of each step, as two pairs of index arrays (senders, receivers).

    The first pair is for the receivers in the lower half of their block, and the second pair is for
    those in the upper half.
    """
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
    """Runs all the steps on the nodes' states [..., n], and returns the final states.

    `update(side, own, partner)` computes the new states of the nodes in one half of each block
    (`LOWER` or `UPPER`), from their own states and their partners' states.
    """
    for links in links_of(wiring, states.shape[-1], steps):
        before, states = states, states.copy()
        for side, (senders, receivers) in enumerate(links):
            states[..., receivers] = update(side, before[..., receivers], before[..., senders])
    return states


def sides_that_matter(wiring: Wiring, per_example: bool) -> tuple[int, ...]:
    """Returns the halves of a block (`LOWER`, `UPPER`) whose update can affect the output.

    Usually both can. But if the answer is the last node's output, and every node reads the last
    node of the other half, then the lower half's update never reaches the answer.
    """
    return (UPPER,) if per_example and wiring == (LAST,) else SIDES


def wiring_figure(
    wiring: Wiring, labels: Mapping[int, str], drawn: Sequence[int], task_name: str
) -> "Figure":
    """Draws the wiring as a figure.

    Only messages to the halves listed in `drawn` are shown. `labels` gives each half's label.
    """
    from posjax.reporting.diagram import network_figure  # Matplotlib is slow to import.

    steps = steps_of(wiring, _DRAWN_NODES)
    senders = np.full((len(SIDES), len(steps), _DRAWN_NODES), -1)
    for step, links in enumerate(links_of(wiring, _DRAWN_NODES)):
        for side in drawn:
            senders[side, step, links[side][1]] = links[side][0]
    by_label = {label: senders[side] for side, label in labels.items()}
    title = f"{task_name}: the extracted algorithm on {_DRAWN_NODES} values"
    return network_figure(by_label, step_names(steps), title)
