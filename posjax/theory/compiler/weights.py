"""Compiles a protocol to the weights of a `PositionalTransformer`.

Each round becomes a layer, and each of its messages becomes an attention head. The arithmetic after
the round becomes the layer's MLP. Each of the N machines is a node, and each word (variable) that
it holds is a feature. One more node, the *scratch node*, comes last and holds zeros. A machine that
is sent nothing attends to it. docs/protocols.md describes the construction.
"""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from posjax.errors import InputError, named
from posjax.limits import check_size
from posjax.protocols.protocol import Protocol
from posjax.protocols.serialization import listing_of
from posjax.protocols.words import Constant, Received, Trace, Word
from posjax.storage.saved import Origin
from posjax.tasks.numbers import fits_float32
from posjax.theory.compiler.local_steps import Circuit, Step, schedule
from posjax.theory.compiler.predictor import PROTOCOL_KIND, CompiledProtocol

MOST_WEIGHTS = 2**31
MOST_HIDDEN_LAYERS = 2**14  # Summed over all rounds. XLA takes minutes to compile that many.
# About float32's resolution. If the allowed error is at most this, the compiler saturates the
# softmax, which makes the attention hard.
DEFAULT_ERROR = 1e-7
SATURATED = 400.0  # At this temperature, exp(-2T) is 0 even in float64.


def compile_protocol(
    protocol: Protocol, error: float = DEFAULT_ERROR, temperature: float | None = None
) -> CompiledProtocol:
    """Builds the network that runs a protocol, as a predictor.

    It raises ValueError if a machine's memory overflows, or if the network would be too large.

    Args:
        protocol: what to compile.
        error: the most that soft attention may change an output, as a multiple of max(1, the
            largest input magnitude). At or below the default, the softmax saturates and adds no
            error.
        temperature: the size T of the attention logits. By default, the smallest T that guarantees
            `error`.

    Example:
        >>> protocol = Protocol(3)
        >>> protocol.output(*protocol.round((protocol.input("x"), [(0, 1), (1, 2), (2, 0)])))
        >>> compile_protocol(protocol)([1, 2, 1e9]).tolist()
        [1000000000.0, 1.0, 2.0]
    """
    for name, value in {"error": error, "temperature": temperature}.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
            raise InputError(f"{named(name, value)}: must be positive and finite")
    trace = protocol.trace
    tables = max(1, len(trace.rounds)) * max([1, *map(len, trace.rounds)])
    check_size(2 * tables * (trace.machines + 1) ** 2, "weights of attention", MOST_WEIGHTS)
    check_size(len(trace.rounds), "hidden layers or more", MOST_HIDDEN_LAYERS)
    steps = schedule(protocol)
    width = max(len(words) for step in steps for words in (step.held, step.received, step.kept))
    circuits = [Circuit(step, width) for step in steps]
    constants = [word for word in steps[0].held if isinstance(word, Constant)]

    # With N machines and temperature T, the error is at most exp(-2T) times a growth factor. That
    # factor is 2 N * rounds * (product of the steps' Lipschitz constants) * (largest input or
    # constant). `log_growth` is its logarithm, for inputs of magnitude at most 1.
    largest = max([1.0, *(word.span.magnitude for word in constants)])
    log_growth = math.log(2 * trace.machines * largest * max(1, len(trace.rounds)))
    log_growth += sum(math.log(circuit.gain) for circuit in circuits)
    if temperature is None:
        temperature = _least_temperature(trace, error, log_growth)
    with np.errstate(over="ignore"):
        error = float(np.exp(log_growth - 2 * temperature)) if temperature < SATURATED else 0.0

    kernels = _build(trace, steps, circuits, width, temperature)
    config = {
        "kind": PROTOCOL_KIND,
        "task": "protocol",
        "n": trace.machines,
        "temperature": float(temperature),
        "error": error,
        "protocol": listing_of(trace),
        "columns": _places(trace.words, constants),
        "residues": {path: kernel.residues for path, kernel in kernels.items() if kernel.residues},
    }
    params = {f"{path}/kernel": kernel.rounded for path, kernel in kernels.items()}
    return CompiledProtocol(traverse_util.unflatten_dict(params, sep="/"), Origin(config, []))


class _Kernel(NamedTuple):
    rounded: np.ndarray  # The kernel in float32.
    residues: list[tuple[int, int, float]]  # Rounding errors, as (row, column, error).


def _least_temperature(trace: Trace, error: float, log_growth: float) -> float:
    if error <= DEFAULT_ERROR:
        return SATURATED
    # Flags (run-time assertions) are rounded to integers, so their absolute error must stay below
    # 1/2. But `error` is relative to the largest input. Flags depend only on inputs that have a
    # declared bound, so the largest such bound converts the absolute limit to a relative one.
    if trace.flags:
        bounds = [word.span.high for word in trace.inputs if word.span.high < math.inf]
        error = min(error, 0.25 / max([1.0, *bounds]))
    return min(SATURATED, max(1.0, (log_growth - math.log(error)) / 2))


def _build(
    trace: Trace, steps: list[Step], circuits: list[Circuit], width: int, temperature: float
) -> dict[str, _Kernel]:
    """Returns the kernel of each Dense layer, keyed by its parameter path."""
    nodes, columns = trace.machines + 1, len(steps[0].held)
    check_size(len(steps) * 2 * width**2, "weights of MLPs or more", MOST_WEIGHTS)
    encoder = np.eye(columns)
    if circuits[0].depth == 0 and len(steps) > 1:  # A linear first step needs no layer.
        encoder = circuits[0].kernels(depth=0)[0][:columns]
        steps, circuits = steps[1:], circuits[1:]
    depth = max(1, *(circuit.depth for circuit in circuits))
    check_size(len(steps) * depth, "hidden layers", MOST_HIDDEN_LAYERS)
    heads = max(1, *(len(step.received) for step in steps))
    mlps = [circuit.kernels(depth) for circuit in circuits]
    hidden = [max(1, *(mlp[level].shape[1] for mlp in mlps)) for level in range(depth)]
    shapes = list(itertools.pairwise([2 * width, *hidden, width]))
    check_size(len(steps) * sum(map(math.prod, shapes)), "weights of MLPs", MOST_WEIGHTS)
    decoder = np.eye(width)[:, _places(steps[-1].kept, trace.results)]

    kernels = {"encoder": _kernel(encoder, (columns, width)), "decoder": _kernel(decoder)}
    names = [*(f"hidden_{level}" for level in range(depth)), "out"]
    for index, (step, mlp) in enumerate(zip(steps, mlps, strict=True)):
        layer = _attention(step, nodes, heads, width, temperature)
        layer |= dict(zip(names, map(_kernel, mlp, shapes), strict=True))
        kernels |= {f"layer_{index}/{name}": kernel for name, kernel in layer.items()}
    return kernels


def _attention(
    step: Step, nodes: int, heads: int, width: int, temperature: float
) -> dict[str, _Kernel]:
    """Returns one layer's attention kernels.

    The positional encodings and the key kernel are identity matrices, so the query kernel is simply
    the matrix of attention logits, times sqrt(d_k).
    """
    messages = [*step.received, *[None] * (heads - len(step.received))]
    sent = np.eye(width)[:, _places(step.held, [word.operands[0] for word in step.received])]
    return {
        "attention/query": _kernel(np.hstack([_query(m, nodes, temperature) for m in messages])),
        "attention/key": _kernel(np.tile(np.eye(nodes), heads)),
        "attention/value": _kernel(sent, (width, heads)),
        "attention/out": _kernel(np.eye(heads, width)),
    }


def _query(message: Received | None, nodes: int, temperature: float) -> np.ndarray:
    """Returns one head's query kernel [nodes, nodes], which is its logits times sqrt(d_k).

    With T the temperature, row i of the logits is T at node i's sender and -T elsewhere. A node
    with no sender has T at the scratch node. `message` is None for an unused head.
    """
    scale, scratch = math.sqrt(nodes), nodes - 1  # Attention divides by sqrt(d_k).
    senders, shares = np.full(nodes, scratch), np.ones(nodes)
    if message is not None:
        (receivers,) = message.shares.nonzero()
        senders[receivers] = message.senders[receivers]
        shares[receivers] = message.shares[receivers]
    with np.errstate(over="ignore"):
        # Round the logit to float32 here, so that no rounding error needs to be stored for it.
        peak = float(np.float32(temperature * scale))
    query = np.where(np.eye(nodes, dtype=bool)[senders], peak, -peak)
    # A node that receives only a fraction of the sender's value splits its attention between the
    # sender and the scratch node. Softmax ignores a common shift, so this node's logits are all
    # lowered by T. That puts the two logits that matter near 0, where float32 is most precise.
    (rows,) = (shares < 1).nonzero()
    query[rows] = -2 * peak
    query[rows, senders[rows]] = scale * np.log(shares[rows])
    query[rows, scratch] = scale * np.log1p(-shares[rows])
    return query


def _places(words: Sequence[Word], wanted: Sequence[Word]) -> list[int]:
    place = {word: index for index, word in enumerate(words)}
    return [place[word] for word in wanted]


def _kernel(matrix: np.ndarray, padded_shape: tuple[int, int] | None = None) -> _Kernel:
    """Rounds a matrix to float32, and records the rounding errors.

    It also pads the matrix with zeros to `padded_shape`, as all layers must have the same shapes.
    """
    if not (usable := fits_float32(matrix)).all():
        raise InputError(f"this needs a weight of {matrix[~usable][0]:g}, which overflows float32")
    rounded = np.zeros(padded_shape or matrix.shape, np.float32)
    rounded[: matrix.shape[0], : matrix.shape[1]] = matrix
    lost = matrix - matrix.astype(np.float32)
    return _Kernel(rounded, [(i, j, float(lost[i, j])) for i, j in np.argwhere(lost).tolist()])
