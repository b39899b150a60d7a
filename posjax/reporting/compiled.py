"""The table and the figures of a compiled run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from posjax.models.predictor import Predictor
from posjax.reporting.figures import attention_figure, save_figure, scale_figure
from posjax.reporting.tables import format_table
from posjax.training.run_folder import RunFolder

_COLUMNS = {"mse": "MSE", "relative_error": "relative error", "worst_error": "worst error"}


def compiled_summary(exact: Predictor, results: Mapping[str, Any]) -> str:
    network = exact.model.network
    rows = [
        [f"c = {scale}", *(f"{scores[name]:.2e}" for name in _COLUMNS)]
        for scale, scores in results["metrics"]["scale"].items()
    ]
    return (
        f"{_title(results)}: layers {network.num_layers}, heads {network.num_heads}, "
        f"width {network.features}, parameters {results['parameters']:,}\n\n"
        f"{format_table([['', *_COLUMNS.values()], *rows])}\n\n"
        "The worst error is over the list's largest input or output magnitude."
    )


def draw_compiled_figures(folder: RunFolder, exact: Predictor, results: Mapping[str, Any]) -> None:
    title = _title(results)
    save_figure(folder, "scale.png", scale_figure(results["metrics"], {}, title))
    weights = exact.attention(np.zeros(exact.model.n))
    save_figure(folder, "attention.png", attention_figure(weights, title))


def _title(results: Mapping[str, Any]) -> str:
    return "{task}, exact, n = {n}".format(**results["config"])
