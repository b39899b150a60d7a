"""One block, applied once for each bit of the index, so that no parameter depends on N."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.dense import linen_dense
from posjax.layers.looped.bitwise import (
    TABLE_INIT,
    Tables,
    check_nodes,
    dense_weights,
    table_shapes,
)
from posjax.layers.looped.looping import apply_looped, loop_steps, looped_layout, looped_penalties
from posjax.layers.weights import unboxed
from posjax.types import Array, Tree


class LoopedTransformer(nn.Module):
    """Dense, one residual block at each level 0, 1, ..., ceil(log2 N) - 1, Dense.

    P is the bits of the index, and attention is a learned product over them. At level l a node
    attends within its aligned group of 2^(l + 1) nodes, or to a scratch node that holds zero.
    One set of weights takes any N, in O(N log N) a level. Unless N is a power of two, x is
    padded with zeros.

    The block's MLP reads the heads alone, and each of its layers reads all that came before it,
    so a sum needs no ReLU and a maximum needs one.

    Args:
        features: width of the stream. Each head mixes all of it.
        out_features: outputs per node.
        num_heads: attention heads.
        mlp_features: the width of each hidden layer of the block's ReLU MLP, or of its only one.
        inner_loop: whether each level l is followed by levels l - 1 down to 0, as in a bitonic
            sorting network. Those steps have tables of their own.
        use_bias: without biases, f(c x) = c f(x) for every c > 0.
        dtype: of the products and the output; that of x by default.
        param_dtype: of the parameters.
        precision: of every product.
        kernel_init: for every matrix. By default the block starts near the identity.

    Example:
        >>> model = LoopedTransformer()
        >>> variables = model.init(jax.random.key(0), jnp.ones((5, 2, 1)))
        >>> jax.eval_shape(model.apply, variables, jnp.ones((5, 1000, 1))).shape
        (5, 1000, 1)
    """

    features: int = 6
    out_features: int = 1
    num_heads: int = 4
    mlp_features: int | Sequence[int] = (24, 24)
    inner_loop: bool = False
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(
        self, x: Array, every_level: bool = False, *, lengths: Array | None = None
    ) -> jax.Array:
        """Maps x [..., N, d] to [..., N, out_features].

        Args:
            x: the nodes.
            every_level: whether to give [..., levels + 1, N, out_features]. Its row l is what
                the model gives for each group of 2^l nodes, taken as an input by itself.
            lengths: integers [...]. Each example then gets what its first nodes would get
                alone, and zeros after them.
        """
        check_nodes(x)

        def scan(block: Callable[..., Tree], *args: Tree, unroll: int) -> Tree:
            return nn.scan(
                lambda _, *args: block(*args),
                variable_broadcast="params",
                split_rngs={"params": False},
                unroll=unroll,
            )(self, *args)

        shapes = table_shapes(self.num_heads, 1 + self.inner_loop)
        logits = {n: self.param(n, TABLE_INIT, shapes[n], self.param_dtype) for n in shapes}
        dense = linen_dense(self, looped_layout(self, x.shape[-1]))
        return apply_looped(self, dense, logits, scan, x, every_level, lengths)

    @nn.nowrap
    def steps(self, num_levels: int) -> np.ndarray:
        """[steps, 2]: each application's level, and 0 for the outer loop or 1 for the inner."""
        return loop_steps(num_levels, self.inner_loop)

    def attention_weights(self, num_levels: int) -> jax.Array:
        """For a picture: [steps, H, N + 1, N + 1] at N = 2^num_levels, the scratch node last."""
        tables = Tables.of(unboxed(self.variables["params"]), self.num_heads)
        return jnp.stack(
            [
                dense_weights(tables.of_loop(loop), level, 2**num_levels)
                for level, loop in self.steps(num_levels)
            ]
        )

    def penalties(self) -> tuple[jax.Array, jax.Array]:
        """Two things to keep small in training, if the model is to work on longer inputs.

        Returns:
            The attention's softness: 0 when every row of every table is one-hot.
            The sum of the squares of the weights into and out of the ReLUs.
        """
        return looped_penalties(self, unboxed(self.variables["params"]))
