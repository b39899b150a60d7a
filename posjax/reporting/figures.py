"""The figures of a run. They avoid pyplot, so they work without a display."""

import contextlib
import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import PowerNorm

from posjax.errors import InputError
from posjax.reporting.legends import legend_entries
from posjax.reporting.published import published_mse
from posjax.reporting.tables import heading, relative_mse_by_length
from posjax.storage.saved import Origin
from posjax.types import Json

_MOST_MAPS_A_SIDE, _MOST_TICKS = 16, 6
_LEGEND_WIDTH = 50  # In characters.


class Figure(matplotlib.figure.Figure):
    """A figure that is saved with TrueType fonts.

    Matplotlib embeds Type 3 fonts by default, and publishers refuse those.
    """

    def savefig(self, fname: Any, **options: Any) -> None:
        # Leave the rcParams alone when saving into a `PdfPages`. It embeds its fonts only when it
        # closes, using the rcParams in force at that time, so text drawn under other rcParams would
        # be garbled.
        truetype = matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42})
        with contextlib.nullcontext() if isinstance(fname, PdfPages) else truetype:
            super().savefig(fname, **options)

    def _repr_png_(self) -> bytes:
        """Lets a notebook display the figure without pyplot."""
        return as_png(self)


def curves_figure(of: str, runs: Sequence[Origin], size_label: str) -> Figure:
    """Plots one kind of curve for these runs: `of` is "loss", "scale" or "length".

    `size_label` is the label of the x axis if `of` is "length".
    """
    if of not in CURVES:
        raise InputError(f"of={of!r}: must be one of {', '.join(CURVES)}, or attention")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, names = figure.subplots(), legend_entries([run.config for run in runs])
    axes.set_xlabel(size_label)  # The loss and scale curves overwrite this label.
    for index, (run, name) in enumerate(zip(runs, names, strict=True)):
        if not has_curves(of, run):
            raise InputError(f"of={of!r}: {run.title} has no such curve")
        label = f"{name} ({index + 1})" if names.count(name) > 1 else name
        CURVES[of](axes, run, label, f"C{index}" if len(runs) > 1 else None)
    tasks = ", ".join(dict.fromkeys(run.task_name for run in runs))
    axes.set_title(runs[0].title if len(runs) == 1 else tasks, parse_math=False)
    curves = (line for line in axes.lines if line.get_transform() is axes.transData)
    values = np.concatenate([[], *(np.asarray(line.get_ydata(), float) for line in curves)])
    if (values > 0).any() and not (values < 0).any() and axes.get_ylabel() != "accuracy":
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    labels = [textwrap.fill(str(line.get_label()), _LEGEND_WIDTH) for line in axes.lines]
    for text in axes.legend(axes.lines, labels).get_texts():
        text.set_parse_math(False)
    return figure


def has_curves(of: str, run: Origin) -> bool:
    if of == "loss":
        return run.seed is not None
    return bool(run.results and run.results["metrics"].get(of))


def as_png(figure: matplotlib.figure.Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def tick_at(axes: Axes, xs: Sequence[float]) -> None:
    """Puts x ticks at these increasing values, or at a few of them if there are many."""
    ticks = xs if len(xs) <= _MOST_TICKS else [*xs[:2], xs[(len(xs) - 1) // 2], xs[-1]]
    axes.set_xticks(ticks, [f"{x / 1000:g}k" if 1000 <= x < 1e6 else f"{x:g}" for x in ticks])
    axes.set_xticks([], minor=True)


def _draw_loss(axes: Axes, run: Origin, label: str, colour: str | None) -> None:
    keys = (key for row in run.history for key in row if key.startswith("validation_"))
    key, steps = next(keys, "validation_loss"), [row["step"] for row in run.history]
    axes.set(xlabel="step", ylabel=heading(key.removeprefix("validation_")))
    for name, split, style in [("loss", "training", ".-"), (key, "validation", ".--")]:
        values = [row[name] for row in run.history]
        axes.plot(steps, values, style, color=colour, label=f"{label}, {split}")


def _draw_scale(axes: Axes, run: Origin, label: str, colour: str | None) -> None:
    """Plots a run's test score against the scale of the test values.

    `colour` is None if this is the only run in the figure. The paper's results for the same
    settings are then drawn too, if there are any.
    """
    assert run.results is not None
    results, metrics = run.results, run.results["metrics"]
    scales = sorted(metrics["scale"], key=float)
    score = "mse" if "mse" in metrics["train"] else "accuracy"
    axes.set(xlabel="scale c", ylabel=heading(score), xscale="log")

    def curve(scores: Json, group: str = "scale", name: str = score) -> tuple[np.ndarray, ...]:
        return np.array(scales, float), np.array([scores[group][c][name] for c in scales], float)

    (line,) = axes.plot(*curve(metrics), "o-", color=colour, label=label)
    if "range" in results:
        (xs, least), (_, most) = (curve(results["range"][end]) for end in ("min", "max"))
        axes.fill_between(xs, least, most, color=line.get_color(), alpha=0.15, linewidth=0)
    for group in sorted(metrics.keys() & {"seen_names", "unseen_names"}):
        of_group = f"{label}, {group.replace('_', ' ')}"
        axes.plot(*curve(metrics, group), "^-.", color=colour, label=of_group)
        axes.plot(*curve(metrics, name="floor_mse"), "k:", label="query-blind floor")
    if published := published_mse(results["config"]) if colour is None else {}:
        theirs = [float(scale) for scale in published]
        low, median, high = zip(*published.values(), strict=True)
        axes.plot(theirs, median, "s--", color="0.35", label="paper: median and range of 10 runs")
        axes.fill_between(theirs, low, high, color="0.88")
    tick_at(axes, sorted({float(scale) for scale in (*scales, *published)}))


def _draw_length(axes: Axes, run: Origin, label: str, colour: str | None) -> None:
    assert run.results is not None
    axes.set(ylabel="MSE over the mean squared target", xscale="log")
    curves = relative_mse_by_length(run.results["metrics"]["length"])
    for (family, curve), style in zip(curves.items(), ("o-", "s--", "^-."), strict=False):
        errors = np.array(list(curve.values()), float)
        axes.plot(list(curve), errors, style, color=colour, label=f"{label}, {family}")
    trained = f"{label}, largest in training"
    axes.axvline(run.settings["n"], color=colour or "0.35", linestyle=":", label=trained)


CURVES = {"loss": _draw_loss, "scale": _draw_scale, "length": _draw_length}


def attention_figure(weights: np.ndarray, title: str, labels: Sequence[str] = ()) -> Figure:
    """Draws weights [layers, heads, N, N] as heat maps: a column per layer, a row per head."""
    shown = weights[:_MOST_MAPS_A_SIDE, :_MOST_MAPS_A_SIDE]
    if shown.shape != weights.shape:
        title += f" (the first of {len(weights)} layers and {weights.shape[1]} heads)"
    layers, heads, nodes = shown.shape[:3]
    figure = Figure(figsize=(max(6, 1.2 * layers + 1.8), 1.2 * heads + 1.4))
    grid = figure.subplots(heads, layers, squeeze=False)
    # A square-root colour scale, as trained weights are mostly small.
    shades = PowerNorm(0.5, vmin=0, vmax=1)
    ticks = range(0, nodes, 1 if nodes <= 10 else 2 ** (nodes - 2).bit_length() // 4)
    for (head, layer), axes in np.ndenumerate(grid):
        image = axes.imshow(shown[layer, head], norm=shades, cmap="Greys")
        axes.set(xticks=ticks if head == heads - 1 else [], yticks=ticks if layer == 0 else [])
        axes.tick_params(labelsize="x-small", length=2, pad=1)
        axes.set_ylabel(f"head {head}" if layer == 0 else "")
        if head == 0:
            axes.set_title(labels[layer] if labels else f"layer {layer}", fontsize="medium")
    # Set the margins by hand, in inches. A layout engine takes seconds on a grid of this size.
    width, height = figure.get_size_inches()
    figure.subplots_adjust(0.6 / width, 0.7 / height, 1 - 1.1 / width, 1 - 0.7 / height, 0.1, 0.1)
    bar = figure.add_axes((1 - 0.9 / width, 0.7 / height, 0.12 / width, 1 - 1.4 / height))
    figure.colorbar(image, cax=bar, label="weight")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Row i: what node i attends to. Any scratch node is last.", fontsize="medium")
    return figure
