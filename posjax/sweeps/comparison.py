"""The figure that compares a user's own runs, and the numbers behind it."""

import collections
import itertools
import textwrap
from collections.abc import Mapping
from typing import Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from posjax.reporting.published import Spread
from posjax.reporting.tables import heading
from posjax.sweeps.curves import spread_of
from posjax.sweeps.figures import COLOURS, MARKERS, draw_curve
from posjax.sweeps.folder import Scores
from posjax.sweeps.plans import Entry

_MOST_DRAWN = 24


class Contender(NamedTuple):
    """Runs that differ only in their seed."""

    label: str
    seeds: int
    by_test: dict[str, Spread]


class Comparison(NamedTuple):
    """Of one task. The contender with the best validation score comes first."""

    metric: str
    contenders: list[Contender]


def compare(finished: Mapping[Entry, Scores]) -> Comparison:
    """`finished` is of one task. A seed that two folders hold counts once."""
    names = {name for scores in finished.values() for name in scores.get("validation", ())}
    metric = "cross_entropy" if "cross_entropy" in names else "mse"
    labels = {entry.recipe: entry.variant for entry in finished}
    by_seed: dict[str, dict[int, Scores]] = collections.defaultdict(dict)
    for entry, scores in finished.items():
        by_seed[entry.recipe][entry.seed] = scores
    contenders = []
    for recipe, seeds in by_seed.items():
        by_test = collections.defaultdict(list)
        for test, metrics in (pair for scores in seeds.values() for pair in scores.items()):
            if metric in metrics:
                by_test[test].append(metrics[metric])
        spreads = {test: spread_of(values) for test, values in by_test.items()}
        contenders.append(Contender(labels[recipe], len(seeds), spreads))
    unscored = Spread(*[float("inf")] * 3)
    contenders.sort(key=lambda each: each.by_test.get("validation", unscored).median)
    return Comparison(metric, contenders)


def comparison_figure(task: str, comparison: Comparison) -> Figure:
    """Each contender's validation score, and beside them its error against the scale."""
    drawn = comparison.contenders[:_MOST_DRAWN]
    labels = [textwrap.fill(each.label, 44) for each in drawn]
    curves = [
        dict(sorted((float(t[6:]), at) for t, at in each.by_test.items() if t[:6] == "scale/"))
        for each in drawn
    ]
    lines, panels = max(label.count("\n") + 1 for label in labels), 1 + (max(map(len, curves)) > 1)
    height = max(3.5, 1.2 + len(drawn) * (0.12 + 0.16 * lines))
    figure = Figure(figsize=(3.5 + 3.75 * panels, height), layout="constrained")
    ranking, *by_scale = figure.subplots(1, panels, squeeze=False).flat
    styles = zip(itertools.cycle(MARKERS[:-1]), itertools.cycle(COLOURS))  # No pair comes twice.
    for row, (each, curve, (marker, colour)) in enumerate(zip(drawn, curves, styles, strict=False)):
        if spread := each.by_test.get("validation"):
            ranking.plot(spread.median, row, marker=marker, color=colour)
            ranking.fill_betweenx([row - 0.3, row + 0.3], *spread[::2], color=colour, alpha=0.25)
        for axes in by_scale:
            draw_curve(axes, curve, each.label, marker=marker, color=colour)
    ranking.set_yticks(range(len(drawn)), labels, parse_math=False, fontsize="small")
    ranking.set(ylim=(len(drawn) - 0.5, -0.5), xlabel=f"validation {heading(comparison.metric)}")
    _finish(ranking, "x")
    for axes in by_scale:
        axes.set(xlabel="scale c", ylabel=heading(comparison.metric))
        _finish(axes, "y")
    cut = f", the best {len(drawn)} of {len(comparison.contenders)}" * (drawn != comparison[1])
    figure.suptitle(f"{task}{cut}: median and range over seeds", parse_math=False)
    return figure


def _finish(axes: Axes, scores_along: Literal["x", "y"]) -> None:
    if getattr(axes.dataLim, f"{scores_along}max") > 0:
        axes.set(**{f"{scores_along}scale": "log"})
        axes.tick_params(scores_along, which="minor", labelsize="x-small", labelrotation=45)
    axes.grid(alpha=0.3)
