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

# XLA's plain emitters compile tiny kernels much sooner. A version that lacks them ignores this.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # Tiny programs: compiling is the cost.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.devices()  # Fixes their count, so that no test can change it for those after it.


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
    """JAX keeps every one, which over the whole suite comes to gigabytes."""
    yield
    jax.clear_caches()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It keeps what is freed, unless it is asked.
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
    """An empty `gs://bucket` on loopback. gcsfs tries a failed request again without its pause."""
    at_once = types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0))
    with serving(served := Bucket()):
        monkeypatch.setattr("gcsfs.retry.asyncio", at_once)
        yield served
