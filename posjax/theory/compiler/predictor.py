"""`CompiledProtocol`, the `Predictor` that runs a compiled protocol.

It is built from weights and a JSON config alone, so loading a saved one never runs the compiler.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from numpy.typing import ArrayLike

from posjax.models.base import Footprint
from posjax.predictor import Predictor
from posjax.protocols.interpreter import checked_inputs, checked_outputs, results_of
from posjax.protocols.serialization import trace_of
from posjax.protocols.words import Trace
from posjax.storage.saved import Origin
from posjax.tasks.specs import InputSpec, Query, as_rows
from posjax.theory.compiler.execution import CheckedModel, network_of
from posjax.types import Array, Params, Tree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PROTOCOL_KIND = "protocol"


class CompiledProtocol(Predictor):
    """A protocol compiled to a network.

    Calling it as `compiled(*inputs)` gives the same outputs as `interpret(protocol, *inputs)`.

    Attributes:
        model: an ordinary `PositionalTransformer`. Its output features are the protocol's outputs,
            followed by the protocol's flags (run-time assertions).
        variables: its weights.
        temperature: the magnitude T of the attention logits. A logit is T at a message's sender,
            and -T elsewhere.
        error: the most that soft attention can change an output, as a multiple of max(1, the
            largest input magnitude). It is 0 if the softmax saturates.
    """

    _model: "_ProtocolModel"

    def __init__(self, params: Params, origin: Origin) -> None:
        config, network = origin.config, network_of(params)
        self.temperature: float = config["temperature"]
        self.error: float = math.inf if config["error"] is None else config["error"]
        trace = trace_of(config["protocol"])
        columns = np.array([trace.words[place].fixed for place in config["columns"]])
        model = _ProtocolModel(
            network,
            _ProtocolSpec(trace.machines, trace),
            Footprint.of(trace.machines + 1, network.features),
            self.error,
            columns.reshape(-1, trace.machines).T,
            config["residues"],
        )
        super().__init__(model, params, origin)

    def __call__(self, *inputs: ArrayLike) -> Tree:  # type: ignore[override]
        """Runs the network on one array [..., machines] for each input, in the declared order.

        Several outputs are returned as a tuple. A bad input, a raised flag or an output that
        differs from the interpreter's raises ValueError, or gives NaN under `jit`, `grad` or
        `vmap`.
        """
        return checked_outputs(self._model.spec.trace.flags, super().__call__(inputs))

    predict = __call__  # type: ignore[assignment]

    def encode(self, *inputs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Returns the arguments x and p for `model.apply`.

        x holds the inputs, a column for each of the protocol's constants, and a last row of zeros
        for the scratch node. p is the one-hot positional encodings.
        """
        query = self._read(inputs)
        x = self._model.encode(query.inputs).astype(np.float32)
        return x.reshape(query.shape + x.shape[1:]), np.eye(x.shape[1], dtype=np.float32)

    def attention(self, *inputs: ArrayLike) -> np.ndarray:  # type: ignore[override]
        """Returns the attention weights [layers, heads, N + 1, N + 1], the same for every input."""
        return super().attention(inputs)

    def plot(self, *others: Predictor, of: str = "attention") -> "Figure":
        """Draws its attention maps, with a column for each round and a row for each message."""
        return super().plot(*others, of=of)

    def _program(self, batch: list[np.ndarray]) -> tuple[Callable[..., jax.Array], list[Array]]:
        def stacked(*inputs: jax.Array) -> jax.Array:
            outputs = self(*inputs)
            return jnp.stack(outputs, axis=-1) if isinstance(outputs, tuple) else outputs

        return stacked, list(np.moveaxis(batch[0], -1, 0))


@dataclasses.dataclass(frozen=True)
class _ProtocolSpec(InputSpec):
    """A protocol's inputs, which a batch holds as [count, machines, inputs]."""

    n: int
    trace: Trace
    pad_with_max = False

    def example(self) -> np.ndarray:
        return np.zeros((1, self.n, len(self.trace.inputs)), np.float32)

    def read(self, given: Array, lengths: Array = None) -> Query:
        inputs = checked_inputs(self.trace, given)
        return as_rows(inputs, inputs.ndim - 2)


@dataclasses.dataclass(frozen=True, eq=False)
class _ProtocolModel(CheckedModel):
    """The compiled network, which takes just the protocol's inputs.

    `encode` appends a column for each constant, and a row of zeros for the scratch node.

    Attributes:
        columns: the values of the constants, [machines, constants].
        residues: the errors from rounding the weights to float32, which are added back in float64.
            It maps each Dense layer's parameter path to a list of (row, column, error).
    """

    spec: _ProtocolSpec
    columns: np.ndarray
    residues: Mapping[str, list[tuple[int, int, float]]]

    def encode(self, inputs: Array) -> Array:
        xp = inputs.__array_namespace__()
        columns = xp.broadcast_to(self.columns, (inputs.shape[0], *self.columns.shape))
        x = xp.concat([inputs, columns], axis=-1)
        return xp.pad(x, ((0, 0), (0, 1), (0, 0)))

    def expected(self, inputs: Array) -> Array:
        return results_of(self.spec.trace, inputs)

    def constants(self) -> np.ndarray:
        return np.ravel([word.fixed for word in self.spec.trace.words if word.fixed is not None])

    def kernels(self, params: Params) -> Params:
        kernels = traverse_util.flatten_dict(super().kernels(params), sep="/")
        for path, entries in self.residues.items():
            residue = np.zeros(kernels[f"{path}/kernel"].shape)
            for row, column, lost in entries:
                residue[row, column] = lost
            kernels[f"{path}/kernel"] += residue
        return traverse_util.unflatten_dict(kernels, sep="/")
