"""Prints, proves and writes out a looped model's algorithm, or analyses attention heads."""

import math
from collections.abc import Sequence

from posjax.algorithms.prove import DEFAULT_SECONDS
from posjax.algorithms.symbolic.writing import MODULE_OPENING
from posjax.cli.flags import Flags
from posjax.errors import InputError, named
from posjax.loading import load
from posjax.reporting.figures import as_png
from posjax.storage.folder import RunFolder
from posjax.tasks.registry import find_task
from posjax.theory.explanation import ModuleText, explain

_DIAGRAM, _MODULE = "network.png", "algorithm.py"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.add(
        "task",
        str,
        "a built-in task, or module:name of a theory.Fold, a Task or a function; "
        "default the run's own, if it is built in",
    )
    flags.add(
        "seconds", float, f"time limit of the proof; default {DEFAULT_SECONDS:g}", DEFAULT_SECONDS
    )
    flags.parse(arguments)
    if not 0 < flags["seconds"] < math.inf:
        raise InputError(f"{named('seconds', flags['seconds'])}: must be a positive number")
    task = None if flags["task"] is None else find_task(flags["task"])
    folder, figures = RunFolder(flags["workdir"]), []
    for part in explain(load(flags["workdir"], flags["seed"]), task, flags["seconds"]):
        if isinstance(part, str):
            print(part, end="\n\n", flush=True)
        elif isinstance(part, ModuleText):
            print(_write_module(folder, part.text), end="\n\n", flush=True)
        else:
            figures.append(part)
    for figure in figures:
        folder.write(_DIAGRAM, as_png(figure))
        print(f"The diagram is {folder.path / _DIAGRAM}")


def _write_module(folder: RunFolder, text: str) -> str:
    """Writes the algorithm's code to `algorithm.py`, and returns a message for the user.

    An existing `algorithm.py` is replaced only if posjax generated it.
    """
    path = folder.path / _MODULE
    if folder.has(_MODULE) and not folder.read(_MODULE).startswith(MODULE_OPENING.encode()):
        return f"The JAX function was not written, as {path} is a file of your own."
    folder.write(_MODULE, text.encode())
    return f"The JAX function is `run` in {path}"
