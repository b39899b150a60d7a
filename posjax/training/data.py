"""From a user's choices to a config and its data, by sampler or from TFDS."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from posjax.errors import InputError
from posjax.tasks.examples import Splits, sample_splits
from posjax.tasks.list_tasks import check_symmetry, find_task
from posjax.training.checkpoints import checksum
from posjax.training.config import Options
from posjax.training.experiment import Experiment
from posjax.training.memory import check_memory
from posjax.training.presets import DEFAULTS, make_config


def prepare(choices: Mapping[str, Any], options: Options) -> tuple[Experiment, list[Splits]]:
    """The experiment that these choices describe, and each seed's splits."""
    if choices.get("dataset") is not None:
        return _prepare_from_dataset(choices, options)
    for name in ("input_feature", "target_feature"):
        if name in choices:
            raise InputError(f"--{name}={choices[name]}: must be given with --dataset")
    config = make_config(**choices)
    experiment = Experiment(config)
    check_memory(experiment, options)
    task = find_task(str(config.task))
    data = [sample_splits(task, config.split_spec(seed)) for seed in config.seeds]
    check_symmetry(task, data[0].validation.inputs[:100])
    return experiment, data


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
    check_memory(Experiment(config), options)
    splits = dataset.read()
    config = dataclasses.replace(config, dataset_checksum=checksum(splits))
    return Experiment(config), [splits] * config.num_seeds
