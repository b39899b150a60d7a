"""The figures of a report.

Each curve has its own marker as well as its own colour, so the figures can be read in greyscale.
"""

import itertools
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes

from posjax.reporting.figures import Figure, tick_at
from posjax.reporting.tables import heading
from posjax.sweeps.curves import Curve, Finished, study_curves
from posjax.sweeps.studies import STUDIES
from posjax.types import Values

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES: list[Values] = [{"marker": "os^DvP"[i % 6], "color": _COLOURS[i % 7]} for i in range(24)]
X_LABELS = {
    None: "scale c",
    "train_samples": "training samples",
    "n": "list length",
    "mlp_width": "MLP width",
    "num_layers": "layers",
}


def panels_of(finished: Finished) -> dict[str, tuple[str, str]]:
    """Maps the title of each panel in a study's figure to the task and the test that it shows."""
    study = STUDIES[next(iter(finished)).study]
    known = list(study.tasks)
    tasks = sorted({e.task for e in finished}, key=lambda task: ([*known, task].index(task), task))
    return {
        task if test == "scale" else f"{task}, {heading_of(test)}": (task, test)
        for test, task in itertools.product(study.tests, tasks)
    }


def heading_of(test: str) -> str:
    return test.replace("scale/", "c = ").removeprefix("ood/").replace("_", " ")


def study_figure(finished: Finished) -> Figure:
    """Draws a panel for each task and test. All the runs must be of one study and recipe."""
    first, panels = next(iter(finished)), panels_of(finished)
    study = STUDIES[first.study]
    one_task = len(panels) == len(study.tests)
    rows = 1 if one_task else len(study.tests)
    columns = len(panels) // rows
    figure = Figure(figsize=(max(7, 3.1 * columns), 2.9 * rows + 1.2), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharey=one_task)
    for axes, (title, (task, test)) in zip(grid.flat, panels.items(), strict=True):
        curves = study_curves(finished, task, test, study.metric)
        _draw(axes, curves, log_x=study.setting != "num_layers")
        for floor in study_curves(finished, task, test, "floor_mse")[:1]:
            medians = [spread.median for spread in floor.points.values()]
            axes.plot(list(floor.points), medians, "k:", label=heading("floor_mse"))
        axes.set_title(title, parse_math=False, fontsize="medium")
        axes.set_xlabel(X_LABELS[study.setting])
    for axes in grid[:, 0]:
        axes.set_ylabel(heading(study.metric))
    figure.suptitle(
        f"{study.title} ({first.recipe}): median and range over seeds", parse_math=False
    )
    lines = {str(line.get_label()): line for axes in grid.flat for line in axes.lines}
    has_paper = any(label.endswith("paper") for label in lines)
    credit = "paper: Back de Luca et al. 2025, ten runs" if has_paper else None
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=4, title=credit)
    return figure


def ranking_figure(task: str, metric: str, curves: Sequence[Curve]) -> Figure:
    """Draws the validation scores of the best-ranked settings, one row each, best first.

    If the runs were tested at several scales, a second panel shows their error against the scale.
    """
    drawn = curves[: len(_STYLES)]
    labels = [textwrap.fill(curve.label, 36) for curve in drawn]
    by_scale = [
        {float(test.removeprefix("scale/")): at for test, at in points if test.startswith("scale/")}
        for points in (curve.points.items() for curve in drawn)
    ]
    has_scales, lines = max(map(len, by_scale)) > 1, 1 + max(text.count("\n") for text in labels)
    height = max(3.5, 1.2 + len(drawn) * (0.12 + 0.16 * lines))
    figure = Figure(figsize=(12.5 if has_scales else 7, height), layout="constrained")
    ranking, *others = figure.subplots(1, 2 if has_scales else 1, squeeze=False).flat
    for row, curve in enumerate(drawn):
        if spread := curve.points.get("validation"):
            band = [row - 0.2, row + 0.2], spread.low, spread.high
            ranking.plot(spread.median, row, **_STYLES[row])
            ranking.fill_betweenx(*band, color=_STYLES[row]["color"], alpha=0.25, linewidth=0)
    ranking.set_yticks(range(len(drawn)), labels, parse_math=False, fontsize="small")
    ranking.set(ylim=(len(drawn) - 0.5, -0.5), xlabel=f"validation {heading(metric)}")
    if ranking.dataLim.xmax > 10 * ranking.dataLim.xmin and ranking.dataLim.xmax > 0:
        ranking.set_xscale("log")
    ranking.grid(alpha=0.3)
    for axes in others:
        _draw(axes, [Curve(labels[i], 0, points, i) for i, points in enumerate(by_scale) if points])
        axes.set(xlabel="scale c", ylabel=heading(metric))
        names = [label for label, points in zip(labels, by_scale, strict=True) if points]
        legend = axes.legend(axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)
    cut = f", the best {len(drawn)} of {len(curves)}" if len(drawn) < len(curves) else ""
    figure.suptitle(f"{task}{cut}: median and range over seeds", parse_math=False)
    return figure


def _draw(axes: Axes, curves: Sequence[Curve], log_x: bool = True) -> None:
    for curve in curves:
        style = _STYLES[curve.style]
        dashed: Values = {"fillstyle": "none", "linestyle": "--"} if curve.published else {}
        xs, spreads = zip(*sorted(curve.points.items()), strict=True)
        low, median, high = zip(*spreads, strict=True)
        axes.plot(xs, median, label=curve.label, markersize=5, linewidth=1.2, **style, **dashed)
        axes.fill_between(xs, low, high, color=style["color"], alpha=0.12, linewidth=0)
    if axes.dataLim.ymax > 0:
        axes.set(xscale="log" if log_x else "linear", yscale="log")
        tick_at(axes, sorted({x for curve in curves for x in curve.points}))
    axes.grid(alpha=0.3)
