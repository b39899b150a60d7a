"""Drawing a finished run's figures into its folder."""

import contextlib

import jax
import numpy as np

from posjax.errors import InputError
from posjax.models.predictor import Predictor, parts_of
from posjax.reporting.figures import CURVES, as_png, attention_figure, curves_figure, has_curves
from posjax.runs.folder import RunFolder


def draw_figures(predictor: Predictor) -> None:
    model, origin = parts_of(predictor)
    figures = {f"{of}.png": curves_figure(of, [origin]) for of in CURVES if has_curves(of, origin)}
    with contextlib.suppress(InputError):  # Not every model keeps its attention weights.
        example = model.form.example()
        weights, on_zeros = (
            model.attention(predictor.variables["params"], inputs)
            for inputs in (example, jax.tree.map(np.zeros_like, example))
        )
        title = origin.title + ", on one random input" * (not np.allclose(weights, on_zeros))
        figures["attention.png"] = attention_figure(weights, title, model.layer_names())
    folder = RunFolder(str(origin.workdir))
    for name, figure in figures.items():
        folder.write(name, as_png(figure))
    print(f"\nWeights, results and figures are in {folder.name}")
