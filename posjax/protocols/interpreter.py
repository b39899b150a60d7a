"""Evaluates a protocol without compiling it, and checks its inputs and its flags (assertions)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.protocols.domains import Domain, domain_of
from posjax.protocols.protocol import Protocol, precise_lists
from posjax.protocols.words import Flag, Input, Trace, Word
from posjax.tasks.numbers import is_traced
from posjax.types import Array, Tree


def interpret(protocol: Protocol, *inputs: ArrayLike) -> Tree:
    """Runs a protocol directly in float64, without compiling it to a network.

    Each output has shape [..., machines]. Several outputs are returned as a tuple. Raises
    ValueError if an input violates its declaration, or if the protocol raises a flag.

    Args:
        protocol: the protocol to run.
        *inputs: an array [..., machines] for each declared input, in the order of declaration.

    Example:
        >>> protocol = Protocol(3)
        >>> protocol.output(protocol.input("x") + protocol.index)
        >>> interpret(protocol, [10, 10, 10]).tolist()
        [10.0, 11.0, 12.0]
    """
    trace = protocol.trace
    return checked_outputs(trace.flags, results_of(trace, checked_inputs(trace, inputs)))


def results_of(trace: Trace, inputs: Array) -> Array:
    """Runs a trace on inputs [..., machines, inputs], giving [..., machines, outputs + flags]."""
    xp = inputs.__array_namespace__()
    with jax.numpy_rank_promotion("allow"):  # Constants have no batch axes.
        results = evaluate(trace, xp.unstack(inputs, axis=-1), domain_of(inputs))
    return xp.stack([xp.broadcast_to(result, inputs.shape[:-1]) for result in results], axis=-1)


def evaluate(trace: Trace, inputs: Sequence[Array], domain: Domain) -> list[Array]:
    """Computes each word of the trace once, and returns the outputs followed by the flags."""
    values: dict[Word, Array] = dict(zip(trace.inputs, inputs, strict=True))
    last_reader: dict[Word, Word | None] = {
        operand: word for word in trace.words for operand in word.operands
    }
    last_reader |= dict.fromkeys(trace.results)
    for word in trace.words:
        if word not in values:
            values[word] = word.evaluate(domain, *(values[operand] for operand in word.operands))
        # Free each word after its last use, or a long protocol would run out of memory.
        for operand in word.operands:
            if last_reader[operand] is word:
                values.pop(operand, None)
    return [values[word] for word in trace.results]


def checked_inputs(trace: Trace, given: Sequence[ArrayLike]) -> Array:
    """Checks the inputs against their declarations, and stacks them as [..., machines, inputs]."""
    trace.check_complete()
    if len(given) != len(trace.inputs):
        names = ", ".join(dict.fromkeys(word.name for word in trace.inputs))
        raise InputError(
            f"got {len(given)} inputs, but the protocol has {len(trace.inputs)} ({names})"
        )
    arrays = list(map(_checked_input, trace.inputs, given))
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = ", ".join(dict.fromkeys(str(array.shape) for array in arrays))
        raise InputError(f"the inputs' shapes do not broadcast: {shapes}") from None
    xp = jnp if is_traced(arrays) else np
    return xp.stack([xp.broadcast_to(array, shape) for array in arrays], axis=-1)


def _checked_input(word: Input, given: ArrayLike) -> Array:
    array = precise_lists(given)
    if array.shape[-1] != word.trace.machines:
        raise InputError(
            f"input {word.name}: got {array.shape[-1]} values for {word.trace.machines} machines"
        )
    # Compare in float32, so that float32(0.1) does not exceed a bound of 0.1.
    rounded = array.astype(np.float32)
    beyond, broken = abs(rounded) > word.span.high, (rounded != rounded.round()) & word.span.whole
    if is_traced(array):  # A compiled program cannot raise an error, so bad values become NaN.
        return jnp.where(beyond | broken, jnp.nan, array)
    if beyond.any():
        raise InputError(
            f"input {word.name}: {rounded[beyond][0]} is beyond its bound, {word.span.high:g}"
        )
    if broken.any():
        raise InputError(f"input {word.name}: {rounded[broken][0]} is not a whole number")
    return array.round() if word.span.whole else array


def checked_outputs(flags: Sequence[Flag], results: Array) -> Tree:
    """Checks the flags in `results` [..., machines, outputs + flags], and returns the outputs.

    A nonzero flag is a failed assertion. It raises InputError, or gives NaN if `results` is traced.
    """
    count = results.shape[-1] - len(flags)
    raised = results[..., count:].round()
    if is_traced(results):
        results = jnp.where(raised.any(axis=(-2, -1), keepdims=True), jnp.nan, results)
    elif raised.any():
        flag, *row, holder = np.argwhere(np.moveaxis(raised, -1, 0))[0].tolist()
        where = f" (at index {', '.join(map(str, row))} of the batch)" if row else ""
        raise InputError(
            f"round {flags[flag].word.step}, machine {raised[*row, holder, flag] - 1:.0f}: "
            f"{flags[flag].reason}{where}"
        )
    outputs = tuple(results[..., column] for column in range(count))
    return outputs[0] if count == 1 else outputs
