"""Plain-text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from posjax.reporting.published import published_mse


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Right-aligns each column. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def results_table(results: Mapping[str, Any]) -> str:
    """Error by scale, beside the paper's median where it has one."""

    def by_split(metrics: Mapping[str, Any]) -> dict[str, Any]:
        scales = sorted(metrics["scale"], key=float)
        tests = {f"c = {scale}": metrics["scale"][scale] for scale in scales}
        return {"train": metrics["train"], "validation": metrics["validation"], **tests}

    def column(metrics: Mapping[str, Any], name: str) -> list[str]:
        return [_number(scores[name]) for scores in by_split(metrics).values()]

    metrics = results["metrics"]
    columns = {"": list(by_split(metrics))}
    if "range" in results:
        columns["median MSE"] = column(metrics, "mse")
        columns |= {f"{end} MSE": column(results["range"][end], "mse") for end in ("min", "max")}
    else:
        columns["MSE"] = column(metrics, "mse")
    columns["MAPE %"] = column(metrics, "mape")
    columns["relative error"] = column(metrics, "relative_error")
    if published := published_mse(results["config"]):
        medians = {f"c = {scale}": spread.median for scale, spread in published.items()}
        columns["paper's MSE"] = [_number(medians.get(split)) for split in columns[""]]
    return format_table([list(columns), *zip(*columns.values(), strict=True)])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2e}"
