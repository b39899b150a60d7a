"""Making sure that all hosts mean the same run. Their gradients would be averaged all the same."""

import json
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.errors import InputError
from posjax.types import Json

_Plain = TypeVar("_Plain")
_BYTES_AT_ONCE = 2**26  # What one gather puts on a device, from all hosts together.


def from_all(value: _Plain) -> list[_Plain]:
    """Gives every host the plain lists, dicts, text and numbers of all hosts, in their order."""
    if jax.process_count() == 1:
        return [value]
    if not jax.distributed.is_initialized():  # Orbax needs it.
        raise InputError(
            f"this TPU slice has joined {jax.process_count()} hosts; "
            "call jax.distributed.initialize() on each, before JAX is first used"
        )
    return [json.loads(text) for text in bytes_from_all(json.dumps(value).encode())]


def bytes_from_all(message: bytes) -> list[bytes]:
    """Gives every host the messages of all, which may have any sizes."""

    def gathered(piece: bytes) -> np.ndarray:
        return multihost_utils.process_allgather(np.frombuffer(piece, np.uint8))

    sizes = [int.from_bytes(row) for row in gathered(len(message).to_bytes(8))]
    step = max(256, 1 << max(sizes).bit_length())  # Each size of piece compiles a program.
    step = min(step, _BYTES_AT_ONCE // len(sizes))
    pieces = [gathered(message[at : at + step].ljust(step)) for at in range(0, max(sizes), step)]
    return [b"".join(piece[host] for piece in pieces)[:size] for host, size in enumerate(sizes)]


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
