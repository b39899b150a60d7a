"""Constructs a task's exact model, and writes it as a run with its errors and attention maps."""

from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.errors import InputError
from posjax.reporting.compiled import compiled_summary, draw_compiled_figures
from posjax.tasks.list_tasks import TASKS
from posjax.theory.algorithms import LONGEST_LIST, exact_model, exact_task
from posjax.theory.compiler import DEFAULT_ERROR
from posjax.training.compiled import load_compiled, save_compiled
from posjax.training.run_folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("task", str, f"one of {', '.join(TASKS)}", required=True)
    flags.add("n", int, f"values in a list; from 1 to {LONGEST_LIST}; default 8", default=8)
    flags.add(
        "error",
        float,
        "the most that soft attention may add, over the list's largest magnitude; "
        f"default {DEFAULT_ERROR:g}",
        default=DEFAULT_ERROR,
    )
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/TASK-exact-N")
    flags.parse(arguments)
    n, error, workdir = flags["n"], flags["error"], flags["workdir"]
    try:
        task = exact_task(flags["task"])
        exact = exact_model(task, n, error)
    except InputError as refusal:  # It starts with the argument's name, which is the flag's.
        raise InputError(f"--{refusal}") from refusal

    folder = RunFolder(f"runs/{task}-exact-{n}" if workdir is None else workdir)
    results = save_compiled(folder, exact, task, error)
    stored = load_compiled(folder)  # An earlier release may have written it.
    print(compiled_summary(stored, results), flush=True)
    draw_compiled_figures(folder, stored, results)
    print(f"Weights, results and figures are in {folder.name}")
