"""Writes a running quantile as pseudo-code, or as the source of a module that imports only JAX."""

from collections.abc import Callable
from fractions import Fraction

from posjax.algorithms.symbolic.expressions import Expression
from posjax.algorithms.tables.quantiles.positions import LINEAR, ROUNDINGS, QuantilePosition
from posjax.algorithms.tables.rules import (
    as_jax,
    as_pseudocode,
    constant_rule,
    number_test,
    number_text,
)
from posjax.tasks.lists.item_limits import ItemLimits

# The step's variables for row[k] and row[k - 1] before the new item is inserted. If successive rows
# are stacked as a table, these cells lie above the new cell and diagonally above it.
ABOVE, DIAGONAL = "own", "previous"
CELL_NAMES = {ABOVE: "row[k]", DIAGONAL: "row[k - 1]"}

_MODULE = '''\
"""A running quantile, learned by posjax. Call `run(x)`.

{summary}
"""

from fractions import Fraction
from math import ceil, floor

import jax
import jax.numpy as jnp


def cell({above}, {diagonal}, x):
    return {step}


def position(n):
    p = {line}
    return {rounded}


@jax.jit
def of_prefixes(x):
    """Returns the answer for each prefix of x [..., n]. A bad item gives NaN from there on."""
    x = jnp.where({is_item}, x.astype(jnp.result_type(x, float)), jnp.nan)
    positions = [position(n) for n in range(1, x.shape[-1] + 1)]
    lower, upper = (jnp.array([side(p) for p in positions], jnp.int32) for side in (floor, ceil))
    weight = jnp.broadcast_to(jnp.array([float(p % 1) for p in positions], x.dtype), x.shape)

    def insert(row, read):
        item, *places = read
        shifted = jnp.concatenate([jnp.full_like(row[..., :1], {before}), row[..., :-1]], axis=-1)
        row = jnp.full_like(row, cell(row, shifted, item[..., None]))
        return row, [jax.lax.dynamic_index_in_dim(row, at, -1, keepdims=False) for at in places]

    empty_row = jnp.full_like(x, {after})
    _, cells = jax.lax.scan(insert, empty_row, (jnp.moveaxis(x, -1, 0), lower, upper))
    low, high = (jnp.moveaxis(each, 0, -1) for each in cells)
    # Unlike low + weight * (high - low), this cannot overflow.
    return jnp.where(low == high, low, (1 - weight) * low + weight * high)


@jax.jit
def run(x, lengths=None):
    """Returns the answers for lists x [..., n]. Give their `lengths` if they are padded."""
    x = jnp.asarray(x)
    lengths = jnp.broadcast_to(x.shape[-1] if lengths is None else lengths, x.shape[:-1])[..., None]
    is_item = jnp.broadcast_to(jnp.arange(x.shape[-1]), x.shape) < lengths
    answers = of_prefixes(jnp.where(is_item, x, 0))
    return {answer}
'''
_AT_EACH_ITEM = "jnp.where(is_item, answers, 0)"
_AT_THE_LAST_ITEM = "jnp.take_along_axis(answers, lengths - 1, axis=-1)[..., 0]"


def pseudocode(
    step: Expression,
    ends: tuple[float, float],
    position: QuantilePosition,
    per_example: bool,
    limits: ItemLimits | None,
) -> str:
    before, after = map(number_text, ends)
    reading = [f"p = {_line(position, number_text)}"]
    if position.rounding != LINEAR:
        reading.append(f"p = {ROUNDINGS[position.rounding][0]}")
    between = "  # Between two cells, it interpolates." * (
        position.rounding in (LINEAR, "midpoint")
    )
    reading.append(f"{'return' if per_example else 'yield'} row[p]{between}")
    lines = [
        *([f"# It takes only {limits}."] if limits else []),
        f"row = []  # Before its first cell lies {before}, and after its last {after}.",
        "for n, x in enumerate(items, start=1):",
        f"    for all k < n at once: row[k] = {as_pseudocode(step, CELL_NAMES)}",
        *(line if per_example else f"    {line}" for line in reading),
    ]
    return "\n".join(lines)


def module_text(
    step: Expression,
    ends: tuple[float, float],
    position: QuantilePosition,
    per_example: bool,
    limits: ItemLimits | None,
) -> str:
    summary = pseudocode(step, ends, position, per_example, limits)
    before, after = (as_jax(constant_rule(end), {}) for end in ends)
    return _MODULE.format(
        summary="\n".join(f"    {line}" for line in summary.splitlines()),
        above=ABOVE,
        diagonal=DIAGONAL,
        step=as_jax(step, {}),
        line=_line(position, lambda number: f"Fraction({number.numerator}, {number.denominator})"),
        rounded=ROUNDINGS[position.rounding][0],
        before=before,
        after=after,
        is_item=number_test(limits),
        answer=_AT_THE_LAST_ITEM if per_example else _AT_EACH_ITEM,
    )


def _line(position: QuantilePosition, text: Callable[[Fraction], str]) -> str:
    line = f"{text(position.quantile)} * (n - 1)"
    if position.offset:
        line += f" {'+' if position.offset > 0 else '-'} {text(abs(position.offset))}"
    is_inside = not position.offset and 0 <= position.quantile <= 1
    return line if is_inside else f"min(max({line}, 0), n - 1)"
