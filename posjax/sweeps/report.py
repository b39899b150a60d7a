"""A sweep's report: one self-contained page, `results.csv`, and the figures."""

import base64
import collections
import html
import io
import itertools
import re
from collections.abc import Iterable, Mapping

from posjax.reporting.published import Spread, published_name
from posjax.reporting.tables import heading
from posjax.sweeps.comparison import Comparison, compare, comparison_figure
from posjax.sweeps.curves import our_curve, published_curve
from posjax.sweeps.figures import label_of_test, sorted_tasks, study_figure
from posjax.sweeps.folder import Outcomes, Scores, SweepFolder
from posjax.sweeps.own_runs import OWN
from posjax.sweeps.plans import Entry
from posjax.sweeps.studies import STUDIES

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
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
_OF_THE_PAPER = """
<p>Rows and curves marked “paper” are the published figures of Back de Luca, Giapitzakis, Yang,
Veličković and Fountoulakis (ICML 2025). Only the <code>paper</code> recipe is like for like with
them. Every model keeps its biases, but for “bias free”.</p>
"""


def write_report(folder: SweepFolder) -> Outcomes:
    """Of every run that has finished, whether or not the sweep has."""
    outcomes = folder.outcomes()
    if not (outcomes.finished or outcomes.missing):
        raise folder.refusal("holds no plan and no runs; must be the folder that holds the runs")
    order = [*STUDIES, OWN]
    by_figure: dict[tuple[str, str], dict[Entry, Scores]] = collections.defaultdict(dict)
    for entry in sorted(outcomes.finished, key=lambda e: (order.index(e.study), _part(e))):
        by_figure[entry.study, _part(entry)][entry] = outcomes.finished[entry]
    folder.write_table({e: scores for part in by_figure.values() for e, scores in part.items()})

    parts = [_HEAD, _what_is_missing(outcomes)]
    names: set[str] = set()
    for (study, part), finished in by_figure.items():
        if study == OWN:
            title, comparison = part, compare(finished)
            figure, table = comparison_figure(part, comparison), _own_table(comparison)
        else:
            title = f"{STUDIES[study].title} ({part})"
            figure, table = study_figure(finished), _table(finished)
        name = study + "-" + re.sub(r"[^\w-]", "_", part)[-100:]
        names.add(name := name + f"-{len(names)}" * (name in names))
        images = {"png": io.BytesIO(), "pdf": io.BytesIO()}
        for form, image in images.items():
            figure.savefig(image, format=form, dpi=100)
            folder.write(f"{name}.{form}", image.getvalue())
        title, encoded = html.escape(title), base64.b64encode(images["png"].getvalue()).decode()
        parts += [
            f'<h2>{title}</h2>\n<img alt="{title}" src="data:image/png;base64,{encoded}">',
            f"<details><summary>Medians and ranges</summary>{table}</details>",
        ]
    folder.write("report.html", "\n".join(parts).encode())
    return outcomes


def _part(entry: Entry) -> str:
    """A study has a figure for each recipe, and a user's own runs one for each task."""
    return entry.task if entry.study == OWN else entry.recipe


def _what_is_missing(outcomes: Outcomes) -> str:
    planned = {entry.study for entry in [*outcomes.finished, *outcomes.missing]} - {OWN}
    commands = {entry.run: entry.command or entry.run for entry in outcomes.missing}
    finished = len({entry.run for entry in outcomes.finished})
    parts = [_OF_THE_PAPER] if planned else []
    parts.append(f"<p>{finished} of {finished + len(commands)} planned runs have finished.</p>")
    if planned and (absent := [name for name in STUDIES if name not in planned]):
        parts.append(f"<p>Not planned in this folder: {', '.join(absent)}.</p>")
    if commands:
        items = "".join(f"<li><code>{html.escape(c)}</code></li>" for c in commands.values())
        parts.append(f"<details><summary>Missing runs</summary><ul>{items}</ul></details>")
    return "\n".join(parts)


def _own_table(comparison: Comparison) -> str:
    found = (test for each in comparison.contenders for test in each.by_test)
    tests = list(dict.fromkeys(["validation", *found]))
    header = [f"{heading(comparison.metric)} of", "seeds", *tests]
    lines = (
        _row("td", [html.escape(label), str(seeds), *(_cell(by_test.get(test)) for test in tests)])
        for label, seeds, by_test in comparison.contenders
    )
    return f"<table>{_row('th', map(html.escape, header))}{''.join(lines)}</table>"


def _table(finished: Mapping[Entry, Scores]) -> str:
    name = next(iter(finished)).study
    study = STUDIES[name]
    rows = []
    for task, test, variant in itertools.product(
        sorted_tasks(finished), study.tests, study.variants
    ):
        seeds = {e.seed for e in finished if (e.task, e.variant) == (task, variant)}
        if seeds:
            label = task + label_of_test(test)
            ours = our_curve(finished, task, variant, test, study.metric)
            rows.append(([label, variant.replace("_", " "), str(len(seeds))], ours))
            if theirs := published_curve(name, task, variant, test):
                rows.append(([label, f"{published_name(variant)}, paper", "10"], theirs))
    xs = sorted({x for _, curve in rows for x in curve})
    header = ["task", "model", "seeds", *(f"{study.setting or 'c'} = {x:g}" for x in xs)]
    lines = (
        _row("td", [*map(html.escape, labels), *(_cell(curve.get(x)) for x in xs)])
        for labels, curve in rows
    )
    return f"<table>{_row('th', header)}{''.join(lines)}</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>\n"


def _cell(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    if spread.low == spread.high:
        return f"{spread.median:.2e}"
    return f"{spread.median:.2e}<br><small>{spread.low:.1e} to {spread.high:.1e}</small>"
