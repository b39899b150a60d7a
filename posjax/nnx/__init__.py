"""posjax's layers as Flax NNX modules.

Each calls the same pure function as the Linen module of the same name, and its parameters have the
same names and shapes.
"""

from posjax.nnx.attention import LearnedPositions, PositionalAttention
from posjax.nnx.looped import BitwiseAttention, LoopedTransformer
from posjax.nnx.scans import AutomatonScan, PartnerTransformer, SemiringScan
from posjax.nnx.transformer import PositionalTransformer, TransformerBlock
from posjax.nnx.weights import linen_variables, load_linen_variables

__all__ = [
    "AutomatonScan",
    "BitwiseAttention",
    "LearnedPositions",
    "LoopedTransformer",
    "PartnerTransformer",
    "PositionalAttention",
    "PositionalTransformer",
    "SemiringScan",
    "TransformerBlock",
    "linen_variables",
    "load_linen_variables",
]
