"""Two ways to fill a table in JAX. Both keep only a row or two of it.

This file's code is copied into every generated module, so it must import nothing from posjax.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Cell = tuple[jax.Array, ...]  # An array for each register.
# On a CPU, a batch this large fills the SIMD lanes by itself, so it is filled row by row, which
# wastes no work.
LARGE_BATCH = 256


class CellRules(NamedTuple):
    corner: Callable[..., Any]  # ()
    first_column: Callable[..., Any]  # (above, a)
    first_row: Callable[..., Any]  # (left, b)
    inner: Callable[..., Any]  # (above, left, diagonal, a, b)

    def transposed(self) -> "CellRules":
        def inner(above: Cell, left: Cell, diagonal: Cell, a: jax.Array, b: jax.Array) -> Cell:
            return self.inner(left, above, diagonal, b, a)

        return CellRules(self.corner, self.first_row, self.first_column, inner)


def batch_last(items: jax.Array, length: Any, batch: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Returns the items [size, count] with their padding set to 0, and the lengths [count]."""
    size = items.shape[-1]
    length = jnp.broadcast_to(size if length is None else length, batch).ravel()
    items = jnp.broadcast_to(items, (*batch, size)).reshape(len(length), size).T
    items = jnp.where(jnp.arange(size)[:, None] < length[None], items, jnp.zeros_like(items))
    length = jnp.where(length > size, -1, length)
    return items if size else jnp.zeros((1, len(length)), items.dtype), length


def is_sequence(is_item: jax.Array, length: jax.Array) -> jax.Array:
    """Whether each sequence has a valid length, and only valid items before its padding."""
    is_padding = jnp.arange(len(is_item))[:, None] >= length[None]
    return (is_item | is_padding).all(axis=0) & (length >= 0)


def last_cell(
    rules: CellRules,
    a: jax.Array,
    b: jax.Array,
    a_length: jax.Array,
    b_length: jax.Array,
    dtype: Any,
    parallel: bool | None,
) -> Cell:
    """Returns cell (a_length, b_length) of each table, for sides from `batch_last`."""
    if len(a) > len(b):  # An anti-diagonal is as long as a, so make a the shorter side.
        return last_cell(rules.transposed(), b, a, b_length, a_length, dtype, parallel)
    if parallel is None:
        parallel = jax.default_backend() != "cpu" or len(a_length) < LARGE_BATCH
    corner = tuple(jnp.full(len(a_length), value, dtype) for value in rules.corner())
    column, row = _border(rules.first_column, corner, a), _border(rules.first_row, corner, b)
    sweep = _by_antidiagonals if parallel else _by_rows
    inner = sweep(rules.inner, column, row, (a, b), (a_length, b_length))
    return tuple(
        jnp.where(
            a_length == 0, _at(top, b_length), jnp.where(b_length == 0, _at(side, a_length), end)
        )
        for side, top, end in zip(column, row, inner, strict=True)
    )


def _border(rule: Callable[..., Any], corner: Cell, items: jax.Array) -> Cell:
    def step(previous: Cell, item: jax.Array) -> tuple[Cell, Cell]:
        cell = _like(previous, rule(previous, item))
        return cell, cell

    _, cells = lax.scan(step, corner, items)
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), corner, cells)


def _by_rows(rule: Callable[..., Any], column: Cell, row: Cell, sides: Any, lengths: Any) -> Cell:
    """Moves along a strip of rows, in all tables at once. Only the strip's last row is stored."""
    (a, b), (a_length, b_length) = sides, lengths
    height = 8 if len(row) < 3 else 2  # With more registers, a tall strip runs slower.

    def in_strips(values: jax.Array) -> jax.Array:
        padded = jnp.pad(values, ((0, -len(values) % height), (0, 0)))
        return padded.reshape(len(padded) // height, height, len(a_length))

    def next_strip(previous: Cell, strip: Any) -> tuple[Cell, None]:
        rows = [jax.tree.map(operator.itemgetter(at), strip) for at in range(height)]

        def next_column(lefts: list[Cell], read: tuple[Cell, jax.Array]) -> tuple[list[Cell], Cell]:
            cells, b_item = [read[0]], read[1]
            for (*_, a_item, is_real), diagonal, left in zip(rows, lefts, lefts[1:], strict=False):
                cell = _like(left, rule(cells[-1], left, diagonal, a_item, b_item))
                # A padding row copies the row above, so that the last real row reaches the end.
                cells.append(_where(is_real, cell, cells[-1]))
            return cells, cells[-1]

        first_column = [rows[0][0], *(left for _, left, *_ in rows)]
        return lax.scan(next_column, first_column, (previous, b))[1], None

    is_real = jnp.arange(len(a))[:, None] < a_length[None]
    strips = jax.tree.map(in_strips, (_sliced(column, 0, -1), _sliced(column, 1, None), a, is_real))
    last_row, _ = lax.scan(next_strip, _sliced(row, 1, None), strips)
    return tuple(_at(values, b_length - 1) for values in last_row)


def _by_antidiagonals(
    rule: Callable[..., Any], column: Cell, row: Cell, sides: Any, lengths: Any
) -> Cell:
    """Takes m + n - 1 steps, in which each row runs one cell behind the row above it."""
    (a, b), (a_length, b_length) = sides, lengths
    m, n = len(a), len(b)
    reversed_b = jnp.pad(b[::-1], ((m, m), (0, 0)))

    def step(carried: tuple[Cell, Cell], read: tuple[jax.Array, Cell]) -> Any:
        (left, diagonal), (time, top) = carried, read
        above = jax.tree.map(
            lambda first, rest: jnp.concatenate([first[None], rest[:-1]]), top, left
        )
        b_items = lax.dynamic_slice_in_dim(reversed_b, m + n - 1 - time, m)
        place = time - jnp.arange(m, dtype=time.dtype)[:, None]
        # A row waits in its first column until its turn, and then stays in its last.
        is_active = (place >= 0) & (place < b_length[None])
        cells = _like(left, rule(above, left, diagonal, a, b_items))
        return (_where(is_active, cells, left), above), None

    tops = tuple(jnp.pad(values[1:], ((0, m - 1), (0, 0))) for values in row)
    start = _sliced(column, 1, None), _sliced(column, 0, -1)
    (last_column, _), _ = lax.scan(step, start, (jnp.arange(m + n - 1, dtype=jnp.int32), tops))
    return tuple(_at(values, a_length - 1) for values in last_column)


def _where(condition: jax.Array, then: Cell, otherwise: Cell) -> Cell:
    return tuple(jnp.where(condition, *both) for both in zip(then, otherwise, strict=True))


def _like(cell: Cell, values: Any) -> Cell:
    """A rule may give a plain number, which must take the shape and the type of its register."""
    return tuple(jnp.full_like(old, new) for old, new in zip(cell, values, strict=True))


def _sliced(cells: Cell, start: int, stop: int | None) -> Cell:
    return tuple(values[start:stop] for values in cells)


def _at(values: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, places[None], axis=0, mode="clip")[0]
