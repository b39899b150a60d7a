"""Making sure that all hosts mean the same run. Their gradients would be averaged all the same."""

import json
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.errors import InputError
from posjax.types import Json


def check_agreement(facts: Callable[[], Json]) -> None:
    """Raises the same InputError on every host, unless all have the same `facts`."""
    if jax.process_count() == 1:
        return
    text = json.dumps(facts()).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    gathered = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    lead, *others = (json.loads(row.tobytes()) for row in gathered)
    for host, other in enumerate(others, start=1):
        if names := [name for name in lead | other if lead.get(name) != other.get(name)]:
            found = (
                f"{k} is {lead.get(k)} on host 0 and {other.get(k)} on host {host}" for k in names
            )
            raise InputError(f"the hosts disagree ({'; '.join(found)}); start all in the same way")
