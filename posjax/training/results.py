"""The contents of `results.json`."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from posjax.tasks.examples import Splits, scale_label
from posjax.training.experiments.base import Experiment, unstack
from posjax.version import __version__


def final_results(experiment: Experiment, params: Any, data: list[Splits]) -> dict[str, Any]:
    """Scores every seed on every split. `metrics` is the median over the seeds."""
    config = experiment.config
    scores = [_score(experiment, unstack(params, i), splits) for i, splits in enumerate(data)]

    def over_seeds(statistic: Callable[..., Any]) -> Any:
        return jax.tree.map(lambda *values: float(statistic(values)), *scores)

    results = {
        "config": dataclasses.asdict(config),
        "environment": environment(),
        "steps": config.steps,
        "parameters": sum(leaf[0].size for leaf in jax.tree.leaves(params)),
        "metrics": over_seeds(np.median),
    }
    if config.num_seeds > 1:
        results["range"] = {"min": over_seeds(np.min), "max": over_seeds(np.max)}
        results["seeds"] = dict(zip(map(str, config.seeds), scores, strict=True))
    return results


def environment() -> dict[str, Any]:
    """The software and the devices in use."""
    return {
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")},
        "posjax": __version__,
        "backend": jax.default_backend(),
        "device_kind": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
    }


def _score(experiment: Experiment, params: Any, splits: Splits) -> dict[str, Any]:
    others = {path: experiment.score(params, examples) for path, examples in splits.others.items()}
    return {
        "train": experiment.training_score(params, splits.train),
        "validation": experiment.score(params, splits.validation),
        "scale": {
            scale_label(scale): experiment.score(params, examples)
            for scale, examples in splits.tests.items()
        },
        **traverse_util.unflatten_dict(others, sep="/"),
    }
