"""Computes a run's final scores for `results.json`, and its fingerprint."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util

from posjax.config.schema import Config
from posjax.distributed.environment import environment
from posjax.models.base import Model
from posjax.models.objective import Objective
from posjax.tasks.examples import Splits, scale_label
from posjax.tasks.registry import TASKS
from posjax.trees import checksum
from posjax.types import Array, Json, Params

Trained = list[tuple[Model, Params]]  # A (model, parameters) pair for each seed.

_logger = logging.getLogger(__name__)


def final_results(
    config: Config, objective: Objective, trained: Trained, data: list[Splits], steps: int
) -> Json:
    """Scores every seed's model on every split, and returns the contents of `results.json`.

    In the result, "metrics" holds the median of each score over the seeds.
    """
    scores = [
        _score(dataclasses.replace(objective, model=model), params, splits)
        for (model, params), splits in zip(trained, data, strict=True)
    ]
    first_model, first_params = trained[0]

    def over_seeds(statistic: Callable[[Array], Array]) -> Json:
        return jax.tree.map(lambda *values: float(statistic(values)), *scores)

    results: Json = {
        "config": config.values,
        "environment": environment(),
        "steps": steps,
        "parameters": first_model.count_parameters(first_params),
        "metrics": over_seeds(np.median),
    }
    if len(scores) > 1:
        results["range"] = {"min": over_seeds(np.min), "max": over_seeds(np.max)}
        results["seeds"] = dict(zip(map(str, config.run.seeds), scores, strict=True))
    if baselines := objective.task.baselines():
        nested = (traverse_util.unflatten_dict(by_path, "/") for by_path in baselines.values())
        results["baselines"] = dict(zip(baselines, nested, strict=True))
        _compare(results["metrics"], baselines, objective.criterion)
    return results


def median_validation_score(objective: Objective, trained: Trained, data: list[Splits]) -> float:
    scores = [
        dataclasses.replace(objective, model=model).validation_score(params, splits.validation)
        for (model, params), splits in zip(trained, data, strict=True)
    ]
    return float(np.median(scores))


def fingerprint(objective: Objective, data: list[Splits]) -> Json:
    """Returns a fingerprint of the user's code: values that change if the code is edited.

    The fingerprint holds a checksum of the examples, which changes if the user edits the task's
    function or sampler. It also holds the outputs of the user's loss, metrics and module on fixed
    inputs. A run that resumes compares its fingerprint with the stored one.
    """
    task, model = objective.task, objective.model
    task.check_metrics(data[0])
    scores: Json = {}
    if task.custom_loss or task.custom_metrics or not task.spec.scaling.changes_nothing:
        examples = data[0].validation
        shape = task.spec.output_shape(model.spec.size_of(examples.inputs))
        outputs = np.random.RandomState(0).uniform(0.1, 1, (len(examples.targets), *shape))
        scores = task.metrics(outputs.astype(np.float32), examples)
    of_scores = {
        "loss": jax.tree.leaves(scores),
        "custom_loss": [scores["loss"]] if task.custom_loss else [],
        "has_metrics": bool(task.custom_metrics),
    }
    # Skip the checksum for a built-in task, so that its runs can still resume if NumPy's generator
    # changes.
    examples_checksum = None if task.name in TASKS else checksum(data)
    of_model = {"model": model.fingerprint, "dtype": model.dtype}
    return {"data": examples_checksum, **of_scores, **of_model}


def _compare(metrics: Json, baselines: dict[str, Json], criterion: str) -> None:
    """Logs each held-out score beside the scores of the baselines.

    The message is a warning if the model does worse than a constant prediction.
    """
    for path, constant in baselines["constant"].items():
        own = functools.reduce(operator.getitem, path.split("/"), metrics)[criterion]
        others = (f"{name} {scores[path][criterion]:.4g}" for name, scores in baselines.items())
        line = f"{path} {criterion}: {own:.4g} ({', '.join(others)})"
        if own > constant[criterion]:
            _logger.warning("the model does worse than a constant answer; %s", line)
        else:
            _logger.info("%s", line)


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
