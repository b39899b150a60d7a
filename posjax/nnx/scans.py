"""The NNX versions of `SemiringScan`, `AutomatonScan` and `PartnerTransformer`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from posjax.layers.looped.partner import PartnerNetwork, apply_partner, read_lists
from posjax.layers.looped.scans import (
    MAX_PLUS,
    apply_automaton,
    apply_semiring,
    read_items,
    semiring_initializer,
    semiring_named,
    semiring_shapes,
)
from posjax.nnx.base import check_features
from posjax.types import Array


@dataclasses.dataclass(eq=False, repr=False)
class SemiringScan(nnx.Module):
    """The NNX version of `posjax.SemiringScan`.

    It is a learned recurrence that is linear over a semiring, and takes lists of any length.

    Args:
        registers: the number of values, or registers, in the recurrence's state.
        rngs: the random stream for the initial parameters.
        in_features: width of x, if the inputs are numbers.
        out_features: the size of each node's output.
        semiring: "max_plus", "plus_times" or "max_times".
        num_symbols: if given, the inputs are symbols from 0 to `num_symbols - 1`.

    Example:
        >>> SemiringScan(3, out_features=2, rngs=nnx.Rngs(0))(jnp.ones((4, 300, 1))).shape
        (4, 300, 2)
    """

    registers: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]
    in_features: int = 1
    out_features: int = 1
    semiring: str = MAX_PLUS
    num_symbols: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        semiring_named(self.semiring)
        initializer, features = semiring_initializer(self.registers), self.in_features + 1
        shapes = semiring_shapes(self.registers, self.num_symbols or features, self.out_features)
        self.first, self.step, self.readout = (
            nnx.Param(initializer(rngs.params(), shape)) for shape in shapes.values()
        )

    def __call__(self, x: Array) -> jax.Array:
        """Maps numbers [..., n, features] or symbols [..., n] to [..., n, out_features]."""
        x = read_items(x, are_vectors=self.num_symbols is None)
        if self.num_symbols is None:
            check_features("x", x, self.in_features)
        weights = self.first[...], self.step[...], self.readout[...]
        return apply_semiring(semiring_named(self.semiring), *weights, x, bool(self.num_symbols))


@dataclasses.dataclass(eq=False, repr=False)
class AutomatonScan(nnx.Module):
    """`posjax.AutomatonScan` in NNX: a finite automaton, for strings of any length.

    Args:
        num_states: the number of states.
        num_symbols: the inputs are symbols from 0 to `num_symbols - 1`.
        out_features: the size of each node's output.
        rngs: unused, as the parameters start at zero.

    Example:
        >>> parity = AutomatonScan(2, 2)
        >>> parity.transitions[...] = jnp.array([[0.0, 1], [1, 0]])
        >>> parity.outputs[...] = jnp.array([[0.0], [1]])
        >>> parity(jnp.array([1, 0, 1])).ravel().tolist()
        [1.0, 1.0, 0.0]
    """

    num_states: int
    num_symbols: int
    out_features: int = 1
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self.transitions = nnx.Param(jnp.zeros((self.num_states, self.num_symbols)))
        self.outputs = nnx.Param(jnp.zeros((self.num_states, self.out_features)))

    def __call__(self, x: Array) -> jax.Array:
        """Maps symbols [..., n] to [..., n, out_features]."""
        x = read_items(x, are_vectors=False)
        return apply_automaton(self.transitions[...], self.outputs[...], x)


@dataclasses.dataclass(eq=False, repr=False)
class PartnerTransformer(nnx.Module):
    """`posjax.PartnerTransformer` in NNX: the looped network that learns to sort.

    The network runs one *level* for each bit of a node's index. At level l, the nodes form groups
    of 2^(l + 1), and each node reads one partner in the other half of its group. The Linen module's
    docstring has the details.

    Args:
        in_features: width of x.
        rngs: the random stream for the initial parameters.
        features: the size of a node's state.
        out_features: the size of each node's output.
        mlp_features: the widths of the MLP's hidden layers. The lower and upper halves of a group
            have separate MLPs.
        inner_loop: whether each level l is followed by levels l - 1 down to 0, as in a bitonic
            sorting network. Sorting needs these extra steps.
        use_bias: whether each Dense has a bias.

    Example:
        >>> PartnerTransformer(1, inner_loop=True, rngs=nnx.Rngs(0))(jnp.ones((4, 5, 1))).shape
        (4, 5, 1)
    """

    in_features: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]
    features: int = 1
    out_features: int = 1
    mlp_features: Sequence[int] = (4,)
    inner_loop: bool = False
    use_bias: bool = False

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self.mlp_features = tuple(self.mlp_features)  # NNX needs static attributes to be hashable.
        self.network = nnx.data(jax.tree.map(nnx.Param, self._sizes().init(rngs.params())))

    def __call__(self, x: Array, sharpness: Array = None) -> jax.Array:
        """Maps x [..., n, in_features] to [..., n, out_features], as the Linen module does."""
        check_features("x", x := read_lists(x), self.in_features)
        params = nnx.to_pure_dict(nnx.state(self, nnx.Param))["network"]
        return apply_partner(self._sizes(), params, x, sharpness)

    def _sizes(self) -> PartnerNetwork:
        widths = self.in_features, self.features, self.out_features, tuple(self.mlp_features)
        return PartnerNetwork(*widths, self.inner_loop, self.use_bias)
