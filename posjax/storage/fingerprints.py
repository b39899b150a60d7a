"""Telling whether a user's code still does what it did, by what it gives and not by its source."""

import numpy as np

from posjax.types import Json

_CHANGES = {
    "data": "its task now gives other examples or targets (it was edited, or is not deterministic)",
    "loss": "its loss or a metric now gives other values",
    "model": "its module now computes something else",
}


def agree(first: list[float], second: list[float]) -> bool:
    """To within another machine's rounding."""
    if len(first) != len(second):
        return False
    size = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(first, second, rtol=1e-4, atol=1e-5 * size, equal_nan=True)


def what_changed(there: Json, here: Json) -> str | None:
    """Each has a checksum of the "data", and numbers from the "loss" and the "model"."""
    for part, change in _CHANGES.items():
        old, new = there[part], here[part]
        if not (agree(old, new) if isinstance(old, list) else old == new):
            return change
    return None
