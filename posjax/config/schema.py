"""`Config`: a run's resolved settings, and a record of which ones the user chose."""

import dataclasses
import json
import re
import zlib

from posjax.config.fields import Settings
from posjax.config.recipe import Recipe
from posjax.config.run import OF_A_RUN, RunSettings
from posjax.config.tasks import DataSettings
from posjax.errors import show
from posjax.types import Json, Values

GROUPS = ("run", "task", "model", "recipe")


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's settings, in four groups.

    `chosen` holds the names of the settings that the user gave explicitly. It is ignored when two
    configs are compared.
    """

    run: RunSettings
    task: DataSettings
    model: Settings
    recipe: Recipe
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @property
    def values(self) -> Values:
        """All the settings in one flat dict, keyed by flag name."""
        return {k: v for group in GROUPS for k, v in vars(getattr(self, group)).items()}

    @property
    def stored(self) -> Json:
        """The contents of the run's `config.json`."""
        chosen = {name: value for name, value in self.values.items() if name in self.chosen}
        return {"chosen": chosen} | {group: dict(vars(getattr(self, group))) for group in GROUPS}

    @property
    def name(self) -> str:
        """The default name of the run's folder.

        It ends in a hash of the settings, so that runs with different settings get different names.
        """
        settings = json.dumps(self.values | {"dataset": None}, sort_keys=True)
        return f"{name_prefix(self.run.task, self.run.model)}{zlib.crc32(settings.encode()):08x}"


def name_prefix(task: str | None, model: str) -> str:
    return re.sub(r"\W", "_", task or "dataset") + f"-{model}-"


def settings_of(stored: Json) -> Values:
    """Flattens the contents of a `config.json` into one dict of settings.

    The config of a compiled or saved model, which has the key "kind", is returned unchanged.
    """
    if "kind" in stored:
        return stored
    return {name: value for group in GROUPS for name, value in stored[group].items()}


def differences(there: Values, here: Values) -> list[str]:
    """Describes how the stored settings `there` differ from the requested settings `here`.

    A dataset's path is ignored, because the dataset is identified by its checksum.
    """
    if there.get("kind") != here.get("kind"):
        return [f"a {there['kind']} model" if "kind" in there else "a training run"]
    fields = (field for group in OF_A_RUN for field in dataclasses.fields(group))
    absent = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    found = []
    for name in here | there:
        old, new = (_comparable(side.get(name, absent.get(name))) for side in (there, here))
        if old != new and name != "dataset":
            found.append(f"{name} is {show(old)} there and {show(new)} here")
    return found


def _comparable(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value
