"""The scores that the paper's authors published: min, median and max over their ten runs.

`published.csv` holds measurements by Back de Luca, Giapitzakis, Yang, Veličković and
Fountoulakis (ICML 2025).
"""

import csv
import functools
import importlib.resources
from collections.abc import Mapping
from typing import NamedTuple

from posjax.types import Json

# The models for which the paper used a different version than posjax does. Each model's name maps
# to the name of the paper's version, and a note to print beside the paper's results.
COUNTERPARTS = {
    "gpt2": ("gpt2-large", "The paper's model is gpt2-large, trained on 150,000 prompts.")
}


class ScoreRange(NamedTuple):
    """The lowest, the median and the highest score of several seeds."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, row: Mapping[str, str]) -> "ScoreRange":
        return cls(float(row["min"]), float(row["median"]), float(row["max"]))


def published_name(model: str) -> str:
    return COUNTERPARTS[model][0] if model in COUNTERPARTS else model


def published_rows(**wanted: str) -> list[dict[str, str]]:
    """Returns the rows of `published.csv` that have the given values in the given columns."""
    return [row for row in _all_rows() if wanted.items() <= row.items()]


def published_mse(config: Json) -> dict[str, ScoreRange]:
    """Returns the paper's MSE at each test scale, for the run that has this config's settings.

    The result is empty if the paper has no such run.
    """
    unlike = ("kind", "strict_ood", "families", "init_checksum", "dataset", "block", "attention")
    if any(map(config.get, unlike)) or config.get("encoding", "one_hot") != "one_hot":
        return {}
    if config.get("positions_in_input", False) != (config["model"] == "standard"):
        return {}
    wanted = {name: str(config.get(name, 8)) for name in ("task", "model", "n", "train_samples")}
    wanted["model"] = published_name(wanted["model"])
    # A run with the paper's default settings appears in three of its experiments. Try the "scale"
    # experiment first, because it has results at the most scales.
    of_one_length = ["scale", "length", "samples", "mixed"]
    for experiment in ["variable_length"] if config.get("variable_length") else of_one_length:
        if rows := published_rows(experiment=experiment, metric="mse", **wanted):
            return {row["scale"]: ScoreRange.of(row) for row in rows}
    return {}


@functools.cache
def _all_rows() -> list[dict[str, str]]:
    text = importlib.resources.files("posjax.reporting").joinpath("published.csv").read_text()
    return list(csv.DictReader(text.splitlines()))
