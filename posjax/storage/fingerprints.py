"""Telling whether a user's code still does what it did, by what it gives and not by its source."""

import re
from collections.abc import Callable

import jax
import numpy as np

from posjax.types import Json, Tree

# How far another machine's rounding may move an output: as a share of itself, and of the largest.
# A half-precision type gets eight epsilons, as small networks were seen to move by three.
_ROUNDING = {"float32": (1e-4, 1e-5), "float16": (0, 2**-7), "bfloat16": (0, 2**-4)}


def coarsest_dtype(function: Callable[..., Tree], *arguments: Tree) -> str:
    """The name of the least precise float type that the function computes in anywhere."""
    used = re.findall(r"\b(b?f16)\[", str(jax.make_jaxpr(function)(*arguments)))
    if "bf16" in used:
        return "bfloat16"
    return "float16" if used else "float32"


def agree(first: list[float], second: list[float], dtype: str = "float32") -> bool:
    """Whether two lists of outputs are equal to within another machine's rounding in `dtype`."""
    if len(first) != len(second):
        return False
    of_each, of_largest = _ROUNDING[dtype]
    largest = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(first, second, rtol=of_each, atol=of_largest * largest, equal_nan=True)


def what_changed(there: Json, here: Json) -> str | None:
    """Says which part of the user's code has changed between two fingerprints, if any has.

    Each has a checksum of the "data", the scores of the "loss" and the metrics, and outputs of the
    "model". `here` may also name the "dtype" that the model computes in.
    """
    if there["data"] != here["data"]:
        return "its task now gives other examples or targets (it was edited, or is random)"
    if not _same_scores(there, here):
        return "its loss or a metric now gives other values"
    if not agree(there["model"], here["model"], here.get("dtype", "float32")):
        return "its module now computes something else"
    return None


def _same_scores(there: Json, here: Json) -> bool:
    # Each score has its own scale: a relative error of 1e10 must not hide a change in the loss.
    old, new = there["loss"], here["loss"]
    if here.get("has_metrics") and "has_metrics" not in there:
        # Before 0.3.0 a metric got class numbers for labels, and could replace a built-in score.
        # No metric affects training, so such a run needs only its loss to be among its scores.
        has_loss = all(any(agree([a], [b]) for a in old) for b in here["custom_loss"])
        return has_loss and len(old) <= len(new)
    return len(old) == len(new) and all(agree([a], [b]) for a, b in zip(old, new, strict=True))
