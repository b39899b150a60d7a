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


def from_all(value: _Plain) -> list[_Plain]:
    """Gives every host the plain lists, dicts, text and numbers of all hosts, in their order."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    size = max(256, 1 << longest.bit_length())  # Each size compiles a program.
    gathered = multihost_utils.process_allgather(np.frombuffer(text.ljust(size), np.uint8))
    return [json.loads(row.tobytes()) for row in gathered]


def check_agreement(facts: Callable[[], Json]) -> None:
    """Raises the same InputError on every host, unless all have the same `facts`."""
    if jax.process_count() == 1:
        return
    if not jax.distributed.is_initialized():  # Orbax needs it.
        raise InputError(
            f"this TPU slice has joined {jax.process_count()} hosts; "
            "call jax.distributed.initialize() on each, before JAX is first used"
        )
    first, *others = from_all(facts())
    for host, other in enumerate(others, start=1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            found = (
                f"{k} is {first.get(k)} on host 0 and {other.get(k)} on host {host}" for k in names
            )
            raise InputError(f"the hosts disagree ({'; '.join(found)}); start all in the same way")
