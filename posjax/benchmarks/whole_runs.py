"""Times whole commands, from process start to exit, optionally against another checkout."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

from posjax.errors import InputError, RunError, named
from posjax.tasks.lists.task import LIST_TASKS

OURS = pathlib.Path(__file__).parents[2]
_COMMAND = "import sys; from posjax.cli.main import main; sys.exit(main())"
_ANSWERS = {"--help": 0, "run --no_such_flag": 2}  # Each command's expected exit status.


class _Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def checkouts(rival: str | None) -> list[pathlib.Path]:
    if rival is None:
        return [OURS]
    folder = pathlib.Path(rival).expanduser().resolve()
    if not (folder / "posjax" / "cli" / "main.py").is_file():
        raise InputError(f"{named('rival', rival)}: must be a checkout of posjax")
    return [OURS, folder]


def time_runs(sources: list[pathlib.Path], seeds: int) -> list[list[str]]:
    """Times the default run of each list task, in each checkout of posjax in `sources`.

    Each row holds the task and, for each checkout, three medians over the seeds: the seconds, the
    peak memory in MB, and the MSE on values ten times as large as in training.
    """
    rows = []
    for task in LIST_TASKS:
        turns = [[_default_run(each, task, seed) for each in sources] for seed in range(seeds)]
        rows.append([task])
        for seconds, peak, error in np.median(turns, axis=0):
            rows[-1] += [f"{seconds:.1f}", f"{peak:,.0f}", f"{error:.1e}"]
    return rows


def _default_run(source: pathlib.Path, task: str, seed: int) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as workdir:
        cost = measure(source, ["run", f"--task={task}", f"--seed={seed}", f"--workdir={workdir}"])
        results = json.loads(pathlib.Path(workdir, "results.json").read_bytes())
    return *cost, results["metrics"]["scale"]["10"]["mse"]


def time_answers(sources: list[pathlib.Path], rounds: int) -> list[list[str]]:
    """Times the commands that exit without training, such as `posjax --help`.

    Each row holds a command, and its median seconds in each checkout.
    """
    rows = []
    for command, status in _ANSWERS.items():
        turns = [
            [measure(source, command.split(), status).seconds for source in sources]
            for _ in range(rounds)
        ]
        medians = map(statistics.median, zip(*turns, strict=True))
        rows.append([f"posjax {command}", *(f"{seconds:.2f}" for seconds in medians)])
    return rows


def measure(source: pathlib.Path, arguments: list[str], status: int = 0) -> _Cost:
    cold = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _COMMAND, *arguments],
        cwd=source,  # `python -c` imports from its working directory first.
        env=cold,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stderr is not None
        complaint = process.stderr.read()
        _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        raise RunError(f"posjax {' '.join(arguments)} failed in {source}: {complaint[-300:]}")
    unit = 1 if sys.platform == "darwin" else 1024
    return _Cost(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6)
