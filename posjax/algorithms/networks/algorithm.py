"""The algorithm that is extracted from a partner network whose inputs are numbers."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from posjax.algorithms.algorithm import BLOCKS, PARTNER, STATE, ListAlgorithm, X
from posjax.algorithms.networks.source import partner_source
from posjax.algorithms.symbolic.expressions import Expression, value_of
from posjax.algorithms.wiring import (
    PLACES,
    SIDES,
    Wiring,
    communicate,
    links_of,
    wiring_figure,
)
from posjax.layers.looped.partner import HALVES
from posjax.protocols.domains import FLOATS, Domain
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import maximum, minimum
from posjax.types import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WORDS = Domain(float, minimum, maximum)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartnerAlgorithm(ListAlgorithm):
    """An algorithm in which each node repeatedly combines its number with that of a partner node.

    At each step the list is cut into blocks, and a node's partner lies in the other half of its
    block. A node whose partner would lie past the end of the list keeps its state.

    Attributes:
        start: a node's initial state, as an expression in its input `X`.
        steps: two expressions in `STATE` and `PARTNER`. The first gives the next state of a node in
            the lower half of a block, and the second that of a node in the upper half.
    """

    wiring: Wiring
    start: Expression
    steps: tuple[Expression, ...]

    def source(self) -> str:
        return partner_source(self.wiring, self.start, self.steps, self.per_example)

    def first(self, x: Array, domain: Domain) -> Array:
        return value_of(self.start, {X: x}, domain)

    def next(self, side: int, own: Array, partner: Array, domain: Domain) -> Array:
        return value_of(self.steps[side], {STATE: own, PARTNER: partner}, domain)

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        states = self.first(x, domain).copy()
        return communicate(self.wiring, states, functools.partial(self.next, domain=domain))

    @property
    def active_sides(self) -> list[int]:
        """The halves of a block (0 for lower, 1 for upper) whose step changes a node's state."""
        return [side for side in SIDES if self.steps[side] != STATE]

    def protocol(self, n: int) -> Protocol:
        """Returns the algorithm as a protocol on n machines, one for each item of the list.

        If the task has one answer for the whole list, that answer is the last machine's output.
        """
        protocol = Protocol(n)
        state, nodes = self.first(protocol.input("values"), _WORDS), np.arange(protocol.machines)
        for links in links_of(self.wiring, protocol.machines):
            moving = {side: links[side] for side in self.active_sides if links[side][0].size}
            still = np.setdiff1d(nodes, [node for _, to in moving.values() for node in to])
            # In this round a machine has one of three roles: it is idle, it updates as a lower
            # node, or it updates as an upper node. All machines must run the same arithmetic, so
            # every machine computes the results of all the roles and adds them up. Each role has
            # its own words (protocol variables), and a machine receives 0 in the words of the roles
            # that it does not have. A step need not map 0 to 0, so its result for zeros,
            # `of_zeros`, is subtracted on those machines.
            routes = [(still, still)]
            for senders, receivers in moving.values():
                routes += [(receivers, receivers), (senders, receivers)]
            state, *sent = protocol.round(*((state, zip(*route, strict=True)) for route in routes))
            for side, own, partner in zip(moving, sent[::2], sent[1::2], strict=True):
                idle = protocol.constant(1 - np.isin(nodes, moving[side][1]))
                of_zeros = float(self.next(side, 0.0, 0.0, FLOATS))
                state += self.next(side, own, partner, _WORDS) - idle * of_zeros
        protocol.output(state)
        return protocol

    def diagram(self, task_name: str) -> "Figure":
        labels = {side: f"{HALVES[side]} half: {self.steps[side]}" for side in SIDES}
        return wiring_figure(self.wiring, labels, self.active_sides, task_name)

    def __str__(self) -> str:
        outer, *inner = (f"the other half's {PLACES[place]}" for place in self.wiring)
        loops = [f"for size in 2, 4, 8, ...:  # {BLOCKS}"]
        body = [f"{PARTNER} = the state of {outer}"]
        if inner:
            loops = [
                "for top in 2, 4, 8, ...:",
                f"    for size in top, top / 2, ..., 2:  # {BLOCKS}",
            ]
            body = [f"if size == top: {body[0]}", f"else: {PARTNER} = the state of {inner[0]}"]
        body += [f"{HALVES[side]} half: {STATE} = {self.steps[side]}" for side in SIDES]
        result = f"{STATE} of the last node" if self.per_example else STATE
        indented = ["    " * len(loops) + line for line in body]
        return "\n".join([f"{STATE} = {self.start}", *loops, *indented, f"return {result}"])
