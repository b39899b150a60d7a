"""Helpers for running a table's generated code on concrete (not traced) inputs.

Inputs are padded to one of a few standard shapes, so that many calls share one compilation.
"""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from posjax.tasks.functions import on_the_cpu

_CELLS_WORTH_A_COMPILE = 2**25
_SHORTEST = 64


@contextlib.contextmanager
def concretely(in_float64: bool) -> Iterator[None]:
    """A context in which JAX computes on concrete inputs eagerly, even inside a caller's `jit`.

    Work in float64 stays on the CPU, as a TPU only emulates that type.
    """
    device = on_the_cpu() if in_float64 else contextlib.nullcontext()
    with device, jax.enable_x64(in_float64), jax.core.eval_context():
        yield


def size_class(lengths: np.ndarray) -> np.ndarray:
    """Rounds lengths up to a power of four, and to at least `_SHORTEST`."""
    return _power_of_four(np.maximum(lengths, _SHORTEST))


def is_little_work(*sizes: float) -> bool:
    return bool(np.prod(sizes, dtype=float) <= _CELLS_WORTH_A_COMPILE)


def padded_shape(count: int, rows: int, columns: int) -> Sequence[int]:
    """Returns the shape to which a batch of `count` tables of rows x columns cells is padded.

    For a small batch, compiling costs more than the padding does, so each size is rounded up to a
    power of four. For a large batch, each size grows by less than 7%.
    """
    coarse = [int(_power_of_four(np.array(count))), *size_class(np.array([rows, columns])).tolist()]
    if is_little_work(*coarse):
        return coarse
    units = (
        (int(size), 2 ** max(int(size).bit_length() - 5, 0)) for size in (count, rows, columns)
    )
    return [-(-size // unit) * unit for size, unit in units]


def resized(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Cuts an array down to these sizes, or pads it with zeros."""
    kept = array[tuple(slice(size) for size in sizes)]
    return np.pad(kept, [(0, size - has) for size, has in zip(sizes, kept.shape, strict=True)])


def in_batches_of(most: int, rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // most)) if len(rows) else []


def _power_of_four(sizes: np.ndarray) -> np.ndarray:
    return 4 ** np.ceil(np.log2(sizes, dtype=float) / 2).astype(np.int64)
