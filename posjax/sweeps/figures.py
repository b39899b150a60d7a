"""A study's figure. Markers tell the curves apart, so it can be read without colour."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from posjax.reporting.published import published_name
from posjax.sweeps.curves import Curve, our_curve, published_curve
from posjax.sweeps.folder import Scores
from posjax.sweeps.plans import Entry
from posjax.sweeps.studies import STUDIES

MARKERS = "os^DvPX"
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_X_LABELS = {
    None: "scale c",
    "train_samples": "training samples",
    "n": "list length",
    "mlp_width": "MLP width",
    "num_layers": "layers",
}
_MOST_TICKS = 6


def study_figure(finished: Mapping[Entry, Scores]) -> Figure:
    """A panel for each task and test. `finished` is of one study and recipe."""
    first = next(iter(finished))
    study = STUDIES[first.study]
    tasks = sorted_tasks(finished)
    shape = (1, len(study.tests)) if len(tasks) == 1 else (len(study.tests), len(tasks))
    figure = Figure(figsize=(max(7, 3.1 * shape[1]), 2.9 * shape[0] + 1.2), layout="constrained")
    panels = figure.subplots(*shape, squeeze=False, sharey=len(tasks) == 1).flat
    legend: dict[object, Artist] = {}
    for axes, (test, task) in zip(panels, itertools.product(study.tests, tasks), strict=True):
        _draw_panel(axes, finished, task, test)
        axes.set_title(f"{task}{label_of_test(test)}", parse_math=False, fontsize="medium")
        axes.set_xlabel(_X_LABELS[study.setting])
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel("MSE" if study.metric == "mse" else "cross-entropy")
        legend |= {line.get_label(): line for line in axes.lines}
    figure.suptitle(f"{study.title} ({first.recipe}): median and range over seeds")
    credit = "paper: Back de Luca et al. 2025, ten runs"
    figure.legend(
        handles=list(legend.values()),
        loc="outside lower center",
        ncols=4,
        title=credit if any(str(label).endswith("paper") for label in legend) else None,
    )
    return figure


def sorted_tasks(finished: Mapping[Entry, Scores]) -> list[str]:
    """The study's own in its order, and then a user's."""
    known = list(STUDIES[next(iter(finished)).study].tasks)
    return sorted({e.task for e in finished}, key=lambda task: ([*known, task].index(task), task))


def label_of_test(test: str) -> str:
    """What follows a task's name."""
    words = test.replace("scale/", "c = ").removeprefix("ood/").replace("_", " ")
    return "" if test == "scale" else f", {words}"


def _draw_panel(axes: Axes, finished: Mapping[Entry, Scores], task: str, test: str) -> None:
    name = next(iter(finished)).study
    study = STUDIES[name]
    floor: Curve = {}
    for variant, marker, colour in zip(study.variants, MARKERS, COLOURS, strict=False):
        ours = our_curve(finished, task, variant, test, study.metric)
        draw_curve(axes, ours, variant.replace("_", " "), marker=marker, color=colour)
        theirs = published_curve(name, task, variant, test)
        hollow = {"marker": marker, "color": colour, "fillstyle": "none", "linestyle": "--"}
        draw_curve(axes, theirs, f"{published_name(variant)}, paper", **hollow)
        floor = floor or our_curve(finished, task, variant, test, "floor_mse")
    draw_curve(axes, floor, "query-blind floor", color="black", linestyle=":")

    xs = sorted({x for line in axes.lines for x in np.ravel(line.get_xdata())})
    if any(y > 0 for line in axes.lines for y in np.ravel(line.get_ydata())):
        axes.set(xscale="linear" if study.setting == "num_layers" else "log", yscale="log")
        ticks = xs if len(xs) <= _MOST_TICKS else [*xs[:2], xs[(len(xs) - 1) // 2], xs[-1]]
        axes.set_xticks(ticks, [f"{x / 1000:g}k" if x >= 1000 else f"{x:g}" for x in ticks])
        axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)


def draw_curve(axes: Axes, curve: Curve, label: str, **style: Any) -> None:
    if curve:
        low, median, high = zip(*curve.values(), strict=True)
        axes.plot(list(curve), median, label=label, markersize=5, linewidth=1.2, **style)
        axes.fill_between(list(curve), low, high, color=style["color"], alpha=0.12, linewidth=0)
