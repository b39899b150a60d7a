"""Detects whether a user's code has been edited, by comparing its outputs.

A hash of the source would change with a comment, and would miss an edit to a helper function.
"""

import re
from collections.abc import Callable

import jax
import numpy as np

from posjax.types import Json, Tree

# For each dtype, how much rounding may change an output from one machine to another. Each pair
# holds a tolerance relative to the output itself, and a tolerance relative to the largest output.
# The half-precision types are allowed eight machine epsilons, because the outputs of small networks
# were measured to differ by three machine epsilons.
_ROUNDING = {"float32": (1e-4, 1e-5), "float16": (0, 2**-7), "bfloat16": (0, 2**-4)}


def coarsest_dtype(function: Callable[..., Tree], *arguments: Tree) -> str:
    """Returns the name of the least precise float type that the function uses anywhere."""
    used = re.findall(r"\b(b?f16)\[", str(jax.make_jaxpr(function)(*arguments)))
    if "bf16" in used:
        return "bfloat16"
    return "float16" if used else "float32"


def agree(first: list[float], second: list[float], dtype: str = "float32") -> bool:
    """Returns whether two lists of outputs are equal, up to rounding differences in `dtype`."""
    if len(first) != len(second):
        return False
    of_each, of_largest = _ROUNDING[dtype]
    largest = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(first, second, rtol=of_each, atol=of_largest * largest, equal_nan=True)


def what_changed(stored: Json, current: Json) -> str | None:
    """Describes which part of the user's code differs between two fingerprints, or returns None.

    A fingerprint holds a checksum of the examples ("data"), the values of the loss and metrics
    ("loss"), and some outputs of the model ("model"). `current` may also give the "dtype" that the
    model computes in.
    """
    if stored["data"] != current["data"]:
        return "its task now gives other examples or targets (it was edited, or is random)"
    if not _same_scores(stored, current):
        return "its loss or a metric now gives other values"
    if not agree(stored["model"], current["model"], current.get("dtype", "float32")):
        return "its module now computes something else"
    return None


def _same_scores(stored: Json, current: Json) -> bool:
    # Compare each score separately. A shared tolerance would let one huge metric hide a change in
    # the loss.
    old, new = stored["loss"], current["loss"]
    if current.get("has_metrics") and "has_metrics" not in stored:
        # Before 0.3.0, a metric was given class indices instead of labels, and could replace a
        # built-in score. So a fingerprint from then may have other scores even if the code is
        # unchanged. Metrics do not affect training, so it is enough to check that the custom loss
        # still gives one of the stored values.
        has_loss = all(any(agree([a], [b]) for a in old) for b in current["custom_loss"])
        return has_loss and len(old) <= len(new)
    return len(old) == len(new) and all(agree([a], [b]) for a, b in zip(old, new, strict=True))
