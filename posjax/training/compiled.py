"""An exact model as a run's folder.

`config.json` has `"kind": "compiled"`. `weights.npz` holds every kernel under its path in the
`PositionalTransformer`, and their shapes give its sizes, so loading never runs the compiler.
"""

import io
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from posjax.errors import InputError
from posjax.layers.weights import read_weights
from posjax.models.list_model import ListModel
from posjax.models.predictor import Predictor
from posjax.tasks.examples import Examples, SplitSpec, scale_label
from posjax.tasks.list_splits import sample_splits
from posjax.tasks.list_tasks import TASKS
from posjax.tasks.metrics import list_metrics
from posjax.theory.compiler import compiled_network
from posjax.training.results import environment
from posjax.training.run_folder import RunFolder

_KIND = "compiled"
_WEIGHTS = "weights.npz"
_SCALES = (*map(float, range(1, 11)), 100.0, 1000.0)
_SAMPLES = 1000


def is_compiled(config: Mapping[str, Any]) -> bool:
    return config.get("kind") == _KIND


def save_compiled(folder: RunFolder, exact: Predictor, task: str, error: float) -> dict[str, Any]:
    """Stores and scores an exact model, unless the folder has it already. Returns its results."""
    started = time.monotonic()
    config = {"kind": _KIND, "task": task, "n": exact.model.n, "error": error}

    def differences(stored: dict[str, Any]) -> list[str]:
        if not is_compiled(stored):
            return ["a trained one"]
        return [
            f"{name} is {stored.get(name)} there and {value} here"
            for name, value in config.items()
            if stored.get(name) != value
        ]

    if (folder.path / _WEIGHTS).exists() and not (folder.path / "config.json").exists():
        raise InputError(
            f"--workdir={folder.name}: holds {_WEIGHTS} but no config.json; pick another"
        )
    with folder.claim(config, differences):
        if (folder.path / _WEIGHTS).exists() and (results := folder.read_results()):
            return results
        kernels = traverse_util.flatten_dict(exact.variables["params"]["network"], sep="/")
        archive = io.BytesIO()
        np.savez_compressed(archive, **kernels)
        folder.write(_WEIGHTS, archive.getvalue())
        results = {
            "config": config,
            "environment": environment(),
            "steps": 0,
            "parameters": sum(kernel.size for kernel in kernels.values()),
            "metrics": _metrics(exact, task),
            "wall_seconds": round(time.monotonic() - started, 1),
        }
        folder.write_results(results)
        return results


def load_compiled(folder: RunFolder) -> Predictor:
    try:
        # A zip file has a checksum for each member.
        with np.load(io.BytesIO((folder.path / _WEIGHTS).read_bytes())) as archive:
            params = traverse_util.unflatten_dict(dict(archive), sep="/")
        model = _model_of(params)
    except Exception as error:  # A torn archive raises many kinds.
        raise InputError(
            f"--workdir={folder.name}: its {_WEIGHTS} is missing or damaged "
            f"({type(error).__name__}); delete that file and compile again"
        ) from error
    return Predictor(model, {"params": {"network": jax.device_put(params)}}, pad_with_max=True)


def _model_of(params: Mapping[str, Any]) -> ListModel:
    blocks = read_weights(params).blocks
    nodes = len(blocks[0].query.kernel)
    width, heads = blocks[0].value.kernel.shape
    hidden = [dense.kernel.shape[1] for dense in blocks[0].hidden]
    return ListModel(compiled_network(nodes, len(blocks), heads, width, hidden), nodes - 1)


def _metrics(exact: Predictor, task: str) -> dict[str, Any]:
    """Those of a trained run. Nothing was trained, so "train" is one more sample at scale 1."""
    spec = SplitSpec(
        n=exact.model.n,
        train_samples=_SAMPLES,
        eval_samples=_SAMPLES,
        scales=_SCALES,
        seed=0,
    )
    splits = sample_splits(TASKS[task], spec)

    def score(examples: Examples) -> dict[str, float]:
        outputs = exact(examples.inputs)
        sizes = np.abs(np.hstack([examples.inputs, examples.targets])).max(axis=1, keepdims=True)
        worst = float((np.abs(outputs - examples.targets) / sizes).max())
        return {**list_metrics(outputs, examples), "worst_error": worst}

    return {
        "train": score(splits.train),
        "validation": score(splits.validation),
        "scale": {scale_label(scale): score(tests) for scale, tests in splits.tests.items()},
    }
