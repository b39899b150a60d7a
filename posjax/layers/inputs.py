"""The arguments of a call, checked and with their padding made harmless."""

from typing import NamedTuple, Protocol

import jax

from posjax.layers.masks import Rules, broadcasts_to, clear_padding, read_rules
from posjax.layers.sharding import gather
from posjax.types import Array, Values

KINDS = ("positional", "standard", "rope", "hybrid")


class _Reader(Protocol):
    num_heads: int
    decode: bool


class Inputs(NamedTuple):
    x: jax.Array  # [..., N, d], or [..., 1, d] in a step of decoding.
    p: jax.Array  # [..., N, d_p]
    p_query: jax.Array | None  # [..., M, d_p]
    rules: Rules

    def as_arguments(self) -> Values:
        """For the call of a module inside."""
        x, p, p_query, rules = self
        ruled = {"mask": rules.mask, "bias": rules.bias, "is_causal": rules.is_causal}
        return {"x": x, "p": p, "p_query": p_query, **ruled}


def read_inputs(
    layer: _Reader,
    kind: str,
    x: Array,
    p: Array,
    mask: Array | None,
    p_query: Array | None,
    bias: Array | None,
    is_causal: bool,
) -> Inputs:
    """Raises ValueError unless the arguments agree with each other and suit the layer."""
    num_heads, decode = layer.num_heads, layer.decode
    check_kind(kind)
    if kind != "positional" and (decode or p_query is not None):
        raise ValueError(f"decoding and p_query need positional attention, not {kind!r}")
    if decode and p_query is not None:
        raise ValueError("p_query cannot be used in decoding: give such a layer decode=False")
    batch = x.shape[:-2]
    fits = x.ndim >= 2 and p.ndim >= 2 and broadcasts_to(p.shape[:-2], batch)
    if not fits or (x.shape[-2] != p.shape[-2] and not (decode and x.shape[-2] == 1)):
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
    rules = read_rules((*batch, num_heads, num_queries, p.shape[-2]), mask, bias, is_causal)
    real = rules.real_keys()
    if x.shape[-2] == p.shape[-2]:
        x = clear_padding(x, real)
    if p_query is not None:
        p_query = clear_padding(p_query, rules.real_queries())
    return Inputs(gather(x, 1), gather(clear_padding(p, real), 2), p_query, rules)


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"attention={kind!r} must be one of {', '.join(KINDS)}")
