"""Which custom runs are seeds of one configuration, and the label that tells it from the rest."""

import collections
import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping

from posjax.config.schema import Config
from posjax.errors import show
from posjax.storage.saved import Origin
from posjax.sweeps.studies import CUSTOM
from posjax.sweeps.table import Entry
from posjax.types import Json, Values


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run as its folder has it. The config only names a custom `module`, so that has more."""

    config: Config
    results: Json | None = None
    module: Values = dataclasses.field(default_factory=dict)  # Its fields.
    module_checksum: int | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.config.stored, [])

    @property
    def facts(self) -> Values:
        """All that it shares with its other seeds."""
        facts = self.config.values | self.module | dict.fromkeys(("seed", "num_seeds", "dataset"))
        if self.results and self.module_checksum is not None:
            facts |= {"parameters": self.results["parameters"], "checksum": self.module_checksum}
        return {name: value for name, value in facts.items() if value is not None}

    def metrics(self, seed: int) -> Json:
        results = self.results or {"metrics": {}}
        return results.get("seeds", {}).get(str(seed), results["metrics"])


def custom_entries(runs: Mapping[str, StoredRun], others: Iterable[Entry] = ()) -> list[Entry]:
    """Returns an entry for each seed of these runs, which are by the names of their folders.

    A label has the model, and those of the user's choices in which the runs of the task differ.
    Only labels that would be equal get more. Those of `others` tell what differs in absent runs.
    """
    facts = {name: run.facts for name, run in runs.items()}
    tasks = {name: run.origin.task_name for name, run in runs.items()}
    chosen = {name: {*run.config.chosen, *run.module} - {"model"} for name, run in runs.items()}
    for pool in _grouped(runs, lambda name: _digest(runs[name].facts)):
        members = [runs[name] for name in pool]
        outcomes = {(s, str(run.metrics(s))) for run in members for s in run.config.run.seeds}
        if len(outcomes) > len(dict(outcomes)):  # One seed has two, so the code must differ.
            facts |= {name: facts[name] | {"folder": name} for name in pool}
    told = {(e.task, setting) for e in others for setting in re.findall(r" (\w+)=", e.variant)}
    shown = {name: {k for k in chosen[name] if (tasks[name], k) in told} for name in runs}

    def label(name: str) -> str:
        settings = (f"{k}={show(facts[name][k])}" for k in sorted(shown[name]) if k in facts[name])
        return " ".join([runs[name].origin.model_name, *settings])

    def tell_apart(alike: Callable[[str], Hashable], by: Callable[[str], Iterable[str]]) -> None:
        for names in _grouped(runs, lambda name: (tasks[name], alike(name))):
            differing = _differing([facts[name] for name in names])
            for name in names:
                shown[name] |= differing.intersection(by(name))

    tell_apart(lambda _: None, chosen.__getitem__)
    # One model has two presets that nobody chose if the default changed between the runs.
    tell_apart(lambda name: (facts[name]["model"], "preset" in chosen[name]), lambda _: ["preset"])
    tell_apart(label, lambda _: ["parameters"])
    tell_apart(label, facts.__getitem__)
    recipes = {name: f"{each['preset']}-{_digest(each)}" for name, each in facts.items()}
    return [
        Entry(CUSTOM, recipes[name], tasks[name], label(name), None, seed, name, "")
        for name, run in runs.items()
        for seed in run.config.run.seeds
    ]


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> Iterable[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups.values()


def _differing(tables: list[Values]) -> set[str]:
    return {k for each in tables for k in tables[0] | each if tables[0].get(k) != each.get(k)}


def _digest(facts: Values) -> str:
    return f"{zlib.crc32(json.dumps(facts, sort_keys=True).encode()):08x}"
