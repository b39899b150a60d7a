"""The versions of the software and the devices in use, which `results.json` records."""

import importlib.metadata
import platform

import jax

from posjax.types import Json
from posjax.version import __version__


def environment() -> Json:
    return {
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")},
        "posjax": __version__,
        "backend": jax.default_backend(),
        "device_kind": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
    }
