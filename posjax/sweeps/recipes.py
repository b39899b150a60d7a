"""Gives the same training settings to all the models that a sweep compares.

Each model has its own defaults, and those of the positional model were tuned for it alone. A
comparison under such defaults would measure the training settings as much as the models.
"""

import dataclasses
from collections.abc import Sequence

from posjax.config.models import StackSettings
from posjax.config.recipe import Recipe
from posjax.config.schema import Config
from posjax.training.preparation.resolve import Request
from posjax.types import Values

COMMON_PRESET = "fast"  # Every model has this preset, and it was tuned for the baselines too.


def shared_recipe(requests: Sequence[Request]) -> list[Values]:
    """Returns the settings to add to each request, so that all of them train alike.

    The requests must differ only in their model. Wherever their defaults disagree, all of them get
    a neutral value: `COMMON_PRESET`, no built-in symmetries, and for each optimiser setting its
    default in `Recipe`. A setting that the user chose is the same in all requests, and so is never
    changed.
    """
    added: list[Values] = [{} for _ in requests]
    configs = [request.resolve() for request in requests]

    def equalise(neutral: Values, among: Sequence[int]) -> None:
        for name, value in neutral.items():
            values = {index: configs[index].values.get(name, value) for index in among}
            if len(set(values.values())) == 1:
                continue
            for index in (index for index in among if values[index] != value):
                added[index][name] = value
                configs[index] = with_choices(requests[index], added[index]).resolve()

    # The order matters, as the preset gives the other settings their defaults.
    equalise({"preset": COMMON_PRESET, "symmetries": False}, range(len(requests)))
    equalise(vars(Recipe()), [i for i, config in enumerate(configs) if _takes_any_recipe(config)])
    return added


def with_choices(request: Request, choices: Values) -> Request:
    return dataclasses.replace(request, choices=request.choices | choices)


def _takes_any_recipe(config: Config) -> bool:
    """Says whether the model is a Transformer or a user's module that trains from scratch.

    Only these models are given the common optimiser settings. A search for an algorithm and the
    fine-tuning of a pretrained model work only with their own settings, so they keep them, and the
    report's legend names the difference.
    """
    return isinstance(config.model, StackSettings) or ":" in config.run.model
