"""The real training step, lowered or compiled for accelerators that are not here."""

import dataclasses
import importlib.util
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from posjax.errors import InputError
from posjax.training.devices import micro_batches
from posjax.training.experiments import experiment_for
from posjax.training.experiments.base import Experiment
from posjax.training.step import make_dispatch


def dispatch_shapes(experiment: Experiment, num_devices: int, num_steps: int) -> tuple[Any, ...]:
    """The arguments of `make_dispatch`'s function on accelerators, as shapes."""
    config = experiment.config
    small = dataclasses.replace(config, train_samples=16, eval_samples=1, lengths=())
    sample = experiment.training_arrays(experiment_for(small).sample(0).train)
    rows = (config.num_seeds, config.train_samples)
    batches = (num_steps, config.num_seeds, *micro_batches(experiment, num_devices, "tpu"))
    per_device = (
        experiment.state_shapes,
        jax.tree.map(lambda a: jax.ShapeDtypeStruct((*rows, *a.shape[1:]), a.dtype), sample),
        jax.ShapeDtypeStruct(batches, np.int32),
        jax.ShapeDtypeStruct((num_steps,), bool),
    )
    return jax.tree.map(
        lambda s: jax.ShapeDtypeStruct((num_devices, *s.shape), s.dtype), per_device
    )


def compile_dispatch(experiment: Experiment, devices: Sequence[Any], num_steps: int) -> Any:
    dispatch: Any = make_dispatch(experiment, list(devices))
    return dispatch.lower(*dispatch_shapes(experiment, len(devices), num_steps)).compile()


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
