import asyncio
import ctypes
import gc
import os
import platform
import types

import jax
import pytest

from posjax.benchmarks.bucket_server import Bucket, serving
from posjax.cli.main import main
from support import TINY

# XLA's older emitters compile tiny kernels much faster. Versions of XLA that lack them ignore this
# flag.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# The programs are tiny, so compiling takes longer than running.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Initialise the backend now, so that no test can change the device count for later tests.
jax.devices()


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests compile the same few programs, so all workers share one cache."""
    base = tmp_path_factory.getbasetemp()
    of_all_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", of_all_workers / "compiled")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return folder


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    """Clears JAX's compiled programs, which would add up to gigabytes over the whole suite."""
    yield
    jax.clear_caches()
    gc.collect()
    # glibc keeps freed memory unless it is asked to release it.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The folder of a `TINY` run. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("finished") / "a run"
    assert main(["run", *TINY, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused in one line, and returns the line."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(arguments)) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def bucket(monkeypatch):
    """An empty `gs://bucket` on loopback, with gcsfs patched to retry without pausing."""
    at_once = types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0))
    with serving(served := Bucket()):
        monkeypatch.setattr("gcsfs.retry.asyncio", at_once)
        yield served
