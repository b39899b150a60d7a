"""A `PositionalTransformer`'s parameters as named tuples.

Code that works on the weights directly reads them through this module, so that no other code
depends on the names in the parameter tree.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
from flax.core import unfreeze

from posjax.layers.fast.affine import Affine
from posjax.types import Params


class BlockWeights(NamedTuple):
    query: Affine
    key: Affine
    value: Affine
    attention_out: Affine
    hidden: list[Affine]  # The MLP's hidden layers. The first takes concat(X, attention).
    out: Affine


class NetworkWeights(NamedTuple):
    encoder: Affine
    blocks: list[BlockWeights]
    decoder: Affine


def read_weights(params: Params) -> NetworkWeights:
    def block(layer: Params) -> BlockWeights:
        query, key, value, out = (
            Affine.of(layer["attention"][name]) for name in ("query", "key", "value", "out")
        )
        hidden = list(map(Affine.of, _numbered(layer, "hidden")))
        return BlockWeights(query, key, value, out, hidden, Affine.of(layer["out"]))

    params = unboxed(params)
    blocks = list(map(block, _numbered(params, "layer")))
    return NetworkWeights(Affine.of(params["encoder"]), blocks, Affine.of(params["decoder"]))


def unboxed(params: Params) -> Params:
    """Returns the parameters as plain dicts of arrays.

    This unfreezes a `FrozenDict`, and removes metadata wrappers such as `nn.Partitioned`.
    """
    return nn.meta.unbox(unfreeze(params))


def _numbered(params: Mapping[str, Params], prefix: str) -> list[Params]:
    names = (f"{prefix}_{index}" for index in itertools.count())
    return [params[name] for name in itertools.takewhile(params.__contains__, names)]
