"""The partner network: one small block, applied once for each bit of a node's index.

Each application is a *level*. At level l the nodes form consecutive groups of 2^(l + 1), and each
group has a lower and an upper half. Each node reads one *partner* in the other half of its group,
and a residual MLP then updates the node's state. The lower and upper halves have separate MLPs. A
node whose partner lies past the end of the list keeps its state.

A learned 2 x 2 *wiring table* chooses the partner, by computing the partner's index from the
node's. For each bit below bit l, the table says what a 0 becomes and what a 1 becomes. That gives
four choices of partner: the other half's first node, its last node, the node at the same offset, or
the node at the mirrored offset.

States have the feature axis first, which makes products with so few features much faster.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.looped.wiring import count_levels, loop_steps, same_group
from posjax.types import Array, Params, Tree

HALVES = ("lower", "upper")
# Multiplies the wiring tables' logits, so that the tables converge sooner than the other weights.
_TABLE_GAIN = 4.0
# The initial scales of the wiring tables' logits, and of each MLP's last layer. They are small, so
# that the block starts near the identity.
_TABLE_SCALE, _UPDATE_SCALE = 0.125, 0.1

# A function that takes one half's states [features, N / 2, batch] and a step. For each node of the
# other half, it returns the state of that node's partner.
_Reader: TypeAlias = Callable[[jax.Array, Tree], jax.Array]


@dataclasses.dataclass(frozen=True)
class PartnerNetwork:
    """The partner network's sizes, with methods that are pure functions of its parameters.

    No parameter depends on the number of nodes.

    Attributes:
        mlp_features: the widths of the hidden layers of each half's MLP. Every layer reads the
            MLP's input and all earlier layers, so the MLP can compute a sum with no ReLU, and a
            maximum with a single ReLU.
        inner_loop: whether each level l is followed by levels l - 1 down to 0. Those extra steps
            have their own wiring table.
        discrete: whether the states should form a finite set, like an automaton's. They are then
            normalised to a mean square of 1. Each hidden unit is the product of two tanh units
            instead of a ReLU, because composing transition matrices needs products.
    """

    in_features: int
    features: int
    out_features: int
    mlp_features: tuple[int, ...]
    inner_loop: bool = False
    use_bias: bool = False
    discrete: bool = False

    def init(self, key: jax.Array) -> Params:
        shapes = {"encoder": (self.in_features, self.features)}
        for half in HALVES:
            known = 2 * self.features
            for index, width in enumerate(self.mlp_features):
                shapes[f"{half}_{index}"] = (known, width * (1 + self.discrete))
                known += width
            shapes[f"{half}_out"] = (known, self.features)
        shapes["decoder"] = (self.features, self.out_features)
        # Draw all the noise at once, since each random op is slow to compile.
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        noise = jax.random.normal(key, (ends[-1] + 4 * (1 + self.inner_loop),), np.float32)
        *kernels, tables = jnp.split(noise, ends)
        params: Params = {"tables": _TABLE_SCALE * tables}
        for (name, shape), kernel in zip(shapes.items(), kernels, strict=True):
            scale = _UPDATE_SCALE if name.endswith("_out") else 1
            params[name] = {"kernel": kernel.reshape(shape) * scale / math.sqrt(shape[0])}
            params[name] |= {"bias": jnp.zeros(shape[1], np.float32)} if self.use_bias else {}
        for name in ("encoder", "decoder"):
            # A 1 x 1 kernel only rescales the values, and training would have to undo a random
            # scale. So it starts at 1.
            if shapes[name] == (1, 1):
                params[name]["kernel"] = jnp.ones((1, 1), np.float32)
        return params

    def encode(self, params: Params, x: Array) -> jax.Array:
        """Maps inputs [in_features, ...] to states."""
        return self._normalized(_dense(params["encoder"], x))

    def update(self, params: Params, half: str, own: Array, partner: Array) -> jax.Array:
        """Returns a node's next state, given its `own` state and its partner's.

        `half` is "lower" or "upper", and selects the MLP.
        """
        known = jnp.concatenate([own, partner])
        for index in range(len(self.mlp_features)):
            sums = _dense(params[f"{half}_{index}"], known)
            units = _product(sums) if self.discrete else jax.nn.relu(sums)
            known = jnp.concatenate([known, units])
        return self._normalized(own + _dense(params[f"{half}_out"], known))

    def decode(self, params: Params, states: Array) -> jax.Array:
        """Maps states to outputs [out_features, ...]."""
        return _dense(params["decoder"], states)

    def wiring(self, params: Params) -> jax.Array:
        """Returns the argmax of each row of the wiring tables, as integers [loops, 2].

        There is one table for the outer loop, and one for the inner loop if there is one. Wherever
        the node's index has the value b in a bit below the level, its partner's index has the value
        of entry [loop, b].
        """
        return jnp.argmax(params["tables"].reshape(-1, 2, 2), axis=-1)

    def steps(self, num_nodes: int) -> np.ndarray:
        """Lists the network's steps in order, as an integer array [steps, 2].

        Each row holds the step's level, and then its loop: 0 for the outer loop, or 1 for the
        inner.
        """
        return loop_steps(count_levels(num_nodes), self.inner_loop)

    def apply(self, params: Params, x: Array, lengths: Array = None) -> jax.Array:
        """Maps x [batch, N, in_features] to [batch, N, out_features], with hard attention.

        With `lengths`, each example gets the same outputs as it would without its padding.
        """
        wiring = self.wiring(params)

        def read(states: jax.Array, step: Tree) -> jax.Array:
            level, loop, _ = step
            return states[:, same_group(jnp.arange(states.shape[1]), level, wiring[loop])]

        states, advance, steps = self._prepare(params, x, lengths, read)
        states, _ = jax.lax.scan(lambda s, step: (advance(s, step), None), states, steps)
        return self.decode(params, states[:, : x.shape[1]]).T

    def every_level(
        self,
        params: Params,
        x: Array,
        lengths: Array,
        *,
        levels: Array,
        sharpness: Array,
        jitter: Array,
    ) -> jax.Array:
        """Runs the network with soft attention, for training, and decodes after every level.

        The result is [batch, L + 1, N, out_features], where L is ceil(log2 N). Entry l of its
        second axis holds the outputs for each group of 2^l nodes, treated as a separate list.

        Args:
            params: the weights.
            x: as in `apply`.
            lengths: as in `apply`, or None.
            levels: the number of levels to run. The entries for later levels repeat the outputs of
                the last level that ran.
            sharpness: multiplies the wiring tables' logits, so a larger value makes the attention
                closer to one-hot.
            jitter: noise that is added to the states before each step. It broadcasts to
                [features, 2^levels, batch].
        """
        logits = _TABLE_GAIN * sharpness * params["tables"].reshape(-1, 2, 2)
        schedule = self.steps(x.shape[1])
        weights = _soft_attention(jax.nn.log_softmax(logits), schedule)

        def read(states: jax.Array, step: Tree) -> jax.Array:
            return jnp.einsum("ij,fjb->fib", step[-1], states, precision="highest")

        first, advance, steps = self._prepare(params, x, lengths, read)

        def advance_if_on(states: jax.Array, step: Tree) -> tuple[jax.Array, jax.Array]:
            states = jax.lax.cond(
                step[2] < levels, lambda: advance(states + jitter, step), lambda: states
            )
            return states, states

        _, later = jax.lax.scan(advance_if_on, first, (*steps, weights))
        ends = schedule[:, 0] == 0 if self.inner_loop else slice(None)
        by_level = jnp.concatenate([first[None], later[ends]])[:, :, : x.shape[1]]
        return self.decode(params, by_level.swapaxes(0, 1)).transpose(3, 1, 2, 0)

    def relu_size(self, params: Params) -> jax.Array:
        """Returns the sum of the squared weights into and out of the ReLUs, for an L2 penalty."""
        kernels = [params[f"{half}_out"]["kernel"][2 * self.features :] for half in HALVES]
        for index in range(len(self.mlp_features)):
            kernels += [params[f"{half}_{index}"]["kernel"] for half in HALVES]
        return jnp.asarray(sum((kernel**2).sum() for kernel in kernels))

    def _prepare(
        self, params: Params, x: Array, lengths: Array, read: _Reader
    ) -> tuple[jax.Array, Callable[[jax.Array, Tree], jax.Array], Tree]:
        """Returns the initial states, a function that applies one step, and the steps to scan.

        The states are [features, 2^levels, batch]. Each step is its level, its loop (0 for the
        outer and 1 for the inner), and the level that the outer loop has reached.
        """
        count, n, _ = x.shape
        nodes = np.arange(2 ** max(count_levels(n), 1))
        if lengths is None and n < len(nodes):
            lengths = np.full(count, n)
        first = self.encode(params, jnp.pad(x.T, ((0, 0), (0, len(nodes) - n), (0, 0))))

        def advance(states: jax.Array, step: Tree) -> jax.Array:
            level, _, outer_level, *_ = step
            places, rank = _by_half(jnp.arange(len(nodes)), level)
            halves = _permuted(states, places).reshape(len(states), 2, len(nodes) // 2, count)
            updated = []
            for side, half in enumerate(HALVES):
                own, other = halves[:, side], halves[:, 1 - side]
                if lengths is None:
                    updated.append(self.update(params, half, own, read(other, step)))
                    continue
                # A padded list must skip the levels that it would not have without padding.
                is_real = places.reshape(2, -1, 1)[1 - side] < lengths[None]
                is_real &= lengths[None] > 1 << outer_level
                present = read(is_real[None].astype(own.dtype), step)
                new = self.update(params, half, own, read(jnp.where(is_real, other, 0), step))
                updated.append(jnp.where(present > 0, present * new + (1 - present) * own, own))
            return _permuted(jnp.concatenate(updated, axis=1), rank)

        levels, loops = self.steps(n).T
        return first, advance, (levels, loops, np.maximum.accumulate(levels))

    def _normalized(self, states: jax.Array) -> jax.Array:
        if not self.discrete:
            return states
        return states * jax.lax.rsqrt((states**2).mean(axis=0, keepdims=True) + 1e-6)


class PartnerTransformer(nn.Module):
    """The looped network that learns to sort. It takes lists of any length.

    The network runs one *level* for each bit of a node's index. At level l, the nodes form
    consecutive groups of 2^(l + 1). Every node reads one partner in the other half of its group,
    and a residual MLP updates the node's state. A learned 2 x 2 table picks the partner, from the
    bits of the node's index alone.

    Args:
        features: the size of a node's state.
        out_features: the size of each node's output.
        mlp_features: the widths of the MLP's hidden layers. The lower and upper halves of a group
            have separate MLPs.
        inner_loop: whether each level l is followed by levels l - 1 down to 0, as in a bitonic
            sorting network. Sorting needs these extra steps.
        use_bias: whether each Dense has a bias.

    Example:
        >>> model = PartnerTransformer(inner_loop=True)
        >>> variables = model.init(jax.random.key(0), jnp.ones((4, 16, 1)))
        >>> model.apply(variables, jnp.ones((4, 300, 1))).shape
        (4, 300, 1)
    """

    features: int = 1
    out_features: int = 1
    mlp_features: tuple[int, ...] = (4,)
    inner_loop: bool = False
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array, sharpness: Array = None) -> jax.Array:
        """Maps x [..., n, in_features] to [..., n, out_features].

        Args:
            x: the lists.
            sharpness: if given, the attention is soft, so that the tables get a gradient, and their
                logits are multiplied by this number. Soft attention takes O(n^2) time. Raise
                `sharpness` from 1 to about 1,000 during training, and leave it out afterwards.
        """
        x = read_lists(x)
        sizes = x.shape[-1], self.features, self.out_features, tuple(self.mlp_features)
        network = PartnerNetwork(*sizes, self.inner_loop, self.use_bias)
        return apply_partner(network, self.param("network", network.init), x, sharpness)


def read_lists(x: Array) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim < 2 or not x.shape[-2]:
        raise ValueError(f"x must have shape [..., n, features] with n at least 1, got {x.shape}")
    return x


def apply_partner(
    network: PartnerNetwork, params: Params, x: jax.Array, sharpness: Array
) -> jax.Array:
    """The forward pass of `PartnerTransformer`, which its Linen and NNX versions share."""
    lists = x.reshape(-1, *x.shape[-2:])
    if sharpness is None or not (levels := count_levels(x.shape[-2])):
        y = network.apply(params, lists)
    else:
        y = network.every_level(params, lists, None, levels=levels, sharpness=sharpness, jitter=0)
        y = y[:, -1]
    return y.reshape(*x.shape[:-1], network.out_features)


def _dense(layer: Params, x: Array) -> jax.Array:
    y = jnp.tensordot(layer["kernel"], x, (0, 0), precision="highest")
    return y + jnp.expand_dims(layer["bias"], range(1, y.ndim)) if "bias" in layer else y


def _product(sums: jax.Array) -> jax.Array:
    """Applies tanh to the features, and returns twice the product of their two halves.

    The tanh saturates, so a small error in its input is damped instead of being passed on.
    """
    return 2 * jnp.multiply(*jnp.split(jnp.tanh(sums), 2))


def _by_half(nodes: jax.Array, level: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the order that puts all lower halves before all upper halves, and its inverse."""
    below, pairs = (1 << level) - 1, len(nodes) // 2
    pair = nodes % pairs
    order = (pair & ~below) << 1 | (nodes // pairs) << level | pair & below
    return order, (nodes >> level & 1) * pairs + (nodes >> 1 & ~below | nodes & below)


def _permuted(states: jax.Array, order: jax.Array) -> jax.Array:
    return states.at[:, order].get(mode="promise_in_bounds", unique_indices=True)


def _soft_attention(log_tables: jax.Array, steps: np.ndarray) -> jax.Array:
    """Returns soft attention weights [steps, N / 2, N / 2] from one half's nodes to the other's.

    Within a group, a weight is the product of one table entry for each bit below the step's level.
    Between groups it is zero.
    """
    bits = np.arange(steps[:, 0].max())
    nodes = np.arange(2 ** len(bits))
    sides = np.eye(2, dtype=np.float32)[nodes[:, None] >> bits & 1]
    levels, loops = steps.T
    counts = np.einsum("sb,ibx,jby->sijxy", np.float32(bits < levels[:, None]), sides, sides)
    groups = nodes >> levels[:, None]
    weights = jnp.exp(jnp.einsum("sijxy,sxy->sij", counts, log_tables[loops], precision="highest"))
    return jnp.where(groups[:, :, None] == groups[:, None], weights, 0)
