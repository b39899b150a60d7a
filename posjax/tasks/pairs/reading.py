"""Reading a user's pairs of sequences: strings, lists, arrays, and ragged or padded batches."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.numbers import finite_lists, is_sequence, is_traced, real_numbers
from posjax.tasks.specs import Query, as_ids
from posjax.types import Array

LONGEST_SEQUENCE = 100_000


class SequencePairs(NamedTuple):
    """A batch of pairs (a, b). Every `a` is padded with zeros to length m, and every `b` to n."""

    a: Array  # [count, m]
    b: Array  # [count, n]
    a_length: Array  # [count] int32, from 0 to m.
    b_length: Array

    @classmethod
    def unpadded(cls, a: np.ndarray, b: np.ndarray) -> "SequencePairs":
        return cls(a, b, *(np.full(len(side), side.shape[1], np.int32) for side in (a, b)))

    @classmethod
    def cut(cls, a: Array, b: Array, a_length: Array, b_length: Array) -> "SequencePairs":
        """Returns the pairs with `a` and `b` truncated to these lengths, by zeroing the rest."""
        sides = _zero_padding(a, a_length), _zero_padding(b, b_length)
        return cls(*sides, a_length.astype(np.int32), b_length.astype(np.int32))

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.a[index, : self.a_length[index]], self.b[index, : self.b_length[index]]


class Alphabet(NamedTuple):
    """What the items of a sequence may be.

    Attributes:
        size: the number of symbols, or None if the items are real numbers.
        is_open: whether the model only compares items for equality. It then accepts any symbols,
            including text, and not only those that it was trained on.
        limits: the range of numbers to accept, if the model is right only within it.
    """

    size: int | None
    is_open: bool = False
    limits: ItemLimits | None = None


class _Sequences(NamedTuple):
    items: Array  # [..., length]
    lengths: Array  # [...]
    is_text: bool


def read_sequence_pairs(a: Any, b: Any, lengths: Any, alphabet: Alphabet) -> Query:
    """Converts a user's sequences `a` and `b` to a `Query` whose inputs are `SequencePairs`.

    The batch axes of `a` and `b` broadcast against each other. Items are checked against
    `alphabet`, unless they are JAX tracers.
    """
    if lengths is None:
        lengths = None, None
    if not (isinstance(lengths, tuple) and len(lengths) == 2):
        raise InputError("lengths must be a tuple of two: the lengths of a, and those of b")
    first, second = _read_side(a, lengths[0], "a"), _read_side(b, lengths[1], "b")
    if (first.is_text or second.is_text) and not alphabet.is_open:
        wanted = f"whole numbers from 0 to {alphabet.size - 1}" if alphabet.size else "numbers"
        raise InputError(f"got text, but this model does not treat all items alike; give {wanted}")
    if first.is_text != second.is_text and first.items.size and second.items.size:
        raise InputError("one of a and b is text, and the other is numbers; give both in one way")
    try:
        shape = np.broadcast_shapes(first.lengths.shape, second.lengths.shape)
    except ValueError:
        raise InputError(
            f"a is a batch of shape {first.lengths.shape}, and b of shape {second.lengths.shape}"
        ) from None

    def as_rows(array: Array, *trailing: int) -> Array:
        xp = jnp if is_traced(array) else np
        return xp.broadcast_to(array, (*shape, *trailing)).reshape(math.prod(shape), *trailing)

    sides = _checked_items(first.items, second.items, alphabet)
    a, b = (as_rows(items, items.shape[-1]) for items in sides)
    pairs = SequencePairs(a, b, as_rows(first.lengths), as_rows(second.lengths))
    if alphabet.limits and not is_traced(pairs):
        alphabet.limits.enforced(a, pairs.a_length)
        alphabet.limits.enforced(b, pairs.b_length)
    return Query(pairs, shape)


def check_sequence_length(length: int, most: int = LONGEST_SEQUENCE, hint: str = "") -> None:
    if not 0 <= length <= most:
        raise InputError(f"got a sequence of {length:,} items, and the limit is {most:,}{hint}")


def _read_side(given: Any, lengths: Any, name: str) -> _Sequences:
    side = _unpadded_side(given, name)
    if lengths is None:
        return side
    lengths, batch = real_numbers(lengths, f"the lengths of {name}"), side.lengths.shape
    if lengths.shape != batch:
        raise InputError(f"got lengths of shape {lengths.shape} for {name}, a batch of {batch}")
    is_valid = (lengths >= 0) & (lengths <= side.lengths) & (lengths % 1 == 0)
    # A compiled program cannot raise an error. So replace an invalid length with -1, which makes
    # the answer NaN.
    if is_traced(lengths):
        lengths = jnp.where(is_valid, lengths, -1)
    elif not is_valid.all():
        raise InputError(
            f"the lengths of {name} must be whole numbers from 0 to the sequence's own, "
            f"got {lengths[~is_valid][0]}"
        )
    return _Sequences(_zero_padding(side.items, lengths), lengths.astype(np.int32), side.is_text)


def _unpadded_side(given: Any, name: str) -> _Sequences:
    if isinstance(given, str | bytes):
        check_sequence_length(len(given))
        codes = np.fromiter(map(ord, given) if isinstance(given, str) else given, np.int32)
        return _Sequences(codes, np.array(len(codes), np.int32), is_text=True)
    if hasattr(given, "__array__") and not is_traced(given):
        array = np.asanyarray(given)
        given = array.tolist() if array.dtype.kind in "OSUT" and array.ndim else array
    if isinstance(given, list | tuple) and given and all(map(_holds_items, given)):
        return _stacked([_unpadded_side(row, name) for row in given], name)
    items = real_numbers(given, name)
    if not items.ndim:
        raise InputError(f"{name} must be a sequence, got the single number {items}")
    check_sequence_length(items.shape[-1])
    return _Sequences(items, np.full(items.shape[:-1], items.shape[-1], np.int32), is_text=False)


def _holds_items(row: object) -> bool:
    return isinstance(row, str | bytes) or is_sequence(row)


def _stacked(rows: list[_Sequences], name: str) -> _Sequences:
    """Pads sequences, or batches of them, to one length."""
    filled = [row for row in rows if row.items.size] or rows
    if len({row.is_text for row in filled}) > 1 or len({row.lengths.shape for row in rows}) > 1:
        raise InputError(f"the sequences of {name} must all be text, or all numbers at one depth")
    xp = jnp if is_traced([row.items for row in rows]) else np
    longest = max(row.items.shape[-1] for row in rows)
    # Ignore empty lists, whose dtype is arbitrary.
    dtype = xp.result_type(*{row.items.dtype for row in filled})

    def padded(items: Array) -> Array:
        room = xp.zeros((*items.shape[:-1], longest - items.shape[-1]), dtype)
        return xp.concatenate([items.astype(dtype), room], axis=-1)

    items = xp.stack([padded(row.items) for row in rows])
    return _Sequences(items, np.stack([row.lengths for row in rows]), filled[0].is_text)


def _zero_padding(items: Array, lengths: Array) -> Array:
    xp = jnp if is_traced((items, lengths)) else np
    places = np.arange(items.shape[-1]).reshape((1,) * lengths.ndim + (-1,))
    return xp.where(places < lengths[..., None], items, items.dtype.type(0))


def _checked_items(a: Array, b: Array, alphabet: Alphabet) -> tuple[Array, Array]:
    if is_traced((a, b)):
        return a, b
    if not alphabet.size:
        return finite_lists(a, rounded=False), finite_lists(b, rounded=False)
    if not alphabet.is_open:
        return as_ids(a, alphabet.size), as_ids(b, alphabet.size)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise InputError("a symbol must not be NaN or infinite")
    if all(side.dtype.kind in "biu" and (side.astype(np.int32) == side).all() for side in (a, b)):
        return a.astype(np.int32), b.astype(np.int32)
    # Casting these symbols to int32 could make different ones equal. The model only compares
    # symbols for equality, so renumber them from 0 instead.
    both = [side.ravel() if a.dtype == b.dtype else side.ravel().astype(object) for side in (a, b)]
    ids = np.unique(np.concatenate(both), return_inverse=True)[1].astype(np.int32)
    return ids[: a.size].reshape(a.shape), ids[a.size :].reshape(b.shape)
