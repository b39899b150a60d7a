"""The GPT-style network of the paper's k-hop experiment."""

import functools

import flax.linen as nn
import jax
from flax.typing import PrecisionLike

from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.dense import operands

SMALL_NORMAL = nn.initializers.normal(0.02)


class CausalBlock(nn.Module):
    """X + attention, and then that + a GELU MLP. There is no LayerNorm.

    Attributes:
        attention: what Q and K read, as in `TransformerBlock`.
    """

    num_heads: int
    mlp_features: int
    attention: str = "positional"
    use_bias: bool = True
    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array, p: jax.Array) -> jax.Array:
        """Maps x [..., N, d] and p [N, d_p] to [..., N, d]. No node reads a later one."""
        attention = ATTENTION_TYPES[self.attention](
            num_heads=self.num_heads,
            qkv_features=x.shape[-1],
            use_bias=self.use_bias,
            precision=self.precision,
            kernel_init=SMALL_NORMAL,
            name="attention",
        )
        dense = functools.partial(
            nn.Dense,
            use_bias=self.use_bias,
            precision=self.precision,
            kernel_init=SMALL_NORMAL,
            promote_dtype=operands,
        )
        x += attention(x, p, is_causal=True)
        hidden = nn.gelu(dense(self.mlp_features, name="hidden")(x))
        return x + dense(x.shape[-1], name="out")(hidden)
