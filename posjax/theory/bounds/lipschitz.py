"""Bounds on a model's Lipschitz constant: a certified upper bound, and a lower bound by search.

The constant is for the maximum norm. It is the largest value, over lists x and y, of
`max_i |f(x)_i - f(y)_i| / max_i |x_i - y_i|`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.config.symmetry import EQUIVARIANT
from posjax.errors import InputError
from posjax.layers.weights import BlockWeights, read_weights
from posjax.models.transformer import ListModel
from posjax.predictor import Predictor
from posjax.tasks.lists.sampling import sample_lists
from posjax.theory.bounds.capacity import in_float64, spectral_norm
from posjax.types import Array, Variables

_CLIMBS, _BISECTIONS = 8, 12
_ROUNDED_UP = 1 + 1e-9  # Covers float64's rounding in the norms.


class _Change(NamedTuple):
    """Bounds the change in any node's activations when no input changes by more than 1."""

    box: np.ndarray  # The bound on each feature.
    radius: float  # The bound on the Euclidean norm.


# A change in the residual stream, written as a sum of terms. Each term is a pair: the bounds on a
# change in some earlier activations, and the matrix that multiplies that change. Biases do not
# appear, because they cancel in a difference.
_Stream = list[tuple[_Change, np.ndarray]]


def lipschitz_bound(predictor: Predictor) -> float:
    """Returns an upper bound on the Lipschitz constant, for two lists of the same length.

    The bound holds for any positional encodings P and any positional attention weights.
    docs/theory.md derives it.
    """
    network = predictor.model.network
    # If the attention weights depend on the values, the slope can grow without limit as the values
    # grow.
    if network.attention != "positional":
        raise InputError("this model's attention reads the values")
    if predictor.model.symmetries.scale_symmetry:
        raise InputError("this model divides each list by its largest magnitude")
    encoder, blocks, decoder = read_weights(in_float64(predictor.variables["params"]["network"]))
    # Only the first input column holds the values. Any others hold P, which is constant.
    stream = [(_Change(np.ones(1), 1.0), encoder.kernel[:1])]
    for block in blocks:
        change = _read(stream, _paths(block, network.num_heads))
        for dense in block.hidden[1:]:
            change = _through(change, [dense.kernel])
        stream = [*(stream if network.residual else []), (change, block.out.kernel)]
    bound = _ROUNDED_UP * _read(stream, [decoder.kernel]).radius
    # If the model subtracts each list's mean, the network's inputs can change by twice as much. If
    # it adds the mean back to its outputs, they can change by 1 more.
    shift = predictor.model.symmetries.shift_symmetry
    return 2 * bound + (shift == EQUIVARIANT) if shift else bound


def _paths(block: BlockWeights, heads: int) -> list[np.ndarray]:
    """Returns the linear maps from a layer's input to its first ReLU.

    The first map applies to the node's own features. Each of the others applies to the features
    that one head has averaged over the nodes.
    """
    own, attended = np.split(block.hidden[0].kernel, 2)
    values = np.split(block.value.kernel, heads, axis=1)
    outs = np.split(block.attention_out.kernel @ attended, heads)
    return [own, *map(np.matmul, values, outs)]


def _read(stream: _Stream, paths: Sequence[np.ndarray]) -> _Change:
    parts = [_through(change, [matrix @ path for path in paths]) for change, matrix in stream]
    box = np.sum([part.box for part in parts], axis=0)
    return _Change(box, min(sum(part.radius for part in parts), math.hypot(*box)))


def _through(change: _Change, paths: Sequence[np.ndarray]) -> _Change:
    """Bounds the sum of `u_k @ paths[k]` over k, for any vectors u_k within the bounds `change`.

    Attention's averaging over nodes and the ReLUs are left out of this computation, because neither
    can take a change outside its bounds.
    """
    from_box, from_ball = change.box @ np.abs(paths), change.radius * np.linalg.norm(paths, axis=1)
    box = np.minimum(from_box, from_ball).sum(axis=0)
    apart = sum(map(spectral_norm, paths))
    together = math.sqrt(len(paths)) * spectral_norm(np.vstack(paths))
    return _Change(box, min(change.radius * min(apart, together), math.hypot(*box)))


@jax.enable_x64(True)  # Float32 rounding could push a slope above the certified bound.
def steepest_slope(predictor: Predictor, starts: int = 128, rounds: int = 12) -> float:
    """Returns a lower bound on the Lipschitz constant, by searching for a steep gradient.

    The result is the largest 1-norm found for the gradient of one output with respect to the list.

    A ReLU network's gradient is piecewise constant, so its norm cannot be maximised by gradient
    ascent. The search instead uses a *chord*, a line segment between two inputs, whose slope is a
    finite difference. Each round moves the chord to make it steeper, and then bisects it to find a
    point with a gradient at least as steep. The chords get shorter from round to round.
    """
    rng, n, varies = np.random.default_rng(0), predictor.model.n, predictor.variable_length
    variables = jax.device_put(in_float64(predictor.variables), _float64_device())
    lengths = rng.integers(1 if varies else n, n + 1, starts)
    outputs, slopes = rng.integers(lengths), []

    def probe(lists: np.ndarray) -> _Reading:
        given = lists, lengths if varies else None, outputs
        reading = _Reading(*jax.device_get(_gradient(predictor.model, variables, *given)))
        slopes.append(np.abs(reading.gradient).sum(axis=1).max())
        return reading

    lists = sample_lists(rng, starts, n).astype(np.float64)
    for reach in np.geomspace(1, 0.01, rounds).tolist():
        for _ in range(_CLIMBS):
            gradient = probe(lists).gradient
            # Noise moves a list off a flat region, and keeps its values from tying at a ReLU's
            # kink.
            noise = rng.standard_normal(lists.shape)
            chord = reach * np.sign(np.where(gradient == 0, noise, gradient))
            uphill = probe(lists + chord).gradient - probe(lists - chord).gradient
            lists = lists + reach / 4 * (np.sign(uphill) + noise / 2)
        _bisect(probe, lists, chord)
    return float(np.nanmax(slopes))


class _Reading(NamedTuple):
    gradient: np.ndarray  # [starts, n]
    value: np.ndarray  # [starts]


def _float64_device() -> jax.Device | None:
    """Returns the CPU, if JAX may use it, because a TPU only emulates float64."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _bisect(probe: Callable[[np.ndarray], _Reading], middle: np.ndarray, chord: np.ndarray) -> None:
    """Bisects the segment from `middle - chord` to `middle + chord`, keeping the steeper half.

    This approaches a point where the model is at least as steep as over the whole segment. Nothing
    is returned, because `probe` records the slope at every point that it is called on.
    """
    behind, ahead = probe(middle - chord).value, probe(middle + chord).value
    for _ in range(_BISECTIONS):
        here = probe(middle).value
        forward = np.abs(ahead - here) > np.abs(here - behind)
        behind, ahead = np.where(forward, here, behind), np.where(forward, ahead, here)
        chord = chord / 2
        middle = np.where(forward[:, None], middle + chord, middle - chord)


@functools.partial(jax.jit, static_argnums=0)
def _gradient(
    model: ListModel, variables: Variables, lists: jax.Array, lengths: Array, outputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each list b, returns the gradient and the value of its output number `outputs[b]`."""

    def chosen(lists: jax.Array) -> tuple[jax.Array, jax.Array]:
        results: Array = model.apply(variables, lists, lengths)
        values = jnp.take_along_axis(results, outputs[:, None], axis=1)[:, 0]
        return values.sum(), values

    return jax.grad(chosen, has_aux=True)(lists)
