"""One block, applied once for each bit of the index, so that no parameter depends on N."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, PrecisionLike

from posjax.layers.attention import stream_dtype
from posjax.layers.bitwise import Tables, attend_by_bits, dense_weights

# Any weight that strays is multiplied up by a long list. With this gain the softmaxes saturate.
_LOGIT_GAIN = 4.0
_MOST_UNROLLED = 10


class LoopedTransformer(nn.Module):
    """Dense, one residual block at each level 0, 1, ..., ceil(log2 N) - 1, Dense.

    P is the bits of the index, and attention is a learned product over them. At level l a node
    attends within its aligned group of 2^(l + 1) nodes, or to a scratch node that holds zero.
    One set of weights takes any N, in O(N log N) a level. Unless N is a power of two, x is
    padded with zeros.

    The block's MLP reads the heads alone, and each of its layers reads all that came before it,
    so a sum needs no ReLU and a maximum needs one.

    >>> model = LoopedTransformer()
    >>> variables = model.init(jax.random.key(0), jnp.ones((5, 16, 1)))
    >>> model.apply(variables, jnp.ones((5, 1000, 1))).shape
    (5, 1000, 1)

    Attributes:
        features: width of the stream. Each head mixes all of it.
        out_features: outputs per node.
        num_heads: attention heads.
        mlp_features: the width of each hidden layer of the block's ReLU MLP.
        inner_loop: whether each level l is followed by levels l - 1 down to 0, as in a bitonic
            sorting network. Those steps have tables of their own.
        use_bias: without biases, f(c x) = c f(x) for every c > 0.

    The other attributes are those of `PositionalAttention`.
    """

    features: int = 6
    out_features: int = 1
    num_heads: int = 4
    mlp_features: Sequence[int] = (24, 24)
    inner_loop: bool = False
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array, every_level: bool = False) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features].

        With `every_level`, the result is [..., levels + 1, N, out_features]. Its row l is what
        the model gives for each group of 2^l nodes, taken as an input by itself.
        """
        if x.ndim < 2 or x.shape[-2] < 1:
            raise ValueError(f"expected x [..., N, d] with at least one node, got {x.shape}")
        num_nodes = x.shape[-2]
        num_levels = (num_nodes - 1).bit_length()
        dense = functools.partial(
            nn.Dense,
            use_bias=self.use_bias,
            dtype=self.dtype or stream_dtype(x, self.param_dtype),
            param_dtype=self.param_dtype,
            precision=self.precision,
        )
        tables = Tables(self._table("at_level", 3), self._table("below", 2))

        def block(_: Any, stream: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            level, loop = step
            own_tables = jax.tree.map(lambda table: table[loop], tables)
            known = jnp.concatenate(
                list(attend_by_bits(own_tables, level, stream, self.precision)), axis=-1
            )
            for index, features in enumerate(self.mlp_features):
                hidden = nn.relu(dense(features, name=f"hidden_{index}")(known))
                known = jnp.concatenate([known, hidden], axis=-1)
            stream += dense(self.features, kernel_init=_UPDATE_INIT, name="out")(known)
            return stream, stream

        # Nodes come first, so that attention is a plain matrix product.
        nodes = jnp.moveaxis(x, -2, 0)
        padding = 2 ** max(num_levels, 1) - num_nodes  # The block is traced even if it never runs.
        nodes = jnp.pad(nodes, [(0, padding)] + [(0, 0)] * (x.ndim - 1))
        first = dense(self.features, name="encoder")(nodes)
        steps = self.steps(num_levels)
        last, streams = nn.scan(
            block,
            variable_broadcast="params",
            split_rngs={"params": False},
            unroll=max(1, len(steps)) if len(steps) <= _MOST_UNROLLED else 1,
        )(self, first, jnp.asarray(steps))
        decoder = dense(self.out_features, name="decoder")
        if not every_level:
            return jnp.moveaxis(decoder(last[:num_nodes]), 0, -2)
        level_ends = [len(self.steps(level + 1)) - 1 for level in range(num_levels)]
        by_level = jnp.stack([first, *(streams[step] for step in level_ends)])
        return jnp.moveaxis(decoder(by_level[:, :num_nodes]), (0, 1), (-3, -2))

    @nn.nowrap
    def steps(self, num_levels: int) -> np.ndarray:
        """[steps, 2]: each application's level, and 0 for the outer loop or 1 for the inner."""
        steps = [
            (level, level < outer)
            for outer in range(num_levels)
            for level in range(outer, -1 if self.inner_loop else outer - 1, -1)
        ]
        return np.array(steps, np.int32).reshape(-1, 2)

    def attention_weights(self, num_levels: int) -> jax.Array:
        """For a picture: [steps, H, N + 1, N + 1] at N = 2^num_levels, the scratch node last."""
        tables = self._stored_tables()
        return jnp.stack(
            [
                dense_weights(Tables(*(table[loop] for table in tables)), level, 2**num_levels)
                for level, loop in self.steps(num_levels)
            ]
        )

    def penalties(self) -> tuple[jax.Array, jax.Array]:
        """Two things to keep small in training, if the model is to work on longer inputs.

        Returns:
            The attention's softness: 0 when every row of every table is one-hot.
            The sum of the squares of the weights into and out of the ReLUs.
        """
        params = self.variables["params"]
        softness = sum(1 - (table**2).sum(axis=-1).mean() for table in self._stored_tables())
        kernels = [params[f"hidden_{index}"]["kernel"] for index in range(len(self.mlp_features))]
        kernels.append(params["out"]["kernel"][self.num_heads * self.features :])
        return jnp.asarray(softness), jnp.asarray(sum((kernel**2).sum() for kernel in kernels))

    def _stored_tables(self) -> Tables:
        return Tables(*(self._softmax(self.variables["params"][name]) for name in Tables._fields))

    def _table(self, name: str, columns: int) -> jax.Array:
        # Kept as a vector: optimisers then leave its entries unmixed and undecayed.
        size = (1 + self.inner_loop) * self.num_heads * 2 * columns
        init = nn.initializers.normal(1 / _LOGIT_GAIN)
        return self._softmax(self.param(name, init, (size,), self.param_dtype))

    def _softmax(self, logits: jax.Array) -> jax.Array:
        logits = logits.reshape(1 + self.inner_loop, self.num_heads, 2, -1)
        return jax.nn.softmax(_LOGIT_GAIN * logits.astype(jnp.promote_types(logits.dtype, "f4")))


# Small, so that the block starts near the identity.
_UPDATE_INIT = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")
