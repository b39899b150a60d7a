"""Generates the source of small JAX functions that run an automaton.

A symbol outside the alphabet leads to an extra sink state, whose answer is NaN, or -1 if the
answers are classes.
"""

import numpy as np

from posjax.algorithms.scans.source import COSTS_MUCH, Definitions
from posjax.algorithms.symbolic.writing import wrapped

# A symbol's *map* lists the next state for each current state. If an automaton has at most this
# many states, not counting the sink state, a map fits in one int32, with one hexadecimal digit for
# each state.
_MOST_PACKED_STATES = 7
# With more states than this, the parallel form is not the default. Each item's map has an entry per
# state, so composing maps costs far more than the sequential loop.
_MOST_STATES_IN_PARALLEL = 64

_START = """
def start(shape, dtype):
    return (jnp.zeros(shape, jnp.int32),)
"""
_OUTPUT = """
def output(state):
    return jnp.array(ANSWERS, jnp.{dtype}).take(state[0], axis=0, mode="clip")
"""
_TABLE_STEP = """
def step(state, x):
    moves = jnp.array(TRANSITIONS, jnp.int32).at[state[0], x]
    return (moves.get(mode="fill", fill_value=len(TRANSITIONS), wrap_negative_indices=False),)
"""
_TABLE_MAPS = '''
def element(x, like):
    """A map lists the state that each state leads to."""
    states = jnp.broadcast_to(jnp.arange(len(TRANSITIONS)), (*x.shape, len(TRANSITIONS)))
    return step((states,), x[..., None])[0]


def merge(earlier, later):
    return jnp.take_along_axis(later, earlier, -1, mode="fill", fill_value=len(TRANSITIONS))


def apply(maps, state):
    return (merge(state[0][..., None], maps)[..., 0],)
'''
_PACKED_STEP = '''
def element(x, like):
    """Digit s of a map, from the right, is the state that state s leads to."""
    known = jnp.minimum(x.astype(jnp.uint32), len(MAPS) - 1)  # The last map is for other symbols.
    return jnp.array(MAPS, jnp.int32).take(known, mode="clip")


def apply(maps, state):
    return (maps >> 4 * state[0] & 15,)


def step(state, x):
    return apply(element(x, None), state)
'''
_PACKED_MERGE = """
def merge(earlier, later):
    last = len(ANSWERS) - 1
    digits = (apply(later, apply(earlier, (s,)))[0] << 4 * s for s in range(last))
    return sum(digits) + (last << 4 * last)
"""


def loop_definitions(
    transitions: np.ndarray, answers: np.ndarray, are_classes: bool
) -> Definitions:
    """Returns the source of an automaton's tables and of its `start`, `step` and `output`.

    `answers` holds each state's output, as one number or as one row of numbers.
    """
    dtype, mark = ("int32", "-1") if are_classes else ("float32", "jnp.nan")
    unknown = mark if answers.ndim == 1 else f"[{mark}] * {answers.shape[1]}"
    if len(transitions) > _MOST_PACKED_STATES:
        table, step = wrapped("TRANSITIONS = ", str(transitions.tolist())), _TABLE_STEP
    else:
        table, step = wrapped("MAPS = ", f"[{', '.join(_packed(transitions))}]"), _PACKED_STEP
    tables = [
        f"# An unknown symbol leads to state {len(transitions)}, which is never left.",
        *table,
        *wrapped("ANSWERS = ", f"[{str(answers.tolist())[1:-1]}, {unknown}]"),
    ]
    functions = _START, step, _OUTPUT.format(dtype=dtype)
    return Definitions(["\n".join(tables), *functions], marks_unknown=True)


def with_maps(definitions: Definitions, states: int) -> Definitions:
    maps = _TABLE_MAPS if states > _MOST_PACKED_STATES else _PACKED_MERGE
    why = COSTS_MUCH if states > _MOST_STATES_IN_PARALLEL else ""
    return definitions._replace(maps=[maps], why_sequential=why)


def _packed(transitions: np.ndarray) -> list[str]:
    """Packs each symbol's column of `transitions` into one hexadecimal integer literal.

    The next state can then be read with a bit shift, which is faster than a table look-up.
    """
    padded = np.pad(transitions, (0, 1), constant_values=len(transitions))
    return ["0x" + "".join(map(str, column[::-1])) for column in padded.T]
