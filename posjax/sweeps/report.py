"""Writes the report on a folder of runs: a self-contained page, `results.csv` and figures."""

import base64
import collections
import html
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from posjax.reporting.figures import Figure
from posjax.reporting.published import ScoreRange
from posjax.reporting.tables import heading
from posjax.storage.migrations import is_report_of_format_1
from posjax.sweeps.curves import Curve, Finished, ranked_curves, study_curves
from posjax.sweeps.figures import X_LABELS, heading_of, panels_of, ranking_figure, study_figure
from posjax.sweeps.folder import TABLE, Outcomes, SweepFolder
from posjax.sweeps.studies import CUSTOM, STUDIES
from posjax.sweeps.table import Entry, Scores, numeric_order

PAGE = "report.html"
# The page and the figures contain this text, which tells a later report that it may overwrite them.
_GENERATOR_MARK = "made by posjax report"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="made by posjax report">
<title>posjax report</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% }
details { overflow-x: auto }
summary { cursor: pointer }
table { border-collapse: collapse; font-size: 0.8rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left }
small { color: #555; white-space: nowrap }
</style>
<h1>posjax report</h1>"""
_NOTE_ON_THE_PAPER = """
<p>Rows and curves marked “paper” are the published figures of Back de Luca, Giapitzakis, Yang,
Veličković and Fountoulakis (ICML 2025). Only the <code>paper</code> recipe is like for like with
them. Every model keeps its biases, but for “bias free”.</p>
"""


class Section(NamedTuple):
    name: str  # The name of the figure's files, without an extension.
    title: str
    figure: Figure
    table: str


def write_report(folder: SweepFolder) -> Outcomes:
    """Writes a report on the runs that have finished. The sweep itself may still be running."""
    outcomes, files = read_outcomes(folder), {}
    page = [_HEAD, *_what_is_missing(outcomes)]
    for name, title, figure, table in sections(outcomes.finished):
        for form in ("png", "pdf"):
            figure.savefig(
                image := io.BytesIO(), format=form, metadata={"Creator": _GENERATOR_MARK}
            )
            files[f"{name}.{form}"] = image.getvalue()
        title, encoded = html.escape(title), base64.b64encode(files[f"{name}.png"]).decode()
        page += [
            f'<h2>{title}</h2>\n<img alt="{title}" src="data:image/png;base64,{encoded}">',
            f"<details><summary>Medians and ranges</summary>{table}</details>",
        ]
    files[PAGE] = "\n".join(page).encode()
    if not (folder.has(PAGE) and is_report_of_format_1(folder.read(PAGE))):
        for name in files:
            if folder.has(name) and _GENERATOR_MARK.encode() not in folder.read(name):
                raise folder.refusal(f"holds a {name} that `report` did not write; move that file")
    folder.write(TABLE, outcomes.table.text_with(outcomes.finished).encode())
    for name, content in files.items():
        folder.write(name, content)
    return outcomes


def read_outcomes(folder: SweepFolder) -> Outcomes:
    """Reads the folder's runs, and sorts the finished runs into the order of their figures."""
    outcomes, order = folder.outcomes(), [*STUDIES, CUSTOM]
    if not (outcomes.finished or outcomes.missing):
        raise folder.refusal("holds no plan and no runs; must be the folder that holds the runs")
    entries = sorted(
        outcomes.finished, key=lambda entry: (order.index(entry.study), _figure_key(entry))
    )
    return outcomes._replace(finished={entry: outcomes.finished[entry] for entry in entries})


def sections(finished: Finished) -> Iterator[Section]:
    """Yields the report's sections, each with a figure and a table.

    A study of the paper gets one section for each `Entry.recipe` (preset and number of steps) that
    it was run with. Custom runs get one section for each task.
    """
    by_figure: dict[tuple[str, str], dict[Entry, Scores]] = collections.defaultdict(dict)
    for entry, scores in finished.items():
        by_figure[entry.study, _figure_key(entry)][entry] = scores
    names: set[str] = set()
    for (study, part), runs in by_figure.items():
        name = study + "-" + re.sub(r"[^\w-]", "_", part)[-100:]
        names.add(name := f"{name}-{len(names)}" if name in names else name)
        if study == CUSTOM:
            metric, curves = ranked_curves(runs)
            tests = sorted({test for curve in curves for test in curve.points}, key=numeric_order)
            columns = {test: heading_of(test) for test in ("validation", *tests)}
            table = _table(f"{heading(metric)} of", columns, curves)
            yield Section(name, part, ranking_figure(part, metric, curves), table)
        else:
            curves = [
                curve._replace(label=f"{panel}: {curve.label}")
                for panel, (task, test) in panels_of(runs).items()
                for curve in study_curves(runs, task, test, STUDIES[study].metric)
            ]
            xs = sorted({x for curve in curves for x in curve.points})
            columns = {x: f"{X_LABELS[STUDIES[study].setting]} = {x:g}" for x in xs}
            table = _table(f"{heading(STUDIES[study].metric)} of", columns, curves)
            yield Section(name, f"{STUDIES[study].title} ({part})", study_figure(runs), table)


def _figure_key(entry: Entry) -> str:
    """Returns the key that groups entries into figures.

    A study has a figure for each recipe, and custom runs have a figure for each task.
    """
    return entry.task if entry.study == CUSTOM else entry.recipe


def _what_is_missing(outcomes: Outcomes) -> Iterator[str]:
    studies = {entry.study for entry in [*outcomes.finished, *outcomes.missing]} - {CUSTOM}
    commands = {entry.run: entry.command or entry.run for entry in outcomes.missing}
    finished = len({entry.run for entry in outcomes.finished})
    yield f"<p>{finished} of {finished + len(commands)} planned runs have finished.</p>"
    if studies:
        yield _NOTE_ON_THE_PAPER
    if studies and (absent := [name for name in STUDIES if name not in studies]):
        yield f"<p>Not planned in this folder: {', '.join(absent)}.</p>"
    if commands:
        items = "".join(f"<li><code>{html.escape(c)}</code></li>" for c in commands.values())
        yield f"<details><summary>Missing runs</summary><ul>{items}</ul></details>"


def _table(corner: str, columns: Mapping[Any, str], curves: Iterable[Curve]) -> str:
    rows = [_row("th", map(html.escape, [corner, "seeds", *columns.values()]))]
    for curve in curves:
        cells = (_cell(curve.points.get(x)) for x in columns)
        rows.append(_row("td", [html.escape(curve.label), str(curve.seeds), *cells]))
    return f"<table>{''.join(rows)}</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>\n"


def _cell(spread: ScoreRange | None) -> str:
    if spread is None:
        return "-"
    if spread.low == spread.high:
        return f"{spread.median:.2e}"
    return f"{spread.median:.2e}<br><small>{spread.low:.1e} to {spread.high:.1e}</small>"
