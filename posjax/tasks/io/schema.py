"""How a task's splits are laid out as a TFDS dataset."""

import re

from posjax.tasks.examples import Examples, scale_label
from posjax.types import Tree

# Increase this whenever the sampler's output for a given seed changes.
DATASET_VERSION = "1.0.0"
INFO_FILE = "dataset_info.json"  # A folder without this file is not a dataset.
METADATA_KEY = "posjax"


def as_record(examples: Examples) -> dict[str, Tree]:
    """Returns the examples as a dict of TFDS features. Only list tasks have a `length` feature."""
    length = {} if examples.lengths is None else {"length": examples.lengths}
    return {"inputs": examples.inputs, "targets": examples.targets, **length}


def other_split(path: str) -> str:
    """Converts a test's path in the metrics, such as "shape/ties", to a TFDS split name.

    A split name may not contain a slash or a dot.
    """
    return path.replace("/", "_").replace(".", "p")


def scale_split(scale: float) -> str:
    """Names the test split of a scale, as in `scale_10` and `scale_2p5`."""
    return other_split(f"scale/{scale_label(scale)}")


def split_scale(name: str) -> float | None:
    """Inverts `scale_split`, and returns None for any other split."""
    match = re.fullmatch(r"scale_(\d+(?:p\d+)?)", name)
    return float(match[1].replace("p", ".")) if match else None
