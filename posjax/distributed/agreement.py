"""Exchanging small messages between hosts, and checking that all are set up for the same run.

Without this check, hosts with different settings or data would raise no error. Their gradients
would simply be averaged, and the result would be silently wrong.
"""

import io
import json
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.errors import InputError
from posjax.types import Json

_Jsonable = TypeVar("_Jsonable")
# The most bytes that one all-gather or broadcast may put on a device. Longer messages go in chunks.
_MAX_DEVICE_BYTES = 2**26


def from_all(value: _Jsonable) -> list[_Jsonable]:
    """All-gathers a JSON-serialisable value. Returns every host's value, by process index."""
    if jax.process_count() == 1:
        return [value]
    if not jax.distributed.is_initialized():  # Orbax needs the distributed runtime too.
        raise InputError(
            f"this TPU slice has joined {jax.process_count()} hosts; "
            "call jax.distributed.initialize() on each, before JAX is first used"
        )
    return [json.loads(text) for text in bytes_from_all(json.dumps(value).encode())]


def bytes_from_all(message: bytes) -> list[bytes]:
    """All-gathers byte strings, which may have different lengths on different hosts."""

    def gathered(chunk: bytes) -> np.ndarray:
        # Copy the result. On a CPU it is a view of the device's buffer, and would keep that buffer
        # from being freed.
        return multihost_utils.process_allgather(np.frombuffer(chunk, np.uint8)).copy()

    sizes = [int.from_bytes(row) for row in gathered(len(message).to_bytes(8))]
    chunk_size = _chunk_size(max(sizes), copies=len(sizes) + 1)
    received = [io.BytesIO() for _ in sizes]
    for at in range(0, max(sizes), chunk_size):
        chunks = gathered(message[at : at + chunk_size].ljust(chunk_size))
        for buffer, chunk, size in zip(received, chunks, sizes, strict=True):
            buffer.write(chunk[: max(0, size - at)].tobytes())
    return [buffer.getvalue() for buffer in received]


def bytes_from_process_zero(message: bytes) -> bytes:
    """Broadcasts process 0's byte string. What the other hosts pass is ignored."""
    size = from_all(len(message))[0]
    chunk_size = _chunk_size(size, copies=2)  # A device holds the input and the output.
    is_source, received = jax.process_index() == 0, io.BytesIO()
    for at in range(0, size, chunk_size):
        # Send the bytes as integers. JAX broadcasts by adding process 0's data to zeros from the
        # other hosts, and adding zero could change the bits of a float.
        words = np.frombuffer(message[at : at + chunk_size].ljust(chunk_size), np.uint32)
        words = multihost_utils.broadcast_one_to_all(words)
        if not is_source:
            received.write(words.tobytes()[: size - at])
    return message if is_source else received.getvalue()


def _chunk_size(message_size: int, copies: int) -> int:
    """Returns the number of bytes to send in each collective.

    The size is a power of two, because each new size makes JAX compile another program. `copies` is
    the number of chunks that a device must hold at once.
    """
    exponent = min(message_size.bit_length(), (_MAX_DEVICE_BYTES // copies).bit_length() - 1)
    return max(256, 1 << exponent)


def check_agreement(facts: Callable[[], Json]) -> None:
    """Raises the same InputError on every host, unless `facts()` is equal on all of them."""
    if jax.process_count() == 1:
        return
    first, *others = from_all(facts())
    for host, other in enumerate(others, start=1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            found = (
                f"{k} is {first.get(k)} on host 0 and {other.get(k)} on host {host}" for k in names
            )
            raise InputError(f"the hosts disagree ({'; '.join(found)}); start all in the same way")
