"""The real training step, lowered or compiled for accelerators that are not here."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from posjax.errors import InputError
from posjax.runs.trees import stacked_shapes
from posjax.training.job import Job
from posjax.training.step import make_dispatch
from posjax.types import Tree


def dispatch_shapes(job: Job, num_devices: int, num_steps: int) -> Tree:
    """The arguments of `make_dispatch`'s function on accelerators, as shapes."""
    task, seeds = job.config.task, job.config.run.num_seeds
    few = vars(task.settings) | {"train_samples": 16, "eval_samples": 1, "lengths": ()}
    sample = job.objective.arrays(task.with_settings(few).splits(0).train)
    rows = (seeds, task.settings.train_samples)
    per_device = (
        job.state_shapes,
        jax.tree.map(lambda a: jax.ShapeDtypeStruct((*rows, *a.shape[1:]), a.dtype), sample),
        jax.ShapeDtypeStruct((num_steps, seeds, job.micro_batch(num_devices, "tpu")), np.int32),
        jax.ShapeDtypeStruct((num_steps,), np.int32),
    )
    return stacked_shapes(per_device, num_devices)


def compile_dispatch(job: Job, devices: Sequence[Any], num_steps: int) -> Any:
    dispatch: Any = make_dispatch(job, job.micro_batch(len(devices), "tpu"), list(devices))
    return dispatch.lower(*dispatch_shapes(job, len(devices), num_steps)).compile()


def tpu_devices(topology: str) -> Sequence[Any]:
    """Stand-ins for the chips of a topology such as "v5e:2x2". Call before JAX touches a device."""
    if not re.fullmatch(r"\w+:\d+(x\d+){1,2}", topology):
        raise InputError(f"--topology={topology}: must be VERSION:SHAPE, like v5e:2x2 or v4:2x2x1")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("compiling for a TPU needs libtpu: install the `tpu` extra")
    # libtpu reads these as it loads. Without them it asks the cloud's metadata server.
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "JAX_PLATFORMS": "cpu",
    }
    os.environ.setdefault("TPU_LOG_DIR", os.path.join(tempfile.gettempdir(), "tpu_logs"))
    jax.config.update("jax_platforms", "cpu")
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"--topology={topology}: libtpu refuses it ({error})") from error
