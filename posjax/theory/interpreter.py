"""What a protocol means: its checks on the way in and out, and its evaluation in NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.tasks.numbers import finite_lists
from posjax.theory.protocol import Protocol
from posjax.theory.words import Constant, Flag, IfPositive, Input, Maximum, Received, Sum, Word


def interpret(protocol: Protocol, *inputs: ArrayLike) -> Any:
    """Runs a protocol in float64, with no network.

    Each input is [..., machines], and so is each output. Several outputs come as a tuple.
    Raises ValueError for an input beyond its declaration, or if a flag is raised.
    """
    trace = protocol.trace
    results = trace.results
    arrays = checked_inputs(trace.inputs, inputs)
    values: dict[Word, np.ndarray] = dict(zip(trace.inputs, arrays.astype(float), strict=True))
    for word in trace.words:
        if word not in values:
            values[word] = _evaluate(word, values, arrays.shape[1:])
    return checked_outputs(trace.flags, np.stack([values[word] for word in results]))


def _evaluate(word: Word, values: Mapping[Word, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    operands = [values[operand] for operand in word.operands]
    match word:
        case Constant():
            return np.broadcast_to(word.values, shape)
        case Sum():
            return sum((factor * values[term] for factor, term in word.terms), np.zeros(shape))
        case Maximum():
            return np.maximum(operands[0], operands[1])
        case IfPositive():
            return np.where(operands[0] > 0, operands[1], operands[2])
        case Received():
            arrived = np.zeros(shape)
            arrived[..., list(word.senders)] = operands[0][..., list(word.senders.values())]
            return arrived
    raise TypeError(f"cannot evaluate {word}")


def checked_inputs(declared: Sequence[Input], given: Sequence[ArrayLike]) -> np.ndarray:
    """The inputs as float32 [inputs, ..., machines], if each is what it was declared to be."""
    if len(given) != len(declared):
        names = ", ".join(dict.fromkeys(word.name for word in declared))
        raise InputError(f"got {len(given)} inputs, but the protocol has {len(declared)} ({names})")
    arrays = [finite_lists(values) for values in given]
    for word, array in zip(declared, arrays, strict=True):
        if array.shape[-1] != word.trace.machines:
            raise InputError(
                f"input {word.name}: got {array.shape[-1]} values "
                f"for {word.trace.machines} machines"
            )
        if (beyond := np.abs(array) > word.span.high).any():
            raise InputError(
                f"input {word.name}: {array[beyond][0]} is beyond its bound, {word.span.high:g}"
            )
        if word.span.whole and (broken := array != array.round()).any():
            raise InputError(f"input {word.name}: {array[broken][0]} is not a whole number")
    try:
        return np.stack(np.broadcast_arrays(*arrays))
    except ValueError:
        shapes = ", ".join(dict.fromkeys(str(array.shape) for array in arrays))
        raise InputError(f"the inputs' shapes do not broadcast: {shapes}") from None


def checked_outputs(flags: Sequence[Flag], results: np.ndarray) -> Any:
    """The outputs among results [outputs + flags, ..., machines], unless a flag is raised."""
    outputs, raised = np.split(results, [len(results) - len(flags)])
    for flag, blamed in zip(flags, raised.round(), strict=True):
        if blamed.any():
            *row, holder = np.argwhere(blamed)[0].tolist()
            where = f" (at index {', '.join(map(str, row))} of the batch)" if row else ""
            raise InputError(
                f"round {flag.word.step}, machine {blamed[*row, holder] - 1:.0f}: "
                f"{flag.reason}{where}"
            )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
