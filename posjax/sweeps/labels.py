"""Labels for custom runs, which are the runs that belong to none of the paper's studies.

Runs that differ only in their seed are pooled into one curve. Each curve gets a label that names
the settings in which it differs from the other curves of its task.
"""

import collections
import dataclasses
import itertools
import json
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping

from posjax.config.schema import Config
from posjax.reporting.legends import attention_facts, differing_settings, label_of, settings_in
from posjax.storage.saved import Origin
from posjax.sweeps.studies import CUSTOM
from posjax.sweeps.table import Entry
from posjax.types import Json, Values


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run, as read from its folder.

    For a user's module, the config holds only the class name. `module_fields` and `module_checksum`
    tell apart different modules of the same class.

    Attributes:
        results: None until the run has finished.
        module_fields: the module's fields as text, or None if the folder does not record any.
        module_checksum: a checksum of the module's outputs on a fixed input.
    """

    config: Config
    results: Json | None = None
    module_fields: Values | None = None
    module_checksum: int | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.config.stored, [])

    @property
    def code_facts(self) -> Values:
        """The fields of the user's module or attention layer.

        A field that has the same name as a setting gets the prefix `module_` or `attention_`.
        """
        settings, fields = self.config.values, self.module_fields or {}
        of_module = {f"module_{k}" if k in settings else k: v for k, v in fields.items()}
        return of_module | attention_facts(settings)

    @property
    def facts(self) -> Values:
        """The values that describe the run, except its seed.

        Runs for which these values are equal are pooled into one curve.
        """
        facts = self.config.values | self.code_facts
        facts |= dict.fromkeys(("seed", "num_seeds", "dataset"))
        # `code_facts` has only the attention layer's short name. Add its full import path, to tell
        # apart layers of the same name from different Python modules.
        facts["attention_name"] = self.config.values.get("attention")
        if self.results and self.module_checksum is not None:
            facts |= {"parameters": self.results["parameters"], "checksum": self.module_checksum}
        return {name: value for name, value in facts.items() if value is not None}

    def metrics(self, seed: int) -> Json:
        results = self.results or {"metrics": {}}
        return results.get("seeds", {}).get(str(seed), results["metrics"])


def custom_entries(runs: Mapping[str, StoredRun], others: Iterable[Entry] = ()) -> list[Entry]:
    """Returns a labelled entry for each seed of each run.

    A label names the model, and the settings that distinguish the run from others on the same task.
    Those are the settings that the user varied, and the defaults that differ between models. If two
    different runs would still get the same label, their labels also name the other values in which
    they differ.

    Args:
        runs: the runs to label, keyed by the names of their folders.
        others: the entries of further runs in the same report, which have no results in this folder
            and keep their existing labels. A setting that those labels name is named in the new
            labels too, so that all labels can be compared.
    """
    facts = {name: run.facts for name, run in runs.items()}
    tasks = {name: run.origin.task_name for name, run in runs.items()}
    chosen = {name: {*run.config.chosen, *run.code_facts} - {"model"} for name, run in runs.items()}
    for pool in _grouped(runs, lambda name: _digest(runs[name].facts)):
        members = [runs[name] for name in pool]
        outcomes = {(s, str(run.metrics(s))) for run in members for s in run.config.run.seeds}
        # If two runs have the same settings and seed but different scores, the user's code must
        # have differed. Only the names of their folders can then tell them apart.
        if len(outcomes) > len(dict(outcomes)):
            facts |= {name: facts[name] | {"folder": name} for name in pool}
    in_others = {(e.task, setting) for e in others for setting in settings_in(e.variant)}
    shown = {
        name: {"attention", *(k for k in chosen[name] if (tasks[name], k) in in_others)}
        for name in runs
    }

    def label(name: str) -> str:
        settings = {k: v for k, v in facts[name].items() if k in shown[name]}
        return label_of(facts[name]["model"], settings)

    def show_differences(
        group_by: Callable[[str], Hashable], candidates: Callable[[str], Iterable[str]]
    ) -> None:
        """Adds to each run's label the settings that vary within the run's group.

        A group is the runs on one task that have the same `group_by(name)`. Only the settings in
        `candidates(name)` are added.
        """
        for names in _grouped(runs, lambda name: (tasks[name], group_by(name))):
            differing = _differing([facts[name] for name in names])
            for name in names:
                shown[name] |= differing.intersection(candidates(name))

    show_differences(lambda _: None, chosen.__getitem__)
    # Two runs of one model may have had different default presets, if different versions of posjax
    # trained them.
    show_differences(
        lambda name: (facts[name]["model"], "preset" in chosen[name]), lambda _: ["preset"]
    )
    for names in _grouped(runs, tasks.__getitem__):
        for name, settings in _unequal_defaults({name: runs[name] for name in names}).items():
            shown[name] |= settings
    show_differences(label, lambda _: ["parameters"])
    show_differences(label, facts.__getitem__)
    recipes = {name: f"{each['preset']}-{_digest(each)}" for name, each in facts.items()}
    return [
        Entry(CUSTOM, recipes[name], tasks[name], label(name), None, seed, name, "")
        for name, run in runs.items()
        for seed in run.config.run.seeds
    ]


def _unequal_defaults(runs: Mapping[str, StoredRun]) -> dict[str, set[str]]:
    """Returns, for each run, the settings that differ between models because of their defaults.

    Two runs are compared only if their models differ and they agree on every other setting that the
    user chose. This leaves out a default that differs only because of another choice. For example,
    the default depth depends on `n`, so runs with different `n` are not compared.
    """
    values = {name: run.config.values for name, run in runs.items()}
    chosen = {
        name: run.config.chosen - {"model", "seed", "num_seeds"} for name, run in runs.items()
    }
    unequal: dict[str, set[str]] = collections.defaultdict(set)
    # The user may have given a setting for one run and left it at its default for another. So for
    # each pair of runs, take the settings that were given for either run, and require the compared
    # runs to agree on all of those.
    pairs = itertools.combinations_with_replacement(set(chosen.values()), 2)
    for choices in {first | second for first, second in pairs}:
        agreed = {
            name: tuple(map(values[name].get, choices)) for name in runs if chosen[name] <= choices
        }
        for names in _grouped(agreed, agreed.__getitem__):
            if len({values[name]["model"] for name in names}) > 1:
                differing = differing_settings([runs[name].config.stored for name in names])
                for name in names:
                    unequal[name] |= differing
    return unequal


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> Iterable[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups.values()


def _differing(tables: list[Values]) -> set[str]:
    return {k for each in tables for k in tables[0] | each if tables[0].get(k) != each.get(k)}


def _digest(facts: Values) -> str:
    return f"{zlib.crc32(json.dumps(facts, sort_keys=True).encode()):08x}"
