"""Checking and converting the arguments of a layer's call.

Padded nodes may hold NaN or infinity. Such values are replaced by zero here, so that they cannot
reach the outputs or the gradients of the real nodes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype

from posjax.layers.dense import AttentionLike, AttentionSettings, DenseSettings, check_attention
from posjax.layers.masks import Rules, clear_padding
from posjax.layers.sharding import gather, replicate, spec_of, with_spec
from posjax.types import Array

_NOT_A_MASK = (
    "mask holds a negative or non-finite number, but must be True or 1 where a node may attend "
    "and False or 0 elsewhere; give an additive mask as `bias`"
)


class Inputs(NamedTuple):
    """The checked arguments of a call. `rules` holds its mask, bias and causality."""

    x: jax.Array  # [..., N, d]. When decoding, it holds only the new nodes.
    p: jax.Array  # [..., N, d_p]
    p_query: jax.Array | None  # [..., M, d_p]
    rules: Rules

    def pass_to(self, layer: Callable[..., jax.Array], **options: object) -> jax.Array:
        """Calls a block or an attention layer with these inputs, and any further keywords."""
        x, p, p_query, rules = self
        keywords = {"p_query": p_query, "bias": rules.bias, "is_causal": rules.is_causal}
        return layer(x, p, rules.mask, **keywords, **options)


def read_inputs(
    layer: AttentionSettings,
    attention: AttentionLike,
    x: Array,
    p: Array,
    mask: Array | None,
    p_query: Array | None,
    bias: Array | None,
    is_causal: bool,
    in_block: bool = False,
) -> Inputs:
    """Converts a call's arguments, and raises ValueError if they do not suit the layer.

    With `in_block`, there must be one query for each node, because a block concatenates the
    attention's output with x.
    """
    num_heads, decode = layer.num_heads, layer.decode
    check_attention(attention)
    reads_values = isinstance(attention, str) and attention != "positional"
    if reads_values and (decode or p_query is not None):
        raise ValueError(f"decoding and p_query need positional attention, not {attention!r}")
    if decode and p_query is not None:
        raise ValueError("p_query cannot be used in decoding: give such a layer decode=False")
    x, p = as_floats("x", x, layer.dtype or layer.param_dtype), as_floats("p", p)
    p_query = None if p_query is None else as_floats("p_query", p_query)
    batch = x.shape[:-2]
    fits = x.ndim >= 2 and p.ndim >= 2 and broadcasts_to(p.shape[:-2], batch)
    if not fits or (x.shape[-2] != p.shape[-2] and not (decode and 0 < x.shape[-2] < p.shape[-2])):
        raise ValueError(
            "expected x [..., N, d] and p [N, d_p] or [..., N, d_p] with the same N, "
            f"got {x.shape} and {p.shape}"
        )
    if p_query is not None and not (
        p_query.ndim >= 2
        and p_query.shape[-1] == p.shape[-1]
        and broadcasts_to(p_query.shape[:-2], batch)
    ):
        raise ValueError(
            f"expected p_query [M, {p.shape[-1]}] or [..., M, {p.shape[-1]}] for x {x.shape} and "
            f"p {p.shape}, got {p_query.shape}"
        )

    num_queries = (x if p_query is None else p_query).shape[-2]
    if in_block and num_queries != x.shape[-2]:
        raise ValueError(
            f"a block joins each node to what it reads, so p_query needs a row for each of the "
            f"{x.shape[-2]} nodes, got {num_queries}; pool with PositionalAttention itself"
        )
    rules = read_rules((*batch, num_heads, num_queries, p.shape[-2]), mask, bias, is_causal)
    real = rules.real_keys()
    if x.shape[-2] == p.shape[-2]:
        x = clear_padding(x, real)
    if p_query is not None:
        p_query = clear_padding(p_query, rules.real_queries())
    return Inputs(gather(x, 1), gather(clear_padding(p, real), 2), p_query, rules)


def check_attended(attended: Array, x: jax.Array) -> jax.Array:
    """Returns an attention layer's output, or raises ValueError unless it has the shape of x."""
    if getattr(attended, "shape", None) != x.shape:
        given = getattr(attended, "shape", type(attended).__name__)
        raise ValueError(f"a block's attention must return the shape of x, {x.shape}, got {given}")
    return jnp.asarray(attended)


def read_rules(shape: tuple[int, ...], mask: Array, bias: Array, is_causal: bool) -> Rules:
    """Checks a mask and a bias, and returns them as `Rules`.

    Both must broadcast to `shape`, the shape [..., H, M, N] of the attention weights.
    """
    poison = None
    if mask is not None:
        mask = as_array("mask", mask)
        if mask.dtype != bool:
            poison = refuse_or_poison((mask < 0) | (mask != mask) | (mask == np.inf), _NOT_A_MASK)
            mask = mask != 0
        mask = _broadcastable("mask", jnp.asarray(mask), shape)
    if bias is not None:
        bias = as_array("bias", bias)
        if bias.dtype == bool:
            raise ValueError("bias is added to the logits; give booleans as `mask`")
        bias = _broadcastable("bias", as_floats("bias", bias), shape)
    if poison is not None:
        # If the mask is invalid, unmask everything, so that the NaN in the bias reaches every
        # output. A fully masked row would give zeros instead.
        mask |= jnp.isnan(poison)
        bias = poison.reshape(1, 1, 1) if bias is None else bias + poison
    rows, columns = jnp.arange(shape[-2])[:, None], jnp.arange(shape[-1])[None]
    return Rules(rows, columns, mask, bias, is_causal=bool(is_causal))


def read_nodes(layer: DenseSettings, x: Array) -> jax.Array:
    """Converts and checks x, for a layer that takes no positional encodings."""
    x = as_floats("x", x, layer.dtype or layer.param_dtype)
    if x.ndim < 2 or x.shape[-2] < 1:
        raise ValueError(f"expected x [..., N, d] with at least one node, got {x.shape}")
    return x


def read_lengths(lengths: Array, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Converts the lengths of a padded batch into a mask of its real nodes, [..., N, 1].

    A length that is out of range raises ValueError, unless `lengths` is traced. For traced lengths,
    the second result is a scalar that the caller must add to its output: NaN if a length is out of
    range, and 0 if not (see `refuse_or_poison`). Otherwise the second result is None.
    """
    *batch, num_nodes, _ = x.shape
    lengths = as_array("lengths", lengths)
    if lengths.dtype.kind not in "iu" or not broadcasts_to(lengths.shape, tuple(batch)):
        raise ValueError(
            f"lengths must be integers of shape {tuple(batch)}, "
            f"got {lengths.dtype} of shape {lengths.shape}"
        )
    lengths = lengths.astype(int)
    poison = refuse_or_poison(
        (lengths < 0) | (lengths > num_nodes), f"lengths must lie between 0 and {num_nodes}"
    )
    indices, ends = jnp.broadcast_arrays(jnp.arange(num_nodes), replicate(lengths)[..., None])
    real = jnp.broadcast_to(indices < ends, x.shape[:-1])[..., None]
    return with_spec(real, (*spec_of(x)[:-1], None), like=x), poison


def as_array(name: str, given: Array) -> Array:
    """Converts real numbers or booleans to an array. `name` is used in error messages.

    The result is a JAX array if `given` contains one, and otherwise a NumPy array.
    """
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))
    try:
        array = jnp.asarray(given) if is_jax else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def as_floats(name: str, given: Array, dtype: Dtype = jnp.float32) -> jax.Array:
    """Converts `given` to a JAX array of floats.

    Floats keep their dtype, and integers and booleans are cast to `dtype`. NumPy's integers are
    cast before JAX sees them, because JAX would first truncate them to int32.
    """
    array = as_array(name, given)
    return jnp.asarray(array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(dtype))


def refuse_or_poison(is_bad: Array, message: str) -> jax.Array | None:
    """Raises ValueError for a bad input, or makes the result NaN if the input is traced.

    If `is_bad` is concrete, this raises ValueError when any element is true, and otherwise returns
    None. If it is traced, the compiled program cannot raise. So this returns a scalar, the
    "poison", for the caller to add to its result: NaN if the input is bad, and 0 if not.

    Compute `is_bad` with Python's operators and not with `jnp`. If the input is a NumPy array,
    `is_bad` then stays concrete even under `jit`, so the user gets an error.
    """
    if not isinstance(is_bad, bool):
        is_bad = is_bad.any()
    if isinstance(is_bad, jax.core.Tracer):
        return jnp.where(is_bad, jnp.nan, 0.0)
    if is_bad:
        raise ValueError(message)
    return None


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _broadcastable(name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Checks that a mask or a bias broadcasts to `shape` unambiguously.

    Returns the array with leading axes added if necessary, so that it has at least three.
    """
    if not broadcasts_to(array.shape, shape):
        raise ValueError(
            f"{name} {array.shape} does not broadcast to [..., heads, queries, N] = {shape}; "
            "one for each example is [batch, 1, queries, N], or [batch, 1, 1, N] for padding"
        )
    if 3 <= array.ndim < len(shape) and array.shape[-3] == shape[-4] > 1:
        batch = ", ".join(map(str, shape[:-3]))
        ones = ", ".join("1" for _ in shape[:-3])
        raise ValueError(
            f"{name} {array.shape} could be one for each example or one for each head, as there "
            f"are {shape[-3]} of both. Give it all {len(shape)} axes: [{batch}, 1, queries, N] "
            f"for each example, or [{ones}, {shape[-3]}, queries, N] for each head"
        )
    return jnp.expand_dims(array, range(3 - array.ndim))
