"""Helpers for writing a table algorithm as a `Protocol`.

Each round of the protocol computes at most one cell on each machine. A *word* is a variable of the
protocol, which holds one number on each machine.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from posjax.algorithms.tables.rules import is_unbounded
from posjax.protocols.domains import Domain
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import Sum, Word, maximum, minimum

WORDS = Domain(float, minimum, maximum)


class Held(NamedTuple):
    """A reference to the number that `word` holds on one machine."""

    word: Word
    machine: int


# A cell's value is either held in a word or, if it does not depend on the protocol's inputs, a
# plain float. Such a float may be infinite.
Value: TypeAlias = Held | float


class Job(NamedTuple):
    """The computation of one cell.

    `compute` takes the cell's operands by name, each as a word or a plain number, and returns the
    values that the cell holds.
    """

    compute: Callable[[Mapping[str, Any]], Sequence[Any]]
    operands: Mapping[str, Value]


def run_round(protocol: Protocol, jobs: Mapping[int, Job]) -> dict[int, list[Value]]:
    """Sends each machine the operands of its job, and returns the results by machine.

    A word cannot be infinite, so an infinite operand from the table's border is not sent. `compute`
    gets it as a plain float and simplifies it away, as in min(x, inf) = x. The cells that read such
    an operand therefore get their own copy of the arithmetic.

    A job whose operands are all plain numbers is computed directly in Python. If that is true of
    every job, no round is added to the protocol.
    """
    results: dict[int, list[Value]] = {}
    wanted: dict[str, dict[int, Value]] = collections.defaultdict(dict)
    for machine, job in jobs.items():
        if not any(isinstance(value, Held) for value in job.operands.values()):
            results[machine] = [float(result) for result in job.compute(job.operands)]
            continue
        for name, value in job.operands.items():
            if not is_unbounded(value):
                wanted[name][machine] = value
    words = gathered(protocol, wanted) if wanted else {}
    computed: dict[object, Sequence[Any]] = {}
    for machine, job in jobs.items():
        if machine not in results:
            unbounded = {name: value for name, value in job.operands.items() if is_unbounded(value)}
            if (step := (job.compute, *unbounded.items())) not in computed:
                computed[step] = job.compute(words | unbounded)
            results[machine] = [
                Held(result, machine) if isinstance(result, Word) else float(result)
                for result in computed[step]
            ]
    return results


def gathered(protocol: Protocol, wanted: Mapping[str, Mapping[int, Value]]) -> dict[str, Word]:
    """Delivers the values in `wanted` to their machines, in one round of communication.

    It returns one `Word` for each name. On machine m, that word holds `wanted[name][m]`.
    """
    messages: dict[tuple[str, int], tuple[Word, list[tuple[int, int]]]] = {}
    constants = {name: np.zeros(protocol.machines) for name in wanted}
    for name, values in wanted.items():
        for machine, value in values.items():
            if isinstance(value, Held):
                _, routes = messages.setdefault((name, id(value.word)), (value.word, []))
                routes.append((value.machine, machine))
            else:
                constants[name][machine] = value
    # The word for one name is the sum of several parts: a constant, and one message for each word
    # that its values come from. Each machine gets its value from one of these parts and 0 from all
    # the others.
    parts = {name: [protocol.constant(c)] if c.any() else [] for name, c in constants.items()}
    for (name, _), word in zip(messages, protocol.round(*messages.values()), strict=True):
        parts[name].append(word)
    return {name: Sum(protocol.trace, [(1, word) for word in parts[name]]) for name in wanted}
