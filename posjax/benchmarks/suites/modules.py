"""Checks that the Python modules generated from learned algorithms work on their own.

Each module must give its task's answers in a process that cannot import posjax.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from posjax.benchmarks.suites import standalone
from posjax.errors import RunError
from posjax.tasks.functions import FunctionTask
from posjax.tasks.lists.task import Overflow
from posjax.types import Json

BOTH_FORMS, ONE_FORM = "both forms", "one form"
_LISTS = 8
# The lists have length `_LONG`, or `_SHORT` if their targets would come close to overflowing.
_LONG, _SHORT = 45, 13
_LARGEST_TARGET = 1e30
_TOLERANCE = 1e-4  # The largest error allowed, as a fraction of a list's largest target.


def check_modules(sources: Sequence[str], tasks: Sequence[FunctionTask]) -> Iterator[str]:
    """Runs each module, and yields `BOTH_FORMS`, `ONE_FORM` or a message that says what is wrong.

    A *form* is an implementation of the module's algorithm: either sequential or parallel. A module
    may have one or both. Each form must give the right answers, and JAX must be able to lower it
    for TPUs and for CUDA. A parallel form must have no loop.
    """
    examples = list(map(_examples, tasks))
    lines = (
        json.dumps({"source": source, "lists": lists.tolist()})
        for source, (lists, _) in zip(sources, examples, strict=True)
    )
    # Python's -P flag keeps the script's folder off `sys.path`, so that its files cannot shadow a
    # library. The child process runs on the CPU, because this process may be using the accelerator.
    done = subprocess.run(
        [sys.executable, "-P", standalone.__file__],
        input="\n".join(lines),
        capture_output=True,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    if done.returncode:
        raise RunError(f"the check of the generated modules failed: {done.stderr.strip()[-500:]}")
    for line, (_, targets) in zip(done.stdout.splitlines(), examples, strict=True):
        yield _verdict(json.loads(line), targets)


def _examples(task: FunctionTask) -> tuple[np.ndarray, np.ndarray]:
    def of_length(n: int) -> tuple[np.ndarray, np.ndarray]:
        lists = task.draw(np.random.default_rng(n), _LISTS, n)
        return lists, np.asarray(task.function(lists), float)

    with contextlib.suppress(Overflow):
        lists, targets = of_length(_LONG)
        if np.abs(targets).max() < _LARGEST_TARGET:
            return lists, targets
    return of_length(_SHORT)


def _verdict(report: Json, targets: np.ndarray) -> str:
    if "fault" in report:
        return report["fault"]
    rows = targets.reshape(len(targets), -1)
    allowed = _TOLERANCE * np.abs(rows).max(axis=1, keepdims=True)
    for form, answers in report["answers"].items():
        is_right = np.shape(answers) == targets.shape
        if not (is_right and (np.abs(np.reshape(answers, rows.shape) - rows) <= allowed).all()):
            return f"its {form} form is wrong"
    return BOTH_FORMS if len(report["answers"]) > 1 else ONE_FORM
