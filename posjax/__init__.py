"""Positional attention in JAX and Flax."""

from posjax.layers.attention import PositionalAttention
from posjax.layers.torch_weights import from_torch
from posjax.layers.transformer import PositionalTransformer, TransformerBlock

__all__ = ["PositionalAttention", "PositionalTransformer", "TransformerBlock", "from_torch"]
