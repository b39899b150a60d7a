"""Protocols to the weights of a `PositionalTransformer`: a layer a round, a head a message.

Shapes: N machines and so N + 1 nodes, the scratch node last; H heads; d words in the stream.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError, named
from posjax.layers.transformer import PositionalTransformer
from posjax.theory.circuit import Circuit
from posjax.theory.interpreter import checked_inputs, checked_outputs
from posjax.theory.protocol import Protocol
from posjax.theory.schedule import Step, schedule
from posjax.theory.words import Constant, Flag, Input, Received

DEFAULT_ERROR = 1e-7


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledProtocol:
    """A network that is called as `interpret` is, less the protocol.

    Attributes:
        model: an ordinary `PositionalTransformer`. Its outputs are the protocol's, then its flags.
        variables: its weights.
        temperature: T. Attention logits are T at a message's sender, and -T elsewhere.
        error: the most that an output can differ from the interpreter's, as a multiple of
            max(1, the largest input magnitude). It does not count float32's rounding.
    """

    model: PositionalTransformer
    variables: Mapping[str, Any] = dataclasses.field(repr=False)
    temperature: float
    error: float
    _inputs: tuple[Input, ...] = dataclasses.field(repr=False)
    _constants: tuple[Constant, ...] = dataclasses.field(repr=False)
    _flags: tuple[Flag, ...] = dataclasses.field(repr=False)

    def __call__(self, *inputs: ArrayLike) -> Any:
        x, p = self.encode(*inputs)
        results = np.asarray(_apply(self.model, self.variables, x, p))[..., :-1, :]
        if not np.isfinite(results).all():
            raise InputError(f"values as large as {np.abs(x).max():g} overflow this model")
        return checked_outputs(self._flags, np.moveaxis(results, -1, 0))

    def encode(self, *inputs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """x and p for `model.apply`: the inputs, the constant columns and the scratch node."""
        arrays = checked_inputs(self._inputs, inputs)
        columns = np.broadcast_arrays(*arrays, *(word.values for word in self._constants))
        *batch, machines = arrays.shape[1:]
        x = np.zeros((*batch, machines + 1, len(columns)), np.float32)
        x[..., :machines, :] = np.stack(columns, axis=-1)
        return x, np.eye(machines + 1, dtype=np.float32)


def compile_protocol(
    protocol: Protocol, error: float = DEFAULT_ERROR, temperature: float | None = None
) -> CompiledProtocol:
    """Builds the network that runs a protocol. Raises ValueError if a machine's memory overflows.

    Args:
        protocol: what to compile.
        error: the accuracy to reach, in the sense of `CompiledProtocol.error`.
        temperature: T, in place of the least one that guarantees `error`.
    """
    for name, value in {"error": error, "temperature": temperature}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{named(name, value)}: must be positive and finite")
    trace, steps = protocol.trace, schedule(protocol)
    width = max(len(words) for step in steps for words in (step.held, step.received, step.kept))
    circuits = [Circuit(step, width) for step in steps]
    constants = tuple(word for word in steps[0].held if isinstance(word, Constant))

    # The error is at most 2 N exp(-2T) x rounds x the gains x the largest number fed in.
    largest = max([1.0, *(word.span.magnitude for word in constants)])
    log_growth = math.log(2 * trace.machines * largest * max(1, len(trace.rounds)))
    log_growth += sum(math.log(circuit.gain) for circuit in circuits)
    if temperature is None:
        if trace.flags:  # They are read by rounding, and depend on bounded inputs alone.
            bounds = [word.span.high for word in trace.inputs if word.span.high < math.inf]
            error = min(error, 0.25 / max([1.0, *bounds]))
        temperature = max(1.0, (log_growth - math.log(error)) / 2)
    with np.errstate(over="ignore"):
        error = float(np.exp(log_growth - 2 * temperature))

    model, params = _build(protocol, steps, circuits, width, temperature)
    variables = {"params": jax.device_put(params)}
    inputs, flags = tuple(trace.inputs), tuple(trace.flags)
    return CompiledProtocol(model, variables, temperature, error, inputs, constants, flags)


def compiled_network(
    nodes: int, layers: int, heads: int, width: int, hidden: Sequence[int], outputs: int = 1
) -> PositionalTransformer:
    """The paper's network without biases, with heads that each carry one number.

    Saved runs are rebuilt through this, so what it returns must never change.
    """
    return PositionalTransformer(
        num_layers=layers,
        features=width,
        out_features=outputs,
        num_heads=heads,
        mlp_features=tuple(hidden),
        qkv_features=heads,
        key_features=nodes,
        use_bias=False,
        precision="highest",
    )


def _build(
    protocol: Protocol, steps: list[Step], circuits: list[Circuit], width: int, temperature: float
) -> tuple[PositionalTransformer, dict[str, Any]]:
    nodes, columns = protocol.machines + 1, len(steps[0].held)
    encoder = np.eye(columns)
    if circuits[0].depth == 0 and len(steps) > 1:  # A linear first step needs no layer.
        encoder = circuits[0].kernels(depth=0)[0][:columns]
        steps, circuits = steps[1:], circuits[1:]
    depth = max(1, *(circuit.depth for circuit in circuits))
    heads = max(1, *(len(step.received) for step in steps))
    mlps = [circuit.kernels(depth) for circuit in circuits]
    hidden = [max(1, *(mlp[level].shape[1] for mlp in mlps)) for level in range(depth)]
    results = protocol.trace.results
    decoder = _selection([steps[-1].kept.index(word) for word in results], width)

    params = {"encoder": _dense(encoder, columns, width), "decoder": _dense(decoder)}
    names, sizes = [*(f"hidden_{level}" for level in range(depth)), "out"], [2 * width, *hidden]
    for index, (step, mlp) in enumerate(zip(steps, mlps, strict=True)):
        params[f"layer_{index}"] = {
            "attention": _attention(step, nodes, heads, width, temperature),
            **dict(zip(names, map(_dense, mlp, sizes, [*hidden, width]), strict=True)),
        }
    return compiled_network(nodes, len(steps), heads, width, hidden, len(results)), params


def _attention(step: Step, nodes: int, heads: int, width: int, temperature: float) -> Any:
    """With P and Wk the identity, Wq is the table of logits."""
    messages = [*step.received, *[None] * (heads - len(step.received))]
    logits = np.hstack([temperature * (2 * _pattern(message, nodes) - 1) for message in messages])
    sent = _selection([step.held.index(word.operands[0]) for word in step.received], width)
    return {
        "query": _dense(logits * math.sqrt(nodes)),  # Attention divides by sqrt(d_k).
        "key": _dense(np.tile(np.eye(nodes), heads)),
        "value": _dense(sent, width, heads),
        "out": _dense(np.eye(heads, width)),
    }


def _pattern(message: Received | None, nodes: int) -> np.ndarray:
    """B: row i marks node i's sender, or the scratch node if it has none."""
    senders = {} if message is None else message.senders
    return np.eye(nodes)[[senders.get(node, nodes - 1) for node in range(nodes)]]


def _selection(columns: list[int], width: int) -> np.ndarray:
    return np.eye(width)[:, columns]


def _dense(kernel: np.ndarray, *padded_shape: int) -> dict[str, Any]:
    """A Dense's parameters. Layers share their shapes, so most kernels are padded with zeros."""
    padded = np.zeros(padded_shape or kernel.shape, np.float32)
    padded[: kernel.shape[0], : kernel.shape[1]] = kernel
    return {"kernel": padded}


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: PositionalTransformer, variables: Any, x: jax.Array, p: jax.Array) -> Any:
    return model.apply(variables, x, p)
