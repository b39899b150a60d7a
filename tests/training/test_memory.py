import re
import sys

import flax.linen as nn
import jax.numpy as jnp
import pytest

from posjax.config.process import Options
from posjax.training.preparation import memory
from posjax.training.preparation.setup import prepare
from support import TINY_CHOICES, request_of, run_python

PEAK = """
import re, jax
jax.config.update("jax_num_cpu_devices", 2)
import posjax

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e9

run = dict(n=80, batch_size=1280, num_layers=2, optimizer="adam", steps=2, progress=False)
try:
    posjax.fit("cummin", train_samples=300_000, max_memory_gb=0, **run)
except ValueError as error:
    print(error)
posjax.fit("cummin", train_samples=300_000, **run)
print(peak())
"""


class Wasteful(nn.Module):
    """Few weights, and 1 MB of activations for each example."""

    @nn.compact
    def __call__(self, x):
        wide = jnp.sin(nn.Dense(3)(x)[..., None] * jnp.arange(100_000.0)[None, None])
        return wide.cumsum(axis=-1).max(axis=-1)


def test_the_compiler_counts_what_no_formula_knows():
    choices = {"task": "cummin", "n": 3, "model": Wasteful(), "batch_size": 512}
    with pytest.raises(ValueError, match=r"batch_size=512 n=3: needs about \d\.\d GB"):
        prepare(request_of(**choices), Options(max_memory_gb=0.3))


@pytest.mark.parametrize(("limit", "fits"), [(8, True), (1e-6, False)])
def test_a_clear_case_is_settled_without_compiling(limit, fits, monkeypatch):
    monkeypatch.delattr(memory, "compile_program")
    try:
        prepare(request_of(**TINY_CHOICES), Options(max_memory_gb=limit))
    except ValueError:
        assert not fits
    else:
        assert fits


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.exhaustive
def test_the_estimate_is_near_the_real_peak_of_a_large_run():
    refusal, peak = run_python(PEAK)[0].splitlines()
    estimate = float(re.search(r"needs about ([\d.]+) GB", refusal)[1])
    print(f"\nestimate {estimate} GB, peak {float(peak):.2f} GB")
    assert 0.7 * estimate < float(peak) < 1.15 * estimate
