"""From a caller's choices to a job and its data."""

import dataclasses
import os
from collections.abc import Callable

from posjax.config.process import Options
from posjax.errors import InputError, named
from posjax.loading import load
from posjax.models.configs import Config, make_config
from posjax.predictor import Predictor
from posjax.tasks.base import Task
from posjax.tasks.examples import Splits, scale_label
from posjax.tasks.io.opening import dataset_task
from posjax.tasks.registry import TASKS, find_task
from posjax.training.job import Job
from posjax.training.memory import check_memory
from posjax.training.warm_start import inherited_from, starting_params
from posjax.trees import checksum
from posjax.types import Array, Values

TaskLike = str | Task | Callable[[Array], Array] | tuple[Array, Array] | None


def prepare(
    choices: Values,
    options: Options,
    init_from: Predictor | str | os.PathLike[str] | None = None,
    *,
    only_data: bool = False,
) -> tuple[Job, list[Splits]]:
    """The job that these choices describe, and each seed's splits.

    With `only_data` the job will not be trained, so it needs no memory for that.
    """
    source = None if init_from is None else _source(init_from)
    inherited = {} if source is None else inherited_from(source)
    if choices.get("task") is None and choices.get("dataset") is None:
        choices = choices | {"task": inherited.get("task")}
    config = make_config(task_of(choices, options), inherited, **choices)
    job = Job(config, start=None if source is None else starting_params(source, config))
    _ = job.model.fingerprint  # Its checks of a user's module give the clearest errors.
    check_memory(job, options, only_data)

    task, seeds = job.config.task, config.run.seeds
    if task.stored is None:
        data = [task.splits(seed) for seed in seeds]
    else:
        data = [task.stored.read()] * len(seeds)
        job.config = with_checksum(job.config, data[0])
    _check_lengths(job, data[0])
    return job, data


def with_checksum(config: Config, stored: Splits) -> Config:
    """Stored examples are part of what names a run."""
    known = vars(config.task.settings) | {"dataset_checksum": checksum(stored)}
    return dataclasses.replace(config, task=config.task.with_settings(known))


def task_of(choices: Values, options: Options) -> Task:
    task = choices.get("task")
    if choices.get("dataset") is not None:
        if not isinstance(task, str | None):
            raise InputError("task and dataset: both give the examples; drop one")
        return dataset_task(choices, options.max_memory_gb)
    for name in ("input_feature", "target_feature"):
        if name in choices:
            raise InputError(f"{named(name, choices[name])}: must be given with {named('dataset')}")
    if isinstance(task, Task):
        return task
    if isinstance(task, str):
        return find_task(task)
    if callable(task):
        return Task.from_function(task)
    if isinstance(task, tuple | list) and len(task) == 2:
        about_targets = {k: choices[k] for k in ("num_classes", "per_example") if k in choices}
        return Task.from_arrays(*task, **about_targets)
    if task is None:
        raise InputError(
            f"{named('task')} is required: one of {', '.join(TASKS)}, or module:function"
        )
    raise InputError(
        f"task: got {type(task).__name__}; must be a name, a function, a pair (x, y) or a Task"
    )


def _source(init_from: Predictor | str | os.PathLike[str]) -> Predictor:
    if isinstance(init_from, Predictor):
        return init_from
    try:
        return load(init_from)
    except InputError as error:
        raise InputError(f"{named('init_from')}: {error}") from error


def _check_lengths(job: Job, splits: Splits) -> None:
    """Now, and not once the training is over."""
    by_scale = {f"scale/{scale_label(scale)}": tests for scale, tests in splits.tests.items()}
    for name, examples in {"validation": splits.validation, **by_scale, **splits.others}.items():
        try:
            job.model.check_length(job.model.nodes(examples.inputs), in_a_test=True)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
