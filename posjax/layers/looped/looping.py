"""The looped network, as pure functions that the Linen and NNX modules both call."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.dense import DenseByName, DenseLayout, DenseSettings, Layout, widths
from posjax.layers.faults import refuse_or_poison
from posjax.layers.looped.bitwise import Tables, attend_by_bits, count_levels
from posjax.layers.masks import broadcasts_to
from posjax.layers.sharding import auto_sharded, gather, replicate, spec_of, with_spec
from posjax.types import Array, Params, Tree

_MOST_UNROLLED = 10
# Small, so that the block starts near the identity.
_UPDATE_INIT = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")

# `jax.lax.scan`, or one that a Linen module may make its parameters in.
Scan: TypeAlias = Callable[..., tuple[jax.Array, jax.Array]]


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
    """Dense, the block at each step, Dense. `logits` are those of the tables."""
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
            known = jnp.concatenate([known, nn.relu(dense(f"hidden_{index}")(known))], axis=-1)
        update = dense("out")(known)
        stream += update if is_needed is None else jnp.where(is_needed, update, 0)
        return stream, stream

    def attend(tables: Tables, level: jax.Array, stream: jax.Array) -> jax.Array:
        return jnp.concatenate(list(attend_by_bits(tables, level, stream, model.precision)), -1)

    # Nodes come first, so that attention is a plain matrix product.
    nodes = jnp.moveaxis(x, -2, 0)
    padding = 2 ** max(num_levels, 1) - num_nodes  # The block is traced even if it never runs.
    first = dense("encoder")(jnp.pad(nodes, [(0, padding)] + [(0, 0)] * (x.ndim - 1)))
    steps = loop_steps(num_levels, model.inner_loop)
    needed = None
    if lengths is not None:
        # Alone, a list would stop at its own last level. It needs level l if it has a node 2^l.
        needed = jnp.moveaxis(real, -2, 0)[2 ** np.maximum.accumulate(steps[:, 0])]
    unroll = max(1, len(steps)) if len(steps) <= _MOST_UNROLLED else 1
    last, streams = scan(block, first, (tuple(jnp.asarray(steps.T)), needed), unroll=unroll)

    if every_level:
        ends = [len(loop_steps(level + 1, model.inner_loop)) - 1 for level in range(num_levels)]
        by_level = jnp.stack([first, *(streams[step] for step in ends)])
        outputs = jnp.moveaxis(dense("decoder")(by_level[:, :num_nodes]), (0, 1), (-3, -2))
    else:
        outputs = jnp.moveaxis(dense("decoder")(last[:num_nodes]), 0, -2)
    if lengths is None:
        return outputs
    outputs = jnp.where(real[..., None, :, :] if every_level else real, outputs, 0)
    return outputs if poison is None else outputs + poison


def read_lengths(lengths: Array, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Which nodes of x are real, [..., N, 1], and what `refuse_or_poison` says of the lengths."""
    *batch, num_nodes, _ = x.shape
    if not isinstance(lengths, jax.Array):
        lengths = np.asarray(lengths)
    if lengths.dtype.kind not in "iu" or not broadcasts_to(lengths.shape, tuple(batch)):
        raise ValueError(
            f"lengths must be integers of shape {tuple(batch)}, "
            f"got {lengths.dtype} of shape {lengths.shape}"
        )
    lengths = lengths.astype(np.int32)
    poison = refuse_or_poison(
        (lengths < 0) | (lengths > num_nodes), f"lengths must lie between 0 and {num_nodes}"
    )
    indices, ends = jnp.broadcast_arrays(jnp.arange(num_nodes), replicate(lengths)[..., None])
    real = jnp.broadcast_to(indices < ends, x.shape[:-1])[..., None]
    return with_spec(real, (*spec_of(x)[:-1], None), like=x), poison


def loop_steps(num_levels: int, inner_loop: bool) -> np.ndarray:
    """[steps, 2]: each application's level, and 0 for the outer loop or 1 for the inner."""
    steps = [
        (level, level < outer)
        for outer in range(num_levels)
        for level in range(outer, -1 if inner_loop else outer - 1, -1)
    ]
    return np.array(steps, np.int32).reshape(-1, 2)


def looped_layout(model: LoopSettings, d: int) -> Layout:
    """The network's Dense layers, for x with d features."""
    init = model.kernel_init or nn.initializers.lecun_normal()
    layout = {"encoder": DenseLayout(d, model.features, init)}
    known = model.num_heads * model.features
    for index, width in enumerate(widths(model.mlp_features)):
        layout[f"hidden_{index}"] = DenseLayout(known, width, init)
        known += width
    layout["out"] = DenseLayout(known, model.features, model.kernel_init or _UPDATE_INIT)
    return layout | {"decoder": DenseLayout(model.features, model.out_features, init)}


def looped_penalties(model: LoopSettings, params: Params) -> tuple[jax.Array, jax.Array]:
    """The attention's softness, and the sum of the squared weights into and out of the ReLUs."""
    params = replicate(params)
    softness = sum(
        1 - (table**2).sum(axis=-1).mean() for table in Tables.of(params, model.num_heads)
    )
    kernels = [params[f"hidden_{i}"]["kernel"] for i in range(len(widths(model.mlp_features)))]
    kernels.append(params["out"]["kernel"][model.num_heads * model.features :])
    return jnp.asarray(softness), jnp.asarray(sum((kernel**2).sum() for kernel in kernels))
