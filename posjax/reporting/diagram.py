"""Draws which nodes send messages to which, in the style of a sorting-network diagram.

Each node is a horizontal line, called a *wire*, and each message is an arrow between two wires.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from posjax.reporting.figures import Figure

# The most nodes and steps that are drawn. 17 wires are enough for a list of 16 values and the extra
# scratch node that a model may append to it.
MOST_WIRES, MOST_STEPS = 17, 16


def network_figure(
    senders: Mapping[str, np.ndarray], steps: Sequence[str], title: str, nodes: Sequence[str] = ()
) -> Figure:
    """Draws the messages of each step as arrows between wires.

    `senders` maps each kind of message to an array [steps, nodes]. Entry [s, i] is the index of the
    node that sends to node i in step s, or -1 if node i receives nothing.
    """
    shape = next(iter(senders.values())).shape
    count, wires = min(shape[0], MOST_STEPS), min(shape[1], MOST_WIRES)
    if (count, wires) != shape:
        title += f" (the first {count} steps and {wires} nodes)"
    figure = Figure(figsize=(max(7, 0.9 * count + 1), 0.28 * wires + 2), layout="constrained")
    axes = figure.subplots()
    axes.hlines(range(wires), 0, count, color="0.8", linewidth=0.8, zorder=0)
    for index, (kind, table) in enumerate(senders.items()):
        shown = table[:count, :wires]
        step, receiver = np.nonzero((shown >= 0) & (shown < wires))
        sender, colour = shown[step, receiver], f"C{index}"
        axes.plot([], color=colour, label=kind)
        arrows = step + 0.1, sender, np.full(len(step), 0.8), receiver - sender
        axes.quiver(
            *arrows, color=colour, angles="xy", scale_units="xy", scale=1, units="dots", width=1.3
        )
    axes.set(xlim=(0, count), ylim=(wires - 0.5, -0.5), ylabel="node")
    axes.set_yticks(range(wires), nodes[:wires] or None)
    axes.set_xticks(np.arange(count) + 0.5, steps[:count])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
