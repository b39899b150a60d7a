"""An exact model as a run's folder, and opening constructed weights.

`config.json` has `"kind": "compiled"`. `weights.npz` holds every kernel under its path in the
`PositionalTransformer`, and their shapes give its sizes, so loading never runs the compiler.
"""

import contextlib
import time
from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util

from posjax.distributed.environment import environment
from posjax.errors import InputError, describe
from posjax.predictor import Predictor, parts_of
from posjax.storage.folder import CONFIG, WEIGHTS, RunFolder
from posjax.storage.saved import Origin, read_arrays, write_arrays
from posjax.tasks.examples import Examples, SplitPlan, scale_label
from posjax.tasks.lists.splits import sample_splits
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.metrics import error_metrics
from posjax.theory.compiler.exact_models import KIND, exact_predictor
from posjax.theory.compiler.execution import CheckedModel
from posjax.theory.compiler.predictor import KIND as PROTOCOL
from posjax.theory.compiler.predictor import CompiledProtocol
from posjax.types import Json, Params

KINDS: dict[str, Callable[[Params, Origin], Predictor]] = {
    KIND: exact_predictor,
    PROTOCOL: CompiledProtocol,
}
_SCALES = (*map(float, range(1, 11)), 100.0, 1000.0)
_SAMPLES = 1000


def save_compiled(folder: RunFolder, exact: Predictor) -> None:
    """Stores and scores an exact model, unless the folder has it already."""
    started, config = time.monotonic(), parts_of(exact)[1].config
    with folder.claim(config):
        with contextlib.suppress(InputError):  # Whatever is lost or damaged is made again.
            if load_compiled(folder).results:
                return
        kernels = traverse_util.flatten_dict(exact.variables["params"]["network"], sep="/")
        write_arrays(folder, jax.device_get(kernels))
        results = {
            "config": config,
            "environment": environment(),
            "steps": 0,
            "parameters": sum(kernel.size for kernel in kernels.values()),
            "metrics": _metrics(exact, config["task"]),
            "wall_seconds": round(time.monotonic() - started, 1),
        }
        folder.write_results(results)


def load_compiled(folder: RunFolder) -> Predictor:
    config = folder.read_config()
    params = {"network": traverse_util.unflatten_dict(read_arrays(folder), sep="/")}
    origin = Origin(config, [], results=folder.sound_results(config), workdir=folder.name)
    return constructed_predictor(folder, params, origin)


def constructed_predictor(folder: RunFolder, params: Params, origin: Origin) -> Predictor:
    """Of the stored weights of one of `KINDS`."""
    try:
        return KINDS[origin.config["kind"]](params, origin)
    except (LookupError, TypeError, ValueError) as error:
        raise folder.refusal(
            f"its {CONFIG} or its {WEIGHTS} is damaged ({describe(error)}); "
            "save or compile it into another folder"
        ) from error


def _metrics(exact: Predictor, task: str) -> Json:
    """Those of a trained run, and as there of the network in float32.

    Nothing was trained, so "train" is one more sample at scale 1.
    """
    model, _ = parts_of(exact)
    assert isinstance(model, CheckedModel)
    plan = SplitPlan(
        n=exact.model.n,
        train_samples=_SAMPLES,
        eval_samples=_SAMPLES,
        scales=_SCALES,
        seed=0,
    )
    splits = sample_splits(LIST_TASKS[task].targets, plan)

    def score(examples: Examples) -> dict[str, float]:
        outputs = np.array(model.unchecked(exact.variables["params"], examples.inputs))[..., 0]
        sizes = np.abs(np.hstack([examples.inputs, examples.targets])).max(axis=1, keepdims=True)
        worst = float((np.abs(outputs - examples.targets) / sizes).max())
        return {**error_metrics(outputs, examples.targets), "worst_error": worst}

    return {
        "train": score(splits.train),
        "validation": score(splits.validation),
        "scale": {scale_label(scale): score(tests) for scale, tests in splits.tests.items()},
    }
