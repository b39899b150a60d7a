"""The base classes of the algorithms that `extract` returns."""

import abc
import dataclasses
import functools
import types
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from posjax.algorithms.symbolic.fold import Fold, checked_lists
from posjax.errors import InputError
from posjax.protocols.domains import Domain, as_fractions, domain_of
from posjax.protocols.protocol import Protocol
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.numbers import padded_batch, real_numbers, zero_past
from posjax.types import Array, Tree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

X, STATE, PARTNER = "x", "state", "partner"
BLOCKS = "Cut the list into blocks, and each block in half."


class Algorithm(abc.ABC):
    """An algorithm from `extract`, which prints as pseudo-code and can be called on JAX arrays."""

    @abc.abstractmethod
    def __call__(self, values: Array) -> Array:
        """Computes the outputs for one input of any size, or for a batch.

        If the input is a JAX array, traced or not, it is passed to the generated code
        (`module.run`), which computes in the array's float type. Any other input is validated
        first, and the result is a NumPy array.
        """

    def source(self) -> str:
        """Returns the source of a JAX-only module whose function `run` computes this algorithm."""
        raise InputError("this kind of algorithm cannot be written as a module")

    @functools.cached_property
    def module(self) -> types.ModuleType:
        """The Python module that results from executing `source()`."""
        return executed(self.source())

    def scan(
        self, x: Array, state: Tree = None, parallel: bool | None = None, lengths: Array = None
    ) -> tuple[jax.Array, Tree]:
        """Processes the next chunk of a list, and returns the answers and the new state.

        Only an algorithm that carries a state along the list supports this method. See `Scan.scan`
        in `scans/base.py` for the arguments.
        """
        raise InputError("this algorithm carries no state along a list; call it on whole inputs")

    def protocol(self, n: int) -> Protocol:
        """Returns the algorithm as a parallel `Protocol` for inputs of size n.

        The default raises InputError, as not every family can be written as a protocol.
        """
        raise InputError("this kind of algorithm cannot be written as a protocol")

    def diagram(self, task_name: str) -> "Figure | None":
        """Draws which nodes read which, or returns None if the family has no such diagram."""
        return None

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def __getstate__(self) -> dict[str, Any]:
        """Omits cached properties, such as `module`, which cannot be pickled."""
        cached = functools.cached_property
        owner = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(owner, k, 0), cached)}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ListAlgorithm(Algorithm):
    """An algorithm on lists of any length.

    Attributes:
        per_example: whether there is one answer for the whole list, which is the last node's
            output.
        limits: bounds on the item values that the algorithm accepts, or None if it accepts any
            value. An algorithm has such bounds if it is known to be wrong on values outside them.
    """

    per_example: bool
    limits: ItemLimits | None = dataclasses.field(default=None, kw_only=True)

    @property
    def num_symbols(self) -> int | None:
        return None

    @property
    def in_features(self) -> int | None:
        return None

    @property
    def fold(self) -> Fold | None:
        """The algorithm as a `Fold`, a loop along the list, or None if it is not such a loop.

        The prover uses the fold to prove the algorithm for lists of every length.
        """
        return None

    def __call__(self, values: Array, lengths: Array = None) -> Array:
        """Computes the answers for one list, a batch, or a Python list of lists of any lengths.

        For a padded batch, `lengths` gives each list's true length. The answers at padded positions
        are 0.
        """
        on_device, is_ragged = is_on_device((values, lengths)), False
        if lengths is None and isinstance(values, list | tuple):
            values, lengths = padded_batch(values, "values")
            is_ragged = lengths is not None
        if on_device:
            answers = self.module.run(*self.checked(values, lengths))
        elif lengths is None:
            x = checked_lists(values, self.num_symbols, self.in_features)
            answers = self._on_host(self._within_limits(x, None))
        else:
            answers = self._by_length(*self.checked(values, lengths))
        if is_ragged and not self.per_example:
            return [row[:length] for row, length in zip(answers, lengths, strict=True)]
        return answers

    def checked(self, values: Array, lengths: Array, shortest: int = 1) -> tuple[Array, Array]:
        """Validates the values and lengths, and returns them as arrays.

        For JAX arrays, which may be traced, only the shapes are checked.
        """
        x = values if isinstance(values, jax.Array) else real_numbers(values)
        features = (self.in_features,) if self.in_features else ()
        axis = x.ndim - len(features) - 1
        if axis < 0 or x.shape[axis + 1 :] != features or x.shape[axis] == 0:
            wanted = ", ".join(map(str, ("...", "n", *features)))
            raise InputError(f"expected shape [{wanted}] with at least one value, got {x.shape}")
        if np.issubdtype(x.dtype, np.complexfloating):
            raise InputError(f"values must be real numbers, got {x.dtype}")
        if lengths is not None:
            if (lengths := real_numbers(lengths, "lengths")).shape != x.shape[:axis]:
                raise InputError(f"got lengths {lengths.shape} for a batch {x.shape[:axis]}")
            x, lengths = zero_past(x, lengths, "values", shortest)
        if isinstance(x, np.ndarray):
            checked_lists(x, self.num_symbols, self.in_features)
        return self._within_limits(x, lengths), lengths

    def _within_limits(self, x: Array, lengths: Array) -> Array:
        if self.limits is None:
            return x
        rows = x.reshape(-1, *x.shape[-2 if self.in_features else -1 :])
        flat_lengths = None if lengths is None else lengths.ravel()
        return self.limits.enforced(rows, flat_lengths).reshape(x.shape)

    def _on_host(self, x: np.ndarray) -> np.ndarray:
        """Computes the answers in NumPy, for validated lists that all have the same length.

        The items may be floats or exact fractions.
        """
        x = x if x.dtype.kind in "fO" else x.astype(float)
        return self.answer(self.outputs(x, domain_of(x)))

    def _by_length(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        rows, flat = x.reshape(-1, *x.shape[lengths.ndim :]), lengths.ravel()
        parts = {n: self._on_host(rows[flat == n, :n]) for n in np.unique(flat)}
        nodes = () if self.per_example else rows.shape[1:2]
        shape = *nodes, *parts[flat[0]].shape[1 + len(nodes) :]
        answers = np.zeros((len(rows), *shape), np.result_type(*parts.values()))
        for n, part in parts.items():
            answers[flat == n, *[slice(n)] * len(nodes)] = part
        return answers.reshape(*lengths.shape, *shape)

    @abc.abstractmethod
    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        """Computes every node's output with the arithmetic of `domain`.

        A `Domain` supplies the operations of one number type, such as floats, exact fractions or Z3
        terms.
        """

    def exactly(self, x: np.ndarray) -> np.ndarray:
        """Computes the answer with no rounding."""
        return self(as_fractions(x))

    def answer(self, outputs: np.ndarray, are_vectors: bool = False) -> np.ndarray:
        if not self.per_example:
            return outputs
        return outputs[..., -1, :] if are_vectors else outputs[..., -1]


def is_on_device(values: Tree) -> bool:
    """Returns whether an input is a JAX array or contains one. Tracers count as JAX arrays."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))


# The cache gives algorithms with the same source one module, so they share its compiled programs.
@functools.lru_cache(maxsize=64)
def executed(source: str) -> types.ModuleType:
    module = types.ModuleType("algorithm")
    exec(compile(source, "<algorithm.source()>", "exec"), vars(module))
    return module
