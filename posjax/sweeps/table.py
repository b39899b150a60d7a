"""Reading and writing `results.csv`, which has a row for each run and test.

The reader also accepts the file after a user has edited and saved it in a spreadsheet.
"""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from posjax.storage.migrations import upgraded_entry
from posjax.sweeps.studies import CUSTOM, STUDIES
from posjax.types import Values

METRICS = ("mse", "mape", "relative_error", "floor_mse", "unparsed", "cross_entropy", "accuracy")
# A cell that starts with one of these gets an apostrophe in front, so that a spreadsheet does not
# run it as a formula. A cell that already starts with an apostrophe gets a second one, so the
# reader can always remove one leading apostrophe and recover the original text.
_ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_UNKNOWN_HEADER = (
    "this header is not one that `report` wrote; delete any title above it, or move the file"
)
_BOM = "\ufeff"

Scores = dict[str, dict[str, float]]  # By test, like "scale/10", and then by metric.


class Entry(NamedTuple):
    """Identifies one seed of a run, and says in which figure and curve of a report it appears.

    A run that several studies use has several entries. `studies.py` defines *study* and *custom*.

    Attributes:
        study: the name of a study, or `CUSTOM`.
        recipe: the name of the preset, with a suffix. In a study, the suffix is the number of
            steps, if the user chose one. For a custom run, it is a checksum of the run's settings.
        variant: the label of its curve.
        value: the run's value of the setting that the study varies.
        run: the name of the run's folder.
        command: a command that trains this run alone, or "" if flags cannot describe it.
    """

    study: str
    recipe: str
    task: str
    variant: str
    value: int | None
    seed: int
    run: str
    command: str

    @classmethod
    def of(cls, stored: Values) -> Self:
        entry = cls(**upgraded_entry(stored))
        variants = STUDIES[entry.study].variants if entry.study in STUDIES else ()
        if entry.study != CUSTOM and entry.variant not in variants:
            raise ValueError(f"no study {entry.study} has a variant {entry.variant}")
        return entry

    @property
    def place(self) -> tuple:
        """The key that identifies this entry from one report to the next.

        For a custom run, the key leaves out the label, which may change when other runs are added.
        For a study's run, it leaves out the folder's name, since the run may be trained again in a
        folder with another name.
        """
        if self.study == CUSTOM:
            return self.run, self.seed
        return self.study, self.recipe, self.task, self.variant, self.value, self.seed


_COLUMNS = (*Entry._fields, "test", *METRICS)


@dataclasses.dataclass
class Table:
    """The contents of `results.csv`.

    Attributes:
        note_columns: the headings of the columns that the user added.
        notes: the cells of those columns, by the entry's `place` and then by test.
        has_bom: whether the file began with a byte-order mark. It is written back, because Excel
            needs it to read the file as UTF-8.
    """

    scores: dict[Entry, Scores] = dataclasses.field(default_factory=dict)
    note_columns: list[str] = dataclasses.field(default_factory=list)
    notes: dict[tuple, dict[str, list[str]]] = dataclasses.field(default_factory=dict)
    has_bom: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses the file's text. Raises a ValueError that names the line of any fault."""
        table, text = cls(has_bom=text.startswith(_BOM)), text.removeprefix(_BOM)
        delimiter = _delimiter(text)
        reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
        rows = (row for row in reader if "".join(row).strip())
        entries: dict[tuple, Entry] = {}
        try:
            header = next(rows)
            ours = _column_numbers(header)
            theirs = [index for index in range(len(header)) if index not in ours.values()]
            table.note_columns = [header[index] for index in theirs]
            for cells in rows:
                if not max(ours.values()) < len(cells) <= len(header):
                    raise ValueError(f"has {len(cells)} cells, and the header has {len(header)}")
                row = {name: cells[index].strip() for name, index in ours.items()}
                # Spreadsheets use semicolons between cells in locales that have a decimal comma.
                entry, metrics = _read_row(row, decimal_mark="," if delimiter == ";" else ".")
                test, notes = row["test"], [cells[i] if i < len(cells) else "" for i in theirs]
                scores = table.scores.setdefault(entries.setdefault(entry.place, entry), {})
                if scores.setdefault(test, metrics) != metrics:
                    raise ValueError(f"an earlier line has other scores for this run on {test}")
                if any(notes):
                    noted = table.notes.setdefault(entry.place, {})
                    if noted.setdefault(test, notes) != notes:
                        raise ValueError(f"an earlier line has other notes for this run on {test}")
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {reader.line_num}: {error}") from error
        return table

    def text_with(self, finished: Mapping[Entry, Scores]) -> str:
        """Returns the file's text with these scores, keeping the user's notes on their rows."""
        text, blank = io.StringIO(), [""] * len(self.note_columns)
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*_COLUMNS, *self.note_columns])
        for entry, scores in finished.items():
            notes = self.notes.get(entry.place, {})
            for test in sorted({*scores, *notes}, key=numeric_order):
                metrics = scores.get(test, {})
                numbers = (f"{metrics[name]:.5g}" if name in metrics else "" for name in METRICS)
                writer.writerow([*map(_escaped, entry), test, *numbers, *notes.get(test, blank)])
        return (_BOM if self.has_bom else "") + text.getvalue()


def numeric_order(test: str) -> list[tuple[float, str]]:
    """A sort key that puts "scale/2" before "scale/10"."""
    return [
        (float(part), "") if re.fullmatch(r"\d+(\.\d+)?(e[+-]\d+)?", part) else (math.inf, part)
        for part in test.split("/")
    ]


def _delimiter(text: str) -> str:
    for number, line in enumerate(text.splitlines(), start=1):
        if re.search(r"\w", line):
            if (delimiter := max(",;\t", key=line.count)) not in line:
                raise ValueError(f"line {number}: {_UNKNOWN_HEADER}")
            return delimiter
    raise ValueError("line 1: the file is empty; delete it")


def _column_numbers(header: list[str]) -> dict[str, int]:
    names = ["_".join(cell.lower().split()) for cell in header]
    if not set(names) & set(_COLUMNS):
        raise ValueError(_UNKNOWN_HEADER)
    for column in _COLUMNS:
        if names.count(column) != 1:
            raise ValueError(f"the header needs one column {column}, and has {names.count(column)}")
    return {column: names.index(column) for column in _COLUMNS}


def _read_row(row: Mapping[str, str], decimal_mark: str) -> tuple[Entry, dict[str, float]]:
    def number(column: str) -> float:
        try:
            return float(row[column].replace(decimal_mark, "."))
        except ValueError:
            problem = f"{column} is {row[column]!r}, and must be a plain number like 1.5"
            raise ValueError(problem) from None

    def whole(column: str) -> int:
        if not number(column).is_integer():
            raise ValueError(f"{column} is {number(column):g}, and must be a whole number")
        return int(number(column))

    fields: Values = {name: row[name].removeprefix("'") for name in Entry._fields}
    fields |= {"seed": whole("seed"), "value": whole("value") if row["value"] else None}
    metrics = {name: number(name) for name in METRICS if row[name]}
    return Entry.of(fields), {k: score for k, score in metrics.items() if not math.isnan(score)}


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_ESCAPED_STARTS) else cell
