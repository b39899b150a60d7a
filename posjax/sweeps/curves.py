"""Turns the scores of runs into curves, with the median and range over seeds at each point.

`studies.py` defines the terms *study*, *variant* and *custom*.
"""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from posjax.reporting.legends import in_words
from posjax.reporting.published import ScoreRange, published_name, published_rows
from posjax.sweeps.studies import STUDIES
from posjax.sweeps.table import Entry, Scores

Finished = Mapping[Entry, Scores]


class Curve(NamedTuple):
    """One line of a figure, or one row of a table.

    Attributes:
        seeds: how many seeds each point summarises.
        points: the lowest, median and highest score over the seeds at each point. In a study, a
            point's key is its value on the x axis. For custom runs, the key is the name of a test
            set.
        style: the index of its marker and colour. The paper's curve for a model has the same style
            as our curve for that model.
        published: whether the scores are the paper's.
    """

    label: str
    seeds: int
    points: dict[Any, ScoreRange]
    style: int = 0
    published: bool = False


def study_curves(finished: Finished, task: str, test: str, metric: str) -> list[Curve]:
    """Returns our curve for each variant of a study, and the paper's curve where there is one.

    All the runs in `finished` must belong to one study, and must have the same `Entry.recipe` (the
    same preset and number of steps).
    """
    name, curves = next(iter(finished)).study, []
    for style, variant in enumerate(STUDIES[name].variants):
        runs = {e: s for e, s in finished.items() if (e.task, e.variant) == (task, variant)}
        points = _spreads(
            (float(entry.value or of.rpartition("/")[2]), metrics[metric])
            for entry, scores in runs.items()
            for of, metrics in scores.items()
            if metric in metrics and test == (of if entry.value else of.rpartition("/")[0])
        )
        seeds = len({entry.seed for entry in runs})
        curves.append(Curve(variant.replace("_", " "), seeds, points, style))
        theirs = _published(name, task, variant, test) if metric == "mse" else {}
        curves.append(Curve(f"{published_name(variant)}, paper", 10, theirs, style, True))
    return [curve for curve in curves if curve.points]


def ranked_curves(finished: Finished) -> tuple[str, list[Curve]]:
    """Ranks the custom runs of one task by their median validation score.

    It returns the name of the metric, and a curve for each combination of settings, best first.
    """
    names = {name for scores in finished.values() for name in scores.get("validation", ())}
    metric, curves = "cross_entropy" if "cross_entropy" in names else "mse", []
    by_recipe = collections.defaultdict(list)
    for entry in finished:
        by_recipe[entry.recipe].append(entry)
    for entries in by_recipe.values():
        # Keep one entry per seed, so that a copy of a run's folder is not counted as a second run.
        by_seed = {entry.seed: finished[entry] for entry in entries}
        tests = (pair for scores in by_seed.values() for pair in scores.items())
        points = _spreads((test, metrics[metric]) for test, metrics in tests if metric in metrics)
        label = in_words(max((entry.variant for entry in entries), key=len))
        curves.append(Curve(label, len(by_seed), points))
    unscored = ScoreRange(math.inf, math.inf, math.inf)
    return metric, sorted(curves, key=lambda curve: curve.points.get("validation", unscored).median)


def _spreads(scores: Iterable[tuple[Any, float]]) -> dict[Any, ScoreRange]:
    by_x = collections.defaultdict(list)
    for x, score in sorted(scores):
        by_x[x].append(score)
    return {x: ScoreRange(min(at), float(np.median(at)), max(at)) for x, at in by_x.items()}


def _published(study: str, task: str, variant: str, test: str) -> dict[float, ScoreRange]:
    setting = STUDIES[study].setting
    rows = published_rows(experiment=study, task=task, model=published_name(variant), metric="mse")
    if setting:
        rows = [row for row in rows if test == f"scale/{row['scale']}"]
    # In the "mixed" study, the paper tests on names that were seen in training at c = 1, and on
    # unseen names at larger scales.
    elif study == "mixed":
        rows = [row for row in rows if (row["scale"] == "1") == (test == "seen_names")]
    return dict(sorted((float(row[setting or "scale"]), ScoreRange.of(row)) for row in rows))
