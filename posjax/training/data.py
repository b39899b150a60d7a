"""From a user's choices to a config and its data, by sampler or from TFDS."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from posjax.errors import InputError
from posjax.tasks.examples import Splits
from posjax.training.checkpoints import checksum
from posjax.training.config import Config, Options
from posjax.training.experiments import experiment_for
from posjax.training.experiments.base import Experiment
from posjax.training.memory import check_memory
from posjax.training.presets import DEFAULTS, make_config


def prepare(choices: Mapping[str, Any], options: Options) -> tuple[Experiment, list[Splits]]:
    """The experiment that these choices describe, and each seed's splits."""
    if choices.get("dataset") is not None:
        return _prepare_from_dataset(choices, options)
    for name in ("input_feature", "target_feature"):
        if name in choices:
            raise InputError(f"--{name}={choices[name]}: must be given with --dataset")
    return prepare_sampled(make_config(**choices), options)


def prepare_sampled(config: Config, options: Options) -> tuple[Experiment, list[Splits]]:
    experiment = experiment_for(config)
    check_memory(experiment, options)
    return experiment, [experiment.sample(seed) for seed in config.seeds]


def _prepare_from_dataset(
    choices: Mapping[str, Any], options: Options
) -> tuple[Experiment, list[Splits]]:
    from posjax.datasets.reading import PreparedDataset  # TFDS is slow to import.

    chosen = DEFAULTS | dict(choices)
    dataset = PreparedDataset(chosen["dataset"], chosen["input_feature"], chosen["target_feature"])
    config = make_config(dataset.scale_equivariant, **{**choices, **dataset.settings})
    for name, value in dataset.settings.items():
        if name in choices and getattr(make_config(**choices), name) != value:
            raise InputError(f"--{name}={choices[name]}: --dataset fixes it at {value}; drop it")
    check_memory(experiment_for(config), options)
    splits = dataset.read()
    config = dataclasses.replace(config, dataset_checksum=checksum(splits))
    return experiment_for(config), [splits] * config.num_seeds
