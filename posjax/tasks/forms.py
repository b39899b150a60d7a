"""What a task's examples look like. This is all that a model knows of a task."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError
from posjax.types import Array, Tree


class Query(NamedTuple):
    """What a predictor was given, as a plain batch."""

    inputs: Tree  # [count, ...]
    shape: tuple[int, ...]  # The batch dimensions that the caller had.
    lengths: Array = None


class Form(Protocol):
    def example(self) -> Tree:
        """A batch of one typical input."""

    def read(self, given: ArrayLike) -> Query:
        """Raises InputError, with the cause, for what no model of this form can take."""


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Numbers at each of n nodes.

    Attributes:
        variable_length: whether examples may be shorter than n.
        pad_with_max: whether filling a list up with its largest value changes no target.
    """

    n: int
    variable_length: bool = False
    pad_with_max: bool = False

    def example(self) -> np.ndarray:
        return np.random.default_rng(0).uniform(-2, 2, (1, self.n)).astype(np.float32)

    def read(self, given: ArrayLike) -> Query:
        return as_rows(finite_lists(given))


def as_rows(lists: Array) -> Query:
    shape = lists.shape[:-1]
    return Query(lists.reshape(int(np.prod(shape)), lists.shape[-1]), shape)


def finite_lists(values: ArrayLike) -> np.ndarray:
    """`values` as float32 [..., length], or an InputError that says why not."""
    try:
        given = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"values must be real numbers in lists of one length ({error})") from None
    if given.ndim == 0:
        raise InputError(f"expected a list of values, got the single number {given}")
    usable = np.abs(given) <= np.finfo(np.float32).max
    if not usable.all():
        raise InputError(f"values must be finite in float32, got {given[~usable][0]}")
    return given.astype(np.float32)
