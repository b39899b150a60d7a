"""What each machine holds, receives and computes in each round."""

from typing import NamedTuple

from posjax.errors import InputError
from posjax.theory.protocols.protocol import Protocol
from posjax.theory.protocols.words import Constant, Input, Received, Word


class Step(NamedTuple):
    """A round and the local step after it. Step 0 has no round: it starts from the inputs."""

    held: list[Word]
    received: tuple[Received, ...]
    computed: list[Word]
    kept: list[Word]  # Those that a later step reads, which are the next one's `held`.


def schedule(protocol: Protocol) -> list[Step]:
    """A step for each round, and one before them. Raises InputError if memory overflows."""
    trace = protocol.trace
    trace.check_complete()
    last_read = dict.fromkeys(trace.results, len(trace.rounds) + 1)
    for word in reversed(trace.words):
        if word in last_read or isinstance(word, Received):
            for operand in word.operands:
                last_read[operand] = max(last_read.get(operand, 0), word.step)

    computed: list[list[Word]] = [[] for _ in range(len(trace.rounds) + 1)]
    for word in trace.words:
        if word in last_read and not isinstance(word, Input | Constant | Received):
            computed[word.step].append(word)

    held = [*trace.inputs, *(word for word in trace.constants.values() if word in last_read)]
    steps = []
    for number, received in enumerate([(), *trace.rounds]):
        present = [*held, *received, *computed[number]]
        kept = [word for word in present if last_read.get(word, 0) > number]
        steps.append(Step(held, received, computed[number], kept))
        _check_memory(protocol, number, held, received)
        held = kept
    _check_memory(protocol, len(trace.rounds), held, ())
    return steps


def _check_memory(
    protocol: Protocol, number: int, held: list[Word], received: tuple[Received, ...]
) -> None:
    if protocol.words is None:
        return
    # Constants are part of the program, not of its data.
    kept = sum(not isinstance(word, Constant) for word in held)
    for machine in range(protocol.machines):
        arriving = sum(word.shares[machine] > 0 for word in received)
        if kept + arriving > protocol.words:
            raise InputError(
                f"round {number}, machine {machine}: memory overflows, with {kept} kept and "
                f"{arriving} received where words={protocol.words}"
            )
