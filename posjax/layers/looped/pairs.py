"""The looped network for graphs, which has the structure of the Floyd-Warshall algorithm.

The network has a node for each pair of vertices (i, j), and runs one round for each vertex k, the
*pivot*. In each round, a node's new state is a maximum of minima of linear functions, instead of
the output of a ReLU network. A minimum selects one of its operands, so it adds no rounding error,
and an infinite state stays infinite. A ReLU network would compute infinity minus infinity.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.types import Array, Params

# The nine pairs whose state an attention head of node (i, j) may read in round k.
PAIRS = tuple((row, column) for row in "ijk" for column in "ijk")
OWN, INTO_PIVOT, FROM_PIVOT = ("i", "j"), ("i", "k"), ("k", "j")
# Multiplies the logits of the tables that choose which pair each head reads, so that those tables
# converge sooner than the other weights.
_TABLE_GAIN = 4.0


class Start(NamedTuple):
    """The initial state of each pair of vertices (i, j).

    A pair that is joined by an edge of weight w gets `slope * w + intercept`. A pair with no edge
    gets `missing`, and a pair (i, i) gets `diagonal`.
    """

    slope: Array
    intercept: Array
    missing: Array
    diagonal: Array

    @classmethod
    def of(cls, params: Params) -> "Start":
        return cls(params["start"]["kernel"], *params["start"]["bias"])

    def __call__(self, graphs: Array) -> Array:
        loops = np.broadcast_to(np.eye(graphs.shape[-1], dtype=bool), graphs.shape)
        return graphs.__array_namespace__().where(loops, self.diagonal, self.of_edges(graphs))

    def of_edges(self, graphs: Array) -> Array:
        xp = graphs.__array_namespace__()
        absent = xp.isinf(graphs)
        return xp.where(
            absent, self.missing, self.slope * xp.where(absent, 0, graphs) + self.intercept
        )


class PairNetwork(nn.Module):
    """A looped network for graphs of any size, with 28 parameters.

    Each pair of vertices (i, j) holds one number, its state. There is one round for each vertex k.
    In that round, each of two attention heads reads the state of one pair, such as (i, k) or
    (k, j). A learned table chooses that pair's row and column from among i, j and k.

    The next state is max(min(f1, f2), min(f3, f4)). Each f is a learned linear function of three
    numbers: the pair's own state, and the two states that the heads read.

    Example:
        >>> weights = jnp.array([[0, 2.5], [jnp.inf, 0]])
        >>> network = PairNetwork()
        >>> network.apply(network.init(jax.random.key(0), weights), weights).shape
        (2, 2)
    """

    def setup(self) -> None:
        def start(key: jax.Array) -> Params:
            noise = jax.random.normal(key, (4,))
            return {"kernel": 1 + 0.3 * noise[0], "bias": noise[1:] * jnp.array([0.3, 1, 1])}

        def near_the_identity(key: jax.Array) -> jax.Array:
            return (0.15 * jax.random.normal(key, (2, 2, 3))).at[..., 0].add(1)

        self.start = Start.of({"start": self.param("start", start)})
        self.tables = self.param("tables", nn.initializers.normal(0.1), (2, 2, 3))
        self.forms = self.param("forms", near_the_identity)

    def __call__(self, weights: Array) -> jax.Array:
        """Maps weights [..., n, n] to answers [..., n, n], with hard attention.

        `weights` is a graph's matrix of edge weights, with infinity for a missing edge. Its
        diagonal is ignored. Hard attention means that each head reads only its table's
        highest-scoring pair.
        """

        def spread(pair: tuple[str, str], states: jax.Array, k: Array) -> jax.Array:
            return jnp.broadcast_to(read(pair, states, k), states.shape)

        readers = [functools.partial(spread, pair) for pair in PAIRS]

        def relax(k: Array, states: jax.Array) -> jax.Array:
            heads = (jax.lax.switch(at, readers, states, k) for at in wiring(self.tables))
            return step(self.forms, states, *heads)

        states = self.start(_matrices(weights))
        return jax.lax.fori_loop(0, states.shape[-1], relax, states)

    def soft(self, weights: Array, sharpness: Array, temperature: Array) -> jax.Array:
        """A differentiable version for training, with soft attention and soft maxima.

        The states must be finite.

        Args:
            weights: the graphs' edge weights, [batch, n, n].
            sharpness: multiplies the tables' logits, so a larger value makes the attention harder.
            temperature: how much each maximum is smoothed, in the units of the states. At 0 the
                maximum is exact.
        """
        rows, columns = jax.nn.softmax(_TABLE_GAIN * sharpness * self.tables).swapaxes(0, 1)
        shares = rows[:, :, None] * columns[:, None, :]

        def maximum(a: jax.Array, b: jax.Array) -> jax.Array:
            return (a + b + jnp.sqrt((a - b) ** 2 + temperature**2)) / 2

        def relax(states: jax.Array, k: Array) -> tuple[jax.Array, None]:
            # The states are [n, n, batch]. The batch axis is last because the training graphs have
            # too few vertices to fill a CPU's SIMD lanes.
            loops, row, column = jnp.einsum("iib->ib", states), states[k], states[:, k]
            heads = [
                ij * states
                + ji * states.swapaxes(0, 1)
                + (ii * loops + ik * column + ki * row + kk * row[k][None])[:, None]
                + (jj * loops + jk * column + kj * row)[None]
                for (ii, ij, ik), (ji, jj, jk), (ki, kj, kk) in shares
            ]
            return step(self.forms, states, *heads, maximum=maximum, times=jnp.multiply), None

        states = jnp.moveaxis(self.start(_matrices(weights)), 0, -1)
        return jnp.moveaxis(jax.lax.scan(relax, states, jnp.arange(len(states)))[0], -1, 0)


def wiring(tables: Array) -> Array:
    """Returns the index in `PAIRS` of the pair that each head reads."""
    return 3 * tables[:, 0].argmax(axis=-1) + tables[:, 1].argmax(axis=-1)


def read(pair: tuple[str, str], states: Array, k: Array) -> Array:
    """Returns the state that each node (i, j) reads from `pair` in round k.

    For example, ("i", "k") gives `states[..., i, k]`. The result has size 1 along any axis on which
    it does not depend, so it broadcasts to the shape of `states`.
    """
    row, column = pair
    if row != column and "k" not in pair:
        return states if pair == OWN else states.swapaxes(-1, -2)
    if row == column:
        line = states.diagonal(0, -2, -1)
    else:
        line = states[..., k, :] if row == "k" else states[..., k]
    if "i" in pair:
        return line[..., None]
    return line[..., None, :] if "j" in pair else line[..., k, None, None]


def senders(pair: tuple[str, str], n: int, k: int) -> np.ndarray:
    """Returns the index of the node that each node reads in round k, through a head on `pair`.

    The result has n * n entries, and node (i, j) has index i * n + j.
    """
    return np.broadcast_to(read(pair, np.arange(n * n).reshape(n, n), k), (n, n)).ravel()


def _times(factor: Array, value: Array) -> jax.Array:
    """Multiplies, except that 0 times infinity is 0."""
    return jnp.where(factor == 0, 0, factor * value)


def step(
    forms: Array,
    *operands: Array,
    maximum: Callable[[Array, Array], Array] = jnp.maximum,
    times: Callable[[Array, Array], Array] = _times,
) -> jax.Array:
    """Returns the next state, a maximum of minima of linear functions of the `operands`.

    `forms` [2, 2, operands] holds the coefficients of the four functions. The minimum is taken over
    its second axis, and the maximum over its first.
    """
    sums = [[sum(map(times, form, operands)) for form in group] for group in forms]
    return maximum(*(-maximum(-first, -second) for first, second in sums))


def _matrices(weights: Array) -> jax.Array:
    weights = jnp.asarray(weights)
    if weights.ndim < 2 or weights.shape[-1] != weights.shape[-2]:
        raise InputError(f"weights must be [..., n, n], got shape {weights.shape}")
    return weights
