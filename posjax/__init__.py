"""Positional attention in JAX and Flax.

The names in `__all__` are the public interface. Every other module and name is private.
"""

import os

from posjax import theory
from posjax.layers.attention import PositionalAttention
from posjax.layers.encodings import (
    LearnedPositions,
    binary_positions,
    one_hot_positions,
    sinusoidal_positions,
)
from posjax.layers.looped import LoopedTransformer
from posjax.layers.torch_weights import from_torch
from posjax.layers.transformer import PositionalTransformer, TransformerBlock
from posjax.models.predictor import AnyPredictor as _Predictor
from posjax.optim.soap import soap
from posjax.tasks.list_tasks import scale_equivariant
from posjax.version import __version__

__all__ = [
    "LearnedPositions",
    "LoopedTransformer",
    "PositionalAttention",
    "PositionalTransformer",
    "TransformerBlock",
    "__version__",
    "binary_positions",
    "from_torch",
    "load",
    "one_hot_positions",
    "scale_equivariant",
    "sinusoidal_positions",
    "soap",
    "theory",
]


def load(workdir: str | os.PathLike[str], seed: int | None = None) -> _Predictor:
    """The trained or compiled model in a run's folder, as a function of a raw batch.

    It has `.model` and `.variables`. `seed` picks one of a `--num_seeds` run; the first by
    default. Raises ValueError if the folder holds no run that can be read.
    """
    from posjax.training.saved import load_predictor  # Orbax is slow to import.

    return load_predictor(workdir, seed)
