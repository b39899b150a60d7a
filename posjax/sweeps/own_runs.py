"""Runs that are in none of the paper's studies: those of a user's grid, or made one by one."""

import collections
import re
from collections.abc import Iterable, Mapping

from posjax.errors import show
from posjax.storage.config import UNUSED, run_name
from posjax.storage.saved import Origin
from posjax.sweeps.plans import Entry
from posjax.types import Values

OWN = "own"  # In the place of a study.
_UNTELLING = {"model", "dataset", "seed", "num_seeds"}


def own_entries(configs: Mapping[str, Values], absent: Iterable[Entry] = ()) -> list[Entry]:
    """An entry for each seed of these runs, which are by the names of their folders.

    Its variant has the model, and the settings in which the runs of its task differ or that the
    label of an `absent` one names. Its recipe ends in a digest of all settings but the seeds, so
    that only like runs are ever pooled.
    """
    firsts: dict[str, Values] = {}
    telling: dict[str, set[str]] = collections.defaultdict(set)
    for entry in absent:
        telling[entry.task].update(re.findall(r" (\w+)=", entry.variant))
    for config in configs.values():
        task, values = Origin(config, []).task_name, UNUSED | config
        first = firsts.setdefault(task, values)
        telling[task].update(name for name in first | values if first.get(name) != values.get(name))

    entries = []
    for name, config in configs.items():
        origin, values = Origin(config, []), UNUSED | config
        settings = sorted(telling[origin.task_name] & values.keys() - _UNTELLING)
        variant = " ".join([origin.model_name, *(f"{k}={show(values[k])}" for k in settings)])
        digest = run_name(config | {"seed": 0, "num_seeds": 1}).rpartition("-")[2]
        place = OWN, f"{config['preset']}-{digest}", origin.task_name, variant, None
        seeds = range(config["seed"], config["seed"] + config["num_seeds"])
        entries += [Entry(*place, seed, name, "") for seed in seeds]
    return entries
