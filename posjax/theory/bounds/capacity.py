"""The weight norms in the paper's generalisation bound, and the capacity term made from them.

The *capacity term* is the summand of that bound that depends on the model (see docs/theory.md). The
bound's constants are unknown, so the term can compare models but guarantees nothing.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from posjax.layers.transformer import PositionalTransformer
from posjax.layers.weights import BlockWeights, read_weights
from posjax.types import Params


class Norms(NamedTuple):
    spectral: float
    two_one: float  # The (2,1) norm: the sum of the columns' Euclidean norms.


class LayerNorms(NamedTuple):
    # The norms of each weight matrix, by name. The entry "value" holds the largest norms over the
    # heads' value matrices.
    matrices: dict[str, Norms]
    query_key: float  # The largest spectral norm of a head's Wq Wk^T / sqrt(d_k).


class Capacity(NamedTuple):
    """The norms in the generalisation bound, and the capacity terms that `capacity` computes.

    `spectral`, `two_one` and `query_key` are the paper's B2, B21 and B_QK, each maximised over the
    layers. `positional` and `standard` are the capacity terms for the two kinds of attention.
    """

    spectral: float
    two_one: float
    query_key: float
    positional: float
    standard: float


def layer_norms(network: PositionalTransformer, params: Params) -> list[LayerNorms]:
    return [_layer_norms(network, block) for block in read_weights(in_float64(params)).blocks]


def capacity(
    network: PositionalTransformer, layers: list[LayerNorms], nodes: int, samples: int
) -> Capacity:
    """Computes the capacity terms for positional attention and for standard attention.

    The positional term is `(H B2)^L B21 sqrt(log(H d m N) / m)`. The network has L layers, H heads
    and width d. N is `nodes`, and m is `samples`. B2 and B21 are the largest spectral and (2,1)
    norms of its matrices.

    The standard term is the positional term times `(1 + B_QK)^L`, where B_QK is the largest
    `query_key`. The paper's factor is B_QK^L, but that would give uniform attention a capacity of
    zero.

    In the paper, the exponent is L times an unknown constant c, which is taken as 1 here. The
    paper's bound also has the activation's Lipschitz constant, which is 1 for ReLU.
    """
    spectral, two_one = _largest([norms for layer in layers for norms in layer.matrices.values()])
    query_key = max(layer.query_key for layer in layers)
    heads, depth = network.num_heads, network.num_layers
    root = math.sqrt(math.log(heads * network.features * samples * nodes) / samples)
    with np.errstate(over="ignore"):
        positional = np.power(heads * spectral, depth) * two_one * root
        standard = positional * np.power(1 + query_key, depth)
    return Capacity(spectral, two_one, query_key, float(positional), float(standard))


def matrix_norms(kernel: np.ndarray) -> Norms:
    """Returns the spectral and (2,1) norms of a kernel [in, out]."""
    return Norms(spectral_norm(kernel), float(np.linalg.norm(kernel, axis=0).sum()))


def spectral_norm(matrix: np.ndarray) -> float:
    return float(np.linalg.norm(matrix, 2))


def in_float64(params: Params) -> Params:
    return jax.tree.map(lambda array: np.asarray(array, np.float64), params)


def _layer_norms(network: PositionalTransformer, block: BlockWeights) -> LayerNorms:
    queries, keys, values = (
        np.split(dense.kernel, network.num_heads, axis=1)
        for dense in (block.query, block.key, block.value)
    )
    matrices = {
        "value": _largest([matrix_norms(value) for value in values]),
        "attention out": matrix_norms(block.attention_out.kernel),
        **{f"hidden {i}": matrix_norms(dense.kernel) for i, dense in enumerate(block.hidden)},
        "MLP out": matrix_norms(block.out.kernel),
    }
    # RoPE puts a rotation between Wq and Wk, so multiply their norms instead of the matrices.
    if network.attention == "rope":
        products = [spectral_norm(q) * spectral_norm(k) for q, k in zip(queries, keys, strict=True)]
    else:
        products = [spectral_norm(q @ k.T) for q, k in zip(queries, keys, strict=True)]
    return LayerNorms(matrices, max(products) / math.sqrt(keys[0].shape[1]))


def _largest(norms: list[Norms]) -> Norms:
    return Norms(*map(max, zip(*norms, strict=True)))
