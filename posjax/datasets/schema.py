"""How a task's splits are laid out as a TFDS dataset."""

import re

from posjax.tasks.examples import scale_label

# Raise it whenever the sampler's output for a given seed changes.
DATASET_VERSION = "1.0.0"
METADATA_KEY = "posjax"


def scale_split(scale: float) -> str:
    """The split's name, which may hold no dot: `scale_10`, `scale_2p5`."""
    return "scale_" + scale_label(scale).replace(".", "p")


def split_scale(name: str) -> float | None:
    """The inverse of `scale_split`; None for any other split."""
    match = re.fullmatch(r"scale_(\d+(?:p\d+)?)", name)
    return float(match[1].replace("p", ".")) if match else None
