"""The NNX attention modules, and learned positional encodings."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from posjax.layers.attention import apply_attention
from posjax.layers.cache import Cache
from posjax.layers.dense import attention_specs, value_features
from posjax.layers.encodings import unit_rows
from posjax.layers.inputs import read_inputs
from posjax.nnx.base import AttentionOwner, check_features
from posjax.types import Array


@dataclasses.dataclass(eq=False, repr=False)
class Attention(AttentionOwner):
    """The base class of the attention modules.

    The values are always computed from x. Each subclass sets `kind`, which selects what the queries
    and keys are computed from: the positional encodings P, x, or both.
    """

    kind: ClassVar[str]

    in_features: int
    position_features: int
    num_heads: int
    _: dataclasses.KW_ONLY
    out_features: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        sizes = self.in_features, self.position_features, self.out_features
        self._build(attention_specs(self, self.kind, *sizes), rngs)
        self.dropout_rngs = rngs.dropout.fork() if self.dropout_rate > 0 else None
        self.cached_value: nnx.Cache | None = nnx.data(None)
        self.cache_index: nnx.Cache | None = nnx.data(None)

    def __call__(
        self,
        x: Array,
        p: Array,
        mask: Array | None = None,
        *,
        p_query: Array | None = None,
        bias: Array | None = None,
        is_causal: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        sow_weights: bool = False,
    ) -> jax.Array:
        """Gives each query a weighted average of the nodes' values, projected to the output.

        Args:
            x: the nodes' features, [..., N, d]. When decoding, pass only the new nodes: a whole
                prompt, or a single node.
            p: the positional encodings, [N, d_p], or [..., N, d_p] if each example has its own.
                Pass all N rows even when decoding.
            mask: True or 1 where a query may attend; broadcasts to [..., H, M, N].
            p_query: the encodings from which the queries are computed, [M, d_p] or [..., M, d_p].
                By default they are `p`.
            bias: added to the logits; broadcasts like `mask`.
            is_causal: whether query i attends only to nodes 0 to i. Decoding is always causal.
            deterministic: True turns dropout off. By default the module's own attribute is used.
            rngs: the random stream for dropout, in place of the module's own.
            sow_weights: whether to sow `attention_weights`, for `nnx.capture` to collect.

        Returns:
            [..., M, out_features], where M is the number of queries. There is one for each row of
            `p_query` if that is given, and otherwise one for each node of x.
        """
        inputs = read_inputs(self, self.kind, x, p, mask, p_query, bias, is_causal)
        check_features("x", inputs.x, self.in_features)
        check_features("p", inputs.p, self.position_features)
        dropout_rng = None
        if self.drops_weights(deterministic):
            stream = self.dropout_rngs if rngs is None else rngs.dropout
            if stream is None:
                raise ValueError("this module was built without dropout, so the call needs `rngs`")
            dropout_rng = stream()
        sow = functools.partial(self.sow, nnx.Intermediate, "attention_weights")

        output, cache = apply_attention(
            self,
            self.kind,
            self._dense(),
            inputs,
            dropout_rng,
            Cache(*(part[...] for part in self._cache())) if self.decode else None,
            sow if sow_weights else None,
        )
        if cache is not None:
            for variable, array in zip(self._cache(), cache, strict=True):
                variable.set_value(array)
        return output

    def init_cache(self, input_shape: tuple[int, ...], dtype: Dtype = jnp.float32) -> None:
        """Makes an empty cache for decoding.

        `input_shape` is the shape [..., N, d] of the whole input, with all N nodes that will be
        decoded.
        """
        features = value_features(self.num_heads, self.qkv_features, self.in_features)
        empty = Cache.empty(input_shape[:-1], self.num_heads, features, dtype)
        self.cached_value, self.cache_index = map(nnx.Cache, empty)

    def drops_weights(self, deterministic: bool | None) -> bool:
        """Says whether dropout is on in a call that passes this value of `deterministic`."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if self.dropout_rate > 0 and deterministic is None:
            raise ValueError(
                f"dropout_rate={self.dropout_rate} needs `deterministic`: give it to the module "
                "or the call, or call train() or eval()"
            )
        return self.dropout_rate > 0 and not deterministic

    def _cache(self) -> tuple[nnx.Cache, nnx.Cache]:
        if self.cached_value is None or self.cache_index is None:
            raise ValueError("there is no cache yet: `init_cache` makes one")
        return self.cached_value, self.cache_index


class PositionalAttention(Attention):
    """`posjax.PositionalAttention` in NNX: attention whose weights come from P alone.

    Args:
        in_features: width of x.
        position_features: width of P.
        num_heads: the number of attention heads.
        rngs: the random streams for the initial parameters and for dropout.
        out_features: the width of the output. By default it is that of x.
        qkv_features: the total width of the queries, keys and values over all heads, as in Flax.
            The default follows the paper: the values of all heads together are as wide as x, and
            each head's queries and keys are as wide as the array that they are computed from, which
            is P in positional attention.
        key_features: the width d_k of one head's queries and keys. If it is given, `qkv_features`
            sets only the width of the values.
        use_bias: whether the Dense layers have biases.
        dtype: the dtype of the computation and the output. By default it is that of x.
        param_dtype: the dtype of the parameters.
        precision: the precision of every matrix product.
        kernel_init: the initialiser of every matrix. The default is that of the Linen module.
        dropout_rate: the probability that an attention weight is dropped.
        decode: whether to decode autoregressively. Call `init_cache` first, and then pass only the
            new nodes to each call.
        deterministic: True turns dropout off. `train()` and `eval()` set it.
        broadcast_dropout: whether all examples and heads drop the same weights.
        out_kernel_init: the initialiser of the attention's output projection, in place of
            `kernel_init`.
        bias_init: the initialiser of every bias.
        out_bias_init: the initialiser of the output projection's bias, in place of `bias_init`.

    Example:
        >>> layer = PositionalAttention(16, 9, num_heads=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 9, 16)), jnp.eye(9), is_causal=True).shape
        (5, 9, 16)
    """

    kind = "positional"


class StandardAttention(Attention):
    kind = "standard"


class RotaryAttention(Attention):
    kind = "rope"


class HybridAttention(Attention):
    kind = "hybrid"


ATTENTION_TYPES: dict[str, type[Attention]] = {
    module.kind: module
    for module in (PositionalAttention, StandardAttention, RotaryAttention, HybridAttention)
}


class LearnedPositions(nnx.Module):
    """`posjax.LearnedPositions` in NNX: learned positional encodings P.

    Args:
        num_nodes: the number of rows in the table, one for each node.
        features: the number of columns in the table.
        rngs: the random stream for the initial table.
        param_dtype: the dtype of the table.
        embedding_init: the initialiser of the table. By default each row has about unit length.

    Example:
        >>> LearnedPositions(9, features=4, rngs=nnx.Rngs(0))().shape
        (9, 4)
    """

    def __init__(
        self,
        num_nodes: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        param_dtype: Dtype = float,
        embedding_init: Initializer | None = None,
    ) -> None:
        init = embedding_init or unit_rows(features)
        self.table = nnx.Param(init(rngs.params(), (num_nodes, features), param_dtype))

    def __call__(self) -> jax.Array:
        """Returns the table, [num_nodes, features]."""
        return self.table[...]
