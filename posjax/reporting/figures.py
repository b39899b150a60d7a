"""The three figures of a run. They use no pyplot, so they need no display."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from posjax.reporting.published import published_mse
from posjax.training.run_folder import RunFolder
from posjax.training.saved import load_predictor

_MOST_MAPS_A_SIDE = 16


def draw_missing_figures(folder: RunFolder, results: Mapping[str, Any]) -> None:
    """Draws whichever figures a finished run lacks."""
    config = results["config"]
    title = f"{config['task'] or config['dataset']}, {config['model']}, n = {config['n']}"

    def attention() -> Figure:
        values = np.random.default_rng(0).uniform(-2, 2, config["n"])
        which = "" if config["model"] == "positional" else ", on one random list"
        return attention_figure(load_predictor(folder.path).attention(values), title + which)

    drawings: dict[str, Callable[[], Figure]] = {
        "loss.png": lambda: loss_figure(folder.read_history(), title),
        "scale.png": lambda: scale_figure(results["metrics"], published_mse(config), title),
        "attention.png": attention,
    }
    for name, draw in drawings.items():
        if not (folder.path / name).exists():
            save_figure(folder, name, draw())


def save_figure(folder: RunFolder, name: str, figure: Figure) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    folder.write(name, image.getvalue())


def loss_figure(history: Sequence[Mapping[str, Any]], title: str) -> Figure:
    figure, axes = _mse_axes(title, "step")
    steps = [row["step"] for row in history]
    axes.plot(steps, [row["loss"] for row in history], ".-", label="training")
    axes.plot(steps, [row["validation_mse"] for row in history], ".--", label="validation")
    return _finish(figure, axes)


def scale_figure(metrics: Mapping[str, Any], published: Mapping[str, Any], title: str) -> Figure:
    figure, axes = _mse_axes(title, "scale c")
    scales = sorted(metrics["scale"], key=float)
    errors = np.array([metrics["scale"][scale]["mse"] for scale in scales], float)
    axes.plot([float(scale) for scale in scales], errors, "o-", label="this run")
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


def attention_figure(weights: np.ndarray, title: str) -> Figure:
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
            axes.set_title(f"layer {layer}", fontsize="medium")
    # Margins in inches. A layout engine takes seconds on a grid of this size.
    width, height = figure.get_size_inches()
    figure.subplots_adjust(0.4 / width, 0.5 / height, 1 - 1.1 / width, 1 - 0.7 / height, 0.1, 0.1)
    bar = figure.add_axes((1 - 0.9 / width, 0.5 / height, 0.12 / width, 1 - 1.2 / height))
    figure.colorbar(image, cax=bar, label="weight")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Row i: what node i attends to. The scratch node is last.", fontsize="medium")
    return figure


def _mse_axes(title: str, x_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel="MSE")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure, axes


def _finish(figure: Figure, axes: Any) -> Figure:
    if any((np.asarray(line.get_ydata(), float) > 0).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.legend()
    return figure
