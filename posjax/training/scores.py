"""The contents of `results.json`."""

from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util

from posjax.distributed.environment import environment
from posjax.models.objective import Objective
from posjax.tasks.examples import Splits, scale_label
from posjax.training.job import Job
from posjax.trees import unstack
from posjax.types import Array, Json, Params


def final_results(job: Job, params: Params, data: list[Splits], steps: int) -> Json:
    """Scores every seed on every split. `metrics` is the median over the seeds."""
    config = job.config
    scores = [_score(job.objective, unstack(params, i), splits) for i, splits in enumerate(data)]

    def over_seeds(statistic: Callable[[Array], Array]) -> Json:
        return jax.tree.map(lambda *values: float(statistic(values)), *scores)

    results = {
        "config": config.stored,
        "environment": environment(),
        "steps": steps,
        "parameters": job.model.count_parameters(unstack(params, 0)),
        "metrics": over_seeds(np.median),
    }
    if len(scores) > 1:
        results["range"] = {"min": over_seeds(np.min), "max": over_seeds(np.max)}
        results["seeds"] = dict(zip(map(str, config.run.seeds), scores, strict=True))
    return results


def _score(objective: Objective, params: Params, splits: Splits) -> Json:
    others = {path: objective.score(params, examples) for path, examples in splits.others.items()}
    return {
        "train": objective.training_score(params, splits.train),
        "validation": objective.score(params, splits.validation),
        "scale": {
            scale_label(scale): objective.score(params, examples)
            for scale, examples in splits.tests.items()
        },
        **traverse_util.unflatten_dict(others, sep="/"),
    }
