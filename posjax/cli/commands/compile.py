"""Constructs a task's exact model, and writes it as a run with its errors and attention maps."""

from collections.abc import Sequence

from posjax.cli.figures import draw_figures
from posjax.cli.flags import Flags
from posjax.predictor import parts_of
from posjax.reporting.tables import results_table
from posjax.storage.folder import RunFolder
from posjax.tasks.lists.task import LIST_TASKS
from posjax.theory.compiler.exact_models import LONGEST_LIST, exact_model
from posjax.theory.compiler.stored import load_compiled, save_compiled
from posjax.theory.compiler.weights import DEFAULT_ERROR


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("task", str, f"one of {', '.join(LIST_TASKS)}", required=True)
    flags.add("n", int, f"values in a list; from 1 to {LONGEST_LIST}; default 8", default=8)
    flags.add(
        "error",
        float,
        "the most that soft attention may add, over the list's largest magnitude; "
        f"at the default, {DEFAULT_ERROR:g}, attention saturates and adds nothing",
        default=DEFAULT_ERROR,
    )
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/TASK-exact-N")
    flags.parse(arguments)
    exact = exact_model(flags["task"], flags["n"], flags["error"])
    default = "runs/{task}-exact-{n}".format(**parts_of(exact)[1].settings)
    folder = RunFolder(default if flags["workdir"] is None else flags["workdir"])
    save_compiled(folder, exact)

    stored = load_compiled(folder)  # An earlier release may have written it.
    results, network = stored.results, stored.model.network
    assert results is not None
    print(
        f"{parts_of(stored)[1].title}: layers {network.num_layers}, heads {network.num_heads}, "
        f"width {network.features}, parameters {results['parameters']:,}\n\n"
        f"{results_table(results)}\n\n"
        "The worst error is over the list's largest input or output magnitude.",
        flush=True,
    )
    draw_figures(stored)
