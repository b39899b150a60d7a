"""Compiles the exact model of a task, and saves it with its errors and attention maps."""

import contextlib
import time
from collections.abc import Sequence

import jax
import numpy as np

from posjax.cli.figures import draw_figures
from posjax.cli.flags import Flags
from posjax.config.schema import differences, settings_of
from posjax.distributed.environment import environment
from posjax.errors import InputError
from posjax.loading import load
from posjax.predictor import Predictor, parts_of
from posjax.reporting.tables import results_table
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.saved import current
from posjax.tasks.examples import Examples, SplitPlan, scale_label
from posjax.tasks.lists.splits import sample_splits
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.metrics import error_metrics
from posjax.theory.compiler.exact_models import LONGEST_LIST, exact_model
from posjax.theory.compiler.weights import DEFAULT_ERROR
from posjax.types import Json

_SCALES, _SAMPLES = (*map(float, range(1, 11)), 100.0, 1000.0), 1000


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("task", str, f"one of {', '.join(LIST_TASKS)}", required=True)
    flags.add("n", int, f"values in a list; from 1 to {LONGEST_LIST}; default 8", default=8)
    flags.add(
        "error",
        float,
        "the most that soft attention may change an output, relative to the list's magnitude; "
        f"at the default, {DEFAULT_ERROR:g}, attention saturates and adds nothing",
        default=DEFAULT_ERROR,
    )
    flags.add("workdir", str, "the model's folder, local or gs://; default runs/TASK-exact-N")
    flags.parse(arguments)
    exact = exact_model(flags["task"], flags["n"], flags["error"])
    config = parts_of(exact)[1].config
    default = "runs/{task}-exact-{n}".format(**config)
    folder = RunFolder(default if flags["workdir"] is None else flags["workdir"])
    if folder.has(CONFIG):
        there = current(folder).read_config()
        if found := differences(settings_of(there.get("of", there)), config):
            raise folder.refusal(f"holds another run ({'; '.join(found)}); pick another")
        with contextlib.suppress(InputError):  # Reuse the stored model, unless it is damaged.
            exact = load(folder.name)
    if exact.results is None:
        exact.results = _scored(exact)
        exact.save(folder.name, overwrite=True)

    network = exact.model.network
    print(
        f"{parts_of(exact)[1].title}: layers {network.num_layers}, heads {network.num_heads}, "
        f"width {network.features}, parameters {exact.results['parameters']:,}\n\n"
        f"{results_table(exact.results)}\n\n"
        "The worst error is over the list's largest input or output magnitude.",
        flush=True,
    )
    draw_figures(load(folder.name))


def _scored(exact: Predictor) -> Json:
    """Scores a compiled model in float32, and returns results in the same format as a run's.

    The model was never trained, so its "train" split is just another random sample.
    """
    started, (model, origin) = time.monotonic(), parts_of(exact)
    plan = SplitPlan(
        n=model.spec.n, train_samples=_SAMPLES, eval_samples=_SAMPLES, scales=_SCALES, seed=0
    )
    splits = sample_splits(LIST_TASKS[origin.config["task"]].targets, plan)
    apply = jax.jit(exact.model.apply)

    def score(examples: Examples) -> dict[str, float]:
        outputs = np.asarray(apply(exact.variables, examples.inputs))
        sizes = np.abs(np.hstack([examples.inputs, examples.targets])).max(axis=1, keepdims=True)
        worst = float((np.abs(outputs - examples.targets) / sizes).max())
        return {**error_metrics(outputs, examples.targets), "worst_error": worst}

    metrics = {
        "train": score(splits.train),
        "validation": score(splits.validation),
        "scale": {scale_label(scale): score(tests) for scale, tests in splits.tests.items()},
    }
    return {
        "config": origin.config,
        "environment": environment(),
        "steps": 0,
        "parameters": model.count_parameters(exact.variables["params"]),
        "metrics": metrics,
        "wall_seconds": round(time.monotonic() - started, 1),
    }
