"""The settings that choose a run's task and model, and the list of all groups of settings."""

import dataclasses

from posjax.config import models, tasks
from posjax.config.fields import Field, Settings, setting
from posjax.config.recipe import Recipe

PRESETS = ("fast", "quick", "paper")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    task: str | None = setting("a built-in task, or module:function for your own", default=None)
    model: str = setting(
        "the kind of network: one of positional, standard, rope, hybrid, normalized, looped, gpt2",
        default="positional",
    )
    preset: str = setting(
        "the table of defaults; quick for the positional model on arrays, and otherwise fast",
        choices=PRESETS,
    )
    seed: int = setting("seeds the data, its order and the weights", 0, between=(0, 2**31 - 1))
    num_seeds: int = setting("consecutive seeds to train at once", between=(1, 1024), default=1)
    init_checksum: int | None = setting(None, None)  # The checksum of the `init_from` weights.

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)


OF_A_RUN: list[type[Settings]] = [
    RunSettings,
    tasks.ArraySettings,
    tasks.GraphSettings,
    tasks.KHopSettings,
    tasks.MixedSettings,
    models.ListSettings,
    models.HeadsSettings,
    models.PartnerSettings,
    models.PairSettings,
    models.PromptSettings,
    models.GPT2Settings,
    Recipe,
]


def run_flags() -> dict[str, Field]:
    """Returns every setting of a run that a user may choose, by its name."""
    flags: dict[str, Field] = {}
    for field in (field for group in OF_A_RUN for field in dataclasses.fields(group)):
        if field.metadata["help"]:
            flags.setdefault(field.name, field)
    return flags
