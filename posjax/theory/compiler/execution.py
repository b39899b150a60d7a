"""Runs compiled weights and checks the outputs, so that a call never returns a wrong answer.

A ReLU network computes min(a, b) as a - relu(a - b), and rounding loses b if a is far larger. So
the network's outputs are compared with the *expected* outputs, which are computed without it.

Concrete inputs run in NumPy's float64, which needs no device and no compilation. Rows that fail the
check are run again in exact fractions.

Traced inputs run through the Flax module in their own dtype, as a TPU only emulates float64. Where
the module agrees with the expected output up to its own rounding error, the call returns the
expected output. Elsewhere it returns NaN.
"""

import dataclasses
import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from posjax.errors import InputError
from posjax.layers.transformer import PositionalTransformer
from posjax.layers.weights import BlockWeights, read_weights
from posjax.models.base import Model
from posjax.protocols.domains import as_fractions
from posjax.tasks.numbers import is_traced
from posjax.types import Array, Params, Values

# An output's tolerance is `_RELATIVE_TOLERANCE` times the magnitude of its expected value, plus
# `_INPUT_TOLERANCE` times the smallest nonzero magnitude of any input or constant.
_RELATIVE_TOLERANCE, _INPUT_TOLERANCE = 1e-5, 1e-7
# In a traced call, an output also passes if its error is at most `_ROUNDINGS * eps * largest`. Here
# eps is the dtype's machine epsilon, and `largest` estimates the largest number in the network.
_ROUNDINGS = 256
# Multiplying the logits by this factor turns softmax into argmax. A much larger factor is unsafe in
# float32. Softmax subtracts each row's largest logit from the row, but XLA may round its two copies
# of that logit differently. With huge logits, the leftover difference could overflow the
# exponential.
_HARDENING = 2.0**16


def network_of(params: Params) -> PositionalTransformer:
    """Builds the `PositionalTransformer` that compiled weights belong to, from their shapes.

    It is the paper's architecture, with no biases and with one value feature for each head. Stored
    models are rebuilt by this function, so what it returns must never change.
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
        # With `folded=True`, consecutive kernels may be multiplied together in advance, and the
        # rounding errors would then depend on the batch size.
        folded=False,
    )


def hardened(params: Params) -> Params:
    """Returns parameters with hard attention: a node reads only the node(s) with its top logit."""

    def scaled(path: tuple, leaf: Array) -> Array:
        return leaf * leaf.dtype.type(_HARDENING) if path[-2:-1] == ("query",) else leaf

    return traverse_util.path_aware_map(scaled, params)


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedModel(Model):
    """A model that was built to compute a known function, and checks each call against it.

    Attributes:
        error: the most that soft attention may change an output, relative to the largest input. It
            is 0 if the softmax saturates.
    """

    error: float

    # Compare by identity. Two networks of the same shape may check against different functions, so
    # they must not share an entry in `jit`'s cache.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def encode(self, inputs: Array) -> Array:
        """Returns the network's input [count, nodes, columns], with the scratch node last."""
        raise NotImplementedError

    def expected(self, inputs: Array) -> Array:
        """Computes the right outputs without the network, from floats, fractions or tracers."""
        raise NotImplementedError

    def constants(self) -> np.ndarray:
        """Returns the constants that appear in the function. They affect the tolerance."""
        return np.zeros(0)

    def kernels(self, params: Params) -> Params:
        """Converts the parameters to float64. JAX arrays stay in float32 unless x64 is enabled."""
        return jax.tree.map(lambda kernel: kernel.astype(float), params)

    @functools.partial(jax.jit, static_argnums=0)
    def unchecked(self, params: Params, inputs: Array) -> jax.Array:
        """Runs the Flax module and returns its outputs [count, length, outputs], unchecked."""
        kernels, x = self.kernels(params), self.encode(inputs)
        outputs: Array = network_of(kernels).apply({"params": kernels}, x, jnp.eye(x.shape[1]))
        return outputs[:, : inputs.shape[1]]

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        blocks = read_weights(self.kernels(jax.device_get(params))).blocks
        return np.array([_attention(block) for block in blocks], np.float32)

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        # Traced weights are being trained, so they are not expected to stay exact. Skip the check.
        if is_traced(params):
            outputs = self.unchecked(params, inputs)
            return outputs.reshape(inputs.shape[:2] + outputs.shape[2 : inputs.ndim])
        if is_traced(inputs):
            with jax.enable_x64(inputs.dtype == np.float64):
                return _checked(self, params, inputs)
        kernels, x = self.kernels(jax.device_get(params)), self.encode(inputs)
        with np.errstate(all="ignore"):
            expected = self.expected(inputs)
            precise = _forward(kernels, x)[:, : inputs.shape[1]].reshape(expected.shape)
            if not (np.isfinite(precise).all() and np.isfinite(expected).all()):
                # The predictor reports infinite outputs as an overflow.
                return np.full_like(precise, np.inf)
            if len(rows := np.unique(self.is_off(inputs, precise, expected).nonzero()[0])):
                expected[rows] = self.expected(as_fractions(inputs[rows]))
                exact = _forward(kernels, as_fractions(x[rows]))[:, : inputs.shape[1]]
                precise[rows] = exact.reshape(expected[rows].shape)
            outputs = precise.astype(jnp.result_type(float))
            off = self.is_off(inputs, outputs, expected) & np.isfinite(outputs)
        if not off.any():
            return outputs
        at = tuple(np.argwhere(off)[0])
        cause = "its weights are too coarse for numbers so far apart, or have been changed"
        if not self.is_off(inputs, precise, expected)[at]:
            cause = "float32 cannot hold it; call it within jax.enable_x64(True)"
        raise InputError(
            f"this network would give {outputs[at]:.7g} for {expected[at]:.7g}, as {cause}"
        )

    def is_off(self, inputs: Array, outputs: Array, expected: Array) -> Array:
        xp, constants = inputs.__array_namespace__(), np.abs(self.constants())
        sizes, row = abs(inputs), {"axis": tuple(range(1, inputs.ndim)), "keepdims": True}
        least = constants.min(where=constants > 0, initial=np.inf)
        noise = _INPUT_TOLERANCE * xp.where(sizes > 0, sizes, np.inf).min(**row, initial=least)
        noise += self.error * sizes.max(**row, initial=1)
        return ~(abs(outputs - expected) <= _RELATIVE_TOLERANCE * abs(expected) + noise)


def _forward(kernels: Params, x: np.ndarray) -> np.ndarray:
    """The Flax module's forward pass in NumPy, on floats or fractions [count, nodes, columns]."""
    encoder, blocks, decoder = read_weights(kernels)
    x = _product(x, encoder.kernel)
    for block in blocks:
        values = np.unstack(_product(x, block.value.kernel), axis=-1)
        mixed = np.stack(list(map(_product, values, _attention(block).mT)), axis=-1)
        x = np.concatenate([x, _product(mixed, block.attention_out.kernel)], axis=-1)
        for dense in block.hidden:
            x = np.maximum(_product(x, dense.kernel), 0)
        x = _product(x, block.out.kernel)
    return _product(x, decoder.kernel)


def _attention(block: BlockWeights) -> np.ndarray:
    """Computes the attention weights [heads, nodes, nodes], for one-hot positional encodings."""
    heads, nodes = block.value.kernel.shape[1], len(block.query.kernel)
    queries, keys = (np.array(np.hsplit(dense.kernel, heads)) for dense in (block.query, block.key))
    logits = queries @ keys.mT / math.sqrt(nodes)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _product(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if x.dtype != object:
        return np.tensordot(x, matrix, 1)
    result = np.zeros((*x.shape[:-1], matrix.shape[1]), object)
    for row, column in np.argwhere(matrix):  # Fractions are slow, and most entries are 0.
        result[..., column] += x[..., row] * Fraction(matrix[row, column])
    return result


@functools.partial(jax.jit, static_argnums=0)
def _checked(model: CheckedModel, params: Params, inputs: jax.Array) -> jax.Array:
    """Returns the checked outputs for traced inputs, with NaN where the check fails.

    The values are the expected outputs, unless the attention is soft. The gradient is always the
    network's.
    """
    expected = model.expected(jax.lax.stop_gradient(inputs))
    outputs = model.unchecked(params, inputs).reshape(expected.shape)
    rounded = jax.lax.stop_gradient(outputs)

    row: Values = {"axis": tuple(range(1, inputs.ndim)), "keepdims": True}
    largest = abs(inputs).max(**row, initial=np.abs(model.constants()).max(initial=0))
    largest = largest * _largest_gain(model.kernels(params)) + abs(expected).max(**row)
    is_rounding = abs(rounded - expected) <= _ROUNDINGS * jnp.finfo(inputs.dtype).eps * largest
    is_right = is_rounding | ~model.is_off(inputs, rounded, expected)
    # With soft attention, the network's own outputs are returned.
    answers = rounded if model.error else expected
    return (answers + (outputs - rounded)) * jnp.where(is_right, 1, jnp.nan)


def _largest_gain(kernels: Params) -> jax.Array:
    """Returns the largest magnitude of any weight, leaving out the query and key kernels."""
    by_path = traverse_util.flatten_dict(kernels).items()
    sizes = [abs(kernel).max() for path, kernel in by_path if path[-2] not in ("query", "key")]
    return jnp.stack(sizes).max()
