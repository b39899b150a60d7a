"""The figures of a run. They use no pyplot, so they need no display."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from posjax.reporting.published import published_mse
from posjax.reporting.tables import relative_mse_by_length
from posjax.training.run_folder import RunFolder
from posjax.training.saved import load_trained

_MOST_MAPS_A_SIDE = 16


def draw_missing_figures(folder: RunFolder, results: Mapping[str, Any]) -> None:
    """Draws whichever figures a finished run lacks."""
    config = results["config"]
    title = f"{config['task'] or config['dataset']}, {config['model']}, n = {config['n']}"
    metrics = results["metrics"]

    def attention() -> Figure | None:
        experiment, params = load_trained(folder)
        if (weights := experiment.attention_maps(params)) is None:
            return None
        which = "" if config["model"] in ("positional", "looped") else ", on one random input"
        return attention_figure(weights, title + which, experiment.map_labels)

    drawings: dict[str, Callable[[], Figure | None]] = {
        "loss.png": lambda: _loss_figure(folder.read_history(), title),
        "attention.png": attention,
    }
    if "mse" in metrics["train"]:
        drawings["scale.png"] = lambda: scale_figure(metrics, published_mse(config), title)
    if "length" in metrics:
        drawings["length.png"] = lambda: _length_figure(metrics["length"], config["n"], title)
    for name, draw in drawings.items():
        if not (folder.path / name).exists() and (figure := draw()):
            save_figure(folder, name, figure)


def save_figure(folder: RunFolder, name: str, figure: Figure) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    folder.write(name, image.getvalue())


def _loss_figure(history: Sequence[Mapping[str, Any]], title: str) -> Figure:
    by_entropy = any("validation_cross_entropy" in row for row in history)
    key = "validation_cross_entropy" if by_entropy else "validation_mse"
    figure, axes = _error_axes(title, "step", "cross-entropy" if by_entropy else "MSE")
    steps = [row["step"] for row in history]
    axes.plot(steps, [row["loss"] for row in history], ".-", label="training")
    axes.plot(steps, [row[key] for row in history], ".--", label="validation")
    return _finish(figure, axes)


def scale_figure(metrics: Mapping[str, Any], published: Mapping[str, Any], title: str) -> Figure:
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


def _length_figure(by_length: Mapping[str, Any], trained_length: int, title: str) -> Figure:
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


def _error_axes(title: str, x_label: str, y_label: str = "MSE") -> tuple[Figure, Any]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure, axes


def _finish(figure: Figure, axes: Any) -> Figure:
    if any((np.asarray(line.get_ydata(), float) > 0).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.legend()
    return figure
