"""Recurrences that are computed as parallel prefix scans.

Each item of the input defines a function from the previous state to the next, and two items are
merged by composing their functions. Composition is associative, so n items can be scanned in
ceil(log2 n) parallel levels. At level l the nodes form groups of 2^(l + 1), and each node in a
group's upper half reads the last node of the lower half. As in positional attention, which node
reads which depends on positions alone.

A *register* is one number of the state. The last two axes of the internal arrays are [batch, n].
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Initializer

from posjax.layers.looped.wiring import LAST, count_levels, partners
from posjax.types import Array, Tree

MAX_PLUS, PLUS_TIMES, MAX_TIMES = "max_plus", "plus_times", "max_times"
# Each register's update has this many *fresh* terms, which depend on the current item but on no
# register. Two are needed for an absolute value, max(x, -x).
FRESH_TERMS = 2


class Semiring(NamedTuple):
    """The addition and multiplication that a scan uses for its matrix products.

    `maximises` says whether terms are combined by a maximum instead of a sum. `multiplies` says
    whether a weight multiplies the register that it reads, instead of being added to it.
    """

    maximises: bool
    multiplies: bool

    @property
    def zero(self) -> float:
        """The semiring's zero, which is the weight of an absent term."""
        return -np.inf if self.maximises else 0

    @property
    def one(self) -> int:
        return int(self.multiplies)

    def total(self, terms: jax.Array, axis: int) -> jax.Array:
        return terms.max(axis) if self.maximises else terms.sum(axis)

    def times(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if not self.multiplies:
            return a + b
        return jnp.where(jnp.minimum(a, b) == -np.inf, -np.inf, a * b) if self.maximises else a * b


SEMIRINGS = {
    MAX_PLUS: Semiring(maximises=True, multiplies=False),
    PLUS_TIMES: Semiring(maximises=False, multiplies=True),
    MAX_TIMES: Semiring(maximises=True, multiplies=True),
}


def prefix_scan(merge: Callable[[Tree, Tree], Tree], items: Tree) -> Tree:
    """Computes an inclusive prefix scan along the last axis of each array in `items`.

    Entry i of the result combines items 0 to i. `merge(later, earlier)` combines two adjacent
    ranges of items, and must be associative.
    """
    nodes = jnp.arange(jax.tree.leaves(items)[0].shape[-1])

    def one_level(level: Array, states: Tree) -> Tree:
        is_upper = (nodes >> level & 1).astype(bool)
        read = jnp.where(is_upper, partners(nodes, level, LAST), nodes)
        merged = merge(states, jax.tree.map(lambda state: state[..., read], states))
        where = functools.partial(jnp.where, is_upper)
        with jax.numpy_rank_promotion("allow"):
            return jax.tree.map(where, merged, states)

    return jax.lax.fori_loop(0, count_levels(len(nodes)), one_level, items)


class SemiringScan(nn.Module):
    """A learned recurrence that is linear over a semiring, for lists of any length.

    The state h is a few numbers, called *registers*. Over the (max, +) semiring, each item x
    updates them by `h[i] = max(h[j] + w[i, j] for all j, u[i], v[i])`, which is a dynamic program.
    Over the (+, *) semiring, the maximum becomes a sum and each + becomes a product, which gives a
    linear recurrence or a weighted automaton. The weights w, u and v are affine functions of x, or
    are looked up in a table if x is a symbol. The first item has separate parameters for u and v.
    Each node's output is an affine function of the registers.

    Each update is a matrix over the semiring, so updates can be merged by matrix multiplication. On
    an accelerator, the scan uses this to run in logarithmic depth, unless products of the matrices
    could grow and lose precision. In that case, and on a CPU, it processes the items one by one.

    Args:
        registers: the size of the state h.
        out_features: the size of each node's output.
        semiring: "max_plus", "plus_times", or "max_times", for which no w may be negative.
        num_symbols: if given, the inputs are symbols from 0 to `num_symbols - 1`.

    Example:
        >>> scan = SemiringScan(registers=3, out_features=2)
        >>> variables = scan.init(jax.random.key(0), jnp.ones((4, 16, 1)))
        >>> scan.apply(variables, jnp.ones((4, 300, 1))).shape
        (4, 300, 2)
    """

    registers: int
    out_features: int = 1
    semiring: str = MAX_PLUS
    num_symbols: int | None = None

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        """Maps numbers [..., n, features] or symbols [..., n] to [..., n, out_features]."""
        ring, x = semiring_named(self.semiring), read_items(x, self.num_symbols is None)
        features = self.num_symbols or x.shape[-1] + 1
        shapes = semiring_shapes(self.registers, features, self.out_features)
        initializer = semiring_initializer(self.registers)
        first, step, readout = (self.param(name, initializer, shapes[name]) for name in shapes)
        return apply_semiring(ring, first, step, readout, x, bool(self.num_symbols))


class AutomatonScan(nn.Module):
    """A finite automaton, run in logarithmic depth on a string of any length.

    It is equivalent to a `SemiringScan` over (+, *) with one-hot transition matrices, but it stores
    state indices, so there is no rounding. The automaton starts in state 0. The parameter
    `transitions[state, symbol]` is the next state, and gets no gradient. `outputs[state]` is that
    state's output.

    Args:
        num_states: the number of states.
        num_symbols: the inputs are symbols from 0 to `num_symbols - 1`.
        out_features: the size of each node's output.

    Example:
        >>> parity = {"transitions": jnp.array([[0, 1], [1, 0]]), "outputs": jnp.eye(2)[:, 1:]}
        >>> AutomatonScan(2, 2).apply({"params": parity}, jnp.array([1, 0, 1])).ravel().tolist()
        [1.0, 1.0, 0.0]
    """

    num_states: int
    num_symbols: int
    out_features: int = 1

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        """Maps symbols [..., n] to [..., n, out_features]."""
        zeros = nn.initializers.zeros
        transitions = self.param("transitions", zeros, (self.num_states, self.num_symbols))
        outputs = self.param("outputs", zeros, (self.num_states, self.out_features))
        return apply_automaton(transitions, outputs, read_items(x, are_vectors=False))


def semiring_named(name: str) -> Semiring:
    if name not in SEMIRINGS:
        raise ValueError(f"semiring={name!r} must be one of {', '.join(SEMIRINGS)}")
    return SEMIRINGS[name]


def semiring_shapes(registers: int, features: int, outputs: int) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a `SemiringScan`'s parameters.

    For symbolic inputs, `features` is the number of symbols. For numeric inputs, it is the number
    of features in an item, plus one for the intercept.
    """
    return {
        "first": (registers, FRESH_TERMS, features),
        "step": (registers, registers + FRESH_TERMS, features),
        "readout": (registers + 1, outputs),
    }


def semiring_initializer(registers: int) -> Initializer:
    return nn.initializers.normal(0.5 / math.sqrt(registers))


def read_items(x: Array, are_vectors: bool) -> jax.Array:
    x = jnp.asarray(x)
    shape = x.shape[:-1] if are_vectors else x.shape
    if not shape or not shape[-1]:
        wanted = "[..., n, features]" if are_vectors else "[..., n]"
        raise ValueError(f"x must have shape {wanted} with n at least 1, got {x.shape}")
    return x


def apply_semiring(
    ring: Semiring, first: Array, step: Array, readout: Array, x: jax.Array, are_symbols: bool
) -> jax.Array:
    """The forward pass of `SemiringScan`, which its Linen and NNX versions share."""
    shape, k = x.shape if are_symbols else x.shape[:-1], len(step)
    x = x.reshape(math.prod(shape[:-1]), *x.shape[len(shape) - 1 :])

    def entries(weights: Array, items: jax.Array) -> jax.Array:
        if are_symbols:
            return _looked_up(weights, items)
        slopes = jnp.einsum("ijf,bnf->ijbn", weights[..., :-1], items, precision="highest")
        return slopes + weights[..., -1, None, None]

    terms = entries(step, x)
    matrices = terms[:, :k].at[..., 0].set(ring.zero)
    fresh = ring.total(terms[:, k:], axis=1)
    fresh = fresh.at[..., :1].set(ring.total(entries(first, x[:, :1]), axis=1))
    registers = _registers(ring, matrices, fresh)
    # A register that holds the semiring's zero, such as -inf, contributes nothing to the output.
    registers = jnp.where(registers == ring.zero, 0, registers)
    y = jnp.einsum("kbn,ko->bno", registers, readout[:k], precision="highest")
    return (y + readout[None, k:]).reshape(*shape, readout.shape[1])


def apply_automaton(transitions: Array, outputs: Array, x: jax.Array) -> jax.Array:
    """The forward pass of `AutomatonScan`, which its Linen and NNX versions share."""
    maps = _looked_up(transitions.astype(np.float32), x.reshape(-1, x.shape[-1]))
    compose = functools.partial(jnp.take_along_axis, axis=0, mode="clip")
    states = prefix_scan(compose, maps.astype(np.int32))[0]
    is_unknown = jnp.isnan(maps[0]).cumsum(axis=1)[..., None] > 0
    y = jnp.where(is_unknown, jnp.nan, jnp.asarray(outputs)[states])
    return y.reshape(*x.shape, outputs.shape[1])


def _registers(ring: Semiring, matrices: jax.Array, fresh: jax.Array) -> jax.Array:
    """Runs the recurrence, and returns the k registers after each item, as [k, batch, n].

    `matrices` [k, k, batch, n] holds each item's weights on the previous registers. `fresh`
    [k, batch, n] holds the total of its terms that read no register.
    """

    def applied(matrix: jax.Array, fresh: jax.Array, state: jax.Array) -> jax.Array:
        carried = ring.total(ring.times(matrix, state[None]), axis=1)
        return ring.total(jnp.stack([carried, fresh]), axis=0)

    def merge(later: Tree, earlier: Tree) -> Tree:
        product = ring.total(ring.times(later[0][:, :, None], earlier[0][None]), axis=1)
        return product, applied(later[0], later[1], earlier[1])

    def in_parallel() -> jax.Array:
        return prefix_scan(merge, (matrices, fresh))[1]

    def in_sequence() -> jax.Array:
        items = jnp.moveaxis(matrices, -1, 0), jnp.moveaxis(fresh, -1, 0)
        # This initial state has no effect, because every entry of the first item's matrix is the
        # semiring's zero.
        start = jnp.full_like(fresh[..., 0], ring.one)
        _, states = jax.lax.scan(
            lambda state, item: (applied(item[0], item[1], state),) * 2, start, items
        )
        return jnp.moveaxis(states, 0, -1)

    def on_an_accelerator() -> jax.Array:
        if not ring.multiplies:
            return in_parallel()
        sizes = jnp.where(matrices == ring.zero, 0, abs(matrices))
        return jax.lax.cond((ring.total(sizes, axis=1) <= 1).all(), in_parallel, in_sequence)

    return jax.lax.platform_dependent(cpu=in_sequence, default=on_an_accelerator)


def _looked_up(table: jax.Array, symbols: jax.Array) -> jax.Array:
    """Looks up each symbol in the table's last axis. An unknown symbol gives NaN."""
    return jnp.asarray(table).at[..., symbols].get(mode="fill", wrap_negative_indices=False)
