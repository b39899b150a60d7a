"""Simulated TPU devices, for compiling the real training step on a machine with no TPU."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import jax

from posjax.errors import InputError


def tpu_devices(topology: str) -> Sequence[Any]:
    """Returns simulated devices for a topology such as "v5e:2x2". Call it before JAX starts."""
    if not re.fullmatch(r"\w+:\d+(x\d+){1,2}", topology):
        raise InputError(f"--topology={topology}: must be VERSION:SHAPE, like v5e:2x2 or v4:2x2x1")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("compiling for a TPU needs libtpu: install the `tpu` extra")
    # libtpu reads these variables when it loads. Without them, it queries the cloud's metadata
    # server.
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
