"""A sweep's folder, which holds a folder for each run, the sweeps' plans, and `results.csv`."""

import json
import logging
import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from flax import traverse_util

from posjax.kinds import read_config
from posjax.paths import side_by_side
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.store import Store
from posjax.sweeps.labels import StoredRun, custom_entries
from posjax.sweeps.studies import CUSTOM
from posjax.sweeps.table import METRICS, Entry, Scores, Table
from posjax.types import Json

TABLE = "results.csv"
_FIELDS, _FINGERPRINT = "module/fields.json", "module/fingerprint.json"
_logger = logging.getLogger(__name__)


class Outcomes(NamedTuple):
    """What a folder holds for a report.

    `finished` has the scores of the finished runs, `missing` lists the runs that have no scores
    yet, and `table` is the stored `results.csv`.
    """

    finished: dict[Entry, Scores]
    missing: list[Entry]
    table: Table


class SweepFolder(Store):
    def run(self, name: str) -> RunFolder:
        return RunFolder(f"{self.name.rstrip('/')}/{name}")

    def write_plan(self, entries: Iterable[Entry], worker: int) -> None:
        """Records the planned runs in `plans/`.

        A *worker* is one of the independent processes that share a sweep. Each worker writes its
        own file, so that their writes never collide.
        """
        plan = {"entries": [entry._asdict() for entry in entries]}
        try:
            self.path.mkdir()
        except OSError as error:
            raise self._unwritable(error) from error
        self._write_json(f"plans/{zlib.crc32(json.dumps(plan).encode()):08x}-{worker}.json", plan)

    def stored_runs(self) -> dict[str, StoredRun]:
        """Returns each training run that has a folder here, by that folder's name."""
        names = [path.partition("/")[0] for path in self.glob(f"*/{CONFIG}")]
        runs = zip(names, side_by_side(self._read_run, names), strict=True)
        return {name: run for name, run in runs if run}

    def runs_that_compare_models(self) -> list[str]:
        """Returns the names of the runs that belong to a user's own sweep over several models."""
        names = []
        for plan in self._plans():
            entries = [entry for entry in plan if entry.study == CUSTOM]
            if len({entry.variant.partition(" ")[0] for entry in entries}) > 1:
                names += [entry.run for entry in entries]
        return names

    def imported(self) -> list[Entry]:
        """Returns the entries of `results.csv` that no sweep in this folder planned.

        There are such entries when the table was copied from another folder.
        """
        planned = {entry.place for entry in self._planned()}
        return [entry for entry in self._read_table().scores if entry.place not in planned]

    def outcomes(self) -> Outcomes:
        """Gathers every run that has a folder here, or that a plan or `results.csv` names.

        If a run has both a `results.json` and rows in `results.csv`, its `results.json` is used.
        Custom runs, which belong to none of the paper's studies, get new labels each time, since a
        label says how a run differs from the other runs in the folder.
        """
        table, stored = self._read_table(), self.stored_runs()
        named = [*table.scores, *self._planned()]
        commands = {entry.run: entry.command for entry in named if entry.study == CUSTOM}
        of_studies = {entry.run for entry in named} - commands.keys()
        custom = {name: run for name, run in stored.items() if name not in of_studies}
        scored = {name: run for name, run in custom.items() if run.results}
        named = [entry for entry in named if entry.study != CUSTOM or entry.run not in scored]
        found = custom_entries(scored, others=named)
        found += custom_entries({name: run for name, run in custom.items() if not run.results})
        entries = named + [entry._replace(command=commands.get(entry.run, "")) for entry in found]

        finished = {entry.place: (entry, scores) for entry, scores in table.scores.items()}
        for entry in entries:
            if (run := stored.get(entry.run)) and run.results:
                finished[entry.place] = entry, _scores(run.metrics(entry.seed))
        missing = {entry.place: entry for entry in entries if entry.place not in finished}
        return Outcomes(dict(finished.values()), list(missing.values()), table)

    def _read_run(self, name: str) -> StoredRun | None:
        folder = self.run(name)
        try:
            # Only a saved or compiled model has a "kind". It is not a training run, so skip it.
            if "kind" in (stored := folder.read_config()):
                return None
            config = read_config(stored)[0]
            if ":" not in stored["run"]["model"] or not folder.has(_FINGERPRINT):
                return StoredRun(config, folder.sound_results(stored))
            fields = json.loads(folder.read(_FIELDS)) if folder.has(_FIELDS) else None
            checksum = zlib.crc32(folder.read(_FINGERPRINT))
            return StoredRun(config, folder.sound_results(stored), fields, checksum)
        except ValueError as error:
            _logger.warning("%s is left out: %s", name, error)
            return None

    def _planned(self) -> list[Entry]:
        return [entry for plan in self._plans() for entry in plan]

    def _plans(self) -> list[list[Entry]]:
        plans = []
        for name in self.glob("plans/*.json"):
            plan = self._read_json(name)
            try:
                plans.append(list(map(Entry.of, plan["entries"])))
            except (KeyError, TypeError, ValueError) as error:
                raise self.refusal(f"its {name} is not a sweep's plan ({error})") from error
        return plans

    def _read_table(self) -> Table:
        try:
            return Table.parse(self.read(TABLE).decode()) if self.has(TABLE) else Table()
        except UnicodeDecodeError as error:
            raise self.refusal(f"its {TABLE} has another encoding; save it as UTF-8") from error
        except ValueError as error:
            raise self.refusal(f"its {TABLE}, {error}") from error


def _scores(metrics: Json) -> Scores:
    """Flattens the "metrics" of a `results.json` into scores by test."""
    groups = dict(metrics)
    # A run on a mixed-type task is tested both on names that it saw in training and on unseen
    # names. One of the two sets of scores is stored under "scale", and the run's preset decides
    # which. Rename that set to "seen_names" or "unseen_names".
    if "unseen_names" in groups:
        groups["seen_names"] = groups.pop("scale")
    elif "seen_names" in groups:
        groups["unseen_names"] = {c: at for c, at in groups.pop("scale").items() if c != "1"}
    scores: Scores = {}
    for (*test, metric), score in traverse_util.flatten_dict(groups).items():
        # JSON cannot store a loss that overflowed, so it is stored as null. Count such a loss as
        # infinite, since leaving it out would make the median look better.
        if metric in METRICS and (score is not None or metric in ("mse", "cross_entropy")):
            scores.setdefault("/".join(test), {})[metric] = math.inf if score is None else score
    return scores
