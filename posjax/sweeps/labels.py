"""Which custom runs are seeds of one configuration, and the label that tells it from the rest."""

import collections
import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping

from posjax.errors import show
from posjax.storage.saved import Origin
from posjax.sweeps.studies import CUSTOM
from posjax.sweeps.table import Entry
from posjax.types import Json, Values

# Where the choices leave labels equal, the first of these that differs is added. None is any fact.
_TIE_BREAKERS = ({"preset"}, {"parameters"}, None)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run as its folder has it. The config only names a custom `module`, so that has more."""

    config: Json
    results: Json | None = None
    module: Values = dataclasses.field(default_factory=dict)  # Its fields.
    module_checksum: int | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.config, [])

    @property
    def seeds(self) -> range:
        run = self.config["run"]
        return range(run["seed"], run["seed"] + run["num_seeds"])

    @property
    def facts(self) -> Values:
        """All that it shares with its other seeds."""
        facts = self.origin.settings | self.module | dict.fromkeys(("seed", "num_seeds", "dataset"))
        if self.results and self.module_checksum is not None:
            facts |= {"parameters": self.results["parameters"], "checksum": self.module_checksum}
        return {name: value for name, value in facts.items() if value is not None}

    def metrics(self, seed: int) -> Json:
        results = self.results or {"metrics": {}}
        return results.get("seeds", {}).get(str(seed), results["metrics"])


def custom_entries(runs: Mapping[str, StoredRun], others: Iterable[Entry] = ()) -> list[Entry]:
    """Returns an entry for each seed of these runs, which are by the names of their folders.

    A label has the model, and those of the user's choices in which the runs of the task differ.
    The labels of `others` tell what differs in the runs that have no folder here.
    """
    facts = {name: run.facts for name, run in runs.items()}
    chosen, differing = {}, collections.defaultdict(set)
    for pool in _grouped(runs, lambda name: _digest(facts[name])):
        by_seed = {(s, json.dumps(runs[n].metrics(s))) for n in pool for s in runs[n].seeds}
        choices = {k for name in pool for k in (*runs[name].config["chosen"], *runs[name].module)}
        for name in pool:
            chosen[name] = choices - {"model"}
            if len(by_seed) > len(dict(by_seed)):  # One seed has two outcomes: the code differs.
                facts[name]["folder"] = name
    for entry in others:
        differing[entry.task].update(re.findall(r" (\w+)=", entry.variant))

    tasks = {name: run.origin.task_name for name, run in runs.items()}
    labels = {name: run.origin.model_name for name, run in runs.items()}
    for names in _grouped(runs, tasks.get):
        shown = differing[tasks[names[0]]] | _differing([facts[name] for name in names])
        for name in names:
            labels[name] += _spelled(facts[name], shown & chosen[name])
    for wanted in _TIE_BREAKERS:
        for names in _grouped(runs, lambda name: (tasks[name], labels[name])):
            shown = _differing([facts[name] for name in names])
            for name in names:
                labels[name] += _spelled(facts[name], shown & (wanted or shown))
    recipes = {
        name: f"{run.config['run']['preset']}-{_digest(facts[name])}" for name, run in runs.items()
    }
    return [
        Entry(CUSTOM, recipes[name], tasks[name], labels[name], None, seed, name, "")
        for name, run in runs.items()
        for seed in run.seeds
    ]


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())


def _differing(tables: list[Values]) -> set[str]:
    return {k for each in tables for k in tables[0] | each if tables[0].get(k) != each.get(k)}


def _spelled(facts: Values, names: set[str]) -> str:
    values = {name: facts[name] for name in sorted(names & facts.keys())}
    return "".join(
        f" {k}={show(tuple(v) if isinstance(v, list) else v)}" for k, v in values.items()
    )


def _digest(facts: Values) -> str:
    return f"{zlib.crc32(json.dumps(facts, sort_keys=True).encode()):08x}"
