"""The table of built-in tasks, and the lookup of a task by its name."""

import dataclasses
import difflib

from posjax.errors import InputError, named
from posjax.tasks.base import BaseTask
from posjax.tasks.functions import imported_task
from posjax.tasks.graphs.task import GRAPH_TASKS, GraphTask
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.pairs.task import PAIR_TASKS, SequencePairTask
from posjax.tasks.regular import REGULAR_TASKS
from posjax.tasks.tokens.khop import KHOP
from posjax.tasks.tokens.mixed_task import MIXED_TASKS
from posjax.types import Values

TASKS: dict[str, BaseTask] = {
    **LIST_TASKS,
    "khop": KHOP,
    **MIXED_TASKS,
    **REGULAR_TASKS,
    **GRAPH_TASKS,
    **PAIR_TASKS,
}
# A stored run does not include a user's own task, so the task's class is inferred on loading. It is
# the first of these classes whose `Settings` has a field for each stored task setting.
_KINDS_OF_TASK: tuple[type[BaseTask], ...] = GraphTask, SequencePairTask
_ALIASES = {"sum": "cumsum", "min": "cummin", "median": "cummedian", "maxsub": "maxsubarray"}


def canonical_name(name: str) -> str:
    """Resolves an alias of a built-in task. `module:function` stays as it is."""
    if ":" in name or _ALIASES.get(name, name) in TASKS:
        return _ALIASES.get(name, name)
    (nearest,) = difflib.get_close_matches(name.lower(), [*TASKS, *_ALIASES], n=1, cutoff=0)
    raise InputError(
        f"{named('task', name)}: unknown task (nearest: {_ALIASES.get(nearest, nearest)}); "
        f"must be one of {', '.join(TASKS)}, or module:function"
    )


def stored_task(name: str | None, settings: Values) -> BaseTask:
    """Returns the task of a stored run.

    A built-in task is found by its name. A user's own task is replaced by a placeholder, which
    cannot produce examples.
    """
    if name in TASKS:
        return TASKS[name]
    for kind in _KINDS_OF_TASK:
        if settings.keys() <= {field.name for field in dataclasses.fields(kind.Settings)}:
            return kind(name=name)
    return BaseTask(name=name)


def find_task(name: str, scale_equivariant: bool | None = None) -> BaseTask:
    return TASKS.get(canonical_name(name)) or imported_task(name, scale_equivariant)
