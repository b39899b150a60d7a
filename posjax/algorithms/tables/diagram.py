"""A picture of a table, with an arrow to each cell from every neighbour that it reads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The gap at each end of an arrow, as a fraction of the distance between its two cells.
_MARGIN = 0.15


def table_figure(
    is_inner: np.ndarray,
    reads: Mapping[str, tuple[int, int]],
    axis_labels: tuple[str, str],
    title: str,
) -> "Figure":
    """Draws a grid of cells, with arrows into each inner cell from the neighbours that it reads.

    `is_inner` is a boolean matrix that is false for the border cells. `reads` maps each arrow's
    label to the neighbour's offset, as (rows up, columns to the left).
    """
    from posjax.reporting.figures import Figure  # Matplotlib is slow to import.

    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    rows, columns = np.nonzero(is_inner)
    axes.scatter(*np.nonzero(~is_inner)[::-1], color="white", edgecolor="0.4", label="border")
    axes.scatter(columns, rows, color="0.2")
    for index, (label, (down, across)) in enumerate(reads.items()):
        tails = columns - (1 - _MARGIN) * across, rows - (1 - _MARGIN) * down
        lengths = (np.full(len(rows), (1 - 2 * _MARGIN) * step) for step in (across, down))
        colour = f"C{index}"
        axes.quiver(
            *tails, *lengths, color=colour, angles="xy", scale_units="xy", scale=1, width=0.004
        )
        axes.plot([], color=colour, label=label)
    axes.set(ylabel=axis_labels[0], xlabel=axis_labels[1], aspect="equal")
    axes.set(yticks=range(is_inner.shape[0]), xticks=range(is_inner.shape[1]))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
