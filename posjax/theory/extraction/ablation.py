"""A Transformer's weights with one head removed, or with its attention made hard.

Only weights change, so every variant runs in the program that is already compiled.
"""

import re
from collections.abc import Callable

import numpy as np
from flax import traverse_util

from posjax.types import Params

_HARDENING = 2.0**24  # Logits this many times as large leave the softmax only its largest.


def attention_layers(params: Params) -> list[str]:
    """Their paths, in the order of `Model.attention`."""
    flat = traverse_util.flatten_dict(params, sep="/")
    paths = [path.removesuffix("query/kernel") for path in flat if path.endswith("query/kernel")]
    ours = [path for path in paths if np.ndim(flat.get(f"{path}value/kernel")) == 2]
    return sorted(ours, key=lambda path: [part.zfill(9) for part in re.split(r"(\d+)", path)])


def without_head(params: Params, layer: str, head: int, num_heads: int) -> Params:
    """Its values are 0, so it sends nothing."""

    def silenced(weights: np.ndarray) -> np.ndarray:
        width = weights.shape[-1]
        return np.where(np.arange(width) * num_heads // width == head, 0, weights)

    return _edited(params, (f"{layer}value/",), silenced)


def hardened(params: Params) -> Params:
    """Each node reads only the one that it attends to most, or those that tie for that."""
    queries = tuple(f"{layer}query/" for layer in attention_layers(params))
    return _edited(params, queries, lambda weights: weights * weights.dtype.type(_HARDENING))


def _edited(
    params: Params, prefixes: tuple[str, ...], edit: Callable[[np.ndarray], np.ndarray]
) -> Params:
    flat = traverse_util.flatten_dict(params, sep="/")
    edits = {path: edit(np.asarray(flat[path])) for path in flat if path.startswith(prefixes)}
    return traverse_util.unflatten_dict(flat | edits, sep="/")
