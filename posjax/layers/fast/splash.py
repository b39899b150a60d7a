"""Long attention on a TPU through Splash Attention, the fused Pallas kernel that JAX ships.

The kernel computes a matrix of attention weights for each example, so it is used only if the
examples cannot share one matrix. It supports only first derivatives in reverse mode. Every other
derivative is taken from the tiled implementation (`tiled.py`), so that the layers work under the
same transformations on every backend.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike
from jax.flatten_util import ravel_pytree

from posjax.layers.masks import Rules
from posjax.types import Tree

_Attention: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, Rules], jax.Array]

# These constants restrict the kernel to the TPU generations, head widths and block sizes that JAX's
# own tests of the kernel cover.
_OLD_TPUS = "TPU v2", "TPU v3"
_LANES = 128  # The width of a TPU's vector registers. Each head's features are padded to it.
_BLOCK_SIDES, _LONGEST_BACKWARD_SIDE = (512, 256, _LANES), 256
# The most queries or keys. There is a limit because the kernel keeps a table of all its blocks in
# the TPU's scalar memory, which is small.
_MAX_LENGTH = 2**16


def can_use_splash(
    query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules, precision: PrecisionLike
) -> bool:
    """Says whether to use the kernel for this call.

    The kernel must support the arguments, and each example must need its own matrix of attention
    weights.
    """
    num_queries, num_keys = query.shape[-3], key.shape[-3]
    weights_batch = jnp.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    return (
        jax.default_backend() == "tpu"
        and not jax.local_devices()[0].device_kind.startswith(_OLD_TPUS)
        and math.prod(weights_batch) == math.prod(value.shape[:-3])
        and query.dtype == key.dtype == value.dtype in (jnp.float32, jnp.bfloat16)
        and max(key.shape[-1], value.shape[-1]) <= _LANES
        and max(num_queries, num_keys) <= _MAX_LENGTH
        and rules.bias is None
        and rules.dropout is None
        and (rules.mask is None or rules.mask.shape[-3:-1] == (1, 1))
        # The kernel's causal mask puts the first query at node 0, which is wrong in cached
        # decoding, where the queries come after the cached keys.
        and (num_queries == num_keys or not rules.is_causal)
        # The kernel has no setting for precision, and a TPU has no 64-bit types for its indices.
        and precision is None
        and jax.config.values["jax_default_matmul_precision"] is None
        and not jax.config.values["jax_enable_x64"]
        and _runs_on_one_device()
    )


def splash_attention(
    in_tiles: _Attention, query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules
) -> jax.Array:
    """Runs the kernel on a TPU, and `in_tiles`, the tiled implementation, on other platforms."""
    fused = functools.partial(_fused_attention, in_tiles)
    return jax.lax.platform_dependent(query, key, value, rules, tpu=fused, default=in_tiles)


def _runs_on_one_device() -> bool:
    """Says whether this code is certain to run without being partitioned across devices by XLA.

    That is required because XLA cannot partition a Pallas kernel.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count() == 1
    if set(mesh.manual_axes) != set(mesh.axis_names):
        return False
    # The kernel does not declare along which mesh axes its outputs vary, so it needs `check_vma` to
    # be off, as it is under `pmap`. To detect that setting, cast a constant to "varying": its type
    # stays the same only if the check is off.
    zero = jnp.zeros(())
    return jax.typeof(jax.lax.pcast(zero, mesh.axis_names, to="varying")) == jax.typeof(zero)


def _fused_attention(
    in_tiles: _Attention, query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules
) -> jax.Array:
    arrays = query, key, value
    kernel = functools.partial(_call_kernel, rules=rules)
    mixed, pull_back = jax.vjp(kernel, *jax.lax.stop_gradient(arrays))
    return _with_derivatives(in_tiles, mixed, pull_back, arrays, rules)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives(
    in_tiles: _Attention, mixed: jax.Array, pull_back: Tree, arrays: Tree, rules: Rules
) -> jax.Array:
    """Returns `mixed`, the kernel's output, with a custom derivative with respect to `arrays`.

    `arrays` holds the query, key and value, and `pull_back` is the kernel's VJP function.
    """
    return mixed


@_with_derivatives.defjvp
def _derivative(in_tiles: _Attention, primals: Tree, tangents: Tree) -> Tree:
    """A JVP that runs `in_tiles` in forward mode, and the kernel's VJP in reverse mode.

    JAX gets reverse mode by transposing the JVP, so this JVP needs a custom transpose.
    `custom_linear_solve` is JAX's public way to give a linear map one, and it differentiates only
    the linear system, never the solvers. So the output tangent J t, for the Jacobian J and the
    input tangent t, is written as the solution y of the triangular system x = t, y - J x = 0.
    """
    mixed, pull_back, arrays, rules = primals

    def attend(arrays: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return in_tiles(*arrays, rules)

    # `jax.checkpoint` delays the tiled computation until `push_forward` runs, so it costs nothing
    # if `push_forward` never does.
    _, push_forward = jax.linearize(jax.checkpoint(attend), arrays)

    # JAX can transpose the solve only if every array in the right-hand side `b` depends on the
    # tangents. The zeros do not, so they are concatenated with the tangents into one vector.
    sides, unravel = ravel_pytree((tangents[2], jnp.zeros_like(mixed)))

    def shear(vector: jax.Array, sign: int) -> jax.Array:
        x, y = unravel(vector)
        return ravel_pytree((x, y + sign * push_forward(x)))[0]

    def solve_transposed(_: Tree, vector: jax.Array) -> jax.Array:
        x, y = unravel(vector)
        return ravel_pytree((jax.tree.map(jnp.add, x, pull_back(y)), y))[0]

    solution = jax.lax.custom_linear_solve(
        matvec=lambda vector: shear(vector, -1),
        b=sides,
        solve=lambda _, vector: shear(vector, +1),
        transpose_solve=solve_transposed,
    )
    return _with_derivatives(in_tiles, *primals), unravel(solution)[1]


def _call_kernel(query: jax.Array, key: jax.Array, value: jax.Array, rules: Rules) -> jax.Array:
    """Pads the arrays to whole blocks, and calls the kernel on each example."""
    # It is imported here because that is slow, and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    *batch, num_keys, heads, features = value.shape
    num_queries = query.shape[-3]
    height, width = _block_side(num_queries), _block_side(num_keys)
    lengths = num_queries + -num_queries % height, num_keys + -num_keys % width

    if rules.mask is None:
        rules = rules.replace(mask=jnp.ones((1, 1, 1), bool))
    _, real_keys, attends, _ = rules.split_off_padding()
    real_keys = jnp.broadcast_to(real_keys[..., 0, 0, :], (*batch, num_keys)).reshape(-1, num_keys)

    def by_head(array: jax.Array, length: int) -> jax.Array:
        array = jnp.broadcast_to(array, (*batch, *array.shape[-3:])).reshape(-1, *array.shape[-3:])
        padding = (0, 0), (0, length - array.shape[1]), (0, 0), (0, _LANES - array.shape[3])
        return jnp.pad(array, padding).swapaxes(1, 2)

    # The kernel masks by segment ids: a query attends only to keys that have the same id. All
    # queries and all real keys get id 1, and the padded keys get id 0.
    segments = splash.SegmentIds(
        q=jnp.ones((len(real_keys), lengths[0]), jnp.int32),
        kv=jnp.pad(real_keys, [(0, 0), (0, lengths[1] - num_keys)]).astype(jnp.int32),
    )
    query = by_head(query / math.sqrt(query.shape[-1]), lengths[0])
    # For a query whose keys are all masked, the kernel returns the mean of the masked values. Zero
    # those values, so that the mean is finite.
    is_real = segments.kv[:, None, :, None] == 1
    key, value = (jnp.where(is_real, by_head(array, lengths[1]), 0) for array in (key, value))

    mask = (splash.CausalMask if rules.is_causal else splash.FullMask)(lengths)
    backward_height, backward_width = (min(s, _LONGEST_BACKWARD_SIDE) for s in (height, width))
    blocks = splash.BlockSizes(
        block_q=height,
        block_kv=width,
        block_q_dkv=backward_height,
        block_kv_dkv=backward_width,
        block_q_dq=backward_height,
        block_kv_dq=backward_width,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks
    )
    mixed = jax.vmap(kernel)(query, key, value, segments)[:, :, :num_queries, :features]
    mixed = mixed.swapaxes(1, 2).reshape(*batch, num_queries, heads, features)
    return jnp.where(jnp.broadcast_to(attends.swapaxes(-2, -3), mixed.shape), mixed, 0)


def _block_side(length: int) -> int:
    """Returns the largest block size that pads `length` by at most an eighth.

    If every size in `_BLOCK_SIDES` needs more padding than that, it returns the smallest.
    """
    return next((side for side in _BLOCK_SIDES if -length % side <= length / 8), _LANES)
