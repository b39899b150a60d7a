"""An exact model as a run's folder.

`config.json` has `"kind": "compiled"`. `weights.npz` holds every kernel under its path in the
`PositionalTransformer`, and their shapes give its sizes, so loading never runs the compiler.
"""

import contextlib
import time

import jax
import numpy as np
from flax import traverse_util

from posjax.errors import InputError, describe
from posjax.layers.weights import read_weights
from posjax.models.model import Footprint
from posjax.models.predictor import Predictor, parts_of
from posjax.models.transformer import ListModel, ListTransformer
from posjax.runs.environment import environment
from posjax.runs.folder import RunFolder
from posjax.runs.saved import Origin, damaged_weights, read_arrays, write_arrays
from posjax.tasks.examples import Examples, SplitSpec, scale_label
from posjax.tasks.forms import Arrays
from posjax.tasks.list_splits import sample_splits
from posjax.tasks.lists import LIST_TASKS
from posjax.tasks.metrics import error_metrics
from posjax.theory.compiler import compiled_network
from posjax.types import Json, Params

KIND = "compiled"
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
    try:
        model = list_model_of(params)
    except LookupError as error:
        raise damaged_weights(folder, describe(error)) from error
    origin = Origin(config, [], results=folder.sound_results(config), workdir=folder.name)
    return Predictor(model, params, origin)


def list_model_of(params: Params) -> ListTransformer:
    blocks = read_weights(params["network"]).blocks
    nodes = len(blocks[0].query.kernel)
    width, heads = blocks[0].value.kernel.shape
    hidden = [dense.kernel.shape[1] for dense in blocks[0].hidden]
    module = ListModel(compiled_network(nodes, len(blocks), heads, width, hidden), nodes - 1)
    return ListTransformer(module, Arrays(nodes - 1, pad_with_max=True), Footprint.of(nodes, width))


def _metrics(exact: Predictor, task: str) -> Json:
    """Those of a trained run. Nothing was trained, so "train" is one more sample at scale 1."""
    spec = SplitSpec(
        n=exact.model.n,
        train_samples=_SAMPLES,
        eval_samples=_SAMPLES,
        scales=_SCALES,
        seed=0,
    )
    splits = sample_splits(LIST_TASKS[task].targets, spec)

    def score(examples: Examples) -> dict[str, float]:
        outputs = exact(examples.inputs)
        sizes = np.abs(np.hstack([examples.inputs, examples.targets])).max(axis=1, keepdims=True)
        worst = float((np.abs(outputs - examples.targets) / sizes).max())
        return {**error_metrics(outputs, examples.targets), "worst_error": worst}

    return {
        "train": score(splits.train),
        "validation": score(splits.validation),
        "scale": {scale_label(scale): score(tests) for scale, tests in splits.tests.items()},
    }
