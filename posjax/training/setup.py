"""From a caller's choices to a job and its data."""

import dataclasses

from posjax.errors import InputError, named
from posjax.models.configs import make_config
from posjax.runs.trees import checksum
from posjax.tasks.examples import Splits
from posjax.tasks.table import TASKS, find_task
from posjax.tasks.task import Task
from posjax.training.job import Job
from posjax.training.memory import check_memory
from posjax.training.options import Options
from posjax.types import Values


def prepare(choices: Values, options: Options) -> tuple[Job, list[Splits]]:
    """The job that these choices describe, and each seed's splits."""
    task = task_of(choices)
    job = Job(make_config(task, **choices))
    check_memory(job, options)
    config = job.config
    if task.stored is None:
        return job, [config.task.splits(seed) for seed in config.run.seeds]
    splits = task.stored.read()
    known = vars(config.task.settings) | {"dataset_checksum": checksum(splits)}
    job.config = dataclasses.replace(config, task=task.with_settings(known))
    return job, [splits] * config.run.num_seeds


def task_of(choices: Values) -> Task:
    if choices.get("dataset") is not None:
        from posjax.datasets.reading import dataset_task  # TFDS is slow to import.

        return dataset_task(choices)
    for name in ("input_feature", "target_feature"):
        if name in choices:
            raise InputError(f"{named(name, choices[name])}: must be given with {named('dataset')}")
    if choices.get("task") is None:
        raise InputError(
            f"{named('task')} is required: one of {', '.join(TASKS)}, or module:function"
        )
    return find_task(choices["task"])
