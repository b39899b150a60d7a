"""Plain-text tables."""

from collections.abc import Sequence

from flax import traverse_util

from posjax.reporting.published import COUNTERPARTS, published_mse
from posjax.tasks.lists.shapes import TEST_SHAPES
from posjax.tasks.lists.splits import LENGTH_GROUPS
from posjax.types import Json

_Rows = dict[str, Json]
_HEADINGS = {
    "mse": "MSE",
    "cross_entropy": "cross-entropy",
    "floor_mse": "query-blind floor",
    "mape": "MAPE %",
    "relative_error": "relative error",
    "wrong_infinities": "wrong infinities",
    "unparsed": "share unparsed",
    "worst_error": "worst error",
}
_SHARES = ("accuracy", "unparsed")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Right-aligns each column. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def results_table(results: Json) -> str:
    """Formats a run's scores as a table with a row for each split.

    If the paper has a run with the same settings, its median MSE is shown beside them.
    """
    rows = _rows(results["metrics"])
    names = list(rows["train"])
    columns = {"": list(rows)} | {heading(name): _column(rows, name) for name in names}
    if "range" in results:
        for end in ("min", "max"):
            columns[f"{end} {heading(names[0])}"] = _column(_rows(results["range"][end]), names[0])
    if published := published_mse(results["config"]):
        medians = {f"c = {scale}": spread.median for scale, spread in published.items()}
        columns["paper's MSE"] = [_number(medians.get(split)) for split in rows]
    parts = [format_table([list(columns), *zip(*columns.values(), strict=True)])]
    if "length" in results["metrics"]:
        parts.append(f"Relative MSE by length\n{_length_table(results['metrics'])}")
    if published and "floor_mse" in names and not results["config"]["unseen_names"]:
        parts.append("For c > 1 the paper's figures are of unseen names.")
    if published and results["config"]["model"] in COUNTERPARTS:
        parts.append(COUNTERPARTS[results["config"]["model"]][1])
    if "range" in results:
        parts.append(f"Medians of {len(results['seeds'])} seeds.")
    return "\n\n".join(parts)


def relative_mse_by_length(group: Json) -> dict[str, dict[int, float | None]]:
    """Returns the MSE divided by the mean squared target, for the tests at different lengths.

    The result is keyed by the family of inputs, which is the distribution of the test lists, and
    then by length.
    """
    curves: dict[str, dict[int, float | None]] = {}
    for length in sorted(group, key=int):
        for family, scores in group[length].items():
            error = scores["relative_error"]
            curves.setdefault(family, {})[int(length)] = None if error is None else error**2
    return curves


def _rows(metrics: Json) -> _Rows:
    rows: _Rows = {
        name: metrics[name] for name in ("train", "validation", "test") if name in metrics
    }
    rows |= {name.replace("_", " "): scores for name, scores in metrics.get("ood", {}).items()}
    rows |= {f"test {name!r}": scores for name, scores in metrics.get("tests", {}).items()}
    for group in ("scale", "seen_names", "unseen_names"):
        prefix = "" if group == "scale" else group.replace("_", " ") + ", "
        for scale in sorted(metrics.get(group, ()), key=float):
            rows[f"{prefix}c = {scale}"] = metrics[group][scale]
    shapes = metrics.get("shape", {})
    rows |= {name.replace("_", " "): shapes[name] for name in TEST_SHAPES if name in shapes}
    order = [*_HEADINGS, "accuracy"]
    flat = {split: traverse_util.flatten_dict(scores, sep="/") for split, scores in rows.items()}
    names = sorted(flat["train"], key=lambda name: [*order, name].index(name))
    return {split: {name: scores[name] for name in names} for split, scores in flat.items()}


def _length_table(metrics: Json) -> str:
    curves = {
        family + ("" if factor == 1 else f" x {factor:,}"): curve
        for group, factor in LENGTH_GROUPS.items()
        for family, curve in relative_mse_by_length(metrics[group]).items()
    }
    rows = [
        [f"{length:,}", *(_number(curve[length]) for curve in curves.values())]
        for length in next(iter(curves.values()))
    ]
    return format_table([["n", *curves], *rows])


def heading(name: str) -> str:
    return _HEADINGS.get(name, name.replace("accuracy_by_hops/", "k = "))


def _column(rows: _Rows, name: str) -> list[str]:
    spec = ".4f" if name.startswith(_SHARES) else ".2e"
    return [_number(scores[name], spec) for scores in rows.values()]


def _number(value: float | None, spec: str = ".2e") -> str:
    return "-" if value is None else format(value, spec)
