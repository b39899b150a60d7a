"""The names that `--task` takes."""

import difflib

from posjax.errors import InputError
from posjax.tasks import khop
from posjax.tasks.list_tasks import TASKS
from posjax.tasks.mixed import MIXED_TASKS

BUILT_IN = (*TASKS, khop.NAME, *MIXED_TASKS)
_ALIASES = {"sum": "cumsum", "min": "cummin", "median": "cummedian", "maxsub": "maxsubarray"}


def canonical_name(name: str) -> str:
    """A built-in task's own name, for that name or an alias. `module:function` stays as it is."""
    if ":" in name or _ALIASES.get(name, name) in BUILT_IN:
        return _ALIASES.get(name, name)
    (nearest,) = difflib.get_close_matches(name.lower(), [*BUILT_IN, *_ALIASES], n=1, cutoff=0)
    raise InputError(
        f"--task={name}: unknown task (nearest: {_ALIASES.get(nearest, nearest)}); "
        f"must be one of {', '.join(BUILT_IN)}, or module:function"
    )
