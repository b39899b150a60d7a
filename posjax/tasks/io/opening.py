"""Makes a task from the file or folder that the `dataset` setting names."""

import dataclasses
import functools

from posjax.config.tasks import DataSettings
from posjax.errors import InputError, named
from posjax.paths import as_path, reading
from posjax.tasks.arrays.task import ArrayTask
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, Splits, StoredData
from posjax.tasks.io.installed import check_tfds_installed
from posjax.tasks.io.npz import read_npz
from posjax.tasks.registry import canonical_name, find_task
from posjax.types import Values


def dataset_task(choices: Values, max_memory_gb: float) -> BaseTask:
    """Returns a task that takes its examples from the dataset.

    If the dataset records which task it was built from, that task is used. Otherwise it is the task
    named in `choices`, or a plain `ArrayTask` if none is named.
    """
    source = DataSettings.of(choices).dataset
    equivariant = None

    def refusal(error: InputError) -> InputError:
        return InputError(f"{named('dataset', source)}: {error}")

    try:
        path = as_path(str(source))
        with reading(path):
            is_file = path.file_size() is not None
            exists = is_file or path.exists()
        if not exists:
            raise InputError("does not exist; must be an .npz file or a TFDS dataset's folder")
        if is_file:
            stored = read_npz(path, choices, max_memory_gb)
        else:
            check_tfds_installed()
            from posjax.tasks.io.reading import PreparedDataset  # TFDS is slow to import.

            dataset = PreparedDataset(path, choices)
            stored, equivariant = dataset.stored(max_memory_gb), dataset.scale_equivariant
    except InputError as error:
        raise refusal(error) from error

    # `read` is called once for each seed, but a dataset in a bucket should be downloaded only once.
    @functools.cache
    def read() -> Splits:
        try:
            return stored.read()
        except InputError as error:
            raise refusal(error) from error

    facts = dict(stored.settings)
    name = facts.pop("task", choices.get("task"))
    if name is None:
        return ArrayTask(stored=stored._replace(read=read))
    task = find_task(name, equivariant)
    if (given := choices.get("task")) and canonical_name(given) != task.name:
        raise InputError(f"{named('task', given)}: the data fixes it at {name}; drop it")
    rounded = StoredData(facts, lambda: read().map(Examples.in_float32))
    return dataclasses.replace(task, stored=rounded)
