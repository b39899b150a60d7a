"""The paper's block and network, as pure functions that the Linen and NNX modules both call."""

from collections.abc import Sequence
from typing import Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.layers import initializers
from posjax.layers.dense import DenseByName, DenseLayout, Layout, widths
from posjax.layers.heads import AttentionSettings, attention_settings
from posjax.layers.inputs import Inputs, read_inputs
from posjax.types import Array, Values


class BlockSettings(AttentionSettings, Protocol):
    mlp_features: int | Sequence[int] | None
    residual: bool


class NetworkSettings(BlockSettings, Protocol):
    num_layers: int
    features: int
    out_features: int
    attention: str
    folded: bool


def apply_block(
    block: BlockSettings, dense: DenseByName, x: jax.Array, attended: jax.Array
) -> jax.Array:
    """MLP(concat(X, attention))."""
    hidden = jnp.concatenate([x, attended], axis=-1)
    for index in range(len(_hidden_widths(block, x.shape[-1]))):
        hidden = nn.relu(dense(f"hidden_{index}")(hidden))
    update = dense("out")(hidden)
    return x.astype(update.dtype) + update if block.residual else update


def read_block_inputs(
    block: AttentionSettings,
    kind: str,
    x: Array,
    p: Array,
    mask: Array | None,
    p_query: Array | None,
    bias: Array | None,
    is_causal: bool,
) -> Inputs:
    inputs = read_inputs(block, kind, x, p, mask, p_query, bias, is_causal)
    if p_query is not None and p_query.shape[-2] != x.shape[-2]:
        raise ValueError(
            f"a block joins each node to what it reads, so p_query needs a row for each of the "
            f"{x.shape[-2]} nodes, got {p_query.shape}; pool with PositionalAttention itself"
        )
    return inputs


def block_layout(block: BlockSettings, d: int) -> Layout:
    """The block's MLP, for x with d features."""
    hidden = _hidden_widths(block, d)
    names = [*(f"hidden_{index}" for index in range(len(hidden))), "out"]
    sizes = zip(names, [2 * d, *hidden], [*hidden, d], strict=True)
    return {name: _paper_dense(block, fan_in, fan_out) for name, fan_in, fan_out in sizes}


def network_layout(network: NetworkSettings, d: int) -> Layout:
    """The network's own two Dense layers, for x with d features."""
    return {
        "encoder": _paper_dense(network, d, network.features),
        "decoder": _paper_dense(network, network.features, network.out_features),
    }


def block_settings(network: NetworkSettings) -> Values:
    """The keyword arguments of the network's blocks."""
    own = {"mlp_features": network.mlp_features, "residual": network.residual}
    return attention_settings(network) | own


def _hidden_widths(block: BlockSettings, d: int) -> list[int]:
    return widths(d if block.mlp_features is None else block.mlp_features)


def _paper_dense(owner: AttentionSettings, fan_in: int, fan_out: int) -> DenseLayout:
    paper_init = initializers.paper_dense(fan_in)
    bias_init = owner.bias_init or (nn.initializers.zeros if owner.kernel_init else paper_init)
    return DenseLayout(fan_in, fan_out, owner.kernel_init or paper_init, bias_init)
