"""The figures of a run. They use no pyplot, so they need no display."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from posjax.reporting.published import Spread, published_mse
from posjax.reporting.tables import relative_mse_by_length, title_of
from posjax.types import Json

_MOST_MAPS_A_SIDE = 16


def result_figures(history: Sequence[Json], results: Json) -> dict[str, Figure]:
    """Those that apply to this run, by file name."""
    config, metrics = results["config"], results["metrics"]
    title, figures = title_of(config), {}
    if "kind" not in config:
        figures["loss.png"] = _loss_figure(history, title)
    if "mse" in metrics["train"]:
        figures["scale.png"] = _scale_figure(metrics, published_mse(config), title)
    if "length" in metrics:
        figures["length.png"] = _length_figure(metrics["length"], config["n"], title)
    return figures


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _loss_figure(history: Sequence[Json], title: str) -> Figure:
    by_entropy = any("validation_cross_entropy" in row for row in history)
    key = "validation_cross_entropy" if by_entropy else "validation_mse"
    figure, axes = _error_axes(title, "step", "cross-entropy" if by_entropy else "MSE")
    steps = [row["step"] for row in history]
    axes.plot(steps, [row["loss"] for row in history], ".-", label="training")
    axes.plot(steps, [row[key] for row in history], ".--", label="validation")
    return _finish(figure, axes)


def _scale_figure(metrics: Json, published: Mapping[str, Spread], title: str) -> Figure:
    figure, axes = _error_axes(title, "scale c")
    scales = sorted(metrics["scale"], key=float)

    def plot(group: str, name: str, style: str, label: str) -> None:
        errors = np.array([metrics[group][scale][name] for scale in scales], float)
        axes.plot([float(scale) for scale in scales], errors, style, label=label)

    plot("scale", "mse", "o-", "this run")
    for group in sorted(metrics.keys() & {"seen_names", "unseen_names"}):
        plot(group, "mse", "^-.", "this run, " + group.replace("_", " "))
        plot("scale", "floor_mse", "k:", "query-blind floor")
    if published:
        theirs = [float(scale) for scale in published]
        low, median, high = zip(*published.values(), strict=True)
        axes.plot(theirs, median, "s--", color="0.35", label="paper: median and range of 10 runs")
        axes.fill_between(theirs, low, high, color="0.88")
    shown = sorted({*scales, *published}, key=float)
    if shown:
        axes.set_xscale("log")
    if 0 < len(shown) <= 10 and float(shown[-1]) <= 20:
        axes.set_xticks([float(scale) for scale in shown], shown)
        axes.set_xticks([], minor=True)
    return _finish(figure, axes)


def _length_figure(by_length: Json, trained_length: int, title: str) -> Figure:
    figure, axes = _error_axes(title, "length", "MSE over the mean squared target")
    curves = relative_mse_by_length(by_length)
    for (family, curve), style in zip(curves.items(), ("o-", "s--", "^-."), strict=True):
        axes.plot(list(curve), np.array(list(curve.values()), float), style, label=family)
    axes.axvline(trained_length, color="0.35", linestyle=":", label="longest in training")
    axes.set_xscale("log")
    return _finish(figure, axes)


def attention_figure(weights: np.ndarray, title: str, labels: Sequence[str] = ()) -> Figure:
    """Maps of weights [layers, heads, N, N], a column per layer and a row per head."""
    shown = weights[:_MOST_MAPS_A_SIDE, :_MOST_MAPS_A_SIDE]
    if shown.shape != weights.shape:
        title += f" (the first of {len(weights)} layers and {weights.shape[1]} heads)"
    layers, heads = shown.shape[:2]
    figure = Figure(figsize=(max(6, 1.2 * layers + 1.5), 1.2 * heads + 1.2))
    grid = figure.subplots(heads, layers, squeeze=False)
    shades = PowerNorm(0.5, vmin=0, vmax=1)  # Trained weights are mostly small.
    for (head, layer), axes in np.ndenumerate(grid):
        image = axes.imshow(shown[layer, head], norm=shades, cmap="Greys")
        axes.set(xticks=[], yticks=[], ylabel=f"head {head}" if layer == 0 else "")
        if head == 0:
            axes.set_title(labels[layer] if labels else f"layer {layer}", fontsize="medium")
    # Margins in inches. A layout engine takes seconds on a grid of this size.
    width, height = figure.get_size_inches()
    figure.subplots_adjust(0.4 / width, 0.5 / height, 1 - 1.1 / width, 1 - 0.7 / height, 0.1, 0.1)
    bar = figure.add_axes((1 - 0.9 / width, 0.5 / height, 0.12 / width, 1 - 1.2 / height))
    figure.colorbar(image, cax=bar, label="weight")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Row i: what node i attends to. Any scratch node is last.", fontsize="medium")
    return figure


def _error_axes(title: str, x_label: str, y_label: str = "MSE") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure, axes


def _finish(figure: Figure, axes: Axes) -> Figure:
    if any((np.asarray(line.get_ydata(), float) > 0).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.legend()
    return figure
