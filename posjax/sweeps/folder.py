"""A sweep's folder: a folder for each run, the plans that name them, and `results.csv`."""

import csv
import io
import json
import logging
import math
import re
import shlex
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flax import traverse_util

from posjax.errors import InputError
from posjax.models.configs import stored_config
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.store import Store
from posjax.sweeps.own_runs import OWN, own_entries
from posjax.sweeps.plans import Entry
from posjax.sweeps.studies import STUDIES
from posjax.types import Json, Values

_TABLE, _PLANS = "results.csv", "plans"
_METRICS = ("mse", "mape", "relative_error", "floor_mse", "unparsed", "cross_entropy", "accuracy")
_COLUMNS = (*Entry._fields, "test", *_METRICS)
# A spreadsheet takes a cell that starts with one of these, but for the last, as a formula.
_QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_FOREIGN = "this header is not one that `report` wrote; delete any title above it, or move the file"

_logger = logging.getLogger(__name__)

# By test, like "scale/10", and then by metric. A score that is not finite is left out.
Scores = dict[str, dict[str, float]]


class Outcomes(NamedTuple):
    finished: dict[Entry, Scores]
    missing: list[Entry]


class SweepFolder(Store):
    """A run that `results.csv` lists counts as finished, even without its folder."""

    def run(self, name: str) -> RunFolder:
        return RunFolder(f"{self.name.rstrip('/')}/{name}")

    def write_plan(self, entries: Iterable[Entry], worker: int) -> None:
        """Each plan and worker has its own file, so that no two processes write one."""
        plan = {"entries": [entry._asdict() for entry in entries]}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error
        digest = zlib.crc32(json.dumps(plan).encode())
        self._write_json(f"{_PLANS}/{digest:08x}-{worker}.json", plan)

    def outcomes(self, entries: Iterable[Entry] | None = None) -> Outcomes:
        """Of these entries, or else of every run that a plan or the table names or that is here."""
        listed = self._read_table()
        named = self._with_found([*listed, *self._planned()]) if entries is None else entries
        wanted = list({_place(entry): entry for entry in named}.values())
        scores = {(entry.run, entry.seed): scores for entry, scores in listed.items()}
        for (name, seed), entry in {(entry.run, entry.seed): entry for entry in wanted}.items():
            try:
                if (metrics := self.metrics(entry)) is not None:
                    scores[name, seed] = _scores(metrics)
            except InputError as error:
                _logger.warning("%s", error)
        return Outcomes(
            finished={e: scores[e.run, e.seed] for e in wanted if (e.run, e.seed) in scores},
            missing=[e for e in wanted if (e.run, e.seed) not in scores],
        )

    def metrics(self, entry: Entry) -> Json | None:
        """Those of its seed, if its folder has them."""
        results = self.run(entry.run).read_results()
        return results and results.get("seeds", {}).get(str(entry.seed), results["metrics"])

    def write_table(self, finished: Mapping[Entry, Scores]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for entry, scores in finished.items():
            for test, metrics in scores.items():
                numbers = (f"{metrics[name]:.5g}" if name in metrics else "" for name in _METRICS)
                writer.writerow([*map(_as_text, entry), test, *numbers])
        self.write(_TABLE, text.getvalue().encode())

    def _with_found(self, named: list[Entry]) -> list[Entry]:
        """The runs here that no study claims are a user's own, and are labelled afresh."""
        commands = {entry.run: entry.command for entry in named if entry.study == OWN}
        claimed, configs = {entry.run for entry in named} - commands.keys(), {}
        for path in sorted(self.path.glob(f"*/{CONFIG}")):
            if (name := path.parent.name) not in claimed:
                try:
                    if "kind" not in (config := self.run(name).read_config()):  # Else not trained.
                        configs[name] = stored_config(config).stored
                except InputError as error:
                    _logger.warning("%s is left out: %s", name, error)
        kept = [entry for entry in named if entry.study != OWN or entry.run not in configs]
        found = own_entries(configs, absent=(entry for entry in kept if entry.study == OWN))
        return kept + [entry._replace(command=commands.get(entry.run, "")) for entry in found]

    def _planned(self) -> list[Entry]:
        entries = []
        for path in sorted((self.path / _PLANS).glob("*.json")):
            name = f"{_PLANS}/{path.name}"
            plan = self._read_json(name)
            try:
                entries += [_known(Entry(**fields)) for fields in plan["entries"]]
            except (KeyError, TypeError, ValueError) as error:
                raise self.refusal(f"its {name} is not a sweep's plan ({error})") from error
        return entries

    def _read_table(self) -> dict[Entry, Scores]:
        path = self.path / _TABLE
        if not path.exists():
            return {}
        try:
            return _parse_table(path.read_bytes().decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise self.refusal(f"its {_TABLE} has another encoding; save it as UTF-8") from error
        except ValueError as error:
            raise self.refusal(f"its {_TABLE}, {error}") from error


def _parse_table(text: str) -> dict[Entry, Scores]:
    """As `report` writes it, or a spreadsheet saves it. A ValueError names the line."""
    filled = (pair for pair in enumerate(text.splitlines(), start=1) if re.search(r"\w", pair[1]))
    number, first_line = next(filled, (1, ""))
    if not first_line:
        raise ValueError("line 1: the file is empty; delete it")
    try:
        delimiter = csv.Sniffer().sniff(first_line, delimiters=",;\t").delimiter
    except csv.Error as error:
        raise ValueError(f"line {number}: {_FOREIGN}") from error
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = filter(any, ([cell.strip() for cell in row] for row in reader))
    entries: dict[Entry, Entry] = {}
    listed: dict[Entry, Scores] = {}
    try:
        header = _header(next(rows, []))
        for cells in rows:
            if len(cells) != len(header):
                raise ValueError(f"has {len(cells)} cells, and the header has {len(header)}")
            row = dict(zip(header, cells, strict=True))
            # Spreadsheets part cells with semicolons where the comma is the decimal mark.
            numbers = {
                name: _number(name, row[name], decimal_mark="," if delimiter == ";" else ".")
                for name in ("value", "seed", *_METRICS)
                if row[name] or name == "seed"
            }
            fields: Values = {name: row[name].removeprefix("'") for name in Entry._fields}
            fields |= {name: _whole(name, numbers.pop(name, None)) for name in ("value", "seed")}
            metrics = {name: score for name, score in numbers.items() if math.isfinite(score)}
            entry = _known(Entry(**fields))
            scores = listed.setdefault(entries.setdefault(_place(entry), entry), {})
            if scores.setdefault(row["test"], metrics) != metrics:
                raise ValueError(f"an earlier line has other scores for this run on {row['test']}")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
    return listed


def _header(cells: list[str]) -> list[str]:
    names = ["_".join(cell.lower().split()) for cell in cells]
    if not set(names) & set(_COLUMNS):
        raise ValueError(_FOREIGN)
    for column in _COLUMNS:
        if names.count(column) != 1:
            raise ValueError(f"the header needs one column {column}, and has {names.count(column)}")
    return names


def _number(column: str, cell: str, decimal_mark: str) -> float:
    try:
        return float(cell.replace(decimal_mark, "."))
    except ValueError:
        raise ValueError(f"{column} is {cell!r}, and must be a plain number like 1.5") from None


def _whole(column: str, number: float | None) -> int | None:
    if number is not None and not number.is_integer():
        raise ValueError(f"{column} is {number:g}, and must be a whole number")
    return None if number is None else int(number)


def _scores(of_a_seed: Json) -> Scores:
    groups = dict(of_a_seed)
    # A mixed-type run holds one kind of names under "scale", and which depends on its preset.
    if "unseen_names" in groups:
        groups["seen_names"] = groups.pop("scale")
    elif "seen_names" in groups:
        groups["unseen_names"] = {c: at for c, at in groups.pop("scale").items() if c != "1"}
    scores: Scores = {}
    for (*test, metric), score in traverse_util.flatten_dict(groups).items():
        if metric in _METRICS:
            metrics = scores.setdefault("/".join(test), {})
            if score is not None and math.isfinite(score):
                metrics[metric] = score
    return scores


def _known(entry: Entry) -> Entry:
    """A study and a recipe become the name of a file."""
    variants = STUDIES[entry.study].variants if entry.study in STUDIES else ()
    if entry.study != OWN and entry.variant not in variants:
        raise ValueError(f"no study {entry.study} has a variant {entry.variant}")
    if not entry.recipe.replace("-", "").isalnum():
        raise ValueError(f"{entry.recipe} is not a recipe")
    # The first release left a task's name unquoted.
    bare, quoted = (f" --task={name} " for name in (entry.task, shlex.quote(entry.task)))
    return entry._replace(command=entry.command.replace(bare, quoted))


def _place(entry: Entry) -> Entry:
    """What tells entries apart. A command or an own run's label is only shown, and may change."""
    return entry._replace(command="", variant="" if entry.study == OWN else entry.variant)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_QUOTED_STARTS) else cell
