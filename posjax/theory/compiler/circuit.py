"""A local step as a ReLU MLP without biases."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from posjax.theory.compiler.schedule import Step
from posjax.theory.protocols.words import IfPositive, Maximum, Sum, Word

_Form = dict[int, float]  # A linear combination: the factor of each unit.


class Circuit:
    """One step's arithmetic, as ReLU units that each read a linear form of earlier units.

    The first 2 x `width` units are the MLP's inputs: the held words, then the received ones.

    Attributes:
        depth: the hidden layers that it needs.
        gain: a Lipschitz constant, from and to the largest magnitude of any word.
    """

    def __init__(self, step: Step, width: int) -> None:
        self._levels = [0] * (2 * width)
        self._sources: dict[int, _Form] = {}
        self._units: dict[frozenset[tuple[int, float]], int] = {}

        inputs = [*enumerate(step.held), *enumerate(step.received, width)]
        forms = {word: {unit: 1.0} for unit, word in inputs}
        gains = dict.fromkeys(forms, 1.0)
        for word in step.computed:
            forms[word] = self._lower(word, forms)
            gains[word] = _gain(word, gains)
        self._outputs = [forms[word] for word in step.kept]
        self.depth = max(map(self._level, self._outputs), default=0)
        self.gain = max([1.0, *(gains[word] for word in step.kept)])

    def kernels(self, depth: int) -> list[np.ndarray]:
        """The matrices [in, out] of an MLP with `depth` hidden layers, at least `self.depth`."""
        kernels = []
        forms = self._outputs
        for level in range(depth, 0, -1):
            neurons = self._neurons(forms, level)
            kernels.append(_kernel(list(neurons), forms))
            forms = list(neurons.values())
        inputs = [(unit, 1) for unit in range(self._levels.count(0))]
        return [_kernel(inputs, forms), *reversed(kernels)]

    def _neurons(self, readers: Sequence[_Form], level: int) -> dict[tuple[int, int], _Form]:
        """What a hidden layer must hold for its readers, by unit and sign."""
        neurons = {}
        for unit in sorted({unit for spec in readers for unit in spec}):
            # An older unit passes through: a ReLU's output as it is, an input in two halves.
            neurons[unit, 1] = self._sources[unit] if self._levels[unit] == level else {unit: 1.0}
            if self._levels[unit] == 0:
                neurons[unit, -1] = {unit: -1.0}
        return neurons

    def _lower(self, word: Word, forms: Mapping[Word, _Form]) -> _Form:
        operands = [forms[operand] for operand in word.operands]
        match word:
            case Sum():
                return _combine(*((factor, forms[term]) for factor, term in word.terms))
            case Maximum():
                first, second = operands if operands[1] else reversed(operands)
                return _combine((1, first), (1, self._relu((1, second), (-1, first))))
            case IfPositive():
                test, then, otherwise, one = operands
                # Each is a unit of its own, so an open gate subtracts an exact 0, and the
                # size of the bound costs no precision.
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

    def _relu(self, *terms: tuple[float, _Form]) -> _Form:
        spec = _combine(*terms)
        if not spec:
            return {}
        unit = self._units.setdefault(frozenset(spec.items()), len(self._levels))
        if unit == len(self._levels):
            self._sources[unit] = spec
            self._levels.append(self._level(spec) + 1)
        return {unit: 1.0}

    def _level(self, spec: _Form) -> int:
        return max((self._levels[unit] for unit in spec), default=0)


def _gain(word: Word, gains: Mapping[Word, float]) -> float:
    operands = [gains[operand] for operand in word.operands]
    match word:
        case Sum():
            return sum(abs(factor) * gains[term] for factor, term in word.terms)
        case Maximum():
            return max(operands)
        case IfPositive():
            test, then, otherwise, one = operands
            return then + otherwise + word.gate * (2 * test + one)
    raise TypeError(f"no gain is known for {word}")


def _combine(*terms: tuple[float, _Form]) -> _Form:
    total: _Form = defaultdict(float)
    for scale, spec in terms:
        for unit, factor in spec.items():
            total[unit] += scale * factor
    return {unit: factor for unit, factor in total.items() if factor}


def _kernel(neurons: Sequence[tuple[int, int]], forms: Sequence[_Form]) -> np.ndarray:
    entries = [[sign * spec.get(unit, 0) for spec in forms] for unit, sign in neurons]
    return np.reshape(entries, (len(neurons), len(forms)))
