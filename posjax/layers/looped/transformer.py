"""`LoopedTransformer`, which applies the same block once for each bit of a node's index.

None of its parameters depends on the number of nodes, N.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.dense import (
    DenseByName,
    DenseSettings,
    DenseSpec,
    DenseSpecs,
    linen_dense,
    widths,
)
from posjax.layers.inputs import read_lengths, read_nodes
from posjax.layers.looped.bitwise import Tables, attend_by_bits, dense_weights, linen_tables
from posjax.layers.looped.wiring import count_levels, loop_steps
from posjax.layers.sharding import auto_sharded, gather, spec_of
from posjax.layers.weights import unboxed
from posjax.types import Array, Params, Tree

_MOST_UNROLLED = 10
# Initialises the MLP's last layer with small weights, so that the residual block starts near the
# identity.
_UPDATE_INIT = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")

# `jax.lax.scan`, or a variant inside which a Linen module can create its parameters.
Scan: TypeAlias = Callable[..., tuple[jax.Array, jax.Array]]


class LoopedTransformer(nn.Module):
    """A Transformer that repeats one residual block, so that it takes any number of nodes N.

    It applies a Dense layer, then the block once at each of ceil(log2 N) *levels*, and then another
    Dense layer. Each level takes O(N log N) time. Unless N is a power of two, x is padded with
    zeros.

    The bits of a node's index serve as its positional encoding, and the attention weights are a
    learned product over those bits (see `BitwiseAttention`). At level l the nodes form consecutive
    groups of 2^(l + 1). A node attends within its group, or to a *scratch node* that holds zero.

    The block's MLP reads only the heads' outputs. Each of its layers reads those outputs and all
    earlier layers, so the MLP can compute a sum with no ReLU, and a maximum with a single ReLU.

    Args:
        features: the number of features that each node has between levels. Each head averages all
            of them.
        out_features: the number of outputs for each node.
        num_heads: the number of attention heads.
        mlp_features: the hidden width of the block's ReLU MLP, or one width per hidden layer.
        inner_loop: whether each level l is followed by levels l - 1 down to 0, as in a bitonic
            sorting network. Those extra steps have their own attention parameters.
        use_bias: whether the Dense layers have biases. Without them, f(c x) = c f(x) for every
            c > 0.
        dtype: the dtype of the computation and the output. By default, that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of every matrix. By default the block starts near the identity.

    Example:
        >>> model = LoopedTransformer()
        >>> variables = model.init(jax.random.key(0), jnp.ones((5, 2, 1)))
        >>> jax.eval_shape(model.apply, variables, jnp.ones((5, 1000, 1))).shape
        (5, 1000, 1)
    """

    features: int = 6
    out_features: int = 1
    num_heads: int = 4
    mlp_features: int | Sequence[int] = (24, 24)
    inner_loop: bool = False
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(
        self, x: Array, every_level: bool = False, *, lengths: Array | None = None
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features].

        Args:
            x: the nodes' features.
            every_level: whether to return the outputs after every level, as
                [..., levels + 1, N, out_features]. Entry l of the new axis holds the outputs for
                each group of 2^l nodes, treated as a separate input.
            lengths: each example's length, as integers with the batch's shape. Each example then
                gets the same outputs as it would without its padding, followed by zeros.
        """
        x = read_nodes(self, x)

        def scan(block: Callable[..., Tree], *args: Tree, unroll: int) -> Tree:
            return nn.scan(
                lambda _, *args: block(*args),
                variable_broadcast="params",
                split_rngs={"params": False},
                unroll=unroll,
            )(self, *args)

        logits = linen_tables(self, self.num_heads, 1 + self.inner_loop, self.param_dtype)
        dense = linen_dense(self, looped_specs(self, x.shape[-1]))
        return apply_looped(self, dense, logits, scan, x, every_level, lengths)

    @nn.nowrap
    def steps(self, num_levels: int) -> np.ndarray:
        """Lists the network's steps in order, as an integer array [steps, 2].

        Each row holds the step's level, and then its loop: 0 for the outer loop, or 1 for the
        inner.
        """
        return loop_steps(num_levels, self.inner_loop)

    def attention_weights(self, num_levels: int) -> jax.Array:
        """Returns each step's attention weights, [steps, H, N + 1, N + 1], for N = 2^num_levels.

        The last row and column belong to the scratch node.
        """
        tables = Tables.of(unboxed(self.variables["params"]), self.num_heads)
        return jnp.stack(
            [
                dense_weights(tables.of_loop(loop), level, 2**num_levels)
                for level, loop in self.steps(num_levels)
            ]
        )


class LoopSettings(DenseSettings, Protocol):
    features: int
    out_features: int
    num_heads: int
    mlp_features: int | Sequence[int]
    inner_loop: bool


def apply_looped(
    model: LoopSettings,
    dense: DenseByName,
    logits: Params,
    scan: Scan,
    x: Array,
    every_level: bool,
    lengths: Array | None,
) -> jax.Array:
    """Computes `LoopedTransformer` for the Linen and the NNX module, from the tables' `logits`."""
    tables = Tables.of(logits, model.num_heads)
    num_nodes, num_levels = x.shape[-2], count_levels(x.shape[-2])
    x = gather(x, 2)
    if lengths is not None:
        real, poison = read_lengths(lengths, x)
        x = jnp.where(real, x, 0)

    def block(stream: jax.Array, step: Tree) -> tuple[jax.Array, jax.Array]:
        (level, loop), is_needed = step
        known = auto_sharded(attend, spec_of(stream), tables.of_loop(loop), level, stream)
        for index in range(len(widths(model.mlp_features))):
            known = jnp.concatenate([known, nn.relu(dense[f"hidden_{index}"](known))], axis=-1)
        update = dense["out"](known)
        stream += update if is_needed is None else jnp.where(is_needed, update, 0)
        return stream, stream

    def attend(tables: Tables, level: jax.Array, stream: jax.Array) -> jax.Array:
        return jnp.concatenate(list(attend_by_bits(tables, level, stream, model.precision)), -1)

    # Move the node axis to the front, so that attention is a plain matrix product.
    nodes = jnp.moveaxis(x, -2, 0)
    # Pad to at least two nodes. A single node needs no steps, but the scan still traces the block.
    padding = 2 ** max(num_levels, 1) - num_nodes
    first = dense["encoder"](jnp.pad(nodes, [(0, padding)] + [(0, 0)] * (x.ndim - 1)))
    steps = loop_steps(num_levels, model.inner_loop)
    needed = None
    if lengths is not None:
        # A padded list must skip the levels that it would not have without padding. It needs level
        # l only if the node at index 2^l is real.
        needed = jnp.moveaxis(real, -2, 0)[2 ** np.maximum.accumulate(steps[:, 0])]
    unroll = max(1, len(steps)) if len(steps) <= _MOST_UNROLLED else 1
    last, streams = scan(block, first, (tuple(jnp.asarray(steps.T)), needed), unroll=unroll)

    if every_level:
        ends = [len(loop_steps(level + 1, model.inner_loop)) - 1 for level in range(num_levels)]
        by_level = jnp.stack([first, *(streams[step] for step in ends)])
        outputs = jnp.moveaxis(dense["decoder"](by_level[:, :num_nodes]), (0, 1), (-3, -2))
    else:
        outputs = jnp.moveaxis(dense["decoder"](last[:num_nodes]), 0, -2)
    if lengths is None:
        return outputs
    outputs = jnp.where(real[..., None, :, :] if every_level else real, outputs, 0)
    return outputs if poison is None else outputs + poison


def looped_specs(model: LoopSettings, d: int) -> DenseSpecs:
    """Describes the network's Dense layers, for x with d features."""
    init = model.kernel_init or nn.initializers.lecun_normal()
    specs = {"encoder": DenseSpec(d, model.features, init)}
    known = model.num_heads * model.features
    for index, width in enumerate(widths(model.mlp_features)):
        specs[f"hidden_{index}"] = DenseSpec(known, width, init)
        known += width
    specs["out"] = DenseSpec(known, model.features, model.kernel_init or _UPDATE_INIT)
    return specs | {"decoder": DenseSpec(model.features, model.out_features, init)}
