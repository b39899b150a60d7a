"""A study's scores as curves: the median and range over seeds at each x."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from posjax.reporting.published import Spread, published_name, published_rows
from posjax.sweeps.folder import Scores
from posjax.sweeps.plans import Entry
from posjax.sweeps.studies import STUDIES

Curve = dict[float, Spread]


def our_curve(
    finished: Mapping[Entry, Scores], task: str, variant: str, test: str, metric: str
) -> Curve:
    """`finished` is of one study and recipe. x is the study's setting, or else the scale."""
    by_x = collections.defaultdict(list)
    for entry, scores in finished.items():
        if (entry.task, entry.variant) != (task, variant):
            continue
        for name, metrics in scores.items():
            group, _, scale = name.rpartition("/")
            if metric in metrics and test == (group if entry.value is None else name):
                by_x[float(entry.value or scale)].append(metrics[metric])
    return {x: spread_of(scores) for x, scores in sorted(by_x.items())}


def spread_of(scores: Sequence[float]) -> Spread:
    return Spread(min(scores), float(np.median(scores)), max(scores))


def published_curve(study: str, task: str, variant: str, test: str) -> Curve:
    """The paper's counterpart of `our_curve`, or nothing."""
    setting = STUDIES[study].setting
    rows = published_rows(experiment=study, task=task, model=published_name(variant), metric="mse")
    if setting:
        rows = [row for row in rows if test == f"scale/{row['scale']}"]
    elif study == "mixed":  # The paper's names are seen at c = 1 and unseen beyond.
        rows = [row for row in rows if (row["scale"] == "1") == (test == "seen_names")]
    return dict(sorted((float(row[setting or "scale"]), Spread.of(row)) for row in rows))
