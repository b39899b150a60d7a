"""Exchanging small messages between hosts, and checking that all are set up for the same run.

Hosts with different settings or data would raise no error by themselves. Their gradients would just
be averaged, and the result would be wrong.
"""

import json
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.errors import InputError
from posjax.types import Json

_Jsonable = TypeVar("_Jsonable")
# The most bytes that one all-gather may put on a device, from all hosts together.
_MAX_GATHERED_BYTES = 2**26


def from_all(value: _Jsonable) -> list[_Jsonable]:
    """All-gathers a JSON-serialisable value. Returns every host's, in the order of the hosts."""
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
        return multihost_utils.process_allgather(np.frombuffer(chunk, np.uint8))

    sizes = [int.from_bytes(row) for row in gathered(len(message).to_bytes(8))]
    # Round the chunk size up to a power of two, since each new size compiles a program.
    chunk_size = max(256, 1 << max(sizes).bit_length())
    chunk_size = min(chunk_size, _MAX_GATHERED_BYTES // len(sizes))
    chunks = [
        gathered(message[at : at + chunk_size].ljust(chunk_size))
        for at in range(0, max(sizes), chunk_size)
    ]
    return [b"".join(chunk[host] for chunk in chunks)[:size] for host, size in enumerate(sizes)]


def check_agreement(facts: Callable[[], Json]) -> None:
    """Raises the same InputError on every host, unless all have the same `facts`."""
    if jax.process_count() == 1:
        return
    first, *others = from_all(facts())
    for host, other in enumerate(others, start=1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            found = (
                f"{k} is {first.get(k)} on host 0 and {other.get(k)} on host {host}" for k in names
            )
            raise InputError(f"the hosts disagree ({'; '.join(found)}); start all in the same way")
