"""A compiled protocol as a predictor. It is made from its weights and its config alone."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from numpy.typing import ArrayLike

from posjax.layers.transformer import PositionalTransformer
from posjax.layers.weights import read_weights
from posjax.models.base import Footprint
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.specs import InputSpec, Query, as_rows
from posjax.theory.compiler.precision import CheckedModel
from posjax.theory.protocols.interpreter import checked_inputs, checked_outputs, evaluate
from posjax.theory.protocols.listing import trace_of
from posjax.theory.protocols.words import Trace
from posjax.types import Array, Params, Tree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "protocol"


class CompiledProtocol(Predictor):
    """A predictor that is called as `interpret` is, less the protocol.

    Attributes:
        model: an ordinary `PositionalTransformer`. Its outputs are the protocol's, then its flags.
        variables: its weights.
        temperature: T. Attention logits are T at a message's sender, and -T elsewhere.
        error: the most that soft attention can add to an output, as a multiple of
            max(1, the largest input magnitude). It is 0 if attention saturates.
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
            _Declared(trace.machines, trace),
            Footprint.of(trace.machines + 1, network.features),
            self.error,
            columns.reshape(-1, trace.machines).T,
            config["residues"],
        )
        super().__init__(model, params, origin)

    def __call__(self, *inputs: ArrayLike) -> Tree:  # type: ignore[override]
        """Each output [..., machines]. Several come as a tuple.

        It warns of an output that is not the interpreter's. Under `jit`, `grad` or `vmap` it
        cannot, and a bad input or a raised flag gives NaN in place of an error.

        Args:
            *inputs: one [..., machines] for each that the protocol declares, in that order.

        Example:
            >>> from posjax.theory import Protocol, compile_protocol
            >>> protocol = Protocol(2)
            >>> x, y = protocol.input("x"), protocol.input("y")
            >>> protocol.output(x + y, x - y)
            >>> [output.tolist() for output in compile_protocol(protocol)([5, 7], [1, 2])]
            [[6.0, 9.0], [4.0, 5.0]]
        """
        return checked_outputs(self._model.spec.trace.flags, super().__call__(inputs))

    def encode(self, *inputs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """x and p for `model.apply`: the inputs, the constant columns and the scratch node.

        Args:
            *inputs: as for a call.

        Example:
            >>> from posjax.theory import Protocol, compile_protocol
            >>> protocol = Protocol(2)
            >>> protocol.output(protocol.input("x") + protocol.index)
            >>> x, p = compile_protocol(protocol).encode([5, 7])
            >>> x.tolist()
            [[5.0, 0.0], [7.0, 1.0], [0.0, 0.0]]
        """
        query = self._read(inputs)
        x, _ = self._model.filled(query.inputs.astype(np.float32), None)
        return x.reshape(query.shape + x.shape[1:]), np.eye(x.shape[1], dtype=np.float32)

    def attention(self, *inputs: ArrayLike) -> np.ndarray:  # type: ignore[override]
        """The attention weights [layers, heads, N + 1, N + 1]. The scratch node is last.

        Args:
            *inputs: as for a call, with no batch. The weights do not depend on them.

        Example:
            >>> from posjax.theory import Protocol, compile_protocol
            >>> protocol = Protocol(2)
            >>> protocol.output(*protocol.round((protocol.input("x"), [(0, 1)])))
            >>> compile_protocol(protocol).attention([5, 7])[0, 0].tolist()
            [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
        """
        return super().attention(inputs)

    def plot(self, *rivals: Predictor, of: str = "attention") -> "Figure":
        """A Matplotlib figure of its attention maps: a column a round, and a row a message.

        Args:
            *rivals: none, since it has no curves to compare.
            of: "attention", which is all that it has to draw.

        Example:
            >>> from posjax.theory import Protocol, compile_protocol
            >>> protocol = Protocol(2)
            >>> protocol.output(*protocol.round((protocol.input("x"), [(0, 1)])))
            >>> compile_protocol(protocol).plot().axes[0].get_title()
            'layer 0'
        """
        return super().plot(*rivals, of=of)

    def _program(self, batch: list[np.ndarray]) -> tuple[Callable[..., jax.Array], list[Array]]:
        def stacked(*inputs: jax.Array) -> jax.Array:
            outputs = self(*inputs)
            return jnp.stack(outputs, axis=-1) if isinstance(outputs, tuple) else outputs

        return stacked, list(np.moveaxis(batch[0], -1, 0))


def network_of(params: Params) -> PositionalTransformer:
    """The paper's network without biases, with heads that each carry one number.

    Stored models are rebuilt through this, so what it returns must never change.
    """
    _, blocks, decoder = read_weights(params)
    width, heads = blocks[0].value.kernel.shape
    return PositionalTransformer(
        num_layers=len(blocks),
        features=width,
        out_features=decoder.kernel.shape[1],
        num_heads=heads,
        mlp_features=tuple(dense.kernel.shape[1] for dense in blocks[0].hidden),
        qkv_features=heads,
        key_features=len(blocks[0].query.kernel),
        use_bias=False,
        precision="highest",
        folded=False,  # Or its rounding would depend on the size of the batch.
    )


@dataclasses.dataclass(frozen=True)
class _Declared(InputSpec):
    """A protocol's inputs, which a batch holds as [count, machines, inputs]."""

    n: int
    trace: Trace = dataclasses.field(compare=False)  # Networks of one shape share a compile.
    pad_with_max = False

    def example(self) -> np.ndarray:
        return np.zeros((1, self.n, len(self.trace.inputs)), np.float32)

    def read(self, given: Array, lengths: Array = None) -> Query:
        inputs = checked_inputs(self.trace, given)
        return as_rows(inputs, inputs.ndim - 2)


@dataclasses.dataclass(frozen=True, eq=False)
class _ProtocolModel(CheckedModel):
    """The network, with the constant columns and the scratch node added on the way in.

    Attributes:
        columns: [machines, constants].
        residues: by a Dense's path, the row, column and size of what rounding to float32 lost.
    """

    spec: _Declared
    columns: np.ndarray
    residues: Mapping[str, list[tuple[int, int, float]]]

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, None]:
        xp = inputs.__array_namespace__()
        columns = np.broadcast_to(self.columns, (len(inputs), *self.columns.shape))
        x = xp.concat([inputs, columns.astype(inputs.dtype)], axis=-1)
        return xp.pad(x, ((0, 0), (0, 1), (0, 0))), None

    def apply(self, weights: Params, inputs: Array, lengths: Array, key: Array = None) -> jax.Array:
        return self.module.apply({"params": weights}, inputs, jnp.eye(inputs.shape[1]))

    def intermediates(self, params: Params, inputs: Array, lengths: Array) -> Tree:
        p = jnp.eye(inputs.shape[1])
        return self.module.apply({"params": params}, inputs, p, mutable="intermediates")[1]

    def expected(self, inputs: np.ndarray) -> np.ndarray:
        return evaluate(self.spec.trace, inputs)

    def constants(self) -> np.ndarray:
        return np.ravel([word.fixed for word in self.spec.trace.words if word.fixed is not None])

    def widened(self, params: Params) -> Params:
        kernels = traverse_util.flatten_dict(super().widened(params), sep="/")
        for path, entries in self.residues.items():
            residue = np.zeros(kernels[f"{path}/kernel"].shape)
            for row, column, lost in entries:
                residue[row, column] = lost
            kernels[f"{path}/kernel"] += residue
        return traverse_util.unflatten_dict(kernels, sep="/")
