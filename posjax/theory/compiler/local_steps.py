"""Splits a protocol into local steps, and lowers the arithmetic of each to a ReLU MLP.

A *local step* is the arithmetic between two rounds of communication, and a *word* is a variable of
the protocol. A *unit* is an input of the MLP or the output of one ReLU.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from posjax.errors import InputError
from posjax.protocols.protocol import Protocol
from posjax.protocols.words import Constant, IfPositive, Input, Maximum, Received, Sum, Word

_Linear = dict[int, float]  # A linear combination of units: each unit's index and its coefficient.


class Step(NamedTuple):
    """A round of communication and the local step after it.

    The step starts with the words in `held`, gets those in `received` from the round, and computes
    those in `computed`. Step 0 has no round, and starts from the inputs and the constants.
    """

    held: list[Word]
    received: tuple[Received, ...]
    computed: list[Word]
    kept: list[Word]  # The words that later steps read. They are the next step's `held`.


def schedule(protocol: Protocol) -> list[Step]:
    """Returns the initial step and one step for each round, without unused computations.

    Raises InputError if a machine would hold more words at once than `protocol.words` allows.
    """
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
    # Constants are part of the program, so they do not count as memory.
    kept = sum(not isinstance(word, Constant) for word in held)
    for machine in range(protocol.machines):
        arriving = sum(word.shares[machine] > 0 for word in received)
        if kept + arriving > protocol.words:
            raise InputError(
                f"round {number}, machine {machine}: memory overflows, with {kept} kept and "
                f"{arriving} received where words={protocol.words}"
            )


class Circuit:
    """The arithmetic of one local step, as a graph of ReLUs.

    The input of each ReLU is a linear combination of earlier units.

    The first 2 x `width` units are the MLP's inputs: `width` for the words that the machine already
    holds, and then `width` for those that it has just received.

    Attributes:
        depth: the number of hidden layers that the step's MLP needs.
        gain: an upper bound, at least 1, on the step's Lipschitz constant in the maximum norm.
    """

    def __init__(self, step: Step, width: int) -> None:
        self._levels = [0] * (2 * width)
        self._sources: dict[int, _Linear] = {}
        self._units: dict[frozenset[tuple[int, float]], int] = {}

        inputs = [*enumerate(step.held), *enumerate(step.received, width)]
        sums = {word: {unit: 1.0} for unit, word in inputs}
        gains = dict.fromkeys(sums, 1.0)
        for word in step.computed:
            sums[word] = self._lower(word, sums)
            gains[word] = _gain(word, gains)
        self._outputs = [sums[word] for word in step.kept]
        self.depth = max(map(self._level, self._outputs), default=0)
        self.gain = max([1.0, *(gains[word] for word in step.kept)])

    def kernels(self, depth: int) -> list[np.ndarray]:
        """Returns the kernels [in, out] of an MLP with `depth` >= `self.depth` hidden layers."""
        kernels = []
        sums = self._outputs
        for level in range(depth, 0, -1):
            neurons = self._neurons(sums, level)
            kernels.append(_kernel(list(neurons), sums))
            sums = list(neurons.values())
        inputs = [(unit, 1) for unit in range(self._levels.count(0))]
        return [_kernel(inputs, sums), *reversed(kernels)]

    def _neurons(self, readers: Sequence[_Linear], level: int) -> dict[tuple[int, int], _Linear]:
        """Returns the neurons that hidden layer `level` must have, given what the next layer reads.

        `readers` are the linear combinations of units that the next layer computes. The result maps
        (unit, sign) to the linear combination that goes into that neuron's ReLU.
        """
        neurons = {}
        for unit in sorted({unit for linear in readers for unit in linear}):
            # A unit from an earlier layer must pass through this layer unchanged. If it is a ReLU's
            # output, it is non-negative, and one neuron is enough. An input x of the MLP may be
            # negative, so it needs two neurons, relu(x) and relu(-x).
            neurons[unit, 1] = self._sources[unit] if self._levels[unit] == level else {unit: 1.0}
            if self._levels[unit] == 0:
                neurons[unit, -1] = {unit: -1.0}
        return neurons

    def _lower(self, word: Word, sums: Mapping[Word, _Linear]) -> _Linear:
        operands = [sums[operand] for operand in word.operands]
        match word:
            case Sum():
                return _combine(*((float(factor), sums[term]) for factor, term in word.terms))
            case Maximum():
                first, second = operands if operands[1] else reversed(operands)
                return _combine((1, first), (1, self._relu((1, second), (-1, first))))
            case IfPositive():
                test, then, otherwise, one = operands
                # Each branch is switched off by subtracting a large number, `word.gate`, times
                # `fails` or `holds` before a ReLU. `holds` is nonzero only if the test is positive,
                # and `fails` only if it is not. Both are ReLU outputs, so exactly 0 is subtracted
                # from the selected branch, which therefore loses no precision.
                fails, holds = self._relu((1, one), (-1, test)), self._relu((1, test))
                return _combine(
                    *(
                        (sign, self._relu((sign, branch), (-word.gate, shut)))
                        for branch, shut in ((then, fails), (otherwise, holds))
                        for sign in (1, -1)
                        if branch
                    )
                )
        raise TypeError(f"cannot lower {word}")

    def _relu(self, *terms: tuple[float, _Linear]) -> _Linear:
        linear = _combine(*terms)
        if not linear:
            return {}
        unit = self._units.setdefault(frozenset(linear.items()), len(self._levels))
        if unit == len(self._levels):
            self._sources[unit] = linear
            self._levels.append(self._level(linear) + 1)
        return {unit: 1.0}

    def _level(self, linear: _Linear) -> int:
        return max((self._levels[unit] for unit in linear), default=0)


def _gain(word: Word, gains: Mapping[Word, float]) -> float:
    operands = [gains[operand] for operand in word.operands]
    match word:
        case Sum():
            return sum(abs(float(factor)) * gains[term] for factor, term in word.terms)
        case Maximum():
            return max(operands)
        case IfPositive():
            test, then, otherwise, one = operands
            return then + otherwise + word.gate * (2 * test + one)
    raise TypeError(f"no gain is known for {word}")


def _combine(*terms: tuple[float, _Linear]) -> _Linear:
    total: _Linear = defaultdict(float)
    for scale, linear in terms:
        for unit, factor in linear.items():
            total[unit] += scale * factor
    return {unit: factor for unit, factor in total.items() if factor}


def _kernel(neurons: Sequence[tuple[int, int]], sums: Sequence[_Linear]) -> np.ndarray:
    entries = [[sign * linear.get(unit, 0) for linear in sums] for unit, sign in neurons]
    return np.reshape(entries, (len(neurons), len(sums)))
