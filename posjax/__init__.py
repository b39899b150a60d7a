"""Positional attention in JAX and Flax.

The names in `__all__` are the public interface. Every other module and name is private.
"""

from posjax import nnx, theory
from posjax.layers.attention import PositionalAttention
from posjax.layers.bitwise_layer import BitwiseAttention, bitwise_attention
from posjax.layers.encodings import (
    LearnedPositions,
    binary_positions,
    one_hot_positions,
    sinusoidal_positions,
)
from posjax.layers.functional import positional_attention, positional_attention_weights
from posjax.layers.looped import LoopedTransformer
from posjax.layers.torch_weights import from_torch
from posjax.layers.transformer import PositionalTransformer, TransformerBlock
from posjax.loading import load
from posjax.models.predictor import Predictor
from posjax.optim.soap import soap
from posjax.sweeps.calls import report, sweep
from posjax.tasks.functions import scale_equivariant
from posjax.tasks.task import Task
from posjax.training.fit import fit
from posjax.version import __version__

__all__ = [
    "BitwiseAttention",
    "LearnedPositions",
    "LoopedTransformer",
    "PositionalAttention",
    "PositionalTransformer",
    "Predictor",
    "Task",
    "TransformerBlock",
    "__version__",
    "binary_positions",
    "bitwise_attention",
    "fit",
    "from_torch",
    "load",
    "nnx",
    "one_hot_positions",
    "positional_attention",
    "positional_attention_weights",
    "report",
    "scale_equivariant",
    "sinusoidal_positions",
    "soap",
    "sweep",
    "theory",
]
