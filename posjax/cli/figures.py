"""Draws a finished run's figures, and saves them in its folder."""

import contextlib

from posjax.errors import InputError
from posjax.predictor import Predictor, parts_of
from posjax.storage.folder import RunFolder


def draw_figures(predictor: Predictor) -> None:
    from posjax.reporting.figures import CURVES, as_png, has_curves  # Matplotlib is slow to import.

    _, origin = parts_of(predictor)
    figures = {f"{of}.png": predictor.plot(of=of) for of in CURVES if has_curves(of, origin)}
    with contextlib.suppress(InputError):  # Not every model keeps its attention weights.
        figures["attention.png"] = predictor.plot(of="attention")
    folder = RunFolder(str(origin.workdir))
    for name, figure in figures.items():
        folder.write(name, as_png(figure))
    print(f"\nWeights, results and figures are in {folder.name}")
